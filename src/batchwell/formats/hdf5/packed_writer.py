"""Writes packed files: Fuel's HDF5 layout, for random reads. docs/formats/packed-files.md describes the format."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import math
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values, as_bytes
from batchwell.codecs.chunks import MAX_CHUNK_BYTES
from batchwell.codecs.image import image_decoding
from batchwell.codecs.video.recording import VideoDecoder
from batchwell.dataset.field import Field, fixed_shape, is_text, summary
from batchwell.dataset.scanning import read_column
from batchwell.dataset.table import Table
from batchwell.formats.hdf5 import packed_format
from batchwell.formats.hdf5.fuel import SplitLine, split_array
from batchwell.formats.hdf5.heap import MAX_ITEM_BYTES
from batchwell.formats.hdf5.packed_matrices import MatrixToPack, MatrixWriter, consecutive_spans
from batchwell.io.atomic import atomic_file

# The index entry of a chunk takes as much room as compressing a smaller row could save.
_LEAST_COMPRESSED_ROW = 65
_LABELS = {"h": "height", "w": "width", "c": "channel"}
# The first version whose attributes may pass 64 KiB, as the split table of many fields does.
_HDF5_VERSION = "v108"
_NBYTES, _SHAPE = operator.attrgetter("nbytes"), operator.attrgetter("shape")
# The keys of an entry that earlier readers cannot do without, each with the version that brought it.
_KEY_VERSIONS = {"dtype": 2, "large": 2, "sparse": 3, "rate": 3}
_Decoding = packed_format.PackedImages | packed_format.PackedVideos


def _axis_labels(field: Field) -> list[str]:
    return [_LABELS.get(letter, letter) for letter in field.axes] if field.axes else [""] * len(field.shape)


def _storable(dtype: DType) -> DType:
    return h5py.opaque_dtype(dtype) if dtype.kind in "Mm" else dtype


def _objects(items: Sequence[object], dtype: DType) -> Array:
    return np.fromiter(items, dtype, len(items))


def _put(array: h5py.Dataset, rows: Rows, values: Array) -> None:
    """Write each stretch of consecutive rows in one call. h5py's indexing is slower, and mishandles ragged values."""
    if not values.size:
        return
    space, rest = array.id.get_space(), array.shape[1:]
    for start, stop in consecutive_spans(rows):
        shape = (stop - start, *rest)
        space.select_hyperslab((int(rows[start]), *[0] * len(rest)), shape)
        array.id.write(h5py.h5s.create_simple(shape), space, values[start:stop])


class _ArrayWriter(ABC):
    """Fills one source of the file, with its rows in any order."""

    # Whether some text had to be escaped.
    escaped = False
    # The rows that are too large for HDF5's heap.
    large: tuple[int, ...] = ()

    def __init__(self, array: h5py.Dataset, labels: list[str]) -> None:
        self._array = array
        array.attrs["DIMENSION_LABELS"] = np.array(["batch", *labels], h5py.string_dtype())

    @abstractmethod
    def put(self, rows: Rows, values: Values) -> None: ...


class _FixedWriter(_ArrayWriter):
    """Writes samples of one shape, each as a chunk of its own if they are compressed."""

    def __init__(self, file: h5py.File, name: str, field: Field, length: int, compression: str | None) -> None:
        shape, layout = fixed_shape(field) or (), {}
        row_bytes = math.prod(shape) * field.dtype.itemsize
        if compression and length and _LEAST_COMPRESSED_ROW <= row_bytes <= MAX_CHUNK_BYTES:
            layout = {"chunks": (1, *shape), "compression": compression, "shuffle": field.dtype.itemsize > 1}
        self._dtype = _storable(field.dtype)
        super().__init__(file.create_dataset(name, (length, *shape), self._dtype, **layout), _axis_labels(field))

    def put(self, rows: Rows, values: Values) -> None:
        values = np.ascontiguousarray(values)
        _put(self._array, rows, values.view(self._dtype) if values.dtype.kind in "Mm" else values)


