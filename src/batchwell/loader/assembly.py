"""Makes one batch: a pure function of the seed, the epoch and the positions, wherever it runs."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.values import no_values, size_of
from batchwell.errors import DataError
from batchwell.loader.output import arrange, as_fields, restore
from batchwell.loader.readers import ColumnReader, ObjectReader
from batchwell.loader.stats import Costs
from batchwell.storage.context import ReadContext
from batchwell.storage.random import derive_key
from batchwell.storage.types import Array, Rows, Values
from batchwell.transforms.base import Run
from batchwell.transforms.collate import plain
from batchwell.transforms.pipeline import Pipeline

VALID = "valid"
_SUBSTITUTE_TRIES = 64


@dataclass
class Job:
    key: int  # of the seed and the epoch
    positions: Rows
    rows: Rows
    # How many of the rows count. The rest only fill the batch.
    real: int
    # Fields that the loader had in memory.
    held: dict[str, Values] = field(default_factory=dict)


@dataclass
class Result:
    batch: Any
    costs: Costs
    # Each row that was replaced, with its error's message.
    skipped: list[tuple[int, str]]


@dataclass
class Assembler:
    reader: ColumnReader | ObjectReader
    pipeline: Pipeline
    output: Any
    pad_last: bool
    max_errors: int

    @property
    def runs_users_code(self) -> bool:
        return isinstance(self.reader, ObjectReader) or self.pipeline.runs_users_code

    def without(self, names: Collection[str]) -> Assembler:
        """A copy that lacks the values of fields that every job will hold."""
        columns = dict(self.reader.columns)
        for name in names:
            columns[name] = MemoryColumn(no_values(columns[name].field), columns[name].field)
        return replace(self, reader=ColumnReader(columns, self.reader.length)) if names else self

    def __call__(self, job: Job, context: ReadContext, own_globals: bool) -> Result:
        costs = Costs()
        run = Run(job.key, job.positions, job.rows, context, own_globals)
        failed: dict[int, DataError] = {}
        try:
            batch, form = self._make(run, job.held, costs)
        except DataError:
            if not self.max_errors or not self._find_failures(run, np.arange(len(job.rows)), failed, job.real):
                raise
            rows = job.rows.copy()
            for place in failed:
                rows[place] = self._substitute(run, place, failed[place])
            batch, form = self._make(Run(job.key, job.positions, rows, context, own_globals), {}, costs)
        if self.pad_last or (self.max_errors and (isinstance(form, dict) or self.output is not None)):
            if VALID in batch:
                raise ValueError(
                    f"pad_last and max_errors add the field {VALID!r}, but there already is one. Rename it."
                )
            batch[VALID] = np.arange(len(job.rows)) < job.real
            batch[VALID][list(failed)] = False
        batch = {name: plain(values) for name, values in batch.items()}
        batch = restore(batch, form) if self.output is None else arrange(batch, self.output)
        costs.count(context, job.real, size_of(batch))
        return Result(batch, costs, [(int(job.rows[at]), str(error)) for at, error in failed.items() if at < job.real])

    def _make(self, run: Run, held: dict[str, Values], costs: Costs) -> tuple[dict[Any, Any], Any]:
        """The transformed fields, and the batch as read, which has the form of the data's samples."""
        context = run.context
        started, decoded = time.perf_counter(), context.decode_seconds
        form = self.reader.read(run, held)
        read, decoded_while_reading = time.perf_counter(), context.decode_seconds
        batch, _ = self.pipeline.run(as_fields(form), run)
        costs.read_seconds += read - started - (decoded_while_reading - decoded)
        costs.transform_seconds += time.perf_counter() - read - (context.decode_seconds - decoded_while_reading)
        return batch, form

    def _error_of(self, run: Run, positions: Rows, rows: Rows) -> DataError | None:
        try:
            self._make(Run(run.key, positions, rows, ReadContext(), run.own_globals), {}, Costs())
        except DataError as error:
            return error
        return None

    def _find_failures(self, run: Run, places: Array, failed: dict[int, DataError], real: int) -> bool:
        """Halve the batch until the bad rows stand alone. False if no row is bad by itself."""
        error = self._error_of(run, run.positions[places], run.rows[places])
        if error and len(places) == 1:
            failed[int(places[0])] = error
            if len(failed) > self.max_errors and places[0] < real:
                raise too_many_errors(str(error), self.max_errors) from error
        elif error:
            for half in np.array_split(places, 2):
                self._find_failures(run, half, failed, real)
        return bool(failed)

    def _substitute(self, run: Run, place: int, error: DataError) -> int:
        position = run.positions[place : place + 1]
        for attempt in range(_SUBSTITUTE_TRIES):
            row = derive_key(run.key, "substitute", int(position[0]), attempt) % self.reader.length
            if self._error_of(run, position, np.array([row])) is None:
                return row
        raise DataError(f"{error} No other row could be read in its place, in {_SUBSTITUTE_TRIES} tries.") from error


def too_many_errors(message: str, max_errors: int) -> DataError:
    return DataError(f"{message} That is more bad rows in this epoch than max_errors={max_errors} allows.")
