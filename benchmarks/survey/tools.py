"""Cases about what is done to a dataset before training: statistics, folds, caches, packing and the command line."""

import contextlib
import io

import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.model_selection import GroupKFold, train_test_split

import batchwell as bw
from batchwell import transforms as T
from batchwell.cli.commands import app
from benchmarks.survey.cases import case, smooth
from benchmarks.survey.images import class_folders, resized


def command(*arguments):
    """A run of the command line, without the start of Python."""

    def run():
        with contextlib.redirect_stdout(io.StringIO()):
            app(list(map(str, arguments)), standalone_mode=False)

    return run


@case
def mean_std(root, rng):
    values = rng.integers(0, 255, (20000, 32, 32, 3), "u1")
    data = bw.from_arrays({"x": values})

    def plain():
        return torch.std_mean(torch.from_numpy(values).permute(3, 0, 1, 2).reshape(3, -1).float(), 1)

    return lambda: data.mean_std("x"), plain


@case
def stratified_holdout(root, rng):
    labels = rng.integers(0, 100, 300_000)
    data, rows = bw.from_arrays({"label": labels}), np.arange(len(labels))
    return lambda: data.holdout(0.1, stratify="label"), lambda: train_test_split(rows, test_size=0.1, stratify=labels)


@case
def grouped_folds(root, rng):
    patients = rng.integers(0, 5000, 200_000)
    data = bw.from_arrays({"patient": patients})
    return lambda: data.kfold(5, group="patient"), lambda: list(GroupKFold(5).split(patients, groups=patients))


@case
def join_by_key(root, rng):
    names = np.array([f"scan_{row}" for row in range(100_000)], object)
    left = pd.DataFrame({"id": names, "age": rng.integers(0, 90, len(names))})
    right = pd.DataFrame({"id": rng.permutation(names), "score": rng.random(len(names))})
    ours, theirs = bw.open(left), bw.open(right)
    return lambda: ours.join(theirs, on="id"), lambda: left.merge(right, on="id", validate="many_to_one")


@case
def cache_resized_images(root, rng):
    paths = class_folders(root, rng, 200, (160, 120), "jpg")
    steps = {"image": [T.Resize((64, 64))]}
    return lambda: bw.open(root).cache(transforms=steps), lambda: np.stack([resized(path, 64) for path in paths])


@case
def write_arrays(root, rng):
    arrays = {"x": smooth(rng, 20000, 256), "y": np.arange(20000)}

    def plain():
        with h5py.File(root / "plain.h5", "w") as file:
            file.update(arrays)

    return lambda: bw.write(root / "ours.h5", bw.from_arrays(arrays), overwrite=True), plain


@case
def write_token_lists(root, rng):
    lists = [rng.integers(0, 50000, rng.integers(20, 400), dtype="i4") for _ in range(10000)]

    def plain():
        with h5py.File(root / "plain.h5", "w") as file:
            file.create_dataset("x", data=np.array(lists, object), dtype=h5py.vlen_dtype("i4"))

    return lambda: bw.write(root / "ours.h5", bw.from_arrays({"x": lists}), overwrite=True), plain


@case
def command_pack(root, rng):
    class_folders(root / "images", rng, 1000, (32, 32), "jpg")

    def plain():
        paths = sorted(root.glob("images/*/*.jpg"))
        files = np.array([np.fromfile(path, "u1") for path in paths], object)
        with h5py.File(root / "plain.h5", "w") as file:
            file.create_dataset("image", data=files, dtype=h5py.vlen_dtype("u1"))
            file["label"], file["path"] = [path.parent.name == "b" for path in paths], list(map(str, paths))

    return command("pack", root / "images", root / "ours.h5", "--overwrite"), plain


@case
def command_check_images(root, rng):
    class_folders(root, rng, 400, (128, 96), "jpg")
    return command("check", root), lambda: [Image.open(path).load() for path in root.glob("*/*.jpg")]


@case
def command_check_table(root, rng):
    table = pd.DataFrame(smooth(rng, 100_000, 20)).add_prefix("x").assign(label=rng.integers(0, 10, 100_000))
    table.to_parquet(root / "t.parquet")

    def plain():
        read = pd.read_parquet(root / "t.parquet", use_threads=False)
        return read.isna().sum(), np.isinf(read).sum(), read["label"].value_counts()

    return command("check", root / "t.parquet"), plain