class _SparseWriter(_ArrayWriter):
    """Writes a sparse matrix beside its source, whose rows are empty."""

    def __init__(self, file: h5py.File, name: str, parts: Sequence[MatrixToPack]) -> None:
        super().__init__(file.create_dataset(name, (sum(map(len, parts)), 0), parts[0].field.dtype), [""])
        self._matrix = MatrixWriter(file, packed_format.matrix_path(name), parts)

    def put(self, rows: Rows, values: Values) -> None:
        self._matrix.put(rows, values)


class _TextWriter(_ArrayWriter):
    """Writes text, and escapes as JSON what HDF5's strings cannot hold."""

    def __init__(self, file: h5py.File, name: str, field: Field, length: int) -> None:
        varies = None in field.shape
        shape = (length,) if varies else (length, *field.shape)
        super().__init__(file.create_dataset(name, shape, h5py.string_dtype()), [] if varies else _axis_labels(field))

    def _stored(self, item: object) -> bytes:
        if isinstance(item, str) and "\0" not in item and not item.startswith(packed_format.ESCAPE):
            try:
                return item.encode()
            except UnicodeEncodeError:
                pass
        self.escaped = True
        return (packed_format.ESCAPE + json.dumps(item, default=np.ndarray.tolist)).encode()

    def put(self, rows: Rows, values: Values) -> None:
        items, rest = list(values), self._array.shape[1:]
        for _ in rest:
            items = list(itertools.chain.from_iterable(items))
        stored = _objects(list(map(self._stored, items)), self._array.dtype)
        _put(self._array, rows, stored.reshape(len(rows), *rest))


class _FlatWriter(_ArrayWriter):
    """Writes a flat array of any length in each row."""

    def __init__(self, file: h5py.File, name: str, dtype: DType, length: int) -> None:
        super().__init__(file.create_dataset(name, (length,), h5py.vlen_dtype(dtype)), [])

    def put(self, rows: Rows, values: Values) -> None:
        largest = max(map(_NBYTES, values))
        if largest > MAX_ITEM_BYTES:
            raise ValueError(
                f"An image file of {self._array.name!r} takes {largest:,} bytes, over the limit of {MAX_ITEM_BYTES:,}. "
                "Leave it out with subset()."
            )
        _put(self._array, rows, _objects(list(map(np.ndarray.ravel, values)), self._array.dtype))


def _flatten(sample: Array | list[Array], nesting: list[int], pieces: list[Array]) -> None:
    """Append a sample's arrays to `pieces`, and the lengths and shapes that restore it to `nesting`."""
    if isinstance(sample, list):
        nesting.append(len(sample))
        for item in sample:
            _flatten(item, nesting, pieces)
    else:
        nesting += [packed_format.ARRAY_FOLLOWS, *np.shape(sample)]
        pieces.append(np.ravel(sample))


