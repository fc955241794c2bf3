"""Finds the files of a folder that each hold many rows, tells their splits by name, and sees that none is missing."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing
from batchwell.formats.layout.names import in_split_order, is_left_by_tools, is_media_name, natural_key, split_words
from batchwell.formats.layout.signatures import refuse_versioned_table
from batchwell.formats.layout.words import HUB_SPLITS
from batchwell.io.paths import listed_once, scan, shared_folder
from batchwell.io.store import Unlisted

T = TypeVar("T")

PARQUET_SUFFIXES, ARROW_SUFFIXES = (".parquet", ".parq", ".pq"), (".arrow", ".arrows", ".feather", ".ipc")
_ARRAY_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".mat", ".nc", ".nc4", ".npy", ".npz")
_STORE_SUFFIXES = (".zarr", ".zarr.zip")
_SUFFIXES = (*_ARRAY_SUFFIXES, *PARQUET_SUFFIXES, *ARROW_SUFFIXES, ".tar")

NUMBERED_SHARD = re.compile(r"(.+?)-[0-9]{5}-of-[0-9]{5}.*\..*")
_COUNTED = re.compile(r"(?P<start>.*?)(?<![0-9])(?P<number>[0-9]{1,9})[-_]of[-_](?P<total>[0-9]{1,9})(?![0-9])[^/]*")
_FOLD = re.compile(r"(?<![a-z])(k?fold|cv)[-_ ]?[0-9]+", re.IGNORECASE)
_NUMBERING = re.compile(r"[-_. ]*[0-9]+(-of-[0-9]+.*)?$")
# Files that fit no split form splits under their own names, or one called "other" if they have more names than this.
_MOST_OTHER_SPLITS = 8


class FolderFiles(NamedTuple):
    """The paths from a folder of what it holds at any depth, in natural order."""

    data: list[str]  # files of arrays, tables of columns and tars
    others: list[str]


def is_array_file(name: str) -> bool:
    """Tell whether `name` is that of an HDF5 or NumPy file, or of a Zarr store."""
    return name.endswith(_STORE_SUFFIXES) or name.lower().endswith(_ARRAY_SUFFIXES)


def folder_files(folder: str, *, despite_images: bool = False) -> FolderFiles:
    """List a folder of data files. One that holds any image has none, which is found quickly."""
    return listed_once((folder_files, folder, despite_images), lambda: _walk(folder, despite_images))


def data_files(folder: str, *, despite_images: bool = False) -> list[str]:
    """Return the `data` of `folder_files`."""
    return folder_files(folder, despite_images=despite_images).data


def _walk(folder: str, despite_images: bool) -> FolderFiles:
    data, others, seen = [], [], set()
    waiting = [""]
    while waiting:
        prefix = waiting.pop()
        path = os.path.join(folder, prefix)
        if (real := os.path.realpath(path)) in seen:
            continue
        seen.add(real)
        for name, is_folder in scan(path):
            refuse_versioned_table(path, name)
            # Spark and pyarrow keep what is not data, such as a failed task's files, under names that start so.
            is_private = name[0] == "_" and (is_folder or name.endswith(PARQUET_SUFFIXES))
            if is_private or is_left_by_tools(name):
                continue
            if name.endswith(_STORE_SUFFIXES) or (not is_folder and name.lower().endswith(_SUFFIXES)):
                data.append(prefix + name)
            elif is_folder:
                waiting.append(f"{prefix}{name}/")
            elif is_media_name(name) and not despite_images:
                return FolderFiles([], [])
            else:
                others.append(prefix + name)
    return FolderFiles(sorted(data, key=natural_key), sorted(others, key=natural_key))


def only_files(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    """Return a folder's data files that have these suffixes."""
    try:
        return [name for name in data_files(folder) if name.lower().endswith(suffixes)]
    except (PermissionError, Unlisted):
        return []


def named_split(text: str) -> str | None:
    """Return the one split that a word of `text` stands for, under Hugging Face's name for it."""
    splits = {HUB_SPLITS.get(word, word) for word in split_words(text)}
    return splits.pop() if len(splits) == 1 else None


def _words_by_level(name: str) -> tuple[set[str], set[str]]:
    """Return the split words of a file's folders, and of its own name. Of `key=value` folders only `split=` counts."""
    *folders, base = name.split("/")
    plain = [folder for folder in folders if "=" not in folder or folder.lower().startswith("split=")]
    return split_words("/".join(plain)), split_words(base)


