"""The loaders whose results are recorded. Add cases freely, but never change one: its recording cannot change.

Paths are relative to tests/data, which is the working folder while a case runs.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import batchwell as bw
from batchwell import transforms as T
from tests.released.inputs import ROWS, numbers, picture, words


@dataclass
class Case:
    data: Callable
    batch_size: int | None
    options: dict
    # How far a value may lie from the recorded one on another processor, or None if it must be exact.
    within: float | None


CASES = {}


def case(name, data, batch_size=None, *, within=None, ranks=None, **options):
    """Add a case, or one for each of `ranks`. The default batch size gives about four batches."""
    for rank in range(ranks or 1):
        key, shard = (f"{name}-rank{rank}of{ranks}", {"shard": (rank, ranks)}) if ranks else (name, {})
        assert key not in CASES, key
        CASES[key] = Case(data, batch_size, {"num_workers": 0, "seed": 3, **shard, **options}, within)


def opened(source, **options):
    return partial(bw.open, source, **options)


def columns(*names, **options):
    return opened("released/columns.h5", fields={name: f"/{name}" for name in names}, **options)


def view(data, derive):
    return lambda: derive(data())


def arrays(rows=23):
    row = np.arange(rows)
    values = {"row": row, "label": row * row % 3, "group": row // 3, "x": numbers(rows, 5, dtype="float32")}
    return bw.from_arrays({**values, "tokens": [numbers(1 + n % 4, start=n) for n in row], "note": words(rows)})


def cache_folder():
    return os.path.join(os.environ["BATCHWELL_CACHE_DIR"], "released")


# Formats and kinds of column

COLUMNS = """contiguous big_endian half complex bool enum opaque unfiltered gzip gzip_rows lzf shuffle automatic
    columnwise lz4 zstd blosc bitshuffle scaleoffset unwritten virtual compact vlen vlen_gzip vlen_long_gzip text
    text_gzip bytes bytes_gzip compound compound_gzip"""
JPEG, TABLE = "released/images/jpeg", "released/images/table.csv"
MASKS = opened("released/images/masks", fields={"mask": "image"}, kinds={"mask": "mask"})
MEMBERS = {"id": "/compound_gzip/id", "point": "/compound_gzip/point", "b": "/compound/inner/b", "tag": "/compound/tag"}
ATTRIBUTES = {"scan": "scan", "age": "@age", "name": "@name", "scale": "scan@scale"}
SOURCES = {
    **{f"hdf5-{name}": columns(name, "row") for name in COLUMNS.split()},
    "hdf5-transposed": columns("transposed", axes={"transposed": "cn"}),
    "hdf5-members": opened("released/columns.h5", fields=MEMBERS),
    "hdf5-mixed": columns("gzip", "lzf", "row_gzip", "contiguous", "text", "row"),
    "hdf5-encoded": opened("released/encoded.h5"),
    "hdf5-undecoded": opened("released/encoded.h5", decode=False, fields=["vlen", "padded"]),
    "hdf5-row-list": opened("released/splits.h5", split="train"),
    "hdf5-row-mask": opened("released/splits.h5", split="test"),
    "hdf5-glob": opened("released/parts/*.h5"),
    "hdf5-file-list": opened(["released/parts/1.h5", "released/parts/10.h5"]),
    "hdf5-deepcorr": opened("deepcorr/data/tordata300.h5", split="train"),
    "records-fixed": opened("records/fixed.h5"),
    "records-ragged": opened("records/ragged_gzip.h5"),
    "records-splits": opened("released/records.h5", split="train"),
    "records-attributes": opened("released/records.h5", records="train/*", fields=ATTRIBUTES, split="all"),
    **{f"fuel-{name}": opened(f"fuel/{name}.hdf5", split="train") for name in ("slices", "refs", "offsets", "vlen")},
    "fuel-ilsvrc": opened("fuel/ilsvrc.hdf5", split="train"),
    "fuel-joined": opened("fuel/refs.hdf5", split="test+train"),
    "fuel-overlap": opened("fuel/overlap.hdf5", split="train+test"),
    **{
        f"pytables-{name}": opened(f"fuel/pytables_{name}.h5", fields=["/Data/X", "/Data/y"])
        for name in ("plain", "blosc")
    },
    "pytables-kinds": opened("fuel/pytables_blosc.h5", fields=["/Data/flag", "/Data/ragged", "/Data/table/a"]),
    "packed-version1": opened("packed/version1.h5", split="all"),
    "packed-gzip": opened("released/packed.h5", split="train"),
    "packed-images": opened("released/packed_images.h5", split="train"),
    **{f"npy-{n}": opened(f"released/numpy/{n}.npy") for n in ("plain", "fortran", "big_endian", "structured", "text")},
    "npy-row-axis": opened("released/numpy/plain.npy", axes={"data": "hwn"}),
    "npy-glob": opened("released/parts/*.npy"),
    **{f"npz-{name}": opened(f"released/numpy/{name}.npz", split="train") for name in ("stored", "compressed")},
    "npz-glob": opened("released/parts/*.npz"),
    "arrays": arrays,
    "folder-jpeg": opened(JPEG),
    "folder-grey": opened(JPEG, mode="L"),
    "folder-exif": opened(JPEG, exif=True),
    "folder-undecoded": opened(JPEG, decode=False),
    "folder-png": opened("released/images/png", split="train+val"),
    "folder-other": opened("released/images/other"),
    "folder-masks": lambda: bw.zip(bw.open(JPEG), MASKS()),
    "table": opened(TABLE, root=JPEG, path_column="file", text="tags", kinds={"mask": "mask"}),
    "table-split": opened(TABLE, root=JPEG, path_column="file", split_column="part", split="train"),
    "table-tags": opened("csv/train.csv", root="csv/img", multilabel="tags"),
    "table-flags": opened(TABLE, root=JPEG, path_column="file", multilabel={"flags": ["odd", "late"]}),
    **{f"list-{name}": opened(f"released/images/{name}.txt") for name in ("labels", "vectors", "names")},
    "tfds-array_record-blocks": opened("tfds/array_record/blocks", split="train"),
}
for form in ("tfrecord", "array_record"):
    SOURCES[f"tfds-{form}-images"] = opened(f"tfds/{form}/imagenet_resized", split="train")
    SOURCES[f"tfds-{form}-shards"] = opened(f"tfds/{form}/imagenet_resized", split="validation[1shard:]+train[10%:20%]")
    SOURCES[f"tfds-{form}-kinds"] = opened(f"tfds/{form}/kinds", split="train")
    SOURCES[f"tfds-{form}-hard"] = opened(f"tfds/{form}/hard", split="train")

# Views

GZIP, GLOB = columns("gzip", "row"), SOURCES["hdf5-glob"]
SOURCES |= {
    "view-select": view(SOURCES["hdf5-mixed"], lambda data: data.select("row", "lzf")),
    "view-slice": view(GZIP, lambda data: data.subset(slice(5, 83))),
    "view-stride": view(GZIP, lambda data: data.subset(slice(None, None, -2))),
    "view-scattered": view(GZIP, lambda data: data.subset(np.arange(100) * 37 % ROWS)),
    "view-mask": view(GLOB, lambda data: data.subset(np.arange(ROWS) % 5 > 0)),
    "view-nested": view(GZIP, lambda data: data.subset(slice(9, None)).with_index().subset(slice(3, 70))),
    "view-whole": view(GZIP, lambda data: data.subset(np.arange(ROWS))),
    "view-split": view(GLOB, lambda data: data.split("all[10%:85%]")),
    "view-shards": view(GLOB, lambda data: data.split("all[2shard]+all[0shard]")),
    "view-holdout": view(GZIP, lambda data: data.holdout(0.2, seed=1)[0]),
    "view-holdout-stratified": lambda: arrays().holdout(0.4, stratify="label")[1],
    "view-holdout-grouped": lambda: arrays().holdout(0.3, group="group")[0],
    "view-kfold": lambda: arrays().kfold(3, seed=2, stratify="label", group="group")[1][0],
    "view-folds-column": lambda: arrays().folds("label")[1][1],
    "view-folds-file": view(GZIP, lambda data: data.folds("released/folds.json")[0][0]),
    "view-concat": view(GZIP, lambda data: bw.concat([data.subset(slice(50, None)), data])),
    "view-concat-memory": view(GLOB, lambda data: bw.concat([data, bw.from_arrays(data[:9])])),
    "view-concat-shapes": lambda: bw.concat([bw.from_arrays({"x": numbers(4, size, 2)}) for size in (3, 5)]),
    "view-zip": lambda: bw.zip(GLOB(), columns("lzf")(), arrays(ROWS).select("label")),
    "view-cache": view(GZIP, lambda data: data.cache()),
    "view-cache-file": view(SOURCES["hdf5-mixed"], lambda data: data.cache(cache_folder())),
    "view-cache-images": lambda: bw.open(JPEG).cache(cache_folder(), transforms={"image": [T.CenterCrop(9)]}),
}
for name, data in SOURCES.items():
    case(name, data, shuffle=True)

# Orders


class Countdown:
    """A sampler in torch's style."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 15

    def __iter__(self):
        return iter(range(20 + self.epoch, 5 + self.epoch, -1))


