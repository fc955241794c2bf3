"""Reads WebDataset tars, in which the neighbouring members that share a key form a sample."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from batchwell.dataset.doubts import Doubt
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request
from batchwell.formats.layout.names import is_image_name
from batchwell.formats.layout.shards import only_files, source_of_splits, splits_in_folder, splits_of_given
from batchwell.formats.layout.signatures import foreign
from batchwell.formats.webdataset.members import Options, table_of
from batchwell.formats.webdataset.samples import INTEGER_EXTENSIONS, holds_samples, key_and_field
from batchwell.io.fetching import concurrently
from batchwell.io.paths import file_at
from batchwell.io.tar_index import FOLDER, REGULAR, is_tar, tar_members
from batchwell.io.urls import as_path, is_url

_SHARD_NAME = re.compile(r"(.*[-_.])?[0-9]{3,}\.tar")


def _is_shard(path: str) -> bool:
    file = file_at(path)
    if not is_tar(file):
        return False
    members = tar_members(file)
    # A tar that was made of a folder has an entry for it, which the writers of shards leave out.
    is_numbered = _SHARD_NAME.fullmatch(os.path.basename(path)) and FOLDER not in members.kinds
    return bool(is_numbered) or holds_samples(members)


def recognises(location: Location) -> bool:
    """Tell whether this is a tar of samples, rather than of a folder, or is a folder of such tars."""
    path = str(location.path)
    if location.is_file() and _is_shard(path):
        return True
    names = only_files(path, (".tar",)) if location.is_folder() else []
    return bool(names) and _is_shard(os.path.join(path, names[0]))


def _folder_doubts(path: str) -> list[Doubt]:
    """Return a doubt if a tar may be class folders, with a file of notes beside each image."""
    members = tar_members(file_at(path))
    names = [name for name, kind in zip(members.names, members.kinds.tolist(), strict=True) if kind == REGULAR]
    folders = {name.rpartition("/")[0] for name in names if is_image_name(name)}
    fields = {found[1] for found in map(key_and_field, names) if found}
    if FOLDER not in members.kinds or len(folders) < 2 or not fields.isdisjoint(INTEGER_EXTENSIONS):
        return []
    cause = f"the members are read as samples by their keys, but the {len(folders):,} folders may be classes."
    return [
        Doubt(cause, [({"format": "tar"}, "a field for each extension"), ({"format": "folder"}, "labelled images")])
    ]


def _describe(name: str, splits: dict[str, list[str]], request: Request[Options]) -> Source:
    every = [path for paths in splits.values() for path in paths]
    for path, is_plain in zip(
        every, concurrently(lambda path: is_tar(file_at(path)), every, is_url(name)), strict=True
    ):
        if not is_plain:
            cause = foreign(as_path(path)) or "this is not a tar, or is cut short. Fetch it again."
            raise DataError(f"{path}: {cause}")
    return source_of_splits(name, "tar", splits, lambda paths: table_of(list(map(file_at, paths)), request))


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the samples of one tar, or of all those in a folder."""
    if location.path is None:
        raise TypeError(f"format='tar' takes a path, not a {type(location.value).__name__}.")
    path = str(location.path)
    names = only_files(path, (".tar",)) if location.is_folder() else []
    if names:
        splits, doubts = splits_in_folder(path, names)
        return replace(_describe(path, splits, request), doubts=doubts)
    if not location.is_file():
        raise DataError(f"{path}: the folder holds no tars, or holds images or arrays too. Pass a glob of the tars.")
    return replace(_describe(path, splits_of_given([path]), request), doubts=_folder_doubts(path))


def describe_together(locations: Sequence[Location], request: Request[Options]) -> Source:
    """Return the samples of some tars, in the order given."""
    paths = [str(location.path) for location in locations]
    return _describe(f"{paths[0]} and {len(paths) - 1:,} more", splits_of_given(paths), request)
