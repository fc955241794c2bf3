"""Turns an Arrow array into the samples of one leaf: a NumPy array, or a list of arrays or of text."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batchwell._native.arrays import Array, Rows, Values, offsets_of
from batchwell.formats.columnar.schema import Leaf, Step, content_of
from batchwell.formats.columns.labels import BLANK, Classes, class_name

_NO_FLOAT = "the column is read as floats, but no float holds this number. Name it in text=."
_AS_TEXT = "Name the field in text= to have it as JSON, or leave it out of fields=."


class BadValue(Exception):
    """A row that no sample can hold. It has the row's place in its array, and a cause and a fix."""

    def __init__(self, place: int, cause: str) -> None:
        super().__init__(cause)
        self.place = place


def _plain(array: pa.Array) -> pa.Array:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array.cast(pa.list_(array.type.field(0))) if types.is_map(array.type) else array


def descend(column: pa.Array, leaf: Leaf) -> tuple[list[Rows], pa.Array]:
    """Return the lengths of the lists at each level, a null being empty, and the values that they hold in the end."""
    lengths, array = [], _plain(column)
    for step in leaf.steps[1:]:
        if types.is_null(array.type):
            if not isinstance(step, str):
                lengths.append(np.zeros(len(array), np.int64))
                array = array[:0]
        elif isinstance(step, str):
            array = pc.struct_field(array, [array.type.get_field_index(step)])
        else:
            sizes = array.value_lengths()
            lengths.append((sizes.fill_null(0) if sizes.null_count else sizes).to_numpy().astype(np.int64))
            array = array.flatten()
        array = _plain(array)
    if types.is_null(array.type):
        array = pa.nulls(len(array), pa.float64() if types.is_null(leaf.type) else leaf.type)
    return lengths, array


def holds_nulls(column: pa.Array, leaf: Leaf) -> bool:
    """Tell whether a leaf's value is null in some row or, if it lies in lists, anything within the outermost one."""
    first = next((depth for depth, step in enumerate(leaf.steps, 1) if not isinstance(step, str)), len(leaf.steps))
    levels = (replace(leaf, steps=leaf.steps[:depth]) for depth in range(first, len(leaf.steps) + 1))
    return any(descend(column, level)[1].null_count for level in levels)


def take(array: pa.Array, places: Rows) -> pa.Array:
    """Return the rows at `places`."""
    try:
        return array.take(places)
    except pa.ArrowNotImplementedError:
        # pyarrow cannot take from the types that are views.
        return pa.concat_arrays([array.slice(place, 1) for place in places.tolist()])


def _row_of(place: int, lengths: list[Rows]) -> int:
    """Return the row that holds the item at `place` below these levels."""
    for level in reversed(lengths):
        place = int(np.searchsorted(np.cumsum(level), place, side="right"))
    return place


def nested(items: list[Any], lengths: list[Rows]) -> list[Any]:
    """Put items back into the lists of each level."""
    for level in reversed(lengths):
        items = [items[start:stop] for start, stop in itertools.pairwise(offsets_of(level).tolist())]
    return items


def are_uneven(lengths: list[Rows]) -> bool:
    """Tell whether the inner lists of some row differ in length, so that the row is no array."""
    rows = np.arange(len(lengths[0]))
    for outer, inner in itertools.pairwise(lengths):
        rows = rows.repeat(outer)
        if ((np.diff(inner) != 0) & (np.diff(rows) == 0)).any():
            return True
    return False


def as_text(value: Any) -> str | None:
    """Spell any value as text, and a nested one as JSON. None stays None."""

    def plain(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else str(item)

    if isinstance(value, list | tuple | dict | np.ndarray):
        return json.dumps(value, ensure_ascii=False, default=plain)
    return None if value is None else str(value)


def whole_samples(values: list[Any], leaf: Leaf) -> list[Any]:
    """Return each row's value as it is, or as text if the leaf asks for that."""
    return [as_text(value) or "" for value in values] if leaf.as_text else values


def members(values: list[Any], steps: Sequence[Step]) -> list[Any]:
    """Return what lies at the end of some steps from each of Python's values, or None where they lead nowhere."""
    if not steps:
        return values
    if isinstance(steps[0], str):
        return members([value.get(steps[0]) if isinstance(value, dict) else None for value in values], steps[1:])
    return [members(value, steps[1:]) if isinstance(value, list) else None for value in values]


def _bytes(array: pa.Array) -> list[Array]:
    if not len(array):
        return []
    array = array if types.is_binary(array.type) else array.cast(pa.large_binary())
    array = array.fill_null(b"") if array.null_count else array
    _, offsets, data = array.buffers()
    edges = np.frombuffer(offsets, np.int32 if types.is_binary(array.type) else np.int64, array.offset + len(array) + 1)
    edges = edges[array.offset :]
    # The copy is the caller's, and does not keep the rest of its group in memory.
    flat = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]].copy()
    return [flat[start:stop] for start, stop in itertools.pairwise((edges - edges[0]).tolist())]


def _places(names: Sequence[str], classes: Classes) -> Rows:
    place_of = {name: place for place, name in enumerate(classes)}
    return np.array([place_of.get(name, BLANK) for name in names], np.int64)