BLOCKED = """hdf5-gzip hdf5-lzf hdf5-shuffle hdf5-columnwise hdf5-scaleoffset hdf5-vlen_gzip hdf5-text_gzip
    hdf5-bytes_gzip hdf5-compound_gzip hdf5-members hdf5-mixed hdf5-row-list hdf5-glob npz-glob view-slice
    view-scattered view-mask view-holdout view-concat view-concat-memory view-zip"""
for name in BLOCKED.split():
    for memory in (500, 1300, 2600):
        case(f"blocks-{name}-{memory}", SOURCES[name], shuffle=True, memory=memory)
for name, memory in [("hdf5-automatic", 20_000), ("hdf5-automatic", 45_000), ("npz-compressed", 700)]:
    case(f"blocks-{name}-{memory}", SOURCES[name], shuffle=True, memory=memory)
for name in ("hdf5-contiguous", "hdf5-vlen", "hdf5-encoded", "records-ragged", "folder-jpeg", "npy-glob", "arrays"):
    case(f"blocks-asked-{name}", SOURCES[name], shuffle="blocks", memory=700)
for name in ("tfds-array_record-blocks", "tfds-array_record-images", "tfds-tfrecord-images", "tfds-array_record-kinds"):
    for memory in (3000, 200_000):
        case(f"blocks-asked-{name}-{memory}", SOURCES[name], shuffle="blocks", memory=memory)
