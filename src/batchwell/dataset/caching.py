"""Does the work of `Dataset.cache`, which decodes and transforms every row once."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell._version import __version__
from batchwell.dataset import cache_file
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, fixed_shape, shared_shape, summary
from batchwell.dataset.memory import MemoryColumn, content_digest
from batchwell.dataset.pipeline import Pipeline, Stages
from batchwell.dataset.values import no_values, owned
from batchwell.errors import DataError, listing

_Batch = tuple[dict[str, Values], dict[str, Field]]
_PROBED_ROWS = 16


def _widened(name: str, known: Field, found: Field) -> Field:
    if found.dtype.hasobject or known.dtype != found.dtype or len(known.shape) != len(found.shape):
        raise DataError(
            f"A cache needs samples of one type and number of axes, but {name!r} gave {summary(known)} "
            f"and {summary(found)}."
        )
    return dataclasses.replace(known, shape=shared_shape([known.shape, found.shape]))


class _Results:
    """This yields each run of rows with its transformed values, and learns their `fields` on the way."""

    def __init__(self, columns: Mapping[str, Column], pipeline: Pipeline) -> None:
        self._columns, self._pipeline = columns, pipeline
        self.length = len(next(iter(columns.values())))
        self.fields: dict[str, Field] = {}

    def _make(self, rows: Rows) -> _Batch:
        return self._pipeline.read(self._columns, rows)

    def refuse_random(self) -> None:
        random = self._pipeline.random_transforms()
        if not random and self._pipeline.runs_users_code and self.length:
            # A function shows that it draws from a global generator only by its results.
            rows = np.arange(min(self.length, _PROBED_ROWS))
            if len({content_digest(list(self._make(rows)[0].values())) for _ in range(2)}) > 1:
                random = ["PerSample or PerBatch"]
        if random:
            raise ValueError(
                f"A cache would freeze the draws of the random transforms {listing(random)}. Give those to the Loader."
            )

    def __iter__(self) -> Iterator[tuple[Rows, dict[str, Values]]]:
        for rows, (batch, fields) in scan(self._columns.values(), self._make, "Caching"):
            if (self.fields and fields.keys() != self.fields.keys()) or any(
                len(v) != len(rows) for v in batch.values()
            ):
                raise DataError("A cache needs the same fields for every row, but a transform changed their number.")
            self.fields = {name: _widened(name, self.fields.get(name, field), field) for name, field in fields.items()}
            yield rows, batch


def _in_memory(results: _Results) -> dict[str, Column]:
    held: dict[str, Values] = {}
    for rows, batch in results:
        for name, values in batch.items():
            field, store = results.fields[name], held.get(name)
            if isinstance(values, np.ndarray) and None not in field.shape and not isinstance(store, list):
                store = np.empty((results.length, *values.shape[1:]), field.dtype) if store is None else store
                store[rows] = values
            else:
                if not isinstance(store, list):
                    store = [None] * results.length if store is None else list(store)
                for row, sample in zip(rows.tolist(), values, strict=True):
                    store[row] = owned(sample)
            held[name] = store
    return {
        name: MemoryColumn(held[name] if fixed_shape(field) is None else np.asarray(held[name]), field)
        for name, field in results.fields.items()
    }


def cache(
    columns: Mapping[str, Column], directory: str | os.PathLike[str] | None, transforms: Stages
) -> dict[str, Column]:
    pipeline = Pipeline(transforms, {name: column.field for name, column in columns.items()})
    results = _Results(columns, pipeline)
    results.refuse_random()
    if not results.length:
        return {name: MemoryColumn(no_values(column.field), column.field) for name, column in columns.items()}
    if directory is None:
        return _in_memory(results)
    sources = (f"{name} {column.field.classes} {column.cache_key()}" for name, column in columns.items())
    path = Path(directory).expanduser() / f"{digest(__version__, pipeline.cache_key(), *sources)}.batchwell-cache"
    cached = cache_file.read(path)
    if cached is None:
        cache_file.write(path, results, results.length, lambda: results.fields)
        cached = cache_file.read(path)
    if cached is None:
        raise OSError(
            f"{path}: the cache was changed as soon as it was written. Use a folder that nothing else writes to."
        )
    return cached
