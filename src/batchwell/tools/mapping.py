"""Implements `Dataset.map`, with columns whose transforms run as their rows are read."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell._native.threads import ProcessLock
from batchwell.dataset.collate import OBJECTS, plain
from batchwell.dataset.column import Column, Layout, Storage, Wrapper, ranges_of
from batchwell.dataset.field import Field, fits, fixed_shape, sample_bytes, shared_shape, size_of, summary
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.io.store import Range
from batchwell.tools.caching import Results, with_kept_rates
from batchwell.transforms.pipeline import Pipeline, Stages
from batchwell.transforms.transform import BatchContext
from batchwell.transforms.trial import trial_rows

T = TypeVar("T")

# Rows from all over could each cost a whole block, so runs of rows are tried in a few places.
_TRIED_PLACES, _TRIED_ROWS = 4, 8
_users_code = ProcessLock()


class _MapContext(BatchContext):
    """Calls users' code on one thread at a time. That draws nothing, so the global generators are left alone."""

    def call_users_code(self, stream: str, work: Callable[[], T], is_thread_safe: bool = False) -> T:
        with contextlib.nullcontext() if is_thread_safe else _users_code.lock:
            return work()


class _Mapping:
    """A pipeline over some columns, which all the fields that it gives share."""

    def __init__(self, columns: Mapping[str, Column], pipeline: Pipeline) -> None:
        self.columns, self.pipeline = columns, pipeline
        self.costliest = max(columns.values(), key=lambda column: column.row_bytes())

    def run(self, rows: Rows, context: ReadContext) -> tuple[dict[str, Values], dict[str, Field]]:
        """Return the transformed fields of some rows, and their descriptions."""
        stored = {name: column.read(rows, context) for name, column in self.columns.items()}
        map_context = _MapContext(0, rows, rows, context.pool)
        batch, fields = self.pipeline.run(stored, map_context)
        context.add_counts(map_context)
        for name, values in batch.items():
            if not (isinstance(values, list) or np.ndim(values)) or len(values) != len(rows):
                raise ValueError(f"map needs a sample of {name!r} for each row. Give this transform to the Loader.")
        return {name: plain(values) for name, values in batch.items()}, fields

    def take(self, name: str, rows: Rows, context: ReadContext) -> Values:
        """Return one field of some rows. The others wait in the context for their columns."""
        waiting: dict[str, Values] = context.once(self, rows, dict)
        if name not in waiting:
            waiting.update(self.run(rows, context)[0])
        if name not in waiting:
            raise DataError(f"{self.costliest.locate(int(rows[0]))}: the transforms of map gave no {name!r} here.")
        return waiting.pop(name)

    @functools.cached_property
    def cache_key(self) -> str:
        """Text that differs whenever the results might."""
        inputs = [f"{name} {column.cache_key()}" for name, column in self.columns.items()]
        # A function that cannot be told from another is never taken for the same.
        with contextlib.suppress(ValueError):
            tried = Results(self.columns, self.pipeline).probe() if self.pipeline.runs_users_code else ""
            return digest(self.pipeline.cache_key(None), tried, *inputs)
        return uuid.uuid4().hex


class _MappedColumn(Wrapper):
    """One field that a mapping gives. It has the blocks of the costliest input."""

    def __init__(self, mapping: _Mapping, name: str, field: Field, row_bytes: int) -> None:
        super().__init__(mapping.costliest, field)
        self.encoded, self.decoder, self.meaning = False, None, {}
        self._mapping, self._name, self._row_bytes = mapping, name, row_bytes

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values, field = self._mapping.take(self._name, rows, context), self.field
        if field.dtype.kind in "UO":
            return list(values)
        # Kernels trust the field, and only a few rows told what users' code gives.
        for place, sample in enumerate(values[:1] if isinstance(values, np.ndarray) else values):
            is_array = isinstance(sample, np.ndarray | np.generic)
            if not (is_array and sample.dtype == field.dtype and fits(sample.shape, field)):
                raise self._unlike(int(rows[place]), sample)
        return list(values) if fixed_shape(field) is None else np.ascontiguousarray(values)

    def _unlike(self, row: int, sample: object) -> DataError:
        actual = f"{sample.dtype} {sample.shape}" if isinstance(sample, np.ndarray | np.generic) else f"{sample!r:.60}"
        return DataError(
            f"{self.locate(row)}: map gives {actual} for {self._name!r}, but gave {summary(self.field)} for the rows "
            "that it tried. Return one type, or use cache(transforms=...), which looks at every row's shape."
        )

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return Column.sizes_on_axis(self, axis)

    def stored_layout(self) -> Layout:
        return Layout(None, self.base.stored_layout().has_blocks)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return ranges_of(self._mapping.columns.values(), rows)

    def row_bytes(self) -> int:
        return self._row_bytes

    def storage(self) -> Storage:
        stored = self.base.storage()
        return dataclasses.replace(stored, filters=(*stored.filters, "map"), in_memory=False)

    def fingerprint(self) -> str:
        return digest("map", self._name, *(column.fingerprint() for column in self._mapping.columns.values()))

    def cache_key(self) -> str:
        return digest(self._name, self._mapping.cache_key)

    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for column in self._mapping.columns.values() for path in column.paths()))

    def files_read(self) -> Iterable[str]:
        return (path for column in self._mapping.columns.values() for path in column.files_read())

    def close(self) -> None:
        for column in self._mapping.columns.values():
            column.close()