for output in ("lzf", "row", ("row_gzip", ("gzip", "text"))):
    key = output if isinstance(output, str) else "nested"
    case(f"blocks-output-{key}", SOURCES["hdf5-mixed"], shuffle=True, memory=1800, output=output)
case("blocks-fitting", GZIP, shuffle="blocks")
case("blocks-full-asked", GZIP, shuffle="full", memory=1300)
for name in ("arrays", "hdf5-mixed", "hdf5-glob", "view-scattered", "npz-glob", "folder-png", "tfds-tfrecord-images"):
    case(f"stored-{name}", SOURCES[name])
    case(f"stored-small-memory-{name}", SOURCES[name], memory=1300)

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
case("sampler-tags", SOURCES["table-tags"], 4, sampler=bw.samplers.Balanced("tags", 14))
case("sampler-blanks", SOURCES["table-split"], 4, sampler=bw.samplers.Balanced("kind", 14), output="kind")
case("sampler-chunks", columns("gzip", "enum"), sampler=bw.samplers.Balanced("enum"))

# Ranks, tails and bad rows

DAMAGED = opened("released/images/damaged")
for ranks in (None, 2, 3):
    for tail, options in {"short": {}, "drop": {"drop_last": True}, "pad": {"pad_last": True}}.items():
        case(f"tail-{tail}", partial(arrays, 31), 5, ranks=ranks, shuffle=True, **options)
        case(f"tail-{tail}-blocks", SOURCES["view-mask"], 7, ranks=ranks, shuffle=True, memory=1300, **options)
    case("tail-stored", GZIP, 11, ranks=ranks, memory=1300)
    case("tail-sampler", arrays, 3, ranks=ranks, sampler=SAMPLERS["balanced"])
case("errors-stored", DAMAGED, 2, max_errors=2)
case("errors-shuffled", DAMAGED, 2, max_errors=2, shuffle=True, transforms={"image": [T.RandomCrop(3)]})
case("errors-padded", DAMAGED, 2, ranks=2, max_errors=2, shuffle=True, pad_last=True)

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


