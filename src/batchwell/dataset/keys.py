"""Pairs the rows of two tables by their keys: file stems, record names, or the values of a field."""

from __future__ import annotations

import contextlib
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.field import is_text, summary
from batchwell.dataset.labels import read_labels
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.rows import as_array
from batchwell.dataset.table import Table
from batchwell.dataset.views import unwrap
from batchwell.errors import DataError, LayoutWarning, listing, unknown
from batchwell.io.context import ReadContext

if TYPE_CHECKING:
    import pyarrow as pa

_KEY_NAME = re.compile(r"id|path|(file|image|img)[-_ ]?(name|id|path)", re.IGNORECASE)
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}(\.gz)?$")


def _values(table: Table, name: str) -> list[Any]:
    """Return a field's values as keys. Labels stand for their names, and a blank is None."""
    column = table.columns[name]
    field = column.field
    if field.shape:
        raise ValueError(f"{name!r} is {summary(field)}, but a key is one number or text for each row.")
    if is_text(field) and len(column) and column.storage().in_memory:
        texts: list[Any] = list(column.read(np.arange(len(column)), ReadContext()))
        return texts if all(texts) else [text or None for text in texts]
    values = read_labels(table, name, "a key").tolist()
    if field.classes:
        return [field.classes[label] if label >= 0 else None for label in values]
    return [None if value == "" or value != value else value for value in values]


def _arrow_keys(table: Table, name: str) -> pa.Array | None:
    """Return a field's keys as bytes or wide numbers, with a null for a blank. Return None if Arrow cannot."""
    import pyarrow as pa

    column = table.columns[name]
    field, (texts, rows) = column.field, unwrap(column)
    if field.shape or field.dtype.kind in "OVSc":
        return None
    if not (isinstance(texts, TextColumn) and is_text(field)):
        values = read_labels(table, name, "a key")
        if field.classes:
            texts = TextColumn(["", *field.classes])
            rows = np.maximum(values.astype(np.int64) + 1, 0)
        elif is_text(field):
            texts, rows = TextColumn(values), range(len(values))
        else:
            with contextlib.suppress(pa.ArrowNotImplementedError):
                # The sum also turns -0.0 into 0.0, which Arrow would tell apart.
                zero = {"i": np.int64(0), "u": np.uint64(0), "f": np.float64(0)}.get(field.dtype.kind)
                return pa.array(values if zero is None else values + zero, from_pandas=True)
            return None
    is_filled = np.packbits(np.diff(texts.edges) > 0, bitorder="little")
    buffers = list(map(pa.py_buffer, (is_filled, texts.edges, texts.data)))
    return pa.Array.from_buffers(pa.large_binary(), len(texts), buffers).take(as_array(rows))


def _rows_of_equal_keys(ours: pa.Array | None, theirs: pa.Array | None) -> Rows | None:
    """Do `_partner_rows` with no Python for each row. Return None if keys repeat, or types or spellings may differ."""
    import pyarrow.compute as pc

    if ours is None or theirs is None or ours.type != theirs.type:
        return None
    if len(theirs.unique().drop_null()) < len(theirs) - theirs.null_count:
        return None
    rows = pc.index_in(ours, theirs, skip_nulls=True)
    first_keys = (key for keys in (ours, theirs) for key in keys.drop_null()[:1].to_pylist() if isinstance(key, bytes))
    if rows.null_count and any(_EXTENSION.search(key.decode("latin-1")) for key in first_keys):
        return None
    return np.array(rows.fill_null(-1), np.int64)


def _are_text(keys: Sequence[Any]) -> bool:
    return any(isinstance(key, str) for key in keys)


def _without_extensions(keys: list[Any]) -> list[Any]:
    are_paths = all(isinstance(key, str) and _EXTENSION.search(key) for key in keys if key is not None)
    return [key and _EXTENSION.sub("", key) for key in keys] if are_paths else keys


