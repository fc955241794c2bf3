"""Reads WebDataset tars, in which the neighbouring members that share a key form a sample.

It imports `columns` and `layout`, and no other format.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import replace

from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, first_and_count
from batchwell.formats.api import Location, Request, paths_of
from batchwell.formats.layout.shards import only_files, source_of_splits, splits_in_folder, splits_of_given
from batchwell.formats.layout.signatures import foreign
from batchwell.formats.webdataset.members import Options, table_of
from batchwell.formats.webdataset.recognition import is_shard
from batchwell.formats.webdataset.samples import Samples, media_alternatives
from batchwell.io.fetching import concurrently
from batchwell.io.paths import file_at, outer_store
from batchwell.io.tar_index import is_tar
from batchwell.io.urls import as_path


def recognises(location: Location) -> bool:
    """Tell whether this is a tar of samples, rather than of a folder, or is a folder of such tars."""
    path = str(location.path)
    if location.is_file() and is_shard(path):
        return True
    names = only_files(path, (".tar",)) if location.is_folder() else []
    return bool(names) and is_shard(os.path.join(path, names[0]))


def _check_is_tar(path: str) -> None:
    if not is_tar(file_at(path)):
        cause = foreign(as_path(path)) or "this is not a tar, or is cut short. Fetch it again."
        raise DataError(f"{path}: {cause}")


def _describe(name: str, splits: dict[str, list[str]], request: Request[Options]) -> Source:
    every_path = [path for paths in splits.values() for path in paths]
    list(concurrently(_check_is_tar, every_path, outer_store(name).files_at_once))

    @functools.cache
    def samples_in(*paths: str) -> Samples:
        return Samples(list(map(file_at, paths)))

    # Fields are named from all the splits. One that is at fault raises again when its table is made.
    readable, dropped = [], []
    for paths in splits.values():
        with contextlib.suppress(DataError):
            readable.append(samples_in(*paths))
    aliases = media_alternatives(readable)

    def table_in(paths: list[str]) -> Table:
        samples = samples_in(*paths)
        table = table_of(samples, aliases, request)
        if len(table) < len(samples):
            where = first_and_count(os.path.basename(paths[0]), len(paths))
            dropped.append(
                f"missing='drop' left out {len(samples) - len(table):,} of the {len(samples):,} samples in {where}."
            )
        return table

    source = source_of_splits(name, "tar", splits, table_in)
    return replace(source, skipped=[member for samples in readable for member in samples.skipped], dropped=dropped)


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the samples of one tar, or of all those in a folder."""
    path = str(location.required_path())
    if location.is_folder() and (names := only_files(path, (".tar",))):
        return _describe(path, splits_in_folder(path, names), request)
    if not location.is_file():
        raise DataError(f"{path}: the folder holds no tars, or holds images or arrays too. Pass a glob of the tars.")
    return _describe(path, splits_of_given([path]), request)


def describe_together(locations: Sequence[Location], request: Request[Options]) -> Source:
    """Return the samples of some tars, in the order given."""
    paths = paths_of(locations)
    return _describe(first_and_count(paths[0], len(paths)), splits_of_given(paths), request)
