"""Batchwell on each workload. Each function returns an epoch: a function that yields the size of each batch."""

import json
import warnings

import numpy as np

import batchwell as bw
from batchwell import transforms as T
from benchmarks.peers import pil_pipeline
from benchmarks.shard_workloads import TABLE_BATCH
from benchmarks.timing import BATCH, MEAN, STD, WORKERS
from benchmarks.window_workloads import ACTED, CONTEXT, NAMES, OBSERVED


def task(root, workload, **options):
    """The dataset, its main field and label, and the main field's transforms."""
    scaled = [T.ToFloat(), T.Normalize(MEAN, STD)]
    if workload.startswith("fuel"):
        steps = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *scaled]
        return bw.open(root / "data.h5", split="train"), ("features", "targets"), steps
    if workload == "records":
        return bw.open(root / "data.h5"), ("data", "target"), []
    if workload.startswith("gzip"):
        return bw.open(root / "data.h5"), ("x", "y"), []
    if workload == "s3_hdf5":
        return bw.open(f"s3://{root.name}"), ("x", "y"), []
    if workload == "s3_tar":
        return bw.open(f"s3://{root.name}"), ("jpg", "cls"), [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    if workload == "zarr":
        return bw.open(root / "data.zarr"), ("x", "y"), []
    if workload == "planet":
        data = bw.open(root / "train.csv", root=root / "train-jpg", multilabel="tags", **options)
        return data, ("image", "tags"), [T.Resize(32)]
    if workload in ("imagenet", "parquet_images", "parquet_whole", "tar", "zip_images"):
        data = bw.open(root / "images.zip" if workload == "zip_images" else root, **options)
        output = ("jpg", "cls") if workload == "tar" else ("image", "label")
        return data, output, [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    moves = [T.RandomCrop(64, padding=4, padding_mode="reflect"), T.RandomHorizontalFlip()]
    steps = [*moves, T.TrivialAugmentWide(interpolation="bilinear"), *scaled, T.ChannelsFirst()]
    return bw.open(root / "imagenet_resized", split="train"), ("image", "label"), steps


def _epoch(data, output, steps, **options):
    options = {"num_workers": WORKERS, "shuffle": True, **options}
    with warnings.catch_warnings():
        # 48 MiB holds few blocks, and the loader says so.
        warnings.simplefilter("ignore", UserWarning)
        loader = bw.Loader(data, BATCH, transforms={output[0]: steps}, output=output, **options)
    return lambda: (len(x) for x, _ in loader)


def loader(root, workload, **options):
    return _epoch(*task(root, workload), **options)


def files(root, workload, pattern):
    """Inline, so that the rate is the inverse of the CPU time; and with too little memory to keep any rows."""
    loader = bw.Loader(bw.open(str(root / pattern)), BATCH, shuffle=True, output="data", num_workers=0, memory="1MiB")
    return lambda: map(len, loader)


def table(root, workload, stacked=False, **options):
    data = bw.open(root)
    stages = T.Stack([name for name in data.fields if name != "label"], "x") if stacked else None
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        loader = bw.Loader(data, TABLE_BATCH, shuffle=True, transforms=stages, num_workers=WORKERS, **options)
    return lambda: (len(batch["label"]) for batch in loader)


def cached(root, workload):
    data, output, steps = task(root, workload)
    return _epoch(data.cache(), output, steps)


def episodes(root, workload, cache=False):
    demos = bw.open(root / "data.h5", fields=NAMES)
    observed = range(1 - OBSERVED, 1)
    fields = dict(zip(NAMES, (observed, observed, range(ACTED)), strict=True))
    windows = (demos.cache() if cache else demos).windows(fields, pad="all")
    loader = bw.Loader(windows, BATCH, shuffle=True, output=NAMES, num_workers=WORKERS)
    return lambda: (len(batch[0]) for batch in loader)


def tokens(root, workload):
    windows = bw.open(root / "train.bin", dtype="uint16").episodes().windows({"data": range(CONTEXT + 1)})
    transforms = {"data": [T.Cast("int64")]}
    loader = bw.Loader(windows, BATCH, shuffle=True, transforms=transforms, output="data", num_workers=WORKERS)
    return lambda: map(len, loader)


def fast_jpeg(root, workload):
    return _epoch(*task(root, workload, jpeg="fast"))


def per_sample(root, workload):
    """The torch peer's own PIL pipeline, in worker processes."""
    data, output, _ = task(root, workload)
    return _epoch(data, output, [T.PerSample(pil_pipeline(workload), input="pil")], processes=True, to="torch")


def fuel_class(root, workload):
    from batchwell.compat.fuel import H5PYDataset

    data, rng = H5PYDataset(str(root / "data.h5"), which_sets=("train",)), np.random.default_rng(0)
    state = data.open()

    def epoch():
        for rows in np.array_split(rng.permutation(data.num_examples), data.num_examples // BATCH):
            yield len(data.get_data(state, rows.tolist())[0])

    return epoch


def deepcorr_class(root, workload):
    from batchwell.compat.deepcorr import Dataset

    config = root / "config.yml"
    config.write_text(json.dumps({"data": {"h5_path": str(root / "data.h5")}, "test": {"batch_size": BATCH}}))
    generator = Dataset(config, test_only=True, in_mem=False).test_generator
    return lambda: (len(x) for x, _ in generator.epoch())
