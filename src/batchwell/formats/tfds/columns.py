"""Describes a version folder as splits, with a column for each feature. One read of the records serves them all."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.field import TEXT, TIMED_KINDS, Field, sample_bytes
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, unknown
from batchwell.formats.api import MediaOptions, Request
from batchwell.formats.columns.images import image_column
from batchwell.formats.columns.media import media_column, media_if_encoded
from batchwell.formats.columns.records import RESTORE, RecordColumn, Shards, intact_first_rows
from batchwell.formats.tfds.array_record import ArrayRecordShards
from batchwell.formats.tfds.examples import Examples, FeatureKeys, FeatureReader, FlatLists, place_of
from batchwell.formats.tfds.features import STRING, Leaf, read_features
from batchwell.formats.tfds.metadata import (
    INFO,
    SplitInfo,
    find_file_format,
    read_json,
    read_splits,
    version_folder,
)
from batchwell.formats.tfds.shards import FRAMING, TFRecordShards
from batchwell.io.context import ReadContext
from batchwell.io.paths import file_at, is_file

_GUESSED_LIST_BYTES = 1024
# This many records show whether a string tensor holds text.
_PROBED_RECORDS = 16
# A TFRecord split up to this size is indexed when it is opened, which finds any wrong length at once.
_MOST_INDEXED_AT_OPEN = 32 << 20
_UINT8 = np.dtype(np.uint8)


@dataclasses.dataclass(frozen=True)
class SplitRecords:
    """The records of a split, which all its columns share. `record_bytes` is about how large one is."""

    shards: Shards
    keys: FeatureKeys
    record_bytes: int

    def read(self, rows: Rows, context: ReadContext) -> Examples:
        """Return the records at `rows`, which are read once for a batch."""
        shards, keys = self.shards, self.keys
        return context.once(
            self, rows, lambda: Examples(shards.read(rows, context), keys, lambda place: shards.locate(rows[place]))
        )


def _field(leaf: Leaf) -> Field:
    if leaf.encoding == "image":
        return Field(_UINT8, (*leaf.lengths, None))
    if leaf.dtype == STRING:
        return Field(_UINT8, (*leaf.lengths, *leaf.shape, None))
    return Field(leaf.dtype, leaf.lengths + leaf.shape, classes=leaf.classes)


class _FeatureColumn(RecordColumn):
    """A leaf as it is stored, so images are the bytes of their files."""

    def __init__(self, records: SplitRecords, leaf: Leaf) -> None:
        super().__init__(records.shards, _field(leaf), leaf.name, records.record_bytes)
        self._records, self._leaf = records, leaf

    def _reader(self, rows: Rows, context: ReadContext) -> FeatureReader:
        return FeatureReader(self._leaf, self._records.read(rows, context), context)

    def read_part(self, rows: Rows, context: ReadContext) -> Values:
        return self._reader(rows, context).read()

    def row_bytes(self) -> int:
        size, record_bytes = sample_bytes(self.field), self._records.record_bytes
        if size is not None:
            return size
        is_list = self._leaf.dtype == TEXT or (self._leaf.encoding == "none" and self._leaf.dtype != STRING)
        return min(record_bytes, _GUESSED_LIST_BYTES) if is_list else record_bytes

    def cache_key(self) -> str:
        return f"{super().cache_key()} {digest(repr(self._leaf))}"

    def files_read(self) -> Iterable[str]:
        yield from self.paths()
        for folder in {Path(path).parent for path in self.paths()}:
            yield from map(str, [*folder.glob("*.json"), *folder.glob("*.labels.txt")])

    def locate(self, row: int) -> str:
        return f"{self.shards.locate(row)}, feature {self._leaf.name!r}"


class _FileViews(_FeatureColumn):
    """An image file in each row, as a view of the batch's records, since a decoder only reads it."""

    def read_part(self, rows: Rows, context: ReadContext) -> Values:
        return self._reader(rows, context).strings().values