def _trial_fields(mapping: _Mapping) -> dict[str, tuple[Field, int]]:
    """Return each field as a few rows show it, and the size of one of its rows. Bad rows are left for their batch."""
    length, errors = len(mapping.costliest), []
    fields: dict[str, Field] = {}
    sizes: dict[str, list[int]] = {}
    firsts = sorted({length * place // _TRIED_PLACES for place in range(_TRIED_PLACES)})
    runs = [np.arange(first, min(first + _TRIED_ROWS, length)) for first in firsts]
    with contextlib.suppress(DataError):
        runs.append(trial_rows(mapping.columns, even_if_alike=False))
    for rows in filter(len, runs):
        try:
            batch, latest = mapping.run(rows, ReadContext())
        except DataError as error:
            errors.append(error)
            continue
        for name, field in latest.items():
            known = fields.setdefault(name, field)
            if known.dtype != field.dtype or len(known.shape) != len(field.shape):
                fields[name] = OBJECTS
            else:
                fields[name] = dataclasses.replace(known, shape=shared_shape([known.shape, field.shape]))
            sizes.setdefault(name, []).append(size_of(batch[name]) // len(rows))
    if not fields:
        raise errors[0] if errors else ValueError("map learns what its transforms give from some rows, and has none.")
    return {name: (field, sample_bytes(field) or max(1, int(np.mean(sizes[name])))) for name, field in fields.items()}


def _is_untouched(name: str, pipeline: Pipeline) -> bool:
    """Tell whether a field passes through as it is. Masks, boxes and keypoints may follow their image."""
    field = (pipeline.input_fields or {}).get(name)
    if field is None or field.kind not in (None, "image") or (pipeline.output_fields or {}).get(name) != field:
        return False
    return pipeline.inputs_for([name]) == [name] and not pipeline.transforms_of(name)


def _settled(declared: Field | None, tried: Field, outputs: Mapping[str, Field | None]) -> Field:
    """Return a mapped field. An axis that is declared to vary does so, even if it did not in the rows tried."""
    if declared is None or declared.kind != "mask":
        return declared or tried
    # What is declared of a mask leaves out how it follows its image.
    images = [field for field in outputs.values() if field and field.kind != "mask" and len(field.shape) > 1]
    sizes_vary = None in declared.shape and (not images or any(None in field.shape for field in images))
    return declared if sizes_vary else tried


def mapped(columns: Mapping[str, Column], transforms: Stages) -> dict[str, Column]:
    """Return the columns after the transforms. Those that no transform takes stay as they are."""
    pipeline = Pipeline(transforms, {name: column.field for name, column in columns.items()})
    untouched = [name for name in columns if _is_untouched(name, pipeline)]
    declared = pipeline.output_fields or {}
    inputs = pipeline.inputs_for([name for name in declared if name not in untouched])
    if not inputs:
        return dict(columns)
    mapping = _Mapping({name: columns[name] for name in inputs}, pipeline)
    Results(mapping.columns, pipeline).refuse_random("map")
    pipeline.run_trial(mapping.columns)
    tried = _trial_fields(mapping)
    results = {}
    for name in declared or tried:
        if name in untouched:
            results[name] = columns[name]
        else:
            field, row_bytes = tried[name]
            results[name] = _MappedColumn(mapping, name, _settled(declared.get(name), field, declared), row_bytes)
    return with_kept_rates(columns, results)