class _VaryingWriter(_FlatWriter):
    """Writes samples whose shapes vary as flat arrays, with their shapes in a dimension scale."""

    def __init__(self, file: h5py.File, name: str, field: Field, length: int) -> None:
        self._dtype = _storable(field.dtype)
        self._rank = len(field.shape)
        self._source = name
        self._no_sample = np.empty([size or 0 for size in field.shape], self._dtype)
        super().__init__(file, name, self._dtype, length)
        self._scales = file.create_group(f"{packed_format.EXTRAS_GROUP}/{name}")
        self._shapes = self._scale("shapes", shape=(length, self._rank), dtype=np.int64)
        self._scale("shape_labels", data=np.array([label.encode() for label in _axis_labels(field)], "S"))
        self._nesting: h5py.Dataset | None = None

    def _scale(self, name: str, **content: object) -> h5py.Dataset:
        scale = self._scales.create_dataset(name, **content)
        scale.make_scale(name)
        self._array.dims[0].attach_scale(scale)
        return scale

    def _make_plain(self, rows: Rows, samples: list[Any]) -> dict[int, Array]:
        """Flatten nested samples and write out the large ones, in place. Return the nestings by their places."""
        nestings = {}
        for place, sample in enumerate(samples):
            if isinstance(sample, list):
                nesting, pieces = list[int](), [np.empty(0, self._dtype)]
                _flatten(sample, nesting, pieces)
                samples[place] = np.concatenate(pieces).reshape(*[1] * (self._rank - 1), -1)
                nestings[place] = np.array(nesting, np.int64)
            if samples[place].nbytes > MAX_ITEM_BYTES:
                self.large += (int(rows[place]),)
                path = packed_format.large_path(self._source, self.large[-1])
                self._array.file.create_dataset(path, data=samples[place][None].view(self._dtype))
                samples[place] = self._no_sample
        return nestings

    def put(self, rows: Rows, values: Values) -> None:
        samples = list(values)
        are_plain = list not in set(map(type, samples)) and max(map(_NBYTES, samples)) <= MAX_ITEM_BYTES
        nestings = {} if are_plain else self._make_plain(rows, samples)
        # Unlike `ravel`, this makes no new object for a sample that is flat already.
        flat: list[Any] = list(map(np.ascontiguousarray if self._rank == 1 else np.ndarray.ravel, samples))
        stored = [sample.view(self._dtype) for sample in flat] if self._dtype.kind in "Mm" else flat
        _put(self._array, rows, _objects(stored, self._array.dtype))
        sizes = np.fromiter(itertools.chain.from_iterable(map(_SHAPE, samples)), np.int64)
        _put(self._shapes, rows, sizes.reshape(len(rows), self._rank))
        if nestings:
            if self._nesting is None:
                self._nesting = self._scale("nesting", shape=self._array.shape, dtype=h5py.vlen_dtype(np.int64))
            _put(self._nesting, rows[list(nestings)], _objects(list(nestings.values()), self._nesting.dtype))


class _ShieldedFile(io.RawIOBase):
    """A file whose writes never fail, since HDF5 cannot close a file after a failure, and may crash.

    From the first failure on they are kept in memory, where HDF5 can read them back, until `check` is called.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._position = 0
        self._failed_writes: list[tuple[int, bytes]] = []
        # An exception's frames would hold HDF5's objects, which hold this one, in a cycle that is never freed.
        self._errno: int | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = self._file.seek(offset, whence) if whence == os.SEEK_END else offset
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        start, stop = self._position, self._position + len(buffer)
        self._file.seek(start)
        data = bytearray(self._file.read(stop - start).ljust(stop - start, b"\0"))
        for offset, content in self._failed_writes:
            if (first := max(start, offset)) < (last := min(stop, offset + len(content))):
                data[first - start : last - start] = content[first - offset : last - offset]
        memoryview(buffer).cast("B")[:] = data
        self._position = stop
        return stop - start

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._errno = self._errno or error.errno

    def write(self, data: memoryview) -> int:  # type: ignore[override]
        rest = memoryview(data).cast("B")
        with self._noting_failure():
            self._file.seek(self._position)
            while rest and self._errno is None:
                rest = rest[self._file.write(rest) :]
        if rest:
            self._failed_writes.append((self._position, bytes(data)))
        self._position += len(data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            self._file.truncate(size)
        return size or 0

    def check(self) -> None:
        if self._errno is not None:
            raise OSError(self._errno, os.strerror(self._errno))


@contextlib.contextmanager
def _output_file(path: Path, overwrite: bool, is_private: bool) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Yield the file, and a function that raises once a write has failed."""
    try:
        with (
            atomic_file(path, overwrite=overwrite, is_private=is_private) as buffered,
            io.FileIO(buffered.fileno(), "r+", False) as raw,
        ):
            shielded = _ShieldedFile(raw)
            with h5py.File(shielded, "w", libver=(_HDF5_VERSION, _HDF5_VERSION)) as file:
                yield file, shielded.check
            shielded.check()
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{error.strerror}; nothing was written", str(path)) from error


