"""timm's training pipeline on imagenet's JPEGs: its own crop, RandAugment policy and erasing."""

import batchwell as bw
from benchmarks.ours import FILES, files_and_cache
from benchmarks.pasted import PastedTask, on_images
from benchmarks.peers import data_loader, peer
from benchmarks.rows import Row, Target
from benchmarks.workloads import imagenet


def pipeline():
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(224, is_training=True, interpolation="bicubic", **options)


def task(root):
    return PastedTask(bw.open(root), transforms={"image": pipeline()})


def torch_peer(root):
    from torchvision.datasets import ImageFolder

    return data_loader(ImageFolder(root, on_images(pipeline(), as_tensors=False)), shuffle=True)


CONTENDERS = {**files_and_cache(task, "timm"), "torch": peer(torch_peer, "timm")}
# The releases so far do not fuse these steps.
ROWS = {"timm": Row(imagenet.data, CONTENDERS, (Target(FILES, 2.5),), has_baseline=False)}
