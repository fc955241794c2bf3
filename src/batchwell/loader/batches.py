"""Makes one batch, as a pure function of the seed, the epoch and the positions, wherever it runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.generators import Generators, held_generators
from batchwell._native.hashing import derive_key
from batchwell._native.pickling import attributes_except
from batchwell.dataset.blocks import bad_rows
from batchwell.dataset.collate import Parts, plain, sample_at
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, size_of
from batchwell.dataset.ragged_reader import RaggedReader
from batchwell.dataset.table import Table
from batchwell.dataset.windows import window_columns
from batchwell.errors import DataError, RowError, UnknownField, unknown
from batchwell.io.context import ReadContext
from batchwell.loader.bundles import bundles_of
from batchwell.loader.foreign import Collated, ObjectReader
from batchwell.loader.handover import make_handover
from batchwell.loader.sample_cache import CachedSamples
from batchwell.order.plan import PlannedBatch
from batchwell.transforms.pipeline import Pipeline, Stages
from batchwell.transforms.transform import Batch, BatchContext

VALID = "valid"
_SUBSTITUTE_TRIES = 512

# A field's name, or nested tuples of names, to yield in place of the dict.
Output: TypeAlias = str | int | Sequence["Output"]


@dataclass
class Costs:
    """The time and bytes of one batch, or the sums of many. Seconds of work add up over the workers."""

    batches: int = 0
    samples: int = 0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    transform_seconds: float = 0.0
    wait_seconds: float = 0.0
    bytes_read: int = 0
    bytes_decoded: int = 0
    bytes_delivered: int = 0

    def count(self, context: ReadContext, bytes_delivered: int) -> None:
        """Count the bytes of a finished batch."""
        self.bytes_delivered += bytes_delivered
        self.count_reads(context)

    def count_reads(self, context: ReadContext) -> None:
        self.decode_seconds += context.decode_seconds
        self.bytes_read += int(context.bytes_read)
        self.bytes_decoded += int(context.bytes_decoded)

    def add(self, other: Costs) -> None:
        totals = vars(self)
        for name, value in vars(other).items():
            totals[name] += value


class ColumnReader:
    """Reads the columns of a Dataset. Those that are `ragged` come as one buffer, and not as a list."""

    runs_users_code = False

    def __init__(self, columns: Mapping[str, Column], length: int, ragged: Collection[str] = ()) -> None:
        self.columns, self.length, self.ragged = columns, length, ragged
        self._reads: dict[str, Callable[[Rows, ReadContext], Any]] = {
            name: RaggedReader(column).read if name in ragged else column.read for name, column in columns.items()
        }
        self._bundles = bundles_of(columns)
        self._cached = {name: column for name, column in columns.items() if isinstance(column, CachedSamples)}
        prefixes = {name: column.plan.prefix for name, column in self._cached.items()}
        # What the pipeline need not do again.
        self.done = {name: (prefix.length, prefix.output) for name, prefix in prefixes.items() if prefix.length}

    def __reduce__(self) -> tuple[object, ...]:
        return ColumnReader, (self.columns, self.length, self.ragged)

    def read(self, context: BatchContext, ready: Mapping[str, Values]) -> dict[str, Values]:
        """Return the batch at `context.rows`, of which some fields are `ready` as they are stored."""
        if ready:
            for name in self._cached.keys() & ready.keys():
                ready = {**ready, name: self._cached[name].from_stored(context.rows, ready[name], context)}
        for bundle in self._bundles:
            ready = {**bundle.read(context.rows, context), **ready}
        return {
            name: ready[name] if name in ready else read(context.rows, context) for name, read in self._reads.items()
        }


def output_names(output: Output) -> list[Any]:
    if isinstance(output, tuple | list) and output:
        return [name for part in output for name in output_names(part)]
    if not isinstance(output, str | int):
        raise TypeError(f"output must be a field's name or a tuple of names, not {output!r}.")
    return [output]


def _arrange(batch: Mapping[Any, Any], output: Output, group: Callable[[list[Any]], Any] = tuple) -> Any:
    if isinstance(output, tuple | list):
        return group([_arrange(batch, part, group) for part in output])
    if output not in batch:
        raise ValueError(unknown("field in output:", output, batch))
    return batch[output]


def _as_fields(collated: Any) -> dict[Any, Any]:
    """Name the parts of a batch: by key, or by position."""
    if isinstance(collated, dict):
        return collated
    return dict(enumerate(collated)) if isinstance(collated, Parts | tuple) else {0: collated}


def _restore(batch: dict[Any, Any], collated: Any) -> Any:
    """Give the fields the form of `collated` again."""
    if isinstance(collated, Collated):
        # As in torch, a class that cannot be made from a dict gives way to one.
        with contextlib.suppress(TypeError):
            return collated.kind(batch)
    if isinstance(collated, dict):
        return batch
    if not isinstance(collated, Parts | tuple) and len(batch) == 1:
        return next(iter(batch.values()))
    named = hasattr(collated, "_fields") and len(collated) == len(batch)
    return type(collated)(*batch.values()) if named else list(batch.values())


def _clock(context: BatchContext) -> float:
    """Return a time that stands still while the batch is being decoded, or waits to run users' code."""
    return time.perf_counter() - context.decode_seconds - context.waited_seconds