def _can_store(field: Field) -> bool:
    try:
        return is_text(field) or bool(h5py.h5t.py_create(_storable(field.dtype), logical=True))
    except (TypeError, ValueError):
        return False


def _needs_bytes(field: Field) -> bool:
    """Tell whether HDF5 lacks a field's type, or would give it back as another."""
    return not _can_store(field) or (field.dtype.names is None and field.dtype.kind in "SV")


def _bytes_of(values: Any) -> Any:
    if isinstance(values, list):
        return list(map(_bytes_of, values))
    return as_bytes(np.ascontiguousarray(values)).reshape(*values.shape, values.dtype.itemsize)


@dataclass
class _PlannedSource:
    """One array of the file: a field, over all the splits in which it has the same description."""

    path: str
    name: str
    field: Field
    encoded: _Decoding | None
    is_sparse: bool
    rows: dict[str, range] = dataclasses.field(default_factory=dict)
    matrices: list[MatrixToPack] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def is_bytes(self) -> bool:
        return _needs_bytes(self.field)

    @property
    def length(self) -> int:
        return sum(map(len, self.rows.values()))


def _array_path(name: str, taken: Collection[str]) -> str:
    """Return the field's own name where HDF5 allows it, and otherwise the nearest that is free."""

    def is_free(path: str) -> bool:
        others = (*taken, packed_format.EXTRAS_GROUP)
        return not any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") for other in others)

    if name.isprintable() and not {"", "."} & set(name.split("/")) and is_free(name):
        return name
    plain = "".join(letter if letter.isprintable() and letter != "/" else "_" for letter in name).strip("_.") or "field"
    return next(filter(is_free, itertools.chain([plain], (f"{plain}_{number}" for number in itertools.count(2)))))


def _plan_sources(tables: Mapping[str, Table]) -> list[_PlannedSource]:
    sources: dict[tuple[str, Field, _Decoding | None, bool], _PlannedSource] = {}
    for split, table in tables.items():
        for name, column in table.columns.items():
            if column.field.dtype.hasobject and not _can_store(column.field):
                raise TypeError(
                    f"The field {name!r} is {summary(column.field)}, which HDF5 cannot hold. Drop it with select()."
                )
            encoded: _Decoding | None = None
            if isinstance(column.decoder, VideoDecoder):
                encoded = packed_format.PackedVideos(column.decoder.fps and float(column.decoder.fps))
            elif decoding := image_decoding(column.decoder):
                without_mode = decoding.convert and decoding.keeps_all
                encoded = packed_format.PackedImages(
                    decoding.dtype.name, decoding.convert, decoding.exif, decoding.max_pixels, without_mode
                )
            key = (name, column.field, encoded, isinstance(column, MatrixToPack))
            if key not in sources:
                sources[key] = _PlannedSource(_array_path(name, [source.path for source in sources.values()]), *key)
            start = sources[key].length
            sources[key].rows[split] = range(start, start + len(column))
            if isinstance(column, MatrixToPack):
                sources[key].matrices.append(column)
    # Fields keep their order, however many arrays each has.
    order = {name: place for place, name in enumerate(dict.fromkeys(name for name, *_ in sources))}
    return sorted(sources.values(), key=lambda source: order[source.name])


def _split_table(splits: Collection[str], sources: list[_PlannedSource]) -> Array:
    """Return Fuel's `split` attribute, which gives the rows of each source in each split."""
    lines = []
    for split, source in itertools.product(splits, sources):
        rows = source.rows.get(split, range(0))
        lines.append(SplitLine(split, source.path, rows.start, rows.stop, None, split in source.rows))
    return split_array(lines)


def _create_array(file: h5py.File, source: _PlannedSource, compression: str | None) -> _ArrayWriter:
    name, length = source.path, source.length
    field = packed_format.as_bytes_field(source.field) if source.is_bytes else source.field
    if source.is_sparse:
        return _SparseWriter(file, name, source.matrices)
    if source.encoded:
        return _FlatWriter(file, name, np.dtype(np.uint8), length)
    if is_text(field):
        return _TextWriter(file, name, field, length)
    if None in field.shape:
        return _VaryingWriter(file, name, field, length)
    return _FixedWriter(file, name, field, length, compression)


