"""A CSV of tags and 5,000 JPEGs of 256 by 256, which are resized to 32."""

import csv
from functools import partial

import batchwell as bw
from benchmarks import floors, peers
from benchmarks.ours import CACHE, FILES, Task, decoding_row, from_files
from benchmarks.rows import Target, generated
from benchmarks.workloads import encode, picture

TAGS = ("clear", "primary", "agriculture", "road", "water", "haze", "habitation", "cloudy")
QUALITY = 85


@generated("planet")
def data(out, rng):
    (out / "train-jpg").mkdir()
    lines = ["image_name,tags"]
    for index in range(5_000):
        (out / f"train-jpg/train_{index}.jpg").write_bytes(encode(picture(rng, 256, 256), "JPEG", quality=QUALITY))
        lines.append(f"train_{index}," + " ".join(rng.choice(TAGS, rng.integers(1, 4), replace=False)))
    (out / "train.csv").write_text("\n".join(lines) + "\n")


def paths(root):
    rows = csv.DictReader((root / "train.csv").read_text().splitlines())
    return [str(root / "train-jpg" / (row["image_name"] + ".jpg")) for row in rows]


def task(root, **options):
    dataset = bw.open(root / "train.csv", root=root / "train-jpg", multilabel="tags", **options)
    return Task(dataset, transforms={"image": [bw.transforms.Resize(32)]}, output=("image", "tags"))


def torch_peer(root):
    from torchvision.transforms import v2

    return peers.per_image(paths(root), v2.Compose([v2.Resize(32), v2.PILToTensor()]))


def ffcv_peer(root):
    from ffcv.fields.decoders import CenterCropRGBImageDecoder

    return peers.ffcv_jpegs(root, paths(root), [CenterCropRGBImageDecoder((32, 32), 1.0)], QUALITY)


def dali_peer(root):
    return peers.dali_files(
        paths(root), lambda fn, jpegs: fn.resize(fn.decoders.image(jpegs, device="cpu"), size=[32, 32])
    )


def mlx_peer(root):
    return peers.mlx_files(paths(root), lambda stream: stream.image_resize("image", 32, 32))


def floor(root):
    return floors.decoding_jpegs(paths(root))


OTHERS = {
    "fast JPEG": from_files(partial(task, jpeg="fast")),
    "torch": peers.peer(torch_peer, "torchvision"),
    "FFCV": peers.peer(ffcv_peer, "ffcv"),
    "DALI": peers.peer(dali_peer, "nvidia.dali"),
    "mlx-data": peers.peer(mlx_peer, "mlx.data"),
    "floor": floors.floor(floor),
}
ROWS = {"planet": decoding_row(data, task, OTHERS, Target(FILES, 1.2), Target(CACHE, 20), Target("fast JPEG", 1.6))}
