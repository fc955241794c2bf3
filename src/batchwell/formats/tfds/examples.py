"""Takes the values of features out of a batch of tf.train.Example messages.

A record holds each feature flattened, as a list of items: numbers, strings, encoded tensors or image files.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, SupportsInt

import numpy as np

from batchwell._native.arrays import Array, Bytes, DType, Rows, Values, as_bytes, offsets_of, part_at
from batchwell.dataset.field import TEXT
from batchwell.errors import DataError
from batchwell.formats.columns.records import LARGEST_RECORD, TOO_LARGE, RecordBytes
from batchwell.formats.tfds.features import STRING, Leaf, Shape
from batchwell.io.context import ReadContext

# Copying fewer values, or counting the integers in fewer bytes, takes less time than getting the GIL back would.
_MOST_BRIEF_VALUES, _MOST_BRIEF_COUNTED = 1 << 14, 1 << 18
_INFLATED_AT_ONCE = 16 << 20
_NO_BYTES = np.empty(0, np.uint8)
_INT64 = np.dtype(np.int64)
_AGAINST_METADATA = (
    "The record does not match features.json: prepare the dataset again, or leave the feature out with fields=."
)


def _stored_keys(leaf: Leaf) -> tuple[str, str | None, list[str]]:
    """Return the keys of a leaf's items, of each item's shape, and of the lengths of each inner level of sequences."""
    has_shapes = leaf.encoding in ("bytes", "zlib") and leaf.shape.count(None) > 1
    stem = f"{leaf.name}/value" if has_shapes else leaf.name
    ending = "/ragged_flat_values" if len(leaf.lengths) > 1 else ""
    levels = [f"{stem}/ragged_row_lengths_{level}" for level in range(len(leaf.lengths) - 1)]
    return stem + ending, f"{leaf.name}/shape{ending}" if has_shapes else None, levels


class FeatureKeys:
    """The keys under which records store some leaves, in the form that a kernel searches.

    Args:
        leaves: The features that are read.
        required: The keys that every record must have, even if it has no values there.
        advice: What ends the error about a record that does not fit.
        is_complete: Whether a record with any other feature is an error.
    """

    def __init__(
        self,
        leaves: Iterable[Leaf],
        required: Collection[str] = (),
        advice: str = _AGAINST_METADATA,
        is_complete: bool = False,
    ) -> None:
        self.required, self.advice, self.is_complete = required, advice, is_complete
        names = (name for items, shapes, levels in map(_stored_keys, leaves) for name in (items, shapes, *levels))
        distinct = dict.fromkeys(name for name in names if name is not None)
        self.numbers = {name: number for number, name in enumerate(distinct)}
        encoded = [name.encode("utf-8", "replace") for name in self.numbers]
        self.text = np.frombuffer(b"".join(encoded), np.uint8).copy()
        self.edges = offsets_of(list(map(len, encoded)))


class FlatLists(NamedTuple):
    """A list for each record, of which record `i` has `values[edges[i]:edges[i + 1]]`."""

    values: Values
    edges: Rows


def _limits(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    # A uint64 is stored as the int64 with the same bits.
    limits = np.iinfo(dtype if dtype.kind in "iu" and dtype.itemsize < 8 else _INT64)
    return limits.min, limits.max


class Examples:
    """A batch of records, parsed on demand. `locate` says where the one at a place in the batch is stored."""

    def __init__(self, records: RecordBytes, keys: FeatureKeys, locate: Callable[[int], str]) -> None:
        from batchwell.formats.tfds.record_kernels import find_features

        self._data = records.data
        self._keys = keys
        self.locate = locate
        self._spans = np.empty((len(keys.numbers) + 1, len(records.starts), 2), np.int64)
        bad = find_features(*records, keys.text, keys.edges, self._spans)
        if bad >= 0:
            raise DataError(f"{locate(bad)}: the record is not a tf.train.Example. Prepare the dataset again.")
        other_names = self._spans[-1]
        if keys.is_complete and other_names.any():
            place = int(other_names[:, 1].argmax())
            name = str(self._data[slice(*other_names[place])].data, "utf-8", "replace")
            raise DataError(
                f"{locate(place)}: the record has the feature {name!r}, which the first records lack, so it is no "
                f"field. Name it in varying= to read it, or choose the fields with fields=."
            )

    def __len__(self) -> int:
        return self._spans.shape[1]

    def have(self, key: str) -> Array:
        """Tell for each record whether it has a feature."""
        return np.asarray(self._spans[self._keys.numbers[key], :, 1] > 0)

    def error(self, place: int, key: str, problem: str) -> DataError:
        """Return the error for a feature of the record at `place`."""
        return DataError(f"{self.locate(place)}: the feature {key!r} {problem}. {self._keys.advice}")

    def numbers(self, key: str, dtype: DType, count: int | None, context: ReadContext) -> FlatLists:
        """Return the records' numbers in one flat array. `count` is how many each must have, if that is fixed."""
        if dtype.kind != "f":
            return FlatLists(*self._lists(key, "integers", count, dtype, context))
        values, edges = self._lists(key, "floats", count, np.dtype(np.float32), context)
        with np.errstate(all="ignore"):
            return FlatLists(values.astype(dtype, copy=False), edges)

    def strings(self, key: str, count: int | None, context: ReadContext) -> FlatLists:
        """Return the records' byte strings in one list, as views of the batch."""
        spans, edges = self._lists(key, "byte strings", count, _INT64, context)
        data, ends = self._data, iter(spans.tolist())
        return FlatLists([data[start:stop] for start, stop in zip(ends, ends, strict=True)], edges)

    def _lists(self, key: str, what: str, count: int | None, dtype: DType, context: ReadContext) -> tuple[Array, Rows]:
        """Return the values of a feature, end to end, and each record's edges. A string is its start and its stop."""
        from batchwell.formats.tfds import record_kernels as kernels

        kind = {"byte strings": kernels.STRINGS, "floats": kernels.FLOATS, "integers": kernels.INTEGERS}[what]
        spans = self._spans[self._keys.numbers[key]]
        edges = np.empty(len(self) + 1, np.int64)
        if key in self._keys.required and not spans[:, 1].all():
            raise self.error(int(spans[:, 1].argmin()), key, "is missing")
        arguments = self._data, spans, kind, -1 if count is None else count, dtype.itemsize, *_limits(dtype), edges
        # Counting first means that no memory is taken on the word of features.json.
        most_values = len(self._data) if count is None else count * len(self)
        is_long = kind == kernels.INTEGERS and most_values > _MOST_BRIEF_COUNTED
        read = kernels.read_lists if is_long else kernels.read_short_lists
        status, place = read(*arguments, _NO_BYTES)
        values: Array = np.empty(0, dtype)
        if status == kernels.DONE and edges[-1]:
            values = context.empty((int(edges[-1]) * (2 if kind == kernels.STRINGS else 1),), dtype)
            read = kernels.read_lists if edges[-1] > _MOST_BRIEF_VALUES else kernels.read_short_lists
            status, place = read(*arguments, as_bytes(values))
        if status == kernels.DONE:
            return values, edges
        if status == kernels.OTHER_COUNT:
            stored_count = edges[place + 1] - edges[place]
            problem = f"has {stored_count:,} values, not {count:,}" if spans[place, 1] else "is missing"
        else:
            problem = {
                kernels.MALFORMED: "is malformed",
                kernels.OTHER_KIND: f"is not a list of {what}",
                kernels.OUT_OF_RANGE: f"has a value that does not fit {dtype}",
            }[status]
        raise self.error(place, key, problem)


