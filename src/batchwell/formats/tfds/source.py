"""Describes a TFDS version folder as splits of columns."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from batchwell._native.arrays import Bytes
from batchwell.dataset.column import Column
from batchwell.dataset.field import TEXT
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, unknown
from batchwell.formats.shared.format import Request
from batchwell.formats.shared.images import images_if_encoded
from batchwell.formats.tfds.columns import FeatureColumn, SplitRecords
from batchwell.formats.tfds.features import STRING, Leaf, read_features
from batchwell.formats.tfds.folders import INFO, read_json, version_folder
from batchwell.formats.tfds.images import image_feature
from batchwell.formats.tfds.info import find_file_format, open_shards, read_splits
from batchwell.formats.tfds.items import Items, keys_of
from batchwell.formats.tfds.records.examples import Keys
from batchwell.formats.tfds.records.shards import Shards
from batchwell.formats.tfds.records.tfrecord import TFRecordShards
from batchwell.io.context import ReadContext

# How many records show whether a string tensor holds text.
_PROBED_RECORDS = 16


def _wanted(folder: Path, leaves: list[Leaf], request: Request) -> list[Leaf]:
    names = [leaf.name for leaf in leaves]
    for name in request.fields or ():
        if name not in names:
            raise ValueError(f"{folder}: {unknown('field', name, names)}")
    wanted = [leaf for leaf in leaves if request.wants(leaf.name)]
    refused = [f"the feature {leaf.name!r} is {leaf.unsupported}" for leaf in wanted if leaf.unsupported]
    if refused:
        rest = [leaf.name for leaf in wanted if not leaf.unsupported]
        rest = rest or [leaf.name for leaf in leaves if not leaf.unsupported]
        remedy = f"Open the others with fields={rest!r}." if rest else "That leaves nothing to choose with fields=."
        raise DataError(f"{folder}: {', and '.join(refused)}, which is not supported. {remedy}")
    return wanted


def _first_strings(records: SplitRecords, leaf: Leaf) -> Iterator[Bytes]:
    for row in range(min(len(records.shards), _PROBED_RECORDS)):
        # Opening does not depend on the records being sound. Reading them raises again.
        with contextlib.suppress(DataError):
            context = ReadContext()
            yield from Items(leaf, records.read(np.array([row], np.int64), context), context).strings().values


def _is_text(data: Bytes) -> bool:
    try:
        return "\0" not in str(data.data, "utf-8")
    except UnicodeDecodeError:
        return False


def _columns(leaf: Leaf, splits: Mapping[str, SplitRecords], request: Request) -> dict[str, Column]:
    """The leaf's column in each split."""
    is_image = leaf.encoding == "image"
    if leaf.dtype == STRING:
        # The metadata does not say what a string tensor holds. One split's records decide for all.
        probed = max(splits.values(), key=lambda records: len(records.shards))
        single = not leaf.lengths and not leaf.shape
        stored = FeatureColumn(probed, leaf)
        is_image = single and (
            leaf.name in request.kinds or images_if_encoded(stored, request, leaf.name) is not stored
        )
        if not is_image and all(map(_is_text, _first_strings(probed, leaf))):
            leaf = dataclasses.replace(leaf, dtype=TEXT)
    return {
        name: image_feature(records, leaf, request) if is_image else FeatureColumn(records, leaf)
        for name, records in splits.items()
    }


def describe_folder(path: Path, request: Request) -> Source:
    folder = version_folder(path)
    info = read_json(folder / INFO)
    splits = read_splits(folder, info)
    leaves = _wanted(folder, read_features(folder, info), request)
    file_format = find_file_format(folder, info, splits)
    keys = Keys(key for leaf in leaves for key in keys_of(leaf))
    records, problems = {}, {}
    for split in splits:
        try:
            shards: Shards = open_shards(folder, split, file_format)
        except DataError as error:
            shards, problems[split.name] = TFRecordShards([], []), str(error)
        record_bytes = max(split.size, shards.stored_bytes) // max(1, len(shards))
        records[split.name] = SplitRecords(shards, keys, max(1, record_bytes))
    columns = {leaf.name: _columns(leaf, records, request) for leaf in leaves}
    tables = {
        name: Table(
            {field: by_split[name] for field, by_split in columns.items()},
            shards=split.shards.lengths,
            problem=problems.get(name),
        )
        for name, split in records.items()
    }
    return Source(str(folder), "tfds", splits=tables)
