"""One feature of a batch of records. A record holds it flattened, as a list of items: numbers, strings or files."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from batchwell._native.arrays import Rows, Values, as_bytes
from batchwell.dataset.field import TEXT
from batchwell.errors import DataError
from batchwell.formats.tfds.features import STRING, Leaf, Shape
from batchwell.formats.tfds.records.examples import Examples, Lists
from batchwell.formats.tfds.tensors import decode_tensor
from batchwell.io.context import ReadContext

_INT64 = np.dtype(np.int64)


def _keys(leaf: Leaf) -> tuple[str, str | None, list[str]]:
    """Where a record keeps the items, each item's shape, and the lengths of each inner level of sequences."""
    shaped = leaf.encoding in ("bytes", "zlib") and leaf.shape.count(None) > 1
    stem = f"{leaf.name}/value" if shaped else leaf.name
    ending = "/ragged_flat_values" if len(leaf.lengths) > 1 else ""
    levels = [f"{stem}/ragged_row_lengths_{level}" for level in range(len(leaf.lengths) - 1)]
    return stem + ending, f"{leaf.name}/shape{ending}" if shaped else None, levels


def keys_of(leaf: Leaf) -> list[str]:
    items, shapes, levels = _keys(leaf)
    return [items, *levels] if shapes is None else [items, shapes, *levels]


def _cut(values: Any, edges: Sequence[int]) -> list[Any]:
    return [values[start:stop] for start, stop in itertools.pairwise(edges)]


def _shaped(values: Any, shape: Sequence[int]) -> Any:
    """Give the first axis of an array, or a list, this shape."""
    if isinstance(values, np.ndarray):
        return values.reshape((*shape, *values.shape[1:]))
    for axis in range(len(shape) - 1, 0, -1):
        values = _cut(values, [shape[axis] * index for index in range(math.prod(shape[:axis]) + 1)])
    return values


def _filled(values: Any, axes: Shape) -> Any:
    """As `_shaped`, with the one unknown axis as long as the values make it. Raises ValueError if nothing does."""
    step = math.prod(size for size in axes if size is not None)
    count = len(values) // step if step else 0
    if len(values) != count * step:
        raise ValueError(f"has {len(values):,} values, which do not make the shape {axes}")
    return _shaped(values, [count if size is None else size for size in axes])


def _blank(dtype: np.dtype[Any]) -> Any:
    """What TFDS gives for an optional number that is missing."""
    return False if dtype.kind == "b" else (np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)).min


class Items:
    def __init__(self, leaf: Leaf, examples: Examples, context: ReadContext) -> None:
        self._leaf = leaf
        self._examples = examples
        self._context = context
        self._key, self._shape_key, self._level_keys = _keys(leaf)
        # The axes that the items were flattened from. An encoded tensor or an image is one item.
        self._axes = leaf.lengths + (leaf.shape if leaf.encoding == "none" else ())
        self._count = None if None in self._axes else math.prod(size or 0 for size in self._axes)

    def _error(self, place: Any, problem: str) -> DataError:
        return self._examples.error(int(place), self._leaf.name, problem)

    def strings(self) -> Lists:
        """Views of the stored byte strings."""
        if self._leaf.optional:
            return self._with_blanks(self._examples.strings(self._key, None, self._context), np.empty(0, np.uint8))
        return self._examples.strings(self._key, self._count, self._context)

    def read(self) -> Values:
        """The batch of the feature, with images as the bytes of their files."""
        if self._leaf.encoding in ("bytes", "zlib"):
            return self.nest(self._tensors())
        if self._leaf.encoding == "none" and self._leaf.dtype not in (TEXT, STRING):
            return self.nest(self._numbers())
        views, edges = self.strings()
        if self._leaf.dtype == TEXT:
            return self.nest(Lists([str(view.data, "utf-8", "surrogateescape") for view in views], edges))
        # Copied through bytearray, because NumPy would give up the GIL for each one.
        return self.nest(Lists([np.frombuffer(bytearray(view.data), np.uint8) for view in views], edges))

    def _numbers(self) -> Lists:
        dtype = self._leaf.dtype
        if not self._leaf.optional:
            return self._examples.numbers(self._key, dtype, self._count, self._context)
        values, edges = self._with_blanks(self._examples.numbers(self._key, dtype, None, self._context), _blank(dtype))
        return Lists(np.asarray(values, dtype), edges)

    def _with_blanks(self, found: Lists, blank: Any) -> Lists:
        count, values = self._count or 0, list[Any]()
        for place, items in enumerate(_cut(found.values, found.edges.tolist())):
            if len(items) not in (0, count):
                raise self._error(place, f"has {len(items):,} values, not {count:,}")
            values.extend(items if len(items) else [blank] * count)
        return Lists(values, np.arange(len(found.edges)) * count)

    def _tensors(self) -> Lists:
        leaf, (stored, edges) = self._leaf, self.strings()
        shapes: list[Any] = [leaf.shape] * len(stored)
        if self._shape_key is not None:
            sizes, size_edges = self._examples.numbers(self._shape_key, _INT64, None, self._context)
            agree = size_edges[1:] == edges[1:] * len(leaf.shape)
            if not agree.all():
                raise self._error(agree.argmin(), "does not have one shape for each tensor")
            shapes = sizes.reshape(-1, len(leaf.shape)).tolist()
        tensors = []
        with self._context.decoding():
            try:
                for data, shape in zip(stored, shapes, strict=True):
                    tensors.append(decode_tensor(leaf, data, shape))
            except (ValueError, zlib.error) as cause:
                raise self._error(place_of(len(tensors), edges), f"cannot be decoded: {cause}") from None
        if None in leaf.shape:
            return Lists([np.ndarray(one.shape, one.dtype, bytearray(as_bytes(one).data)) for one in tensors], edges)
        joined = bytearray().join(as_bytes(one).data for one in tensors)
        return Lists(np.ndarray([len(tensors), *(size or 0 for size in leaf.shape)], leaf.dtype, joined), edges)

    def nest(self, items: Lists) -> Values:
        """Restore the axes that the items, an array or a list, were flattened from."""
        if self._count is not None:
            return cast(Values, _shaped(items.values, [len(self._examples), *(size or 0 for size in self._axes)]))
        levels = [self._examples.numbers(key, _INT64, None, self._context) for key in self._level_keys]
        lengths = [_cut(level.values.tolist(), level.edges.tolist()) for level in levels]
        batch: list[Any] = []
        try:
            for values, *own in zip(_cut(items.values, items.edges.tolist()), *lengths, strict=True):
                batch.append(self._ragged(values, own) if own else _filled(values, self._axes))
        except ValueError as problem:
            raise self._error(len(batch), str(problem)) from None
        return batch

    def _ragged(self, values: Any, levels: list[list[int]]) -> Any:
        """One record's nested sequences. Outside the innermost axis that varies, they are lists."""
        declared = self._leaf.lengths
        values = _filled(values, (None, *self._axes[len(declared) :]))
        for size, lengths in zip(declared[:0:-1], levels[::-1], strict=True):
            if sum(lengths) != len(values) or any(one < 0 or size not in (None, one) for one in lengths):
                raise ValueError("has lengths that do not match its values")
            if size is None:
                values = _cut(values, [0, *itertools.accumulate(lengths)])
            else:
                values = _shaped(values, (len(lengths), size))
        if declared[0] not in (None, len(values)):
            raise ValueError(f"has {len(values):,} items, not {declared[0]:,}")
        return values


def place_of(item: int, edges: Rows) -> int:
    """The place in the batch of the record that holds an item."""
    return int(np.searchsorted(edges, item, "right")) - 1
