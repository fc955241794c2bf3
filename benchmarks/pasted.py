"""What the workloads share whose pipeline is given as it is, both to Batchwell and to DataLoader."""

from functools import partial

from benchmarks.ours import FILES, Task, files_and_cache
from benchmarks.peers import peer
from benchmarks.rows import Row, Target
from benchmarks.timing import MEAN, STD


class PastedTask(Task):
    """A task whose loader gives tensors, and must run every step as a kernel."""

    def loader(self, **options):
        loader = super().loader(to="torch", **options)
        next(iter(loader))
        if unfused := loader.stats()["unfused"]:
            raise RuntimeError(f"These steps were not fused: {unfused}")
        return loader


def to_floats():
    import torch
    from torchvision.transforms import v2

    return v2.ToImage(), v2.ToDtype(torch.float32, scale=True)


def normalize():
    from torchvision.transforms import v2

    return v2.Normalize(MEAN.tolist(), STD.tolist())


def on_images(pipeline, as_tensors):
    """Return the pipeline for PIL images or for tensors. Torchvision's reference scripts offer both."""
    from torchvision.transforms import v2

    return v2.Compose([v2.ToImage() if as_tensors else v2.Identity(), pipeline])


def torchvision_row(data, task, torch_peer):
    peers = {
        "torch": peer(partial(torch_peer, as_tensors=False), "torchvision"),
        "torch, on tensors": peer(partial(torch_peer, as_tensors=True), "torchvision"),
    }
    return Row(data, files_and_cache(task, "torchvision") | peers, (Target(FILES, 2.5),))