def pictures(rows=6, layout="hwc", dtype="uint8", varying=False):
    images = [picture(row, 9 + varying * (row % 3), 11 - varying * (row % 2)) for row in range(rows)]
    masks = [image[..., 0] // 40 for image in images]
    images = [image if dtype == "uint8" else (image / 256).astype(dtype) for image in images]
    images = [{"hwc": image, "chw": image.transpose(2, 0, 1).copy(), "hw": image[..., 1]}[layout] for image in images]
    values = {"image": images, "mask": masks} if varying else {"image": np.stack(images), "mask": np.stack(masks)}
    return bw.from_arrays({**values, "label": np.arange(rows) % 4 - 1}, axes={"image": layout}, kinds={"mask": "mask"})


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
transform("to-float-max", [T.ToFloat(250)], GZIP, ROUNDING, key="gzip")
transform("one-hot", [T.OneHot(3)], key="label")
transform("one-hot-classes", [T.OneHot()], opened(JPEG), key="label")
transform("per-sample-pil", [T.PerSample(lambda image: image.crop((1, 2, 6, 8)), input="pil")], PLANES)
case("transform-pad-to-longest", VARYING, shuffle=True, transforms={"image": [T.PadToLongest(7)]})
case("transform-pad-tokens", SOURCES["hdf5-vlen"], shuffle=True, transforms={"vlen": [T.PadToLongest(-1)]})

# Chains that run fused

CIFAR = [T.RandomCrop(6, padding=2), FLIP, *TO_TENSOR]
IMAGENET = [T.RandomResizedCrop(6), FLIP, *TO_TENSOR]
NORMALIZED_LEVEL = 1 / 255 / 0.25 + ROUNDING
TFDS = opened("tfds/array_record/imagenet_resized", split="train[:6]")
transform("crop-flip", [T.RandomCrop(8, padding=2), FLIP, T.RandomVerticalFlip(), T.CenterCrop(5), T.ChannelsFirst()])
for name, data in {"arrays": pictures, "planes": PLANES, "jpeg": opened(JPEG), "tfds": TFDS}.items():
    transform(f"crop-flip-normalize-{name}", CIFAR, data, ROUNDING)
    transform(f"resized-crop-flip-normalize-{name}", IMAGENET, data, NORMALIZED_LEVEL)
transform("augment-erase", [*CIFAR[:2], T.TrivialAugmentWide(), *TO_TENSOR, T.RandomErasing()], within=NORMALIZED_LEVEL)
for jpeg in ("exact", "fast"):
    data = opened(JPEG, jpeg=jpeg)
    transform(f"jpeg-{jpeg}-resize", [T.Resize(7), T.CenterCrop(6)], data, LEVEL)
    transform(f"jpeg-{jpeg}-eighth", [T.Resize((3, 4), "bicubic")], data, LEVEL)
    transform(f"jpeg-{jpeg}-resized-crop", [T.RandomResizedCrop(6), FLIP], data, LEVEL)
transform("jpeg-exif", [T.RandomResizedCrop(6)], opened(JPEG, exif=True, jpeg="fast"), LEVEL)
transform("jpeg-crop", [T.RandomCrop(20)], opened(JPEG))
transform("encoded-resized-crop", [T.RandomResizedCrop(5)], SOURCES["hdf5-encoded"], LEVEL, key="vlen")
transform("ranks", [T.RandomCrop(5), FLIP], partial(pictures, 13), batch_size=2, ranks=3)
transform("blocks", [T.RandomCrop(3), FLIP], GZIP, key="gzip", memory=1300, batch_size=9, ranks=2)

BOTH = ("image", "mask")
transform("masks-crop-flip", [T.RandomCrop(8, padding=2, fill=5), FLIP, T.ToFloat(), T.ChannelsFirst()], key=BOTH)
transform("masks-warp", [T.RandomResizedCrop(6), ROUNDED["affine"], ROUNDED["jitter"]], within=LEVEL, key=BOTH)
transform("masks-augment", [T.RandAugment(), T.RandomErasing()], within=LEVEL, key=BOTH)
transform("masks-files", [T.RandomResizedCrop(6), FLIP], SOURCES["folder-masks"], LEVEL, key=BOTH)
STAGES = [
    {"image": [FLIP], "mask": [FLIP]},
    {BOTH: [T.RandomCrop(6)]},
    T.PerBatch(noisy_batch),
    {"image": [T.PerSample(noisy), FLIP], "mask": [T.Cast("int64")], "label": [T.OneHot(3)]},
]
case("stages", pictures, shuffle=True, transforms=STAGES)
case("stage-per-sample", pictures, shuffle=True, transforms=T.PerSample(noisy_sample))
case("stage-per-batch", MANY, 5, ranks=2, shuffle=True, transforms=T.PerBatch(noisy_batch))

# Workers

case("threads-stages", MANY, 4, shuffle=True, transforms=STAGES, num_workers=3)
case("threads-blocks", SOURCES["hdf5-mixed"], 7, shuffle=True, memory=2600, num_workers=3)
case("threads-glob", GLOB, 7, ranks=2, shuffle=True, memory=1300, num_workers=2, prefetch=1)
case("threads-tfds", SOURCES["tfds-tfrecord-images"], shuffle=True, num_workers=2)
case("threads-errors", DAMAGED, 2, shuffle=True, max_errors=2, num_workers=2)
case("processes-blocks", GZIP, shuffle=True, memory=1300, num_workers=1, processes=True)
