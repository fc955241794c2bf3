"""Leads from a stored array to an epoch: through a source, what Fuel's datasets have in common, and a stream."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell._native.buffers import BufferPool
from batchwell._native.threads import core_share
from batchwell.compat.fuel.schemes import IterationScheme, SequentialExampleScheme
from batchwell.compat.fuel.subsets import FuelRequest, is_single, positions_of
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.field import sample_bytes
from batchwell.dataset.memory import MemoryColumn
from batchwell.formats.hdf5.columns import array_column
from batchwell.formats.hdf5.conventions import is_boolean, with_booleans
from batchwell.formats.hdf5.files import Hdf5File, bytes_of
from batchwell.formats.hdf5.fuel import with_shapes
from batchwell.formats.layout.names import NodePath
from batchwell.io.context import ReadContext

# Labels and the like are kept in memory: reading a few bytes costs a system call, as does reading an image.
_LONGEST_KEPT_ROW = 64
_MOST_KEPT_BYTES = 1 << 24
_POOLED_BUFFERS = 8


def object_array(samples: Values) -> Array:
    """Return the samples on one axis of objects, even if their shapes agree."""
    return np.fromiter(samples, object, len(samples))


def _encoded(text: Values | str) -> object:
    return bytes_of(text) if isinstance(text, str) else [_encoded(item) for item in text]


def _with_boolean_members(dtype: DType, array: h5py.Dataset, member: NodePath = ()) -> DType:
    base: DType
    if dtype.base.names:
        names = dtype.base.names
        base = np.dtype([(name, _with_boolean_members(dtype.base[name], array, (*member, name))) for name in names])
    else:
        base = np.dtype(bool) if dtype.base == np.uint8 and is_boolean(array, member) else dtype.base
    return np.dtype((base, dtype.shape)) if dtype.shape else base


class FuelSource:
    """A source has all the rows of one array. Make it inside `file.opened()`."""

    def __init__(self, file: Hdf5File, array: h5py.Dataset) -> None:
        self.shape: tuple[int, ...] = array.shape
        self._column = with_shapes(file.name, with_booleans(array_column(file, array), array), array)
        self._may_change = file.raw is None
        self.dtype = self._column.field.dtype
        if array.dtype.base.kind in "SO":
            self.dtype = np.dtype(array.dtype.base.str)
        elif self.dtype.names:
            self.dtype = _with_boolean_members(self.dtype, array)

    def __len__(self) -> int:
        return self.shape[0]

    @functools.cached_property
    def _fastest(self) -> Column:
        column, size = self._column, sample_bytes(self._column.field)
        if self._may_change or size is None or size > _LONGEST_KEPT_ROW or size * len(self) > _MOST_KEPT_BYTES:
            return column
        # One read of everything decodes each chunk once, where shuffled requests would do so again and again.
        return MemoryColumn(read_decoded(column, np.arange(len(self), dtype=np.int64), ReadContext()), column.field)

    def read(self, rows: Rows, context: ReadContext) -> Array:
        """Return rows in the form that h5py gave to Fuel."""
        values = read_decoded(self._fastest, rows, context)
        if self.dtype.kind == "S":
            return np.array(_encoded(values), self.dtype)
        if self.dtype.kind == "O" and len(self.shape) == 1:
            return object_array(values)
        return np.asarray(values, self.dtype)

    def close(self) -> None:
        self._column.close()


def names_in(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    """Return the names given for an argument, which must be one or more strings."""
    names = () if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} should be an iterable of one or more strings, such as a tuple, not {given!r}.")
    return names


class FuelDataset(ABC):
    """This is the base of Fuel's datasets. They need no state to read, so the state is always None."""

    # Each is a triple of a class, its arguments after the stream, and its keyword arguments.
    default_transformers: Sequence[tuple[Callable[..., Any], Sequence[object], Mapping[str, object]]] = ()
    # A pickle leaves these out, and they are made again on first use.
    not_pickled: tuple[str, ...] = ("_stored", "_pool", "_threads")

    provides_sources: tuple[str, ...]
    sources: tuple[str, ...]
    axis_labels: Mapping[str, Sequence[str]] | None
    num_examples: int

    @abstractmethod
    def get_data(self, state: object = None, request: FuelRequest | None = None) -> Sequence[Any]:
        """Return a value for each source."""

    @abstractmethod
    def _open_sources(self) -> list[FuelSource]:
        """Open the array of each source."""

    @functools.cached_property
    def _stored(self) -> list[FuelSource]:
        return self._open_sources()

    @functools.cached_property
    def _pool(self) -> BufferPool:
        return BufferPool(_POOLED_BUFFERS)

    @functools.cached_property
    def _threads(self) -> int:
        return core_share()

    @functools.cached_property
    def example_iteration_scheme(self) -> IterationScheme:
        return SequentialExampleScheme(self.num_examples)

    def _context(self) -> ReadContext:
        return ReadContext(self._pool, self._threads)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in self.not_pickled}

    def __len__(self) -> int:
        return self.num_examples

    def __getitem__(self, request: FuelRequest) -> Sequence[Any]:
        """Do `get_data` with Python's rules for an integer, which makes this a dataset for torch's DataLoader."""
        if is_single(request):
            index = operator.index(request)
            request = positions_of(index + len(self) if index < 0 else index, len(self), IndexError)[0]
        return self.get_data(None, request)

    def open(self) -> object:
        return None

    def close(self, state: object = None) -> object:
        """Release the file. A later read takes it again."""
        for source in vars(self).get("_stored", ()):
            source.close()
        return None

    def reset(self, state: object) -> object:
        self.close(state)
        return self.open()

    def next_epoch(self, state: object) -> object:
        return self.reset(state)

    def get_example_stream(self) -> DataStream:
        return DataStream(self, iteration_scheme=self.example_iteration_scheme)

    def apply_default_transformers(self, stream: object) -> Any:
        for transformer, arguments, keywords in self.default_transformers:
            stream = transformer(stream, *arguments, **keywords)
        return stream

    def filter_sources(self, data: Iterable[Any]) -> tuple[Any, ...]:
        """Take a value for each of `provides_sources`, and return those of `sources`."""
        return tuple(value for value, name in zip(data, self.provides_sources, strict=False) if name in self.sources)


