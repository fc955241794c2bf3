"""Class folders of 2,560 JPEGs of about 500 by 375, with a random resized crop to 224 and a flip.

The Parquet and tar workloads hold the same JPEGs and do the same work, with each library's steps from here.
"""

import numpy as np

import batchwell as bw
from benchmarks import floors, peers
from benchmarks.ours import CACHE, FILES, Task, decoding_row, from_files
from benchmarks.rows import Row, Target, generated
from benchmarks.workloads import encode, picture

LENGTH, QUALITY, SHARDS = 2_560, 95, 8


@generated("imagenet")
def data(out, rng):
    for index in range(LENGTH):
        folder = out / f"n{index % 10:02}"
        folder.mkdir(exist_ok=True)
        size = [(500, 375), (500, 333), (375, 500)][rng.integers(3)]
        (folder / f"{index}.JPEG").write_bytes(encode(picture(rng, *size), "JPEG", quality=QUALITY))


def paths(root):
    return sorted(map(str, root.glob("*/*.JPEG")))


def shards(parent):
    """Return the path and the label of each JPEG, in a list for each shard."""
    jpegs = sorted(data.build(parent).glob("*/*.JPEG"), key=lambda path: int(path.stem))
    return [[(path, int(path.parent.name[1:])) for path in part] for part in np.array_split(jpegs, SHARDS)]


def task(source, output=("image", "label")):
    steps = [bw.transforms.RandomResizedCrop(224), bw.transforms.RandomHorizontalFlip()]
    return Task(bw.open(source), transforms={output[0]: steps}, output=output)


def per_sample_task(root):
    """The torch peer's own pipeline, in worker processes."""
    transforms = {"image": [bw.transforms.PerSample(pil_pipeline(), input="pil")]}
    return Task(bw.open(root), transforms=transforms, output=("image", "label"), processes=True, to="torch")


def pil_pipeline():
    from torchvision.transforms import v2

    return v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])


def dali_steps(fn, jpegs):
    crops = fn.decoders.image_random_crop(jpegs, device="cpu", random_area=[0.08, 1.0])
    return fn.flip(fn.resize(crops, size=[224, 224]), horizontal=fn.random.coin_flip())


def mlx_steps(stream):
    crops = stream.image_random_area_crop("image", (0.08, 1.0), (0.75, 4 / 3))
    return crops.image_resize("image", 224, 224).image_random_h_flip("image", 0.5)


def ffcv_peer(root):
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
    from ffcv.transforms import RandomHorizontalFlip

    steps = [RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip()]
    return peers.ffcv_jpegs(root, paths(root), steps, QUALITY)


def floor(root):
    return floors.decoding_jpegs(paths(root))


TORCH = peers.peer(lambda root: peers.per_image(paths(root), pil_pipeline()), "torchvision")
OTHERS = {
    "torch": TORCH,
    "FFCV": peers.peer(ffcv_peer, "ffcv"),
    "DALI": peers.peer(lambda root: peers.dali_files(paths(root), dali_steps), "nvidia.dali"),
    "mlx-data": peers.peer(lambda root: peers.mlx_files(paths(root), mlx_steps), "mlx.data"),
    "floor": floors.floor(floor),
}
ROWS = {
    "imagenet": decoding_row(data, task, OTHERS, Target(FILES, 1.6), Target(CACHE, 5)),
    "per_sample": Row(data, {FILES: from_files(per_sample_task, "torchvision"), "torch": TORCH}, (Target(FILES, 1),)),
}