class _BatchFiles(MemoryColumn):
    """The image files of one batch, a row for each."""

    def __init__(self, files: Values, locate: Callable[[int], str]) -> None:
        super().__init__(files, Field(_UINT8, (None,)))
        self._locate = locate

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return [self.values[row] for row in rows.tolist()]

    def locate(self, row: int) -> str:
        return self._locate(row)


class _DecodedImages(_FeatureColumn):
    """Sequences of images, or float32 images, each of which is stored as the RGBA image of its bytes."""

    def __init__(self, records: SplitRecords, leaf: Leaf, request: Request[MediaOptions]) -> None:
        super().__init__(records, leaf)
        self._stored = Field(leaf.dtype, leaf.shape)
        self._request = request
        self._has_floats = leaf.dtype.kind == "f"
        if self._has_floats:
            self._stored = Field(_UINT8, (*leaf.shape[:2], 4))
            self._request = request.with_options(mode="unchanged", exif=False)
        image = self._decoder(_BatchFiles([], self.locate)).field
        if self._has_floats:
            image = Field(leaf.dtype, leaf.shape, "hwc"[: len(leaf.shape)], image.kind)
        axes = "t" * len(leaf.lengths) + (image.axes or "")
        self.field = Field(image.dtype, leaf.lengths + image.shape, axes, None if leaf.lengths else image.kind)

    def _decoder(self, files: Column) -> Column:
        return image_column(files, self._request, self._leaf.name, field=self._stored)

    def _as_floats(self, pixels: Array) -> Array:
        floats = pixels.view(np.float32)
        return floats if len(self._leaf.shape) == 3 else floats[..., 0]

    def read_part(self, rows: Rows, context: ReadContext) -> Values:
        reader = self._reader(rows, context)
        files, edges = reader.strings()
        decoder = self._decoder(_BatchFiles(files, lambda item: self.locate(rows[place_of(item, edges)])))
        images = read_decoded(decoder, np.arange(len(files), dtype=np.int64), context)
        if self._has_floats:
            images = self._as_floats(images) if isinstance(images, np.ndarray) else list(map(self._as_floats, images))
        return reader.nest(FlatLists(images, edges))

    def row_bytes(self) -> int:
        # An image file is commonly a tenth of the size of its pixels.
        return sample_bytes(self.field) or 10 * self._records.record_bytes

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self._request.options} {self._request.kinds.get(self._leaf.name)}"


def _image_feature(records: SplitRecords, leaf: Leaf, request: Request[MediaOptions]) -> Column:
    if not request.options.decodes:
        return image_column(_FeatureColumn(records, leaf), request, leaf.name)
    if leaf.kind == "mask":
        request = dataclasses.replace(request, kinds={leaf.name: "mask", **request.kinds})
    if leaf.encoding != "image":
        return image_column(_FileViews(records, leaf), request, leaf.name)
    if leaf.lengths or leaf.dtype.kind == "f":
        return _DecodedImages(records, leaf, request)
    return image_column(_FileViews(records, leaf), request, leaf.name, field=Field(leaf.dtype, leaf.shape))


def _wanted(folder: Path, leaves: list[Leaf], request: Request[MediaOptions]) -> list[Leaf]:
    """Return the leaves that the request asks for. Refuse any that is unknown or unsupported."""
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


def _first_strings(records: SplitRecords, leaf: Leaf, count: int) -> Iterator[Bytes]:
    def read(rows: Rows, context: ReadContext) -> Values:
        return FeatureReader(leaf, records.read(rows, context), context).strings().values

    return itertools.chain(*intact_first_rows(read, min(len(records.shards), count)))


def _is_text(data: Bytes) -> bool:
    try:
        return "\0" not in str(data.data, "utf-8")
    except UnicodeDecodeError:
        return False


def _are_mostly_text(strings: Iterable[Bytes]) -> bool:
    votes = [_is_text(data) for data in strings if len(data)]
    return not votes or 2 * sum(votes) > len(votes)


