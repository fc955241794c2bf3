"""Finds the files of a folder that each hold many rows, and tells their splits by name, as Hugging Face does."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence

from batchwell.dataset.doubts import Doubt
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing
from batchwell.formats.layout.names import in_split_order, is_image_name, is_left_by_tools, natural_key
from batchwell.io.paths import listed_once, scan
from batchwell.io.store import Unlisted

PARQUET_SUFFIXES, ARROW_SUFFIXES = (".parquet", ".parq", ".pq"), (".arrow", ".arrows", ".feather", ".ipc")
_ARRAY_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".mat", ".nc", ".nc4", ".npy", ".npz")
_STORE_SUFFIXES = (".zarr", ".zarr.zip")
_SUFFIXES = (*_ARRAY_SUFFIXES, *PARQUET_SUFFIXES, *ARROW_SUFFIXES, ".tar")

NUMBERED_SHARD = re.compile(r"(.+?)-[0-9]{5}-of-[0-9]{5}.*\..*")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def is_array_file(name: str) -> bool:
    """Tell whether `name` is that of an HDF5 or NumPy file, or of a Zarr store."""
    return name.endswith(_STORE_SUFFIXES) or name.lower().endswith(_ARRAY_SUFFIXES)


def data_files(folder: str, *, despite_images: bool = False) -> list[str]:
    """Return the paths from `folder` of its files of arrays, its tables of columns and its tars, in natural order.

    A folder that holds any image has none, which is found quickly.
    """
    return listed_once((data_files, folder, despite_images), lambda: _walk(folder, despite_images))


def _walk(folder: str, despite_images: bool) -> list[str]:
    found, seen = [], set()
    waiting = [""]
    while waiting:
        prefix = waiting.pop()
        if (real := os.path.realpath(os.path.join(folder, prefix))) in seen:
            continue
        seen.add(real)
        for name, is_folder in scan(os.path.join(folder, prefix)):
            if is_left_by_tools(name):
                continue
            if name.endswith(_STORE_SUFFIXES) or (not is_folder and name.lower().endswith(_SUFFIXES)):
                found.append(prefix + name)
            elif is_folder:
                waiting.append(f"{prefix}{name}/")
            elif is_image_name(name) and not despite_images:
                return []
    return sorted(found, key=natural_key)


def only_files(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    """Return a folder's files with these suffixes, unless it holds images or arrays, which are then its data."""
    try:
        names = data_files(folder)
    except (PermissionError, Unlisted):
        return []
    return [] if any(map(is_array_file, names)) else [name for name in names if name.lower().endswith(suffixes)]


def named_split(text: str) -> str | None:
    """Return the one split that a word of `text` stands for, if there is one."""
    words = re.split("[-._ 0-9/=]+", text)
    found = [split for split, own in _SPLIT_WORDS.items() if any(word in own for word in words)]
    return found[0] if len(found) == 1 else None


def _by_shard_name(name: str) -> str | None:
    folder, base = os.path.split(name)
    found = NUMBERED_SHARD.fullmatch(base) if folder == "data" else None
    return found[1] if found else None


def find_shard_splits(names: Sequence[str]) -> dict[str | None, list[int]]:
    """Return the places in `names` of each split's files, and under None those of the files that fit no split.

    The first rule that fits any file counts: `data/SPLIT-00000-of-00008`, a word in a folder's name, and a word in a
    file's name. Otherwise all are for training.
    """
    rules: list[Callable[[str], str | None]] = [
        _by_shard_name,
        lambda name: named_split(os.path.dirname(name)),
        lambda name: named_split(os.path.basename(name)),
    ]
    labels = next(filter(any, (list(map(rule, names)) for rule in rules)), ["train"] * len(names))
    found: dict[str | None, list[int]] = {split: [] for split in in_split_order(set(filter(None, labels)))}
    for place, label in enumerate(labels):
        found.setdefault(label, []).append(place)
    return found


def folder_of_given(paths: Sequence[str]) -> str:
    """Return the folder of the data set that some files belong to, which lies above a `data` that holds them all."""
    top = os.path.dirname(os.path.commonprefix([os.path.join(os.path.dirname(path), "") for path in paths]))  # noqa: RUF071 (it is cut at a slash)
    return os.path.dirname(top) if os.path.basename(top) == "data" else top


def splits_of_given(paths: Sequence[str]) -> dict[str, list[str]]:
    """Return the splits of files that the user named. All are read: unless each name has a split, they are one."""
    top = folder_of_given(paths)
    found = find_shard_splits([os.path.relpath(path, top).replace(os.sep, "/") for path in paths])
    if None in found:
        return {"train": list(paths)}
    return {str(split): [paths[place] for place in places] for split, places in found.items()}


def splits_in_folder(folder: str, names: Sequence[str]) -> tuple[dict[str, list[str]], list[Doubt]]:
    """Return the paths of each split's files among `names`, and a doubt if some files fit no split."""
    found = find_shard_splits(names)
    paths = {split: [os.path.join(folder, names[place]) for place in places] for split, places in found.items()}
    splits = {split: own for split, own in paths.items() if split is not None}
    if None not in paths:
        return splits, []
    kept = [path for own in splits.values() for path in own]
    doubt = Doubt(
        f"{listing((names[place] for place in found[None]), 3)} fit none of the splits {listing(splits)}, and are "
        "left out.",
        [({"source": kept, "sort": True}, "the splits, as now"), ({"source": paths[None]}, "only the others")],
        left_out=True,
    )
    return splits, [doubt]


def source_of_splits(
    name: str, format_name: str, files: dict[str, list[str]], table_of: Callable[[list[str]], Table]
) -> Source:
    """Return the source whose splits have these files. A split that is at fault does not keep the others shut."""
    splits: dict[str, Table] = {}
    errors: list[DataError] = []
    for split, paths in files.items():
        try:
            splits[split] = table_of(paths)
        except DataError as error:
            splits[split] = Table({}, problem=str(error))
            errors.append(error)
    if len(errors) == len(files):
        raise errors[0]
    return Source(name, format_name, splits=splits)
