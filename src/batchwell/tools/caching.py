"""The work of `Dataset.cache`, in memory or in a file of raw samples, an index of them and a footer.

A packed file would not do. It holds neither samples of over 1 GiB whose shapes vary nor structured types with text or
dates, and its reader fetches a whole episode for each window.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, as_bytes
from batchwell._native.hashing import digest
from batchwell._version import __version__
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column, FileColumn, Layout, Region, Storage
from batchwell.dataset.field import Field, fixed_shape, no_values, owned, shared_shape, summary
from batchwell.dataset.memory import SAMPLED_ROWS, MemoryColumn, content_digest
from batchwell.errors import DataError, listing
from batchwell.io.atomic import atomic_file
from batchwell.io.context import ReadContext
from batchwell.io.local import local_file
from batchwell.io.store import File, FileSet
from batchwell.transforms.pipeline import Pipeline, Stages

# The offset of the index, the length of the description, their CRC, the file's modification time, and the magic.
_FOOTER = struct.Struct("<qqIq8s")
_MAGIC = b"bwcache1"
# Stands for the shape of a sample that is text, or a list of arrays.
_AS_JSON = -1


class _CachedColumn(FileColumn):
    """A field of a cache file. Each row of `index` has a sample's offset and size, then its shape if that varies."""

    def __init__(self, file: File, name: str, field: Field, index: Array) -> None:
        super().__init__(file, field, len(index), name)
        self._files, self._index = FileSet([file]), index

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        offsets, sizes = self._index[:, 0][rows], self._index[:, 1][rows]
        data = context.empty((int(sizes.sum()),), np.uint8)
        self._files.read_ranges(offsets, sizes, data, context)
        shape = fixed_shape(self.field)
        if shape is not None:
            return data.view(self.field.dtype).reshape(len(rows), *shape)
        pieces = np.split(data, np.cumsum(sizes[:-1]))
        return list(map(self._sample, pieces, self._index[rows, 2:].tolist()))

    def _shapes(self) -> Rows | None:
        """Return each sample's shape, or None if some are not plain arrays."""
        if (shape := fixed_shape(self.field)) is not None:
            return np.broadcast_to(np.array(shape, np.int64), (len(self), len(shape)))
        return self._index[:, 2:] if self._are_arrays else None

    @functools.cached_property
    def _are_arrays(self) -> bool:
        return bool((self._index[:, 2] != _AS_JSON).all())

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        if (shapes := self._shapes()) is None:
            return super().read_region(rows, context, region)
        return region.fetch(self._files, None, self._index[:, 0][rows], shapes[rows], self.field.dtype, context)

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return super().sizes_on_axis(axis) if (shapes := self._shapes()) is None else shapes[:, axis]

    def stored_layout(self) -> Layout:
        return Layout(None if self._shapes() is None else (), False)

    def _sample(self, data: Array, shape: list[int]) -> Any:
        dtype = self.field.dtype
        if shape[0] != _AS_JSON:
            return data.view(dtype).reshape(shape)
        return json.loads(
            data.tobytes(), object_hook=lambda a: np.frombuffer(bytearray.fromhex(a["hex"]), dtype).reshape(a["shape"])
        )

    def row_bytes(self) -> int:
        return int(self._index[:, 1].mean())

    def storage(self) -> Storage:
        return Storage("cache file")

    def fingerprint(self) -> str:
        rows = np.arange(0, len(self), max(1, len(self) // SAMPLED_ROWS))
        return digest(len(self), content_digest(self.read(rows, ReadContext())))


def _append_sample(file: BinaryIO, sample: Any, rank: int) -> list[int]:
    if isinstance(sample, np.ndarray):
        return [file.write(sample.tobytes()), *sample.shape]
    text = json.dumps(sample, default=lambda array: {"shape": array.shape, "hex": array.tobytes().hex()})
    return [file.write(text.encode())] + [_AS_JSON] * max(1, rank)


def _append(file: BinaryIO, values: Values, rank: int) -> Array:
    """Write samples, and return their rows of the index."""
    start = file.tell()
    if isinstance(values, np.ndarray):
        file.write(as_bytes(values).data)
        described = np.tile([values.nbytes // len(values), *values.shape[1:]], (len(values), 1))
    else:
        described = np.array([_append_sample(file, sample, rank) for sample in values])
    return np.column_stack([start + np.cumsum(described[:, 0]) - described[:, 0], described]).astype("<i8")


def _write(
    file: BinaryIO,
    batches: Iterable[tuple[Rows, Mapping[str, Values]]],
    length: int,
    fields: Callable[[], Mapping[str, Field]],
) -> None:
    indexes: dict[str, Array] = {}
    for rows, batch in batches:
        for name, values in batch.items():
            entries = _append(file, values, len(fields()[name].shape))
            if name not in indexes:
                indexes[name] = np.empty((length, entries.shape[1]), "<i8")
            indexes[name][rows] = entries
    described, tail = [], bytearray()
    for name, field in fields().items():
        index = indexes[name] if fixed_shape(field) is None else indexes[name][:, :2]
        tail += index.tobytes()
        dtype = np.lib.format.dtype_to_descr(field.dtype)
        described.append({**vars(field), "name": name, "dtype": dtype, "index": index.shape})
    description = json.dumps(described).encode()
    tail += description
    # Any later write moves the time off this mark, which shows damage without reading the whole file. It is even,
    # for file systems that keep no finer times.
    mark = int(time.time()) // 2 * 2 - 2
    file.write(tail + _FOOTER.pack(file.tell(), len(description), zlib.crc32(tail), mark, _MAGIC))
    file.flush()
    os.utime(file.fileno() if os.utime in os.supports_fd else file.name, (mark, mark))


def _write_file(
    path: Path,
    batches: Iterable[tuple[Rows, Mapping[str, Values]]],
    length: int,
    fields: Callable[[], Mapping[str, Field]],
) -> None:
    """Write the cache of `length` rows. `fields` describes the batches seen so far."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if _read_file(path) is None:
                # Another user's cache is unreadable, but not damaged, so this raises instead of deleting it.
                path.open("rb").close()
                path.unlink()
        # When two processes build one cache, the first to finish may already be reading it.
        with contextlib.suppress(FileExistsError), atomic_file(path, overwrite=False, is_private=True) as file:
            _write(file, batches, length, fields)
    except OSError as error:
        raise OSError(
            error.errno,
            f"{path.parent}: cannot write the cache: {error.strerror or error}. Make room, or use another folder.",
        ) from error


def _field(entry: dict[str, Any]) -> Field:
    dtype = np.lib.format.descr_to_dtype(entry["dtype"])
    classes = None if entry["classes"] is None else tuple(entry["classes"])
    return Field(dtype, tuple(entry["shape"]), entry["axes"], entry["kind"], classes)


def _read_file(path: Path) -> dict[str, Column] | None:
    """Return the columns of a complete and untouched file, or else None."""
    try:
        file = local_file(path)
        end = file.size - _FOOTER.size
        start, description_size, crc, mark, magic = _FOOTER.unpack(file.read(end, _FOOTER.size))
        if magic != _MAGIC or path.stat().st_mtime_ns != mark * 10**9:
            return None
        tail = file.read(start, end - start)
    except (DataError, OSError):
        return None
    if zlib.crc32(tail) != crc:
        return None
    columns: dict[str, Column] = {}
    offset = 0
    for entry in json.loads(tail[-description_size:]):
        index = np.frombuffer(tail, "<i8", entry["index"][0] * entry["index"][1], offset).reshape(entry["index"])
        columns[entry["name"]] = _CachedColumn(file, entry["name"], _field(entry), index)
        offset += index.nbytes
    return columns


_Batch = tuple[dict[str, Values], dict[str, Field]]
_PROBED_ROWS = 16


def _refuse_objects(name: str, field: Field) -> None:
    if field.dtype.hasobject:
        raise DataError(
            f"A cache needs samples of one type and number of axes, but {name!r} gave Python objects. Leave it out "
            "with select(), or make it numbers or text."
        )


def _widened(name: str, known: Field, latest: Field) -> Field:
    _refuse_objects(name, latest)
    if known.dtype != latest.dtype or len(known.shape) != len(latest.shape):
        raise DataError(
            f"A cache needs samples of one type and number of axes, but {name!r} gave {summary(known)} "
            f"and {summary(latest)}."
        )
    return dataclasses.replace(known, shape=shared_shape([known.shape, latest.shape]))


class _Results:
    """The transformed values of each run of rows. Iterating learns their `fields`."""

    def __init__(self, columns: Mapping[str, Column], pipeline: Pipeline) -> None:
        self._columns, self._pipeline = columns, pipeline
        self.length = len(next(iter(columns.values())))
        self.fields: dict[str, Field] = {}

    def _make(self, rows: Rows, key: int = 0) -> _Batch:
        return self._pipeline.read(self._columns, rows, key)

    def _digest(self, rows: Rows, key: int = 0) -> str:
        batch, fields = self._make(rows, key)
        for name, field in fields.items():
            _refuse_objects(name, field)
        return digest(repr(fields), content_digest(list(batch.values())))

    def probe(self) -> str:
        """Return a digest of a few evenly spaced results, which shows a change in a file that a transform reads."""
        return self._digest(np.linspace(0, self.length - 1, min(self.length, _PROBED_ROWS), dtype=np.int64))

    def refuse_random(self) -> None:
        random = self._pipeline.random_transforms()
        if not random and self._pipeline.runs_users_code and self.length:
            # A function shows that it draws from a global generator only by its results.
            rows = np.arange(min(self.length, _PROBED_ROWS))
            if self._digest(rows, key=0) != self._digest(rows, key=1):
                random = self._pipeline.unfused or ["PerSample or PerBatch"]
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
    columns: Mapping[str, Column], directory: str | os.PathLike[str] | None, transforms: Stages, key: str | None
) -> dict[str, Column]:
    """Return columns of the transformed rows, held in memory or in a file that is named for all they depend on."""
    if not isinstance(key, str | None):
        raise TypeError(f"key must be text, such as 'v1', not {key!r}.")
    pipeline = Pipeline(transforms, {name: column.field for name, column in columns.items()})
    results = _Results(columns, pipeline)
    results.refuse_random()
    if not results.length:
        return {name: MemoryColumn(no_values(column.field), column.field) for name, column in columns.items()}
    if directory is None:
        return _in_memory(results)
    sources = (f"{name} {column.field.classes} {column.cache_key()}" for name, column in columns.items())
    # The probe is compared with an earlier probe, not with the cached rows, since a result may depend on its batch.
    stem = digest(__version__, pipeline.cache_key(key), "" if transforms is None else results.probe(), *sources)
    path = Path(directory).expanduser() / f"{stem}.batchwell-cache"
    cached = _read_file(path)
    if cached is None:
        _write_file(path, results, results.length, lambda: results.fields)
        cached = _read_file(path)
    if cached is None:
        raise OSError(
            f"{path}: the cache was changed as soon as it was written. Use a folder that nothing else writes to."
        )
    return cached
