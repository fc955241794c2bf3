"""Chooses and orders the columns of a field that is a matrix, dense or sparse, and gives its rows as entries."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Self, cast

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Read, Region, Wrapper, read_decoded
from batchwell.dataset.csr import CsrReader
from batchwell.dataset.field import Field, fixed_shape
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.sparse import SparseColumn, shared_reader
from batchwell.dataset.views import ConcatColumn, Conversion, RowView, with_meaning
from batchwell.errors import DataError, listing
from batchwell.io.context import ReadContext

# In `Picks.sources`, this stands for a column of zeros.
ABSENT = -1
_PICKED_BYTES = 16 << 20


class ColumnNames(tuple[str, ...]):
    """The names of a matrix's columns, made from text in which a NUL ends each.

    Equal names are one object, even once they are unpickled, since a thousand files may each list 60,000 genes.
    """

    def __new__(cls, joined: str) -> Self:
        return cast(Self, _interned(joined))

    def __reduce__(self) -> tuple[object, ...]:
        return ColumnNames, ("\0".join([*self, ""]),)


@functools.lru_cache(32)
def _interned(joined: str) -> ColumnNames:
    return tuple.__new__(ColumnNames, joined.split("\0")[:-1])


def column_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return names for `Field.columns`."""
    shared = ColumnNames("\0".join([*names, ""]))
    return shared if len(shared) == len(names) else tuple(names)


@dataclasses.dataclass(frozen=True, eq=False)
class Picks:
    """A choice among `width` columns. New column `i` is the old `sources[i]`, none of which repeats, or is `ABSENT`."""

    sources: Rows
    width: int
    names: tuple[str, ...] | None

    @classmethod
    def by_name(cls, old: tuple[str, ...], new: tuple[str, ...], where: str) -> Picks:
        """Return the choice of the columns `new` among `old`. Raise DataError if `old` has one of them twice."""
        numbers = dict(zip(old, range(len(old)), strict=True))
        if len(numbers) < len(old):
            counts = Counter(old)
            if repeated := [name for name in dict.fromkeys(new) if counts[name] > 1]:
                raise DataError(
                    f"{where}: several columns are called {listing(repeated, 4)}, so a name does not say which is "
                    "meant. Leave those out of columns=, choose by number, or make the names unique in the file."
                )
        return cls(np.array([numbers.get(name, ABSENT) for name in new], np.int64), len(old), new)

    @functools.cached_property
    def table(self) -> Array:
        """Each old column's new number, or -1."""
        table = np.full(self.width, -1, np.int32)
        kept = np.flatnonzero(self.sources != ABSENT)
        table[self.sources[kept]] = kept
        return table

    @functools.cached_property
    def changes_nothing(self) -> bool:
        """Whether it takes every column in its old place."""
        return len(self.sources) == self.width and bool((self.sources == np.arange(self.width)).all())


class _Picked(Conversion):
    """Some columns of dense rows."""

    def __init__(self, base: Column, field: Field, picks: Picks) -> None:
        super().__init__(base, field, digest(picks.sources))
        self._picks, self.encoded, self.decoder = picks, False, None

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        sources = self._picks.sources
        out = context.empty((len(rows), len(self._picks.sources)), self.field.dtype)
        # Whole rows may be many times as large as the result, so a large read takes them in pieces, in stored order.
        order = np.argsort(rows)
        step = max(_PICKED_BYTES // max(1, self.base.fixed_bytes), self._block_rows)
        if self._picks.width:
            for places in np.split(order, range(step, len(rows), step)):
                out[places] = np.asarray(read_decoded(self.base, rows[places], context)).take(sources, -1)
        out[..., sources == ABSENT] = 0
        return out

    @functools.cached_property
    def _block_rows(self) -> int:
        return int(self.base.storage().amplification)

    def row_bytes(self) -> int:
        return Column.row_bytes(self)

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), self._picks.sources)

    def cache_key(self) -> str:
        return digest(super().cache_key(), self._picks.sources)


def leaves(column: Column) -> Iterator[Column]:
    """Yield the columns of which this one is a view or a join, or else itself."""
    if isinstance(column, RowView):
        yield from leaves(column.base)
    elif isinstance(column, ConcatColumn):
        for part in column.parts:
            yield from leaves(part)
    else:
        yield column


def with_leaves(column: Column, field: Field, change: Callable[[Column], Column]) -> Column:
    """Return the same views and joins, as `field`, over what `change` makes of each of their leaves."""
    if isinstance(column, RowView):
        return RowView(with_leaves(column.base, field, change), column.selection, field)
    if isinstance(column, ConcatColumn):
        return ConcatColumn([with_leaves(part, field, change) for part in column.parts], field)
    return change(column)


def is_sparse(column: Column) -> bool:
    """Tell whether any of a field's rows are stored as those of a sparse matrix."""
    return any(isinstance(leaf, SparseColumn) for leaf in leaves(column))


def is_matrix(column: Column) -> bool:
    """Tell whether each sample is a row of numbers, all of one length."""
    return len(fixed_shape(column.field) or ()) == 1 and column.field.dtype.kind in "biufc"


