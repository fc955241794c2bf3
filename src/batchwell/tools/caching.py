"""Implements `Dataset.cache`, which holds transformed rows in memory or in a packed file."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Generator, Mapping
from pathlib import Path

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell._version import __version__
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column, Region, Wrapper, read_decoded
from batchwell.dataset.field import Field, fixed_shape, no_values, owned, shared_shape, summary
from batchwell.dataset.memory import SAMPLED_ROWS, IndexColumn, MemoryColumn, content_digest
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.table import Table
from batchwell.dataset.views import with_field
from batchwell.errors import DataError, listing
from batchwell.formats import hdf5
from batchwell.formats.api import Location, Request
from batchwell.formats.hdf5.packed_writer import packed_file
from batchwell.io.context import ReadContext
from batchwell.transforms.pipeline import Pipeline, Stages

_SPLIT = "all"
_Batch = tuple[dict[str, Values], dict[str, Field]]
_PROBED_ROWS = 16


def _spaced_rows(length: int) -> Rows:
    return np.linspace(0, length - 1, min(length, _PROBED_ROWS), dtype=np.int64)


def _refuse_objects(name: str, field: Field) -> None:
    if field.dtype.hasobject:
        raise DataError(
            f"A cache needs samples of one type and number of axes, but {name!r} gave Python objects. Leave it out "
            "with select(), or make it numbers or text. Opening with text= gives nested values as JSON."
        )


def _as_json(value: object) -> object:
    """Spell what JSON cannot. The repr of an object may be its address, which differs between calls."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else type(value).__name__


def _widened(name: str, known: Field, latest: Field) -> Field:
    _refuse_objects(name, latest)
    if known.dtype != latest.dtype or len(known.shape) != len(latest.shape):
        raise DataError(
            f"A cache needs samples of one type and number of axes, but {name!r} gave {summary(known)} "
            f"and {summary(latest)}."
        )
    return dataclasses.replace(known, shape=shared_shape([known.shape, latest.shape]))


class Results:
    """The transformed values of each run of rows. Iterating learns their `fields`."""

    def __init__(self, columns: Mapping[str, Column], pipeline: Pipeline) -> None:
        self._columns, self._pipeline = columns, pipeline
        self.length = len(next(iter(columns.values())))
        self.fields: dict[str, Field] = {}

    def _make(self, rows: Rows, key: int = 0) -> _Batch:
        return self._pipeline.read(self._columns, rows, key)

    def _digest(self, rows: Rows, key: int = 0) -> str:
        batch, fields = self._make(rows, key)
        objects = {name: [json.dumps(batch[name], default=_as_json)] for name in batch if fields[name].dtype.hasobject}
        return digest(repr(fields), content_digest(list((batch | objects).values())))

    def probe(self) -> str:
        """Return a digest of a few evenly spaced results, which shows a change in a file that a transform reads."""
        return self._digest(_spaced_rows(self.length))

    def refuse_random(self, caller: str) -> None:
        """Raise ValueError, which says that `caller` would freeze them, if the transforms draw random numbers."""
        random = self._pipeline.random_transforms()
        if not random and self._pipeline.runs_users_code and self.length:
            # A function shows that it draws from a global generator only by its results.
            rows = np.arange(min(self.length, _PROBED_ROWS))
            if self._digest(rows, key=0) != self._digest(rows, key=1):
                random = self._pipeline.unfused or ["PerSample or PerBatch"]
        if random:
            raise ValueError(
                f"{caller} would freeze the draws of the random transforms {listing(random)}. Give those to the Loader."
            )

    def __iter__(self) -> Generator[tuple[Rows, dict[str, Values]]]:
        for rows, (batch, fields) in scan(self._columns.values(), self._make, "Caching"):
            has_other_fields = self.fields and fields.keys() != self.fields.keys()
            if has_other_fields or any(len(values) != len(rows) for values in batch.values()):
                raise DataError("A cache needs the same fields for every row, but a transform changed their number.")
            self.fields = {name: _widened(name, self.fields.get(name, field), field) for name, field in fields.items()}
            yield rows, batch


def _in_memory(results: Results) -> dict[str, Column]:
    stores: dict[str, Values] = {}
    for rows, batch in results:
        for name, values in batch.items():
            field, store = results.fields[name], stores.get(name)
            if isinstance(values, np.ndarray) and None not in field.shape and not isinstance(store, list):
                store = np.empty((results.length, *values.shape[1:]), field.dtype) if store is None else store
                store[rows] = values
            else:
                if not isinstance(store, list):
                    store = [None] * results.length if store is None else list(store)
                for row, sample in zip(rows.tolist(), values, strict=True):
                    store[row] = owned(sample)
            stores[name] = store
    return {
        name: MemoryColumn(stores[name] if fixed_shape(field) is None else np.asarray(stores[name]), field)
        for name, field in results.fields.items()
    }