def _numbers(array: pa.Array, leaf: Leaf, lengths: list[Rows]) -> Array:
    """Return the values in the leaf's type, with nulls as NaN or -1. Raise BadValue for one that would change."""

    def check(is_bad: Array, cause: str) -> None:
        if is_bad.any():
            raise BadValue(_row_of(int(is_bad.argmax()), lengths), cause)

    kind = array.type
    if types.is_decimal(kind):
        # Through text, each becomes the nearest float.
        texts = array.cast(pa.string())
        array = texts.cast(pa.float64())
        is_lost = pc.and_(pc.greater_equal(pc.abs(array), 2.0**53), pc.match_substring_regex(texts, r"^-?\d+(\.0*)?$"))
        check(is_lost.fill_null(False).to_numpy(zero_copy_only=False), _NO_FLOAT)
    elif types.is_time(kind):
        array = array.view(pa.int32() if types.is_time32(kind) else pa.int64()).cast(pa.int64())
        array = array.cast(pa.duration(kind.unit))
    is_whole = types.is_integer(kind) or types.is_boolean(kind)
    if not is_whole or (content_of(kind)[1] == leaf.dtype and not (array.null_count or leaf.stored_classes)):
        return np.asarray(array.to_numpy(zero_copy_only=False), leaf.dtype)
    absent = array.is_null().to_numpy(zero_copy_only=False)
    stored = array.fill_null(False if types.is_boolean(kind) else 0).to_numpy(zero_copy_only=False)
    if leaf.dtype.kind == "f":
        if stored.itemsize == 8:
            check((stored > 1 << 53) | (stored < -(1 << 53)), _NO_FLOAT)
        return np.where(absent, np.nan, stored).astype(leaf.dtype)
    numbers: Array = stored.astype(leaf.dtype)
    check(numbers != stored, f"other shards make the column {leaf.dtype}, which cannot hold this. Name it in text=.")
    if leaf.stored_classes:
        check(numbers >= len(leaf.stored_classes), "the label is none of its shard's classes. Correct it.")
        renumbered = _places(leaf.stored_classes, leaf.classes or ())
        numbers = np.where(numbers < 0, numbers, renumbered[numbers.clip(0)])
    if not (leaf.classes and leaf.dtype.kind == "i"):
        check(absent, f"a null lies among whole numbers. {_AS_TEXT}")
        return numbers
    return np.where(absent, BLANK, numbers)


def _shaped(flat: Array, leaf: Leaf, lengths: list[Rows]) -> Values:
    """Cut the values into samples, each of which must be a box of the leaf's shape."""
    count, declared = len(lengths[0]), leaf.list_lengths
    # A row that is null has no values.
    present = lengths[0] > 0
    may_be_null = leaf.dtype.kind == "f" and None not in declared
    edges, sizes = np.arange(count + 1), []
    for depth, (level, size) in enumerate(zip(lengths, declared, strict=True)):
        counts = np.diff(edges)
        first = np.where(counts > 0, np.append(level, 0)[edges[:-1]], 0)
        sizes.append(first if size is None else np.full(count, size))
        wanted = np.where(present, sizes[-1], 0) if may_be_null else sizes[-1]
        if (differing := level != np.repeat(wanted, counts)).any():
            cause = f"the value is null, or its lists differ in length, so it has no shape {leaf.shape}. {_AS_TEXT}"
            raise BadValue(_row_of(int(differing.argmax()), lengths[:depth]), cause)
        edges = offsets_of(level)[edges]
    shape = [size for size in leaf.shape if size is not None]
    if len(shape) == len(leaf.shape):
        if present.all() or 0 in shape:
            return flat.reshape(count, *shape)
        out = np.full((count, *shape), np.nan, flat.dtype)
        out[present] = flat.reshape(-1, *shape)
        return out
    flat = flat.copy()
    samples = [flat[start:stop] for start, stop in itertools.pairwise(edges.tolist())]
    if len(leaf.shape) == 1:
        return samples
    varying = np.column_stack([level for level, size in zip(sizes, declared, strict=True) if size is None]).tolist()
    return [
        sample.reshape([next(sample_sizes) if size is None else size for size in leaf.shape])
        for sample, sample_sizes in zip(samples, map(iter, varying), strict=True)
    ]


def _class_numbers(array: pa.Array, classes: Classes) -> Array:
    """Return the place in `classes` of each name, which is looked up once however often it occurs."""
    array = array if types.is_dictionary(array.type) else array.dictionary_encode()
    names = [class_name(name or "") for name in array.dictionary.to_pylist()]
    numbers: Array = _places([*names, ""], classes)[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    return numbers


def samples_of(column: pa.Array, leaf: Leaf) -> Values:
    """Return a sample for each row. A single array may be a view of `column`; the samples of a list are new."""
    if leaf.is_plain_number and not column.null_count and column.type == leaf.type:
        return np.asarray(column.to_numpy())
    return samples_below(*descend(column, leaf), leaf)


def samples_below(lengths: list[Rows], array: pa.Array, leaf: Leaf) -> Values:
    """Do `samples_of`, given what `descend` gives."""
    if leaf.content == "text" and leaf.classes:
        return _class_numbers(array, leaf.classes)
    array = array.dictionary_decode() if types.is_dictionary(array.type) else array
    if leaf.as_text or leaf.content == "objects":
        return whole_samples(nested(array.to_pylist(), lengths), leaf)
    if leaf.content == "bytes":
        return nested(_bytes(array), lengths)
    if leaf.content == "text":
        texts = array.to_pylist()
        return nested([text or "" for text in texts] if array.null_count else texts, lengths)
    flat = _numbers(array, leaf, lengths)
    return _shaped(flat, leaf, lengths) if lengths else flat
