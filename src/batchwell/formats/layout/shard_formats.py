"""Finds the files of the formats that are known by their first bytes, and whose files are all shards of rows."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, first_and_count
from batchwell.formats.api import Location, Request, paths_of
from batchwell.formats.layout.names import distinguishing_letters
from batchwell.formats.layout.shards import (
    folder_files,
    names_of_given,
    source_of_splits,
    split_of_each,
    splits_in_folder,
)
from batchwell.formats.layout.words import NOTE_FILE, TEXT_FILE
from batchwell.io.fetching import concurrently
from batchwell.io.paths import folder_in_store, listed_once
from batchwell.io.store import Unlisted

# Every folder is asked about, so recognising looks into only a few files of this many types.
_GLANCED_TYPES = 8
# TensorBoard's logs are TFRecords.
_LOG_MARK = ".tfevents."

# A function of each split's paths, which returns the function that gives the table of a split.
Opener = Callable[[Mapping[str, list[str]]], Callable[[str], Table]]


def holds_files(location: Location) -> bool:
    """Tell whether this is a folder, or is named as an archive. To look into a file may take a request."""
    return not location.is_file() or str(location.path).lower().endswith((".zip", ".tar"))


def unclaimed_files(folder: str) -> list[str]:
    """Return the names of a folder's files at any depth, or none if it holds images, arrays, Parquet or tars."""
    try:
        data, others = folder_files(folder)
    except (PermissionError, Unlisted):
        return []
    return others if all(NOTE_FILE.fullmatch(os.path.basename(name)) for name in data) else []


def source_of_shards(sources: Sequence[str], shards: Sequence[str], format_name: str, opener: Opener) -> Source:
    """Return the source of the `shards` that the paths `sources` stand for, in the splits that their names speak of."""
    name = first_and_count(sources[0], len(sources))
    if not shards:
        raise DataError(f"{name}: there is no file of the format {format_name!r} here. Check the path.")
    inside = os.path.join(sources[0], "")
    is_folder = all(path.startswith(inside) for path in shards)
    names = [path.removeprefix(inside) for path in shards] if is_folder else names_of_given(shards)
    # A folder's own name may still say which split it is, among the others of a glob.
    if not split_of_each(names, by_hub_names=True):
        return Source(name, format_name, opener({"": list(shards)})(""))
    path_of = dict(zip(names, shards, strict=True))
    splits = {split: [path_of[name] for name in members] for split, members in splits_in_folder("", names).items()}
    return source_of_splits(name, format_name, {split: split for split in splits}, opener(splits))


def _glanced(names: Sequence[str]) -> list[str]:
    """Return the first, middle and last names of each type of file."""
    types: dict[str, list[str]] = {}
    for name in names:
        types.setdefault(re.sub("[0-9]", "", os.path.splitext(name)[1]), []).append(name)
    commonest = sorted(types.values(), key=len, reverse=True)[:_GLANCED_TYPES]
    return [name for alike in commonest for name in dict.fromkeys([alike[0], alike[len(alike) // 2], alike[-1]])]


def _candidates(names: Sequence[str]) -> list[str]:
    return [name for name in names if not TEXT_FILE.fullmatch(name) and _LOG_MARK not in name]


def _without_numbering(name: str) -> str:
    return distinguishing_letters(os.path.basename(name))


class ShardFormat(ABC):
    """A format whose files may have any names, and are opened by one, by glob, by list or by folder."""

    name: str
    # In a folder of shards, a file with one of these is meant to be one too.
    suffixes: tuple[str, ...] = ()

    @abstractmethod
    def is_shard(self, path: str) -> bool:
        """Tell whether a file is of this format, or is surely meant to be."""

    @abstractmethod
    def open_splits(self, splits: Mapping[str, list[str]], request: Request[Any]) -> Callable[[str], Table]:
        """Return what gives the table of each split, or raises DataError for one whose files are at fault."""

    def recognises(self, location: Location) -> bool:
        """Tell whether this is a shard, or a folder with some."""
        path = str(location.path)
        if not location.is_folder():
            return location.is_file() and self.is_shard(path)
        names = listed_once((_glanced, path), lambda: _glanced(_candidates(unclaimed_files(path))))
        return any(self.is_shard(os.path.join(path, name)) for name in names)

    def _shards_in(self, folder: str) -> tuple[list[str], list[str]]:
        """Return the paths of a folder's shards, and the names of its other files."""
        data, others = folder_files(folder, despite_images=True)
        names = _candidates(others)
        at_once = folder_in_store(folder)[0].files_at_once
        are_shards = concurrently(self.is_shard, [os.path.join(folder, name) for name in names], at_once)
        # A file that is named like a shard is one, even if its start is damaged.
        kinds = {_without_numbering(name) for name, is_shard in zip(names, are_shards, strict=True) if is_shard}
        chosen = [name for name in names if _without_numbering(name) in kinds or name.endswith(self.suffixes)]
        return [os.path.join(folder, name) for name in chosen], sorted({*data, *others}.difference(chosen))

    def describe(self, location: Location, request: Request[Any]) -> Source:
        """Return the rows of one shard, or of all those in a folder."""
        return self.describe_together([location], request)

    def describe_together(self, locations: Sequence[Location], request: Request[Any]) -> Source:
        """Return the rows of some shards, in the order given."""
        sources = paths_of(locations)
        shards = list[str]()
        skipped = list[str]()
        for location, path in zip(locations, sources, strict=True):
            inside, others = self._shards_in(path) if holds_files(location) else ([path], [])
            shards += inside
            skipped += others
        source = source_of_shards(sources, shards, self.name, lambda splits: self.open_splits(splits, request))
        return replace(source, skipped=skipped)