def _entry(source: _PlannedSource, writer: _ArrayWriter) -> dict[str, Any]:
    """Return a source's entry in `batchwell_fields`, with the keys of later versions only where it needs them."""
    field = source.field
    described = packed_format.PackedField(
        name=source.name,
        shape=field.shape,
        axes=field.axes,
        kind=field.kind,
        classes=field.classes,
        encoded=source.encoded,
        escaped=writer.escaped,
        dtype=np.lib.format.dtype_to_descr(field.dtype) if source.is_bytes else None,
        large=writer.large,
        flip_idx=field.flip_idx,
        sparse=source.is_sparse,
        rate=field.rate and float(field.rate),
    )
    # `asdict` would rebuild the names of the columns, which are no plain tuple.
    entry = dataclasses.asdict(described) | {"columns": field.columns}
    for key in ("flip_idx", "columns"):
        if entry[key] is None:
            del entry[key]
    return {key: value for key, value in entry.items() if value or key not in _KEY_VERSIONS}


def _write_times(file: h5py.File, path: str, tables: Sequence[Table]) -> None:
    """Record the time of each row if all the splits have one, so that a gap still shows."""
    columns = [table.times for table in tables if table.times is not None]
    kinds = {column.field.dtype.kind for column in columns}
    if len(columns) == len(tables) and kinds in ({"M"}, {"m"}):
        dtype = "<M8[ns]" if kinds == {"M"} else "<m8[ms]"
        file[path] = np.concatenate([read_column("time", column) for column in columns]).astype(dtype).view(np.int64)
        file[path].attrs.update({"dtype": dtype, "name": columns[0].meaning["name"]})
        file.attrs[packed_format.TIMES_ATTRIBUTE] = path


@contextlib.contextmanager
def packed_file(
    path: Path,
    tables: Mapping[str, Table],
    compression: str | None,
    overwrite: bool,
    is_private: bool = False,
    groups: Array | None = None,
) -> Iterator[Callable[[str, str, Rows, Values], None]]:
    """Lay out a file for the splits in `tables`, and yield `put(split, field, rows, values)`, which fills it.

    Rows may come in any order. The values of a column that has a `decoding` are the bytes of its image files. The file
    appears only if the block ends without an error. `groups` is the array that `batchwell_groups` names.
    """
    sources = _plan_sources(tables)
    by_field = {(split, source.name): source for source in sources for split in source.rows}
    # HDF5 calls back into Python to write. On its own thread, Ctrl-C cannot land inside such a call.
    with _output_file(path, overwrite, is_private) as (file, check), ThreadPoolExecutor(1, "batchwell-write") as thread:
        arrays = {source.path: _create_array(file, source, compression) for source in sources}

        def put(split: str, name: str, rows: Rows, values: Values) -> None:
            source = by_field[split, name]
            values = _bytes_of(values) if source.is_bytes else values
            thread.submit(arrays[source.path].put, rows + source.rows[split].start, values).result()
            check()

        yield put
        entries = {source.path: _entry(source, arrays[source.path]) for source in sources}
        if groups is not None:
            file.attrs[packed_format.GROUPS_ATTRIBUTE] = where = (
                f"{packed_format.EXTRAS_GROUP}/{_array_path('groups', arrays)}"
            )
            file[where] = groups
        _write_times(file, f"{packed_format.EXTRAS_GROUP}/{_array_path('times', arrays)}", list(tables.values()))
        file.attrs["split"] = _split_table(tables, sources)
        file.attrs[packed_format.FIELDS_ATTRIBUTE] = json.dumps(entries)
        # Earlier releases go on reading the files that need nothing new.
        versions = (_KEY_VERSIONS.get(key, 1) for entry in entries.values() for key in entry)
        file.attrs[packed_format.VERSION_ATTRIBUTE] = max(versions, default=1)