def _measure(stored: memoryview, most: int) -> int:
    """Return the inflated size, without keeping the data. Counting stops once it is over `most`."""
    inflater, size = zlib.decompressobj(), 0
    rest: bytes | memoryview = stored
    while size <= most and not inflater.eof:
        piece = inflater.decompress(rest, _INFLATED_AT_ONCE)
        if not piece:
            break
        rest, size = inflater.unconsumed_tail, size + len(piece)
    return size


def _inflate(stored: memoryview, most: int) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(stored, min(most, _INFLATED_AT_ONCE) + 1)
    if len(data) > min(most, _INFLATED_AT_ONCE):
        if _measure(stored, most) > most:
            raise ValueError(TOO_LARGE if most == LARGEST_RECORD else "it is larger than its shape")
        data += inflater.decompress(inflater.unconsumed_tail)
    if not inflater.eof:
        raise ValueError("its zlib data is cut short")
    return data


def _decode_tensor(leaf: Leaf, stored: Bytes, shape: Sequence[int | None]) -> Array:
    """Return a tensor, perhaps read-only, or raise ValueError or zlib.error. `shape` has at most one None."""
    known = [size for size in shape if size is not None]
    if any(size != fixed for size, fixed in zip(shape, leaf.shape, strict=True) if fixed is not None):
        raise ValueError(f"its shape is {tuple(shape)}, not {leaf.shape}")
    if min(known, default=0) < 0:
        raise ValueError(f"its shape is {tuple(shape)}")
    unit = math.prod(known) * leaf.dtype.itemsize
    if unit > LARGEST_RECORD:
        raise ValueError(f"its shape is {tuple(shape)}, so {TOO_LARGE}")
    data = _inflate(stored.data, LARGEST_RECORD if None in shape else unit) if leaf.encoding == "zlib" else stored.data
    count = len(data) // unit if None in shape and unit else 1
    if len(data) != count * unit:
        raise ValueError(f"{len(data):,} bytes do not make the shape {tuple(shape)} of {leaf.dtype}")
    if leaf.dtype.kind == "b" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise ValueError("it has a value that does not fit bool")
    return np.frombuffer(data, leaf.dtype).reshape([count if size is None else size for size in shape])