class _Epoch(Iterator[Any]):
    """An epoch can be pickled at any point, which saves its place along with its stream."""

    def __init__(self, data_stream: DataStream, request_iterator: Iterator[FuelRequest] | None, as_dict: bool) -> None:
        self.data_stream, self.request_iterator, self.as_dict = data_stream, request_iterator, as_dict

    def __next__(self) -> Any:
        data = self.data_stream.get_data(None if self.request_iterator is None else next(self.request_iterator))
        return dict(zip(self.data_stream.sources, data, strict=True)) if self.as_dict else data


class DataStream:
    """A stream passes each request of `iteration_scheme` to `dataset`."""

    def __init__(
        self,
        dataset: FuelDataset,
        iteration_scheme: IterationScheme | None = None,
        axis_labels: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.dataset = dataset
        self.iteration_scheme = iteration_scheme
        self.sources = dataset.sources
        self.produces_examples = iteration_scheme is None or iteration_scheme.requests_examples
        if axis_labels is None and dataset.axis_labels:
            axis_labels = dict(dataset.axis_labels)
        if axis_labels and iteration_scheme is not None and self.produces_examples:
            axis_labels = {name: tuple(a for a in labels if a != "batch") for name, labels in axis_labels.items()}
        self.axis_labels = axis_labels
        self.data_state = dataset.open()
        self._fresh = True

    @classmethod
    def default_stream(cls, dataset: FuelDataset, **kwargs: Any) -> Any:
        """Return a stream over `dataset`, wrapped in its default transformers."""
        return dataset.apply_default_transformers(cls(dataset, **kwargs))

    def get_data(self, request: FuelRequest | None = None) -> Sequence[Any]:
        return self.dataset.get_data(self.data_state, request)

    def get_epoch_iterator(self, as_dict: bool = False) -> Iterator[Any]:
        """Return one epoch, of tuples in the order of `sources`, or of dicts."""
        if not self._fresh:
            self.next_epoch()
        self._fresh = False
        scheme = self.iteration_scheme
        return _Epoch(self, None if scheme is None else scheme.get_request_iterator(), as_dict)

    def iterate_epochs(self, as_dict: bool = False) -> Iterator[Iterator[Any]]:
        """Yield an iterator for each epoch, without end."""
        while True:
            yield self.get_epoch_iterator(as_dict=as_dict)

    def next_epoch(self) -> None:
        self.data_state = self.dataset.next_epoch(self.data_state)

    def reset(self) -> None:
        self.data_state = self.dataset.reset(self.data_state)
        self._fresh = True

    def close(self) -> None:
        self.data_state = self.dataset.close(self.data_state)