def split_of_each(names: Sequence[str], *, by_hub_names: bool) -> list[str] | None:
    """Return the split of each of the paths `names`, or None if no name has one.

    A word in a folder's name counts before one in the file's, but only Hugging Face takes `train/val.x` for
    training data. A word that every file has, as in `eval-train` and `eval-val`, says nothing where another tells them
    apart. Files beside the splits are splits under their own names, so that none is left out or trained on by mistake.
    """
    if not (by_hub_names or split_words("/".join(names))):
        return None
    levels = list(map(_words_by_level, names))
    shared = set.intersection(*(in_folders | in_name for in_folders, in_name in levels))
    splits: list[str | None] = []
    for name, (in_folders, in_name) in zip(names, levels, strict=True):
        if not by_hub_names and in_name - shared and all(HUB_SPLITS.get(word) == "train" for word in in_folders):
            in_folders = set()
        words = (in_folders - shared) or (in_name - shared) or in_folders or in_name
        if by_hub_names:
            words = {HUB_SPLITS.get(word, word) for word in words}
        folder, base = os.path.split(name)
        if by_hub_names and folder == "data" and (shard := NUMBERED_SHARD.fullmatch(base)):
            splits.append(shard[1])
        else:
            splits.append(min(words) if len(words) == 1 else None)
    if not any(splits):
        return None
    folds = {match[0]: name for name in names if (match := _FOLD.search(name))}
    if len(folds) > 1 and len(set(splits)) > 1:
        raise DataError(
            f"{listing(folds.values(), 2)} are of different folds, and together would put the rows of validation in "
            "training too. Open the folder or a glob of one fold."
        )
    start = len(shared_folder(names))
    heads = (re.split("[/.]", name[start:])[0] for name in names)
    fallbacks = [_NUMBERING.sub("", head) or "other" for head in heads]
    if len({name for name, split in zip(fallbacks, splits, strict=True) if not split}) > _MOST_OTHER_SPLITS:
        fallbacks = ["other"] * len(names)
    return [split or name for split, name in zip(splits, fallbacks, strict=True)]


def folder_of_given(paths: Sequence[str]) -> str:
    """Return the folder of the data set that some files belong to, which lies above a `data` that holds them all."""
    top = os.path.dirname(shared_folder(paths))
    return os.path.dirname(top) if os.path.basename(top) == "data" else top


def names_of_given(paths: Sequence[str]) -> list[str]:
    """Return the paths from `folder_of_given`, in which alone splits are looked for."""
    start = len(folder_of_given(paths))
    return [path[start:].replace(os.sep, "/").lstrip("/") for path in paths]


def _by_split(names: Sequence[str], paths: Sequence[str]) -> dict[str, list[str]]:
    splits = split_of_each(names, by_hub_names=True) or ["train"] * len(names)
    files: dict[str, list[str]] = {split: [] for split in in_split_order(set(splits))}
    for split, path in zip(splits, paths, strict=True):
        files[split].append(path)
    return files


def splits_of_given(paths: Sequence[str]) -> dict[str, list[str]]:
    """Return each split's files among those that the user named. If no name has a split, all are for training."""
    return _by_split(names_of_given(paths), paths)


def splits_in_folder(folder: str, names: Sequence[str]) -> dict[str, list[str]]:
    """Return the paths of each split's files among `names`. If no name has a split, all are for training."""
    return _by_split(names, [os.path.join(folder, name) for name in names])


def source_of_splits(name: str, format_name: str, files: Mapping[str, T], table_of: Callable[[T], Table]) -> Source:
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


def _counted_shards(paths: Sequence[str]) -> dict[str, dict[int, set[int]]]:
    """Group names such as `train-00002-of-00008` by their start and their total, with the numbers that are there."""
    sets: dict[str, dict[int, set[int]]] = {}
    for shard in filter(None, (_COUNTED.fullmatch(path) for path in paths if "of" in os.path.basename(path))):
        sets.setdefault(shard["start"], {}).setdefault(int(shard["total"]), set()).add(int(shard["number"]))
    return sets


def mixed_generations(paths: Sequence[str]) -> str | None:
    """Say so if the files are the shards of two exports of the same rows."""
    for start, totals in _counted_shards(paths).items():
        if len(totals) > 1:
            endings = listing(f"-of-{total:05}" for total in sorted(totals))
            return (
                f"the shards {os.path.basename(start)}* end in {endings}, so they are of several exports, and rows "
                "would come twice. Remove the older ones, or open a glob that matches one ending."
            )
    return None


def absent_shards(paths: Sequence[str]) -> str | None:
    """Count the shards that the names of `paths` speak of, but that are not in their folder either."""
    for start, totals in _counted_shards(paths).items():
        total, numbers = max(totals.items())
        if len(numbers) < total:
            # A glob may leave shards out on purpose.
            folder = os.path.dirname(start)
            with contextlib.suppress(OSError, Unlisted):
                beside = _counted_shards([os.path.join(folder, name) for name, _ in scan(folder)])
                numbers = numbers | beside.get(start, {}).get(total, set())
        if len(numbers) < total:
            lowest = 1 if total in numbers else 0
            first = next(number for number in itertools.count(lowest) if number not in numbers)
            count, name = total - len(numbers), os.path.basename(start)
            return f"{count:,} of the {total:,} shards {name}* are absent, such as number {first}."
    return None
