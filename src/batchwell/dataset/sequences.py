"""Packs documents into rows of one length, and reads only the tokens that each row has."""

from __future__ import annotations

import dataclasses
import functools
import typing
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number

import numpy as np

from batchwell._native.arrays import Array, Rows, as_bytes
from batchwell._native.hashing import digest
from batchwell.dataset.blocks import Blocks, blocks_of, in_runs
from batchwell.dataset.column import OPAQUE, Column, ComputedColumn, Layout, Wrapper
from batchwell.dataset.field import Field, can_hold, is_text, summary
from batchwell.dataset.lineage import Sequences
from batchwell.dataset.packing import CutDocuments, DocumentOrder, Long, PackingPlan, WholeDocuments
from batchwell.dataset.ragged_reader import RaggedReader
from batchwell.dataset.table import Table
from batchwell.errors import DataError, LayoutWarning, unknown, whole_number
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

POSITION, SEGMENT = "position", "segment"
# Remote documents are shuffled in runs of about this size, each of which takes one request.
_REMOTE_RUN_BYTES = 1 << 20


class _PackedField(Wrapper):
    """One field of the documents, in the rows of a plan. What a row has no tokens for is `fill`."""

    def __init__(self, reader: RaggedReader, plan: PackingPlan, fill: float, seed: int | None) -> None:
        field = reader.column.field
        super().__init__(reader.column, dataclasses.replace(field, shape=(plan.width, *field.shape[1:])))
        self.encoded, self.decoder = False, None
        self._reader, self._plan, self._fill = reader, plan, fill
        self._identity = digest(plan.identity, repr(fill), repr(seed))

    def __len__(self) -> int:
        return self._plan.row_count

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        pieces = self._plan.pieces(rows, context)
        shape = typing.cast("tuple[int, ...]", self.field.shape)
        tokens = self._reader.read_slices(pieces.documents, pieces.firsts, pieces.counts, context)
        # The kernel trusts this, and a plug-in's column may not give what it declares.
        if (tokens.shape, tokens.dtype) != ((pieces.counts.sum(), *shape[1:]), self.field.dtype):
            raise DataError(f"{self.locate(int(rows[0]))}: it is not {summary(self.base.field)}.")
        if len(tokens) == len(rows) * self._plan.width:
            return tokens.reshape(len(rows), *shape)
        from batchwell._native.packing_kernels import spread_rows

        out = context.empty((len(rows), *shape), self.field.dtype)
        out.fill(self._fill)
        sizes = np.add.reduceat(pieces.counts, pieces.row_edges[:-1]) * (self.fixed_bytes // self._plan.width)
        spread_rows(as_bytes(tokens), sizes, as_bytes(out), self.fixed_bytes)
        return out

    def stored_layout(self) -> Layout:
        return Layout(None, self._plan.order.pool_edges is not None)

    def blocks(self, rows: Rows) -> Rows | None:
        return self._plan.pools(rows)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self._reader.ranges_of_slices(*self._plan.pieces(rows, ReadContext())[:3])

    def unwritten_rows(self, rows: Rows) -> None:
        return None

    def row_bytes(self) -> int:
        return self.fixed_bytes

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), self._identity)

    def cache_key(self) -> str:
        order = self._plan.order
        return digest(self.base.cache_key(), self._identity, "" if order.pool_edges is None else order.pool_edges)

    def locate(self, row: int) -> str:
        first_document = self._plan.pieces(np.array([row]), ReadContext()).documents[0]
        return f"{self.base.locate(int(first_document))} (sequence {row})"


class _Numbering(ComputedColumn):
    """The field `segment` or, unless `by_piece`, the field `position`."""

    def __init__(self, plan: PackingPlan, by_piece: bool) -> None:
        self._plan, self._by_piece = plan, by_piece
        self.field = Field(np.dtype(np.int32 if by_piece else np.int64), (plan.width,))

    def __len__(self) -> int:
        return self._plan.row_count

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        from batchwell._native.packing_kernels import number_items

        pieces = self._plan.pieces(rows, context)
        out = context.empty((len(rows), self._plan.width), self.field.dtype)
        number_items(pieces.counts, pieces.row_edges, self._by_piece, out)
        return out

    def fingerprint(self) -> str:
        return digest(self._plan.identity, SEGMENT if self._by_piece else POSITION)


def _documents(table: Table, name: object) -> Column:
    """Return the column of a field that can be packed."""
    if not isinstance(name, str) or name not in table.columns:
        raise ValueError(unknown("field for sequences:", name, table.columns))
    field = table.columns[name].field
    if name in (POSITION, SEGMENT):
        fix = f"sequences adds a field of that name, so rename it first, as in rename({{{name!r}: 'my_{name}'}})"
    elif is_text(field):
        fix = f"tokenise it first, as in cache(folder, transforms={{{name!r}: [T.Tokenize(tokenizer)]}})"
    elif table.columns[name].meaning == OPAQUE:
        fix = f"say what its bytes hold, as in map({{{name!r}: T.PerSample(lambda data: data.view('int64'))}})"
    elif not field.shape:
        fix = "join its rows into documents first, as in episodes(end=token), or episodes() for a single one"
    elif field.dtype.kind not in "biufc" or None in field.shape[1:]:
        fix = "give numbers that vary on their first axis alone"
    else:
        return table.columns[name]
    raise ValueError(f"{name!r} is {summary(field)}, which cannot be packed: {fix}.")