class _Cached(Wrapper):
    """A field of a cache file. It is known by its values, so a saved state still fits once the file is rebuilt."""

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        return self.base.read_runs(starts, counts, context, region)

    def fingerprint(self) -> str:
        rows = np.arange(0, len(self), max(1, len(self) // SAMPLED_ROWS))
        return digest(len(self), content_digest(self.read(rows, ReadContext())))


def _read_file(path: Path) -> dict[str, Column] | None:
    """Return the columns of a cache file, or None if there is none that opens."""
    try:
        table = hdf5.describe(Location(path), Request(hdf5.Options())).splits[_SPLIT].checked(str(path))
    except (DataError, OSError, KeyError):
        return None
    return {name: _Cached(column, column.field) for name, column in table.columns.items()}


class _ShapeChanged(Exception):
    """Later results vary on an axis that the file was laid out to have fixed."""


def _pack(path: Path, results: Results) -> None:
    with contextlib.closing(iter(results)) as batches:
        first_batch, fields = next(batches), results.fields
        layout = Table({name: with_field(IndexColumn(results.length), field) for name, field in fields.items()})
        with packed_file(path, {_SPLIT: layout}, None, overwrite=False, is_private=True) as put:
            for rows, batch in itertools.chain([first_batch], batches):
                if results.fields != fields:
                    raise _ShapeChanged
                for name, values in batch.items():
                    put(_SPLIT, name, rows, values)


def _write_file(path: Path, results: Results) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if path.exists() and _read_file(path) is None:
                # Another user's cache is unreadable, but not damaged, so this raises instead of deleting it.
                path.open("rb").close()
                path.unlink()
        while not os.path.lexists(path):
            # `results` remembers the wider shape. And another process that finished first may be reading its file.
            with contextlib.suppress(_ShapeChanged, FileExistsError):
                _pack(path, results)
    except OSError as error:
        raise OSError(
            error.errno,
            f"{path.parent}: cannot write the cache: {error.strerror or error}. Make room, or use another folder.",
        ) from error


def with_kept_rates(inputs: Mapping[str, Column], outputs: Mapping[str, Column]) -> dict[str, Column]:
    """Give sounds their rate again if a few rows are as long as before. Users' code does not say what it keeps."""

    def lengths(column: Column) -> list[int]:
        return list(map(len, read_decoded(column, _spaced_rows(len(column)), ReadContext())))

    columns = dict(outputs)
    for name, column in outputs.items():
        rate = inputs[name].field.rate if name in inputs else None
        if rate and column.field.rate is None and column.field.kind == "audio" and column.field.shape:
            # A bad row raises in its own batch.
            with contextlib.suppress(DataError):
                if lengths(column) == lengths(inputs[name]):
                    columns[name] = with_field(column, dataclasses.replace(column.field, rate=rate))
    return columns


def cache(
    columns: Mapping[str, Column], directory: str | os.PathLike[str] | None, transforms: Stages, key: str | None
) -> dict[str, Column]:
    """Return columns of the transformed rows, held in memory or in a file that is named for all they depend on."""
    if not isinstance(key, str | None):
        raise TypeError(f"key must be text, such as 'v1', not {key!r}.")
    pipeline = Pipeline(transforms, {name: column.field for name, column in columns.items()})
    results = Results(columns, pipeline)
    results.refuse_random("A cache")
    if not results.length:
        return {name: MemoryColumn(no_values(column.field), column.field) for name, column in columns.items()}
    if directory is None:
        return with_kept_rates(columns, _in_memory(results))
    sources = (f"{name} {column.field.classes} {column.cache_key()}" for name, column in columns.items())
    # The probe is compared with an earlier probe, not with the cached rows, since a result may depend on its batch.
    stem = digest(__version__, pipeline.cache_key(key), "" if transforms is None else results.probe(), *sources)
    path = Path(directory).expanduser().absolute() / f"{stem}.batchwell-cache"
    cached = _read_file(path)
    if cached is None:
        _write_file(path, results)
        cached = _read_file(path)
    if cached is None:
        raise OSError(
            f"{path}: the cache was changed as soon as it was written. Use a folder that nothing else writes to."
        )
    return with_kept_rates(columns, cached)