def _cut(values: Values, edges: Sequence[int]) -> list[Values]:
    return [values[start:stop] for start, stop in itertools.pairwise(edges)]


def _shaped(values: Values, shape: Sequence[int]) -> Values:
    """Give the first axis of an array, or a list, this shape."""
    if isinstance(values, np.ndarray):
        return values.reshape((*shape, *values.shape[1:]))
    for axis in range(len(shape) - 1, 0, -1):
        values = _cut(values, [shape[axis] * index for index in range(math.prod(shape[:axis]) + 1)])
    return values


def _filled(values: Values, axes: Shape) -> Values:
    """Do `_shaped`, with the one unknown axis as long as the values make it. Raise ValueError if no length fits."""
    unit = math.prod(size for size in axes if size is not None)
    count = len(values) // unit if unit else 0
    if len(values) != count * unit:
        raise ValueError(f"has {len(values):,} values, which do not make the shape {axes}")
    return _shaped(values, [count if size is None else size for size in axes])


def _blank(dtype: DType) -> object:
    """Return what TFDS gives for an optional number that is missing."""
    if dtype.kind == "b":
        return False
    return np.finfo(dtype).min if dtype.kind == "f" else np.iinfo(dtype).min


class FeatureReader:
    """Reads one feature from a batch of examples."""

    def __init__(self, leaf: Leaf, examples: Examples, context: ReadContext) -> None:
        self._leaf = leaf
        self._examples = examples
        self._context = context
        self._key, self._shape_key, self._level_keys = _stored_keys(leaf)
        # The axes that the items were flattened from. An encoded tensor or an image is one item.
        self._axes = leaf.lengths + (leaf.shape if leaf.encoding == "none" else ())
        self._count = None if None in self._axes else math.prod(size or 0 for size in self._axes)

    def _error(self, place: SupportsInt, problem: str) -> DataError:
        return self._examples.error(int(place), self._leaf.name, problem)

    def strings(self) -> FlatLists:
        """Return views of the stored byte strings."""
        if self._leaf.optional:
            return self._with_blanks(self._examples.strings(self._key, None, self._context), _NO_BYTES)
        return self._examples.strings(self._key, self._count, self._context)

    def read(self) -> Values:
        """Return the batch of the feature, with images as the bytes of their files."""
        if self._leaf.encoding in ("bytes", "zlib"):
            return self.nest(self._tensors())
        if self._leaf.encoding == "none" and self._leaf.dtype not in (TEXT, STRING):
            return self.nest(self._numbers())
        views, edges = self.strings()
        if self._leaf.dtype == TEXT:
            return self.nest(FlatLists(self._texts(views, edges), edges))
        # Copied through bytearray, because NumPy would give up the GIL for each one.
        return self.nest(FlatLists([np.frombuffer(bytearray(view.data), np.uint8) for view in views], edges))

    def _texts(self, views: Values, edges: Rows) -> list[str]:
        texts: list[str] = []
        errors = "strict" if self._leaf.is_inferred else "surrogateescape"
        try:
            texts.extend(str(view.data, "utf-8", errors) for view in views)
        except UnicodeDecodeError:
            raise DataError(
                f"{self._examples.locate(place_of(len(texts), edges))}: the feature {self._leaf.name!r} is not valid "
                "UTF-8 here, but is text in the first records. Name it in binary= to read its bytes."
            ) from None
        return texts

    def _numbers(self) -> FlatLists:
        dtype = self._leaf.dtype
        if not self._leaf.optional:
            return self._examples.numbers(self._key, dtype, self._count, self._context)
        values, edges = self._with_blanks(self._examples.numbers(self._key, dtype, None, self._context), _blank(dtype))
        return FlatLists(np.asarray(values, dtype), edges)

    def _with_blanks(self, lists: FlatLists, blank: object) -> FlatLists:
        count = self._count or 0
        values: list[object] = []
        for place, items in enumerate(_cut(lists.values, lists.edges.tolist())):
            if len(items) not in (0, count):
                raise self._error(place, f"has {len(items):,} values, not {count:,}")
            values.extend(items if len(items) else [blank] * count)
        return FlatLists(values, np.arange(len(lists.edges)) * count)

    def _tensors(self) -> FlatLists:
        leaf, (stored, edges) = self._leaf, self.strings()
        shapes: list[Sequence[int | None]] = [leaf.shape] * len(stored)
        if self._shape_key is not None:
            sizes, size_edges = self._examples.numbers(self._shape_key, _INT64, None, self._context)
            agree = size_edges[1:] == edges[1:] * len(leaf.shape)
            if not agree.all():
                raise self._error(agree.argmin(), "does not have one shape for each tensor")
            shapes = np.reshape(sizes, (-1, len(leaf.shape))).tolist()
        tensors = []
        with self._context.decoding():
            try:
                for data, shape in zip(stored, shapes, strict=True):
                    tensors.append(_decode_tensor(leaf, data, shape))
            except (ValueError, zlib.error) as cause:
                raise self._error(place_of(len(tensors), edges), f"cannot be decoded: {cause}") from None
        if None in leaf.shape:
            return FlatLists(
                [np.ndarray(tensor.shape, tensor.dtype, bytearray(as_bytes(tensor).data)) for tensor in tensors], edges
            )
        joined = bytearray().join(as_bytes(tensor).data for tensor in tensors)
        return FlatLists(np.ndarray([len(tensors), *(size or 0 for size in leaf.shape)], leaf.dtype, joined), edges)

    def nest(self, items: FlatLists) -> Values:
        """Restore the axes that the items, an array or a list, were flattened from."""
        if self._count is not None:
            return _shaped(items.values, [len(self._examples), *(size or 0 for size in self._axes)])
        if self._axes == (None,):
            return _cut(items.values, items.edges.tolist())
        levels = [self._examples.numbers(key, _INT64, None, self._context) for key in self._level_keys]
        lengths = [_cut(np.asarray(values).tolist(), edges.tolist()) for values, edges in levels]
        batch: list[Values] = []
        try:
            for values, *row_lengths in zip(_cut(items.values, items.edges.tolist()), *lengths, strict=True):
                batch.append(self._ragged(values, row_lengths) if row_lengths else _filled(values, self._axes))
        except ValueError as problem:
            raise self._error(len(batch), str(problem)) from None
        return batch

    def _ragged(self, values: Values, levels: list[Values]) -> Values:
        """Return one record's nested sequences. Outside the innermost axis that varies, they are lists."""
        declared = self._leaf.lengths
        values = _filled(values, (None, *self._axes[len(declared) :]))
        for size, lengths in zip(declared[:0:-1], levels[::-1], strict=True):
            if sum(lengths) != len(values) or any(length < 0 or size not in (None, length) for length in lengths):
                raise ValueError("has lengths that do not match its values")
            if size is None:
                values = _cut(values, [0, *itertools.accumulate(lengths)])
            else:
                values = _shaped(values, (len(lengths), size))
        if declared[0] not in (None, len(values)):
            raise ValueError(f"has {len(values):,} items, not {declared[0]:,}")
        return values


def place_of(item: int, edges: Rows) -> int:
    """Return the place in the batch of the record that holds an item."""
    return int(part_at(edges, item))