def _fill_of(name: str, field: Field, given: float | Mapping[str, float]) -> float:
    fill = given.get(name, 0) if isinstance(given, Mapping) else given
    if not isinstance(fill, Number | np.bool_):
        raise TypeError(f"fill must be a number, or a mapping of field to number, not {given!r:.60}.")
    if not can_hold(field.dtype, fill):
        raise ValueError(
            f"{name!r} is {field.dtype}, which cannot hold fill={fill}. Give it a wider type first, as in "
            f"map({{{name!r}: [T.Cast('int32')]}}), or give each field its own fill."
        )
    return fill


def _agreed_lengths(readers: Mapping[str, RaggedReader], documents: Rows) -> Rows:
    """Return the lengths of some documents, in which all the fields must agree."""
    (first_name, first), *others = readers.items()
    lengths = first.lengths(documents)
    for name, reader in others:
        if (differs := (other_lengths := reader.lengths(documents)) != lengths).any():
            place = np.flatnonzero(differs)[documents[differs].argmin()]
            raise DataError(
                f"{reader.column.locate(int(documents[place]))}: {name!r} has the length {other_lengths[place]:,}, "
                f"but {first_name!r} has {lengths[place]:,}. Fields that are packed together must agree in every row. "
                "Mend the row, or leave it out with filter()."
            )
    return lengths


def _blocks(columns: Mapping[str, Column]) -> Blocks | None:
    """Return the runs of documents that are cheap only together."""
    for name, column in columns.items():
        run_rows = _REMOTE_RUN_BYTES // max(1, column.row_bytes()) if column.is_remote() else 1
        if (blocks := in_runs(column, name, blocks_of(column), run_rows)) is not None and len(blocks) < len(column):
            return blocks
    return None


def _check_arguments(whole: object, long: object, overlap: int) -> None:
    if not isinstance(whole, bool | np.bool_):
        raise TypeError(f"whole must be True or False, not {whole!r}.")
    if long not in typing.get_args(Long):
        raise ValueError(unknown("long:", long, typing.get_args(Long)))
    if whole and overlap:
        raise ValueError("Rows of whole documents have no next row to overlap. Pass one of whole and overlap.")
    if long != "split" and not whole:
        raise ValueError(f"long={long!r} is for documents that are kept whole. Pass whole=True too, or leave long out.")


def sequences(
    table: Table,
    where: str,
    fields: str | Sequence[str],
    length: int,
    whole: bool,
    long: Long,
    overlap: int,
    fill: float | Mapping[str, float],
    seed: int | None,
) -> Table:
    """Return a table with a row for each sequence. The arguments are those of `Dataset.sequences`."""
    length, overlap = whole_number("length", length, 1), whole_number("overlap", overlap)
    seed = None if seed is None else whole_number("seed", seed)
    _check_arguments(whole, long, overlap)
    names = [fields] if isinstance(fields, str) else fields
    if not isinstance(names, Sequence) or not names:
        raise TypeError(f"fields must be a field's name or a list of names, not {fields!r:.60}.")
    columns = {name: _documents(table, name) for name in names}
    if isinstance(fill, Mapping):
        for name in fill:
            if name not in columns:
                raise ValueError(unknown("field in fill:", name, columns))
    fills = {name: _fill_of(name, column.field, fill) for name, column in columns.items()}
    if not len(table):
        raise DataError(f"{where}: there are no documents to pack.")
    readers = {name: RaggedReader(column) for name, column in columns.items()}
    lengths = functools.partial(_agreed_lengths, readers)
    order = DocumentOrder(len(table), seed, _blocks(columns), lengths)
    plan = WholeDocuments(order, lengths, length, long) if whole else CutDocuments(order, lengths, length, overlap)
    if not plan.row_count:
        fix = "Lower length, or pass whole=True to pad it." if not whole else "Raise length, or pass long='split'."
        raise DataError(f"{where}: its {plan.token_count:,} tokens give no row of {plan.width:,}. {fix}")
    if isinstance(plan, WholeDocuments) and plan.lost_tokens:
        warnings.warn(
            f"{where}: long={long!r} leaves out {plan.lost_tokens:,} of {plan.token_count:,} tokens, from "
            f"{plan.long_documents:,} documents that are longer than {length:,}.",
            LayoutWarning,
            stacklevel=3,
        )
    packed: dict[str, Column] = {name: _PackedField(readers[name], plan, fills[name], seed) for name in columns}
    packed |= {POSITION: _Numbering(plan, by_piece=False), SEGMENT: _Numbering(plan, by_piece=True)}
    return Table(packed, lineage=Sequences(table, plan))
