"""Loaders whose batches are recorded: stored, sampled and fully shuffled orders, under an explicit seed.

Paths are relative to tests/data, which is the working folder while a case runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import batchwell as bw
from batchwell import transforms as T
from tests.released.inputs import numbers, picture, words


@dataclass
class Case:
    loader: Callable
    # How far a value may lie from the recorded one on another processor, or None if it must be exact.
    within: float | None = None


CASES = {}


def loader_of(make_data, batch_size, **options):
    data = make_data()
    return bw.Loader(data, batch_size or len(data) // 4 + 1, **{"num_workers": 0, "seed": 3, **options})


def case(name, data, batch_size=None, *, within=None, ranks=None, **options):
    """Add a case, or one for each of `ranks`. The default batch size gives about four batches."""
    for rank in range(ranks or 1):
        key, shard = (f"{name}-rank{rank}of{ranks}", {"shard": (rank, ranks)}) if ranks else (name, {})
        assert key not in CASES, key
        CASES[key] = Case(partial(loader_of, data, batch_size, **shard, **options), within)


def opened(source, **options):
    return partial(bw.open, source, **options)


def arrays(rows=23):
    row = np.arange(rows)
    values = {"row": row, "label": row * row % 3, "group": row // 3, "x": numbers(rows, 5, dtype="float32")}
    return bw.from_arrays({**values, "tokens": [numbers(1 + n % 4, start=n) for n in row], "note": words(rows)})


# Stored files

case("packed-version1", opened("packed/version1.h5", split="all"), shuffle=True)
case("packed-gzip", opened("released/packed.h5", split="train"), shuffle=True)
case("packed-images", opened("released/packed_images.h5", split="train"), shuffle=True)
for section in ("train", "val"):
    CASES[f"recipe-version1-{section}"] = Case(lambda name=section: bw.Recipe.load("released/recipe.yaml").loader(name))

# Orders

case("arrays", arrays, shuffle=True)
case("stored-arrays", arrays)
# Other rows on each side of a seeded split would leak validation rows into a resumed run.
case("view-holdout-stratified", lambda: arrays().holdout(0.4, seed=0, stratify="label")[1], shuffle=True)
case("view-holdout-grouped", lambda: arrays().holdout(0.3, seed=0, group="group")[0], shuffle=True)
case("view-kfold", lambda: arrays().kfold(3, seed=2, stratify="label", group="group")[1][0], shuffle=True)


class Countdown:
    """A sampler in torch's style."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 15

    def __iter__(self):
        return iter(range(20 + self.epoch, 5 + self.epoch, -1))


SAMPLERS = {
    "balanced": bw.samplers.Balanced("label"),
    "balanced-count": bw.samplers.Balanced("label", num_samples=31),
    "weighted": bw.samplers.Weighted(np.arange(23) % 5),
    "weighted-once": bw.samplers.Weighted(np.arange(23) + 1.0, 17, replacement=False),
    "function": lambda rng, epoch: rng.integers(0, 23, 19 + epoch),
    "list": [5, 3, 3, 22, 0, 9, 14, 1, 8, 8, 20, 2],
    "object": Countdown(),
}
for name, sampler in SAMPLERS.items():
    case(f"sampler-{name}", arrays, 5, sampler=sampler)

for ranks in (None, 2, 3):
    for tail, options in {"short": {}, "drop": {"drop_last": True}, "pad": {"pad_last": True}}.items():
        case(f"tail-{tail}", partial(arrays, 31), 5, ranks=ranks, shuffle=True, **options)
    case("tail-sampler", arrays, 3, ranks=ranks, sampler=SAMPLERS["balanced"])

# Data that is not a Dataset


class Foreign:
    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return 13

    def __getitem__(self, row):
        return self.sample(int(row))


PAIRS = partial(Foreign, lambda row: (picture(row, 6, 7), row))
DICTS = partial(Foreign, lambda row: {"x": numbers(1 + row % 3), "y": row / 2, "z": {"name": f"n{row}", "on": row > 4}})
case("foreign-tuples", PAIRS, shuffle=True, transforms={0: [T.RandomCrop(4), T.ToFloat()]})
case("foreign-padded", PAIRS, 3, ranks=2, shuffle=True, pad_last=True)
case("foreign-dicts", DICTS, shuffle=True)
case("foreign-list", lambda: list(numbers(13, 2)), sampler=[4, 4, 1, 12, 0, 7, 3, 9])

# Transforms