def _spellings(ours: list[Any], theirs: list[Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yield both lists of keys as they are, then without extensions, then as stems, while they stay distinct."""
    yield ours, theirs
    bare = _without_extensions(ours), _without_extensions(theirs)
    if bare != (ours, theirs) and _are_text(ours) and _are_text(theirs):
        stems = [[key and key.rpartition("/")[2] for key in keys] for keys in bare]
        for left, right in (bare, stems):
            if len(set(left)) == len(set(ours)) and len(set(right)) == len(set(theirs)):
                yield left, right


def _rows_by_key(keys: list[Any]) -> dict[Any, int]:
    row_of = dict(zip(keys, itertools.count()))
    row_of.pop(None, None)
    return row_of


def _partner_rows(ours: list[Any], theirs: list[Any], their_rows: dict[Any, int]) -> Rows:
    """Return the row of `theirs` for each of our keys, or -1, under the spelling that finds the most."""
    best = np.full(len(ours), -1, np.int64)
    for left, right in _spellings(ours, theirs):
        row_of = their_rows if right is theirs else _rows_by_key(right)
        rows = np.fromiter(map(row_of.get, left, itertools.repeat(-1)), np.int64, len(left))
        best = max(best, rows, key=lambda partners: np.count_nonzero(partners >= 0))
        if (best >= 0).all():
            break
    return best


def _repeated(keys: Sequence[Hashable]) -> list[Hashable]:
    return [key for key, count in Counter(keys).items() if count > 1 and key is not None]


def _key_fields(table: Table) -> list[str]:
    return [name for name, column in table.columns.items() if _KEY_NAME.fullmatch(name) and not column.field.shape]


def has_keys(table: Table) -> bool:
    """Tell whether the rows have names of their own, or a field such as `id` or `filename`."""
    return table.stems is not None or bool(_key_fields(table))


def _key_lists(table: Table) -> Iterator[list[Any]]:
    if table.stems is not None:
        yield _values(Table({"stem": table.stems}), "stem")
    yield from (_values(table, name) for name in _key_fields(table))


def _as_numbers(keys: list[Any]) -> list[Any]:
    return [int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,18}", key) else key for key in keys]


def _mismatch(ours: list[Any], theirs: list[Any], rows: Rows, places: tuple[str, str]) -> str | None:
    """Say why two lists of keys do not pair one to one, if they do not."""
    for keys, where in zip((ours, theirs), places, strict=True):
        if repeated := _repeated(keys):
            return f"{where}: several rows share the keys {listing(repeated, 3)}."
    unpaired = np.flatnonzero(rows < 0), np.setdiff1d(np.arange(len(theirs)), rows)
    for alone, (keys, others), (where, elsewhere) in zip(
        unpaired, ((ours, theirs), (theirs, ours)), (places, places[::-1]), strict=True
    ):
        if len(alone):
            return (
                f"{where}: {len(alone):,} of {len(keys):,} rows have no partner in {elsewhere}, such as "
                f"{listing(keys[row] for row in alone[:3])}. The keys there are like {listing(others[:3])}."
            )
    return None


def paired(first: Table, second: Table, places: tuple[str, str]) -> Table:
    """Return `second` with its rows in the order of the keys of `first`. Raise DataError unless they match."""
    for table, where in zip((first, second), places, strict=True):
        if not has_keys(table):
            raise ValueError(f"{where} has no file names, record names or field 'id', so it pairs only by position.")
    causes = []
    for ours, theirs in itertools.product(_key_lists(first), _key_lists(second)):
        if _are_text(ours) != _are_text(theirs):
            ours, theirs = _as_numbers(ours), _as_numbers(theirs)
        if ours == theirs:
            return second
        rows = _partner_rows(ours, theirs, _rows_by_key(theirs))
        causes.append(_mismatch(ours, theirs, rows, places))
        if causes[-1] is None:
            return second.take(rows)
    raise DataError(
        f"{causes[0]} If the names differ by an affix, open the files with a pattern such as "
        "{'mask': '{id}_mask.png'}. To pair on other fields, or only some rows, use join(). If the rows are in "
        "matching order, pass by='position' to zip."
    )


def is_shared_key(first: Table, second: Table, name: str) -> bool:
    """Tell whether two tables hold the same keys under `name`, row by row."""
    is_key = name in _key_fields(first) and name in _key_fields(second)
    return is_key and _values(first, name) == _values(second, name)


def joined(first: Table, second: Table, on: object, drops: bool, places: tuple[str, str]) -> tuple[Table, Table]:
    """Return the rows of `first`, and beside each the row of `second` with its key, less the field of that key."""
    names = (on, on) if isinstance(on, str) else on
    if not (isinstance(names, tuple | list) and len(names) == 2 and all(isinstance(name, str) for name in names)):
        raise TypeError(f"on must be a field's name, or a pair of them as (ours, theirs), not {on!r}.")
    for table, name, where in zip((first, second), names, places, strict=True):
        if name not in table.columns:
            raise ValueError(f"{where}: {unknown('field in on=:', name, table.columns)}")
    fields = [table.columns[name].field for table, name in zip((first, second), names, strict=True)]
    are_text = [is_text(field) or bool(field.classes) for field in fields]
    if are_text[0] != are_text[1]:
        numbers = are_text.index(False)
        raise DataError(
            f"{places[numbers]}: {names[numbers]!r} holds numbers, but {names[1 - numbers]!r} of {places[1 - numbers]} "
            f"holds text. Open the table with text={names[numbers]!r}."
        )
    rows = _rows_of_equal_keys(_arrow_keys(first, names[0]), _arrow_keys(second, names[1]))
    if rows is None:
        ours, theirs = _values(first, names[0]), _values(second, names[1])
        their_rows = _rows_by_key(theirs)
        if len(their_rows) < len(theirs) and (repeated := _repeated(theirs)):
            raise DataError(f"{places[1]}: several rows share the keys {listing(repeated, 3)}. Keep one row for each.")
        rows = _partner_rows(ours, theirs, their_rows)
    alone = np.flatnonzero(rows < 0)
    if len(alone):
        count = f"{places[0]}: {len(alone):,} of {len(first):,} rows have no partner in {places[1]}"
        if not drops or len(alone) == len(first):
            ours, theirs = _values(first, names[0]), _values(second, names[1])
            fix = "Check on=" if len(alone) == len(first) else "Add them, or leave them out with missing='drop'"
            raise DataError(
                f"{count}, such as row {alone[0]} with {ours[alone[0]]!r}. The keys there are like "
                f"{listing(theirs[:3])}. {fix}."
            )
        warnings.warn(f"{count}, and are left out.", LayoutWarning, stacklevel=3)
        first, rows = first.take(np.flatnonzero(rows >= 0)), rows[rows >= 0]
    others = {name: column for name, column in second.columns.items() if name != names[1]}
    return first, second.with_columns(others).take(rows)