def stored_column(records: SplitRecords, leaf: Leaf) -> Column:
    """Return a leaf's column with its strings as bytes, whatever they hold."""
    return _FeatureColumn(records, leaf)


def feature_columns(
    leaf: Leaf, splits: Mapping[str, SplitRecords], request: Request[MediaOptions], probed_count: int = _PROBED_RECORDS
) -> dict[str, Column]:
    """Return the leaf's column in each split."""
    kind = "image" if leaf.encoding == "image" else None
    if leaf.dtype == STRING:
        # The metadata does not say what a string tensor holds. One split's records decide for all.
        probed = max(splits.values(), key=lambda records: len(records.shards))
        if not (leaf.lengths or leaf.shape):
            kind = request.kinds.get(leaf.name)
            kind = kind or media_if_encoded(_FeatureColumn(probed, leaf), request, leaf.name).field.kind
        if not kind and _are_mostly_text(_first_strings(probed, leaf, probed_count)):
            leaf = dataclasses.replace(leaf, dtype=TEXT)

    def column_of(records: SplitRecords) -> Column:
        if kind in TIMED_KINDS:
            return media_column(_FeatureColumn(records, leaf), request, leaf.name, kind)
        return _image_feature(records, leaf, request) if kind else _FeatureColumn(records, leaf)

    return {name: column_of(records) for name, records in splits.items()}


def _open_shards(folder: Path, split: SplitInfo, file_format: str) -> Shards:
    """Return a split's shards, or raise DataError for any fault that shows without reading all of a large split."""
    if split.lengths is None:
        raise DataError(f"{INFO} gives no shardLengths for it. Prepare the dataset again with a newer TFDS.")
    paths = [split.path(folder, file_format, shard) for shard in range(len(split.lengths))]
    missing = [path for path in paths if not is_file(path)]
    if missing:
        others = f", and so are {len(missing) - 1:,} more of the {len(paths):,}" if len(missing) > 1 else ""
        raise DataError(f"the shard {missing[0]} is missing{others}. {RESTORE}")
    if len(set(paths)) < len(paths):
        raise DataError(f"{INFO} gives all its shards the name {paths[0]}. Restore the file from its source.")
    files = list(map(file_at, paths))
    if file_format == "array_record":
        return ArrayRecordShards(files, split.lengths)
    shards = TFRecordShards(files, split.lengths)
    # Sizes that add up show that no shard is truncated. If they do not, indexing finds out which one is.
    adds_up = split.size in (0, shards.stored_bytes - FRAMING * len(shards), shards.stored_bytes)
    if shards.stored_bytes <= _MOST_INDEXED_AT_OPEN or not adds_up:
        shards.index(range(len(files)))
    return shards


def describe_folder(path: Path, request: Request[MediaOptions]) -> Source:
    """Return the dataset at or under `path`. A split whose shards are faulty raises only when it is chosen."""
    folder = version_folder(path)
    info = read_json(folder / INFO)
    splits = read_splits(folder, info)
    leaves = _wanted(folder, read_features(folder, info), request)
    file_format = find_file_format(folder, info, splits)
    keys = FeatureKeys(leaves)
    records, problems = {}, {}
    for split in splits:
        try:
            shards = _open_shards(folder, split, file_format)
        except DataError as error:
            shards, problems[split.name] = TFRecordShards([], []), str(error)
        record_bytes = max(split.size, shards.stored_bytes) // max(1, len(shards))
        records[split.name] = SplitRecords(shards, keys, max(1, record_bytes))
    columns = {leaf.name: feature_columns(leaf, records, request) for leaf in leaves}
    tables = {
        name: Table(
            {field: by_split[name] for field, by_split in columns.items()},
            shards=split.shards.lengths,
            problem=problems.get(name),
        )
        for name, split in records.items()
    }
    return Source(str(folder), "tfds", splits=tables)