@dataclass(slots=True)
class Result:
    """A finished batch, what it cost, and each row that was replaced, with its error's message."""

    batch: Any
    samples: int
    costs: Costs | None = None
    skipped: Sequence[tuple[int, str]] = ()
    # The steps of torchvision's that were called for each sample.
    unfused: Sequence[str] = ()
    # As in `BatchContext`.
    users_seconds: float = 0.0
    waited_seconds: float = 0.0


@dataclass(frozen=True)
class Collation:
    """The user's `collate_fn`, and whether the samples that it gets hold tensors."""

    function: Callable[[list[Any]], Any]
    takes_tensors: bool


@dataclass(frozen=True)
class BatchBuilder:
    """Reads a planned batch, transforms it, replaces its bad rows, and gives it the form asked for."""

    reader: ColumnReader | ObjectReader
    pipeline: Pipeline
    output: Output | None
    pad_last: bool
    max_errors: int
    collation: Collation | None

    @classmethod
    def of(
        cls,
        data: object,
        transforms: Stages,
        output: Output | None,
        pad_last: bool,
        max_errors: int,
        collation: Collation | None,
        data_is_thread_safe: bool,
    ) -> BatchBuilder:
        """Check a loader's arguments against its data, a Table or a foreign Dataset, and choose the fields to read."""
        names = None if output is None else output_names(output)
        if pad_last and names is not None and VALID not in names:
            raise ValueError(
                f"pad_last fills the last batch with copies of rows, which only the field {VALID!r} marks. Add it to "
                f"output and leave those rows out of metrics, or pass drop_last=True."
            )
        if not isinstance(data, Table):
            # A `collate_fn` is there for samples that may not collate in the usual way.
            collates = collation is None or transforms is not None or output is not None or pad_last
            objects = ObjectReader(data, collates, data_is_thread_safe)
            return cls(objects, Pipeline(transforms, None), output, pad_last, max_errors, collation)
        pipeline = Pipeline(transforms, {name: column.field for name, column in data.columns.items()})
        if pipeline.output_fields is not None:
            offered = list(pipeline.output_fields)
            if pad_last or max_errors:
                if VALID in offered:
                    raise ValueError(
                        f"pad_last and max_errors add the field {VALID!r}, but the data has one. "
                        "Rename it with fields=."
                    )
                offered.append(VALID)
            for name in names or ():
                if name not in offered:
                    raise UnknownField(unknown("field in output:", name, offered), name)
        used = list(data.columns) if names is None else pipeline.inputs_for(names)
        pipeline.check_inputs(used)
        reader = ColumnReader({name: data.columns[name] for name in used}, len(data), pipeline.ragged_inputs(used))
        if len(data):
            for column in reader.columns.values():
                column.check_size()
        return cls(reader, pipeline, output, pad_last, max_errors, collation)

    @property
    def runs_users_code(self) -> bool:
        """Whether it has a foreign Dataset, or a function of the user's."""
        return isinstance(self.reader, ObjectReader) or self.pipeline.runs_users_code or self.collation is not None

    @property
    def is_thread_safe(self) -> bool:
        """Whether all of its code may run on several threads at once."""
        return not (self.reader.runs_users_code or self.collation) and self.pipeline.is_thread_safe

    @functools.cached_property
    def held_generators(self) -> Generators:
        """The random generators that users' code holds."""
        code = self.pipeline.given, self.collation, getattr(self.reader, "data", None)
        return held_generators(code if self.runs_users_code else ())

    def __getstate__(self) -> dict[str, Any]:
        return attributes_except(self, "held_generators")

    @property
    def joins_steps(self) -> bool:
        """Whether several batches, made as one and then cut apart, equal those that are made alone."""
        if self.pad_last or self.max_errors or self.collation or not self.pipeline.works_by_sample:
            return False
        columns, outputs = self.reader.columns, self.pipeline.output_fields
        varying = [column for column in columns.values() if None in column.field.shape]
        # After windows or transforms, whether samples that vary form an array can depend on the rest of their batch.
        if any(map(window_columns, varying)):
            return False
        if varying and self.pipeline.given and outputs is not None:
            fields = [outputs.get(name) for name in (outputs if self.output is None else output_names(self.output))]
            return all(field and None not in field.shape for field in fields)
        return bool(columns) and not (varying and self.pipeline.given)

    def with_columns(self, columns: Mapping[str, Column]) -> BatchBuilder:
        """Return a builder that reads some fields from these columns instead."""
        if not (columns and isinstance(reader := self.reader, ColumnReader)):
            return self
        return replace(self, reader=ColumnReader({**reader.columns, **columns}, reader.length, reader.ragged))

    def build(self, planned: PlannedBatch, ready: Mapping[str, Values], context: BatchContext) -> Result:
        """Make a batch, of which some fields are `ready`."""
        costs = Costs()
        failed: dict[int, DataError] = {}
        context.filler_rows = len(planned.rows) - planned.real if self.pad_last else 0
        try:
            batch, _, form = self.transformed(context, ready, costs)
        except DataError:
            if not self.max_errors:
                raise
            # If no row is bad by itself, the fault may have passed, and the batch is simply made again.
            failed = self._failures(context, planned.real)
            context.rows = planned.rows.copy()
            for place, error in failed.items():
                context.rows[place] = self._substitute(context, place, planned.spare_rows, error)
            batch, _, form = self.transformed(context, {}, costs)
        if self.pad_last or (self.max_errors and (isinstance(form, dict) or self.output is not None)):
            if VALID in batch:
                raise ValueError(
                    f"pad_last and max_errors add the field {VALID!r}, but there already is one. Rename it."
                )
            batch[VALID] = np.arange(len(planned.rows)) < planned.real
            batch[VALID][list(failed)] = False
        if self.collation:
            costs.count(context, size_of(batch))
            result = self._collated(self.collation, batch, form, context)
        else:
            result = self._formed(batch, form)
            costs.count(context, size_of(result))
        skipped = [(int(planned.rows[place]), str(error)) for place, error in failed.items() if place < planned.real]
        return Result(
            result, planned.real, costs, skipped, context.unfused_names, context.users_seconds, context.waited_seconds
        )

    def _formed(self, batch: Batch, form: object) -> Any:
        """Give a batch, or a sample, the form that `output` asks for, or else that in which it was read."""
        batch = {name: plain(values) for name, values in batch.items()}
        return _restore(batch, form) if self.output is None else _arrange(batch, self.output)

    def _collated(self, collation: Collation, batch: Batch, form: object, context: BatchContext) -> Any:
        if isinstance(self.reader, ObjectReader) and not self.reader.collates:
            samples = batch[0]
        else:
            batch = make_handover("torch", None, False).prepare(batch) if collation.takes_tensors else batch
            samples = [self._formed(sample_at(batch, index), form) for index in range(len(context.rows))]
        return context.call_users_code("collate_fn", lambda: collation.function(samples))

    def build_several(self, edges: Sequence[int], context: BatchContext, costs: Costs) -> list[Result]:
        """Make several batches at once, if `joins_steps` allows it, and cut them apart at `edges`."""
        cuts = list(map(slice, edges, edges[1:]))
        batch, _, _ = self.transformed(context, {}, costs)
        parts = {name: list(map(values.__getitem__, cuts)) for name, values in batch.items()}
        if self.output is None:
            batches: Iterable[Any] = map(dict, map(functools.partial(zip, parts), zip(*parts.values(), strict=True)))
        else:
            batches = _arrange(parts, self.output, lambda lists: zip(*lists, strict=True))
        # The first batch bears the costs of all.
        size = size_of(batch if self.output is None else _arrange(batch, self.output))
        costs.count(context, size)
        results = list(map(Result, batches, map(operator.sub, edges[1:], edges)))
        results[0].costs, results[0].unfused = costs, context.unfused_names
        return results

    def transformed(
        self, context: BatchContext, ready: Mapping[str, Values], costs: Costs
    ) -> tuple[Batch, dict[Any, Field], object]:
        """Return the transformed fields, their descriptions, and the batch as read, which has its samples' form."""
        started = _clock(context)
        form = self.reader.read(context, ready)
        read = _clock(context)
        try:
            batch, fields = self.pipeline.run(_as_fields(form), context, self.reader.done)
        except RowError as error:
            stored = {name: column for name, column in self.reader.columns.items() if column.paths()}
            if not stored:
                raise
            column = stored[error.field] if error.field in stored else next(iter(stored.values()))
            raise DataError(f"{error} It is stored at {column.locate(error.row)}.") from None
        costs.read_seconds += read - started
        costs.transform_seconds += _clock(context) - read
        return batch, fields, form

    def _try(self, context: BatchContext, positions: Rows, rows: Rows) -> None:
        attempt = BatchContext(context.key, positions, rows)
        attempt.call_alone = context.call_alone
        self.transformed(attempt, {}, Costs())

    def _failures(self, context: BatchContext, real: int) -> dict[int, DataError]:
        """Return the error of each place in the batch whose row is bad by itself."""
        failed, everything = {}, np.arange(len(context.rows))
        for places, error in bad_rows(
            everything, lambda at: self._try(context, context.positions[at], context.rows[at])
        ):
            failed[int(places[0])] = error
            if len(failed) > self.max_errors and places[0] < real:
                raise too_many_errors(str(error), self.max_errors) from error
        return failed

    def _substitute(self, context: BatchContext, place: int, spare_rows: Sequence[Rows], error: DataError) -> int:
        position = context.positions[place : place + 1]
        start, tried = derive_key(context.key, "substitute", int(position[0])), set[int]()
        for row in itertools.chain.from_iterable(np.roll(rows, start % len(rows)) for rows in spare_rows if len(rows)):
            if row not in tried and len(tried) < _SUBSTITUTE_TRIES:
                tried.add(row)
                with contextlib.suppress(DataError):
                    self._try(context, position, np.array([row]))
                    return int(row)
        raise DataError(f"{error} No other row could be read in its place, in {len(tried)} tries.") from error


def too_many_errors(message: str, max_errors: int) -> DataError:
    return DataError(f"{message} That is more bad rows in this epoch than max_errors={max_errors} allows.")