def pictures(rows=6, layout="hwc", dtype="uint8", varying=False, kind="mask"):
    images = [picture(row, 9 + varying * (row % 3), 11 - varying * (row % 2)) for row in range(rows)]
    masks = [image[..., 0] // 40 for image in images]
    images = [image if dtype == "uint8" else (image / 256).astype(dtype) for image in images]
    images = [{"hwc": image, "chw": image.transpose(2, 0, 1).copy(), "hw": image[..., 1]}[layout] for image in images]
    values = {"image": images, "mask": masks} if varying else {"image": np.stack(images), "mask": np.stack(masks)}
    return bw.from_arrays({**values, "label": np.arange(rows) % 4 - 1}, axes={"image": layout}, kinds={"mask": kind})


def transform(name, steps, data=pictures, within=None, key="image", **options):
    case(f"transform-{name}", data, within=within, shuffle=True, transforms={key: steps}, output=key, **options)


def noisy(image, rng):
    return image + rng.integers(0, 9, image.shape, np.uint8)


def noisy_sample(sample, rng):
    return {"image": noisy(sample["image"], rng), "draw": rng.random()}


def noisy_batch(batch, rng):
    return {**batch, "draw": rng.random(len(batch["label"]))}


LEVEL, ROUNDING = 1, 1e-5
FLOATS, PLANES = partial(pictures, dtype="float32"), partial(pictures, layout="chw")
GREY, VARYING, MANY = partial(pictures, layout="hw"), partial(pictures, varying=True), partial(pictures, 36)
FLIP, NORMALIZE = T.RandomHorizontalFlip(), T.Normalize((0.5, 0.4, 0.3), (0.25, 0.3, 0.5))
TO_TENSOR = [T.ToFloat(), NORMALIZE, T.ChannelsFirst()]
EXACT = {
    "crop": T.RandomCrop((5, 7)),
    "crop-fill": T.RandomCrop(9, padding=(1, 2, 3, 4), fill=(1, 2, 3)),
    "crop-if-needed": T.RandomCrop(13, pad_if_needed=True),
    **{f"crop-{mode}": T.RandomCrop(9, padding=3, padding_mode=mode) for mode in ("edge", "reflect", "symmetric")},
    "center-crop": T.CenterCrop((4, 6)),
    "horizontal-flip": FLIP,
    "vertical-flip": T.RandomVerticalFlip(0.7),
    "resize-nearest": T.Resize((5, 14), "nearest"),
    "resize-nearest-exact": T.Resize((5, 14), "nearest-exact"),
    "resized-crop-nearest": T.RandomResizedCrop(6, interpolation="nearest"),
    "affine-nearest": T.RandomAffine(30, (0.1, 0.2), (0.8, 1.2), 10, fill=9),
    "erasing": T.RandomErasing(0.8, value=(1, 2, 3)),
    "channels-first": T.ChannelsFirst(),
    "channels-last": T.ChannelsLast(),
    "to-float": T.ToFloat(),
    "cast": T.Cast("int16"),
    "reshape": T.Reshape((-1, 3)),
    "per-sample": T.PerSample(noisy),
    "per-batch": T.PerBatch(noisy),
}
ROUNDED = {
    "resize": T.Resize((5, 6)),
    "resize-bicubic": T.Resize(4, "bicubic"),
    "resize-larger": T.Resize((12, 5), antialias=False),
    "resize-longer-side": T.Resize(None, max_size=6),
    "resized-crop": T.RandomResizedCrop(5),
    "resized-crop-bicubic": T.RandomResizedCrop((4, 6), (0.3, 1), (0.5, 2), "bicubic"),
    "affine": T.RandomAffine((5, 40), shear=(-5, 5, -9, 9), interpolation="bilinear", center=(3, 4)),
    "jitter": T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "grayscale": T.Grayscale(),
    "grayscale-3": T.Grayscale(3),
}
for name, step in EXACT.items():
    transform(name, [step])
for name in ("crop-reflect", "horizontal-flip", "erasing", "channels-last", "resized-crop-nearest"):
    transform(f"{name}-planes", [EXACT[name]], PLANES)
for name in ("crop", "vertical-flip", "channels-first"):
    transform(f"{name}-grey", [EXACT[name]], GREY)
    transform(f"{name}-varying", [EXACT[name]], VARYING)
for name, step in ROUNDED.items():
    transform(name, [step], within=LEVEL)
for name in ("resize", "resized-crop-bicubic", "affine", "jitter", "grayscale"):
    transform(f"{name}-floats", [ROUNDED[name]], FLOATS, ROUNDING)
for name in ("resized-crop", "affine", "jitter"):
    transform(f"{name}-planes", [ROUNDED[name]], PLANES, LEVEL)
    transform(f"{name}-varying", [ROUNDED[name]], VARYING, LEVEL)
transform("trivial-augment", [T.TrivialAugmentWide()], MANY, LEVEL)
transform("trivial-augment-bilinear", [T.TrivialAugmentWide(11, "bilinear", 128)], MANY, LEVEL)
transform("rand-augment", [T.RandAugment()], MANY, LEVEL)
transform("rand-augment-grey", [T.RandAugment(3, 20, interpolation="bilinear")], GREY, LEVEL)
transform("normalize", [NORMALIZE], FLOATS, ROUNDING)
transform("erasing-noise", [T.RandomErasing(1, value="random")], FLOATS, ROUNDING)
transform("one-hot", [T.OneHot(3)], key="label")
transform("per-sample-pil", [T.PerSample(lambda image: image.crop((1, 2, 6, 8)), input="pil")], PLANES)
case("transform-pad-to-longest", VARYING, shuffle=True, transforms={"image": [T.PadToLongest(7)]})

# Chains that run fused

CIFAR = [T.RandomCrop(6, padding=2), FLIP, *TO_TENSOR]
IMAGENET = [T.RandomResizedCrop(6), FLIP, *TO_TENSOR]
NORMALIZED_LEVEL = 1 / 255 / 0.25 + ROUNDING
JPEG = opened("released/images/jpeg", mode="RGB", exif=False)
TFDS = opened("tfds/array_record/imagenet_resized", split="train[:6]")
transform("crop-flip", [T.RandomCrop(8, padding=2), FLIP, T.RandomVerticalFlip(), T.CenterCrop(5), T.ChannelsFirst()])
for name, data in {"arrays": pictures, "planes": PLANES, "jpeg": JPEG, "tfds": TFDS}.items():
    transform(f"crop-flip-normalize-{name}", CIFAR, data, ROUNDING)
    transform(f"resized-crop-flip-normalize-{name}", IMAGENET, data, NORMALIZED_LEVEL)
transform("augment-erase", [*CIFAR[:2], T.TrivialAugmentWide(), *TO_TENSOR, T.RandomErasing()], within=NORMALIZED_LEVEL)
for jpeg in ("exact", "fast"):
    data = partial(JPEG, jpeg=jpeg)
    transform(f"jpeg-{jpeg}-resize", [T.Resize(7), T.CenterCrop(6)], data, LEVEL)
    transform(f"jpeg-{jpeg}-eighth", [T.Resize((3, 4), "bicubic")], data, LEVEL)
    transform(f"jpeg-{jpeg}-resized-crop", [T.RandomResizedCrop(6), FLIP], data, LEVEL)
transform("jpeg-crop", [T.RandomCrop(20)], JPEG)
transform("ranks", [T.RandomCrop(5), FLIP], partial(pictures, 13), batch_size=2, ranks=3)

BOTH = ("image", "mask")
transform(
    "masks-crop-flip",
    [T.RandomCrop(8, padding=2, fill={"image": 5, "mask": 0}), FLIP, T.ToFloat(), T.ChannelsFirst()],
    key=BOTH,
)
AFFINE = T.RandomAffine((5, 40), shear=(-5, 5, -9, 9), interpolation="bilinear", fill={"mask": 0}, center=(3, 4))
transform("masks-warp", [T.RandomResizedCrop(6), AFFINE, ROUNDED["jitter"]], within=LEVEL, key=BOTH)
transform("masks-augment", [T.RandAugment(fill={"mask": 0}), T.RandomErasing()], within=LEVEL, key=BOTH)
STAGES = [
    {"image": [FLIP], "mask": [FLIP]},
    {BOTH: [T.RandomCrop(6)]},
    T.PerBatch(noisy_batch),
    {"image": [T.PerSample(noisy), FLIP], "mask": [T.Cast("int64")], "label": [T.OneHot(3)]},
]
# The two fields draw apart here, which a mask never does.
case("stages", partial(pictures, kind="image"), shuffle=True, transforms=STAGES)
case("stage-per-sample", pictures, shuffle=True, transforms=T.PerSample(noisy_sample))
case("stage-per-batch", MANY, 5, ranks=2, shuffle=True, transforms=T.PerBatch(noisy_batch))
case("threads-stages", partial(MANY, kind="image"), 4, shuffle=True, transforms=STAGES, num_workers=3)