def with_picks(column: Column, picks: Picks) -> Column:
    """Return some columns of a matrix. Sparse rows stay sparse."""
    field = dataclasses.replace(column.field, shape=(len(picks.sources),), columns=picks.names, classes=None)

    def picked(leaf: Column) -> Column:
        if not isinstance(leaf, SparseColumn):
            return _Picked(leaf, field, picks)
        table = picks.table if leaf.table is None else np.append(picks.table, np.int32(-1))[leaf.table]
        return SparseColumn(leaf.matrix, field, table)

    return column if picks.changes_nothing else with_leaves(column, field, picked)


def _other_columns(name: str, column: Column, where: str, first: Column, first_place: str) -> DataError:
    names, first_names = column.field.columns, first.field.columns
    if names is None or first_names is None:
        return DataError(
            f"{where}: the columns of {name!r} have {'names' if names else 'no names'}, unlike those in {first_place}, "
            "so they cannot be matched. If they are the same, in the same order, open the named ones with along=0."
        )
    return DataError(
        f"{where}: {name!r} has other columns than in {first_place}, or another order. It has {len(names):,} and that "
        f"has {len(first_names):,}, of which they share {len(set(names) & set(first_names)):,}. Give both the same "
        "list of names in columns=. 'shared' and 'all' settle only the files that are opened together, in one call."
    )


def with_same_columns(name: str, columns: Sequence[Column], places: Sequence[str]) -> list[Column]:
    """Return the parts of a field with their named columns in the first part's order, or raise DataError."""
    first, ordered = columns[0].field.columns, []
    picks: dict[tuple[str, ...], Picks] = {}
    for column, where in zip(columns, places, strict=True):
        names = column.field.columns
        if names is not first and names != first:
            if names is None or first is None or not is_matrix(column) or column.field.shape != (len(names),):
                raise _other_columns(name, column, where, columns[0], places[0])
            if names not in picks:
                if Counter(names) != Counter(first):
                    raise _other_columns(name, column, where, columns[0], places[0])
                picks[names] = Picks.by_name(names, first, where)
            column = with_picks(column, picks[names])
        ordered.append(column)
    return ordered


def with_origin_of_columns(results: Mapping[str, Column], sources: Mapping[str, Column]) -> dict[str, Column]:
    """Make each transformed matrix that has lost its columns' names join only with one that had the same names."""
    marked = dict(results)
    for name, result in results.items():
        names = sources[name].field.columns if name in sources else None
        if names and result.field.columns is None and is_matrix(result):
            origin = f"{listing(names, 2)} ({len(names):,} names, digest {digest(*names)[:8]})"
            marked[name] = with_meaning(result, {"columns before the transforms": origin})
    return marked


def _nonzero_entries(column: Column, rows: Rows, context: ReadContext) -> tuple[list[Array], list[Array]]:
    dense = np.asarray(read_decoded(column, rows, context))
    owners, indices = np.nonzero(dense)
    values = Ragged.of_lengths(dense[owners, indices], np.bincount(owners, minlength=len(rows)))
    return values.samples(), Ragged(indices.astype(np.int64), values.offsets).samples()


class _EntryColumn(Wrapper):
    """The values of each row's entries, or their columns. The two share one read."""

    def __init__(self, base: Column, field: Field, gives_columns: bool) -> None:
        super().__init__(base, field)
        self._half, self.encoded, self.decoder = int(gives_columns), False, None

    def _read(self, reader: CsrReader | None, rows: Rows, context: ReadContext, region: Region | None = None) -> Values:
        def read() -> dict[int, list[Array]]:
            halves = reader.read_entries(rows, context) if reader else _nonzero_entries(self.base, rows, context)
            return dict(enumerate(halves))

        # Each result is given out once, since it is then the caller's to change.
        samples = context.once(reader or self.base, rows, read).pop(self._half, None) or read()[self._half]
        return samples if region is None else region.crop(samples)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self._read(self.base.reader if isinstance(self.base, SparseColumn) else None, rows, context)

    def merge_key(self) -> Hashable | None:
        return (_EntryColumn, self._half, self.base.merge_key()) if isinstance(self.base, SparseColumn) else None

    def merge(self, parts: Sequence[Column]) -> Read:
        bases = [cast(SparseColumn, cast(Wrapper, part).base) for part in parts]
        return functools.partial(self._read, shared_reader(bases))

    def sizes_on_axis(self, axis: int) -> Rows | None:
        is_as_stored = isinstance(self.base, SparseColumn) and not self.base.drops_columns
        return np.diff(cast(SparseColumn, self.base).matrix.offsets) if is_as_stored else None

    def row_bytes(self) -> int:
        entries = self.base.mean_entries if isinstance(self.base, SparseColumn) else self.base.field.shape[0] or 0
        return int(entries * self.field.dtype.itemsize) + 1

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "entries", self._half)

    def cache_key(self) -> str:
        return digest(self.base.cache_key(), "entries", self._half)


def entry_columns(column: Column) -> tuple[Column, Column]:
    """Return a matrix as two fields whose lengths vary: each row's values, and the numbers of their columns.

    Sparse rows give their entries as they are stored, and dense ones those that are not zero.
    """
    values = Field(column.field.dtype, (None,), columns=column.field.columns)
    indices = dataclasses.replace(values, dtype=np.dtype(np.int64))
    return (
        with_leaves(column, values, lambda leaf: _EntryColumn(leaf, values, gives_columns=False)),
        with_leaves(column, indices, lambda leaf: _EntryColumn(leaf, indices, gives_columns=True)),
    )
