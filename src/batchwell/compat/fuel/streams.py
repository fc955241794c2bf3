"""The base of Fuel's datasets, and the stream that iterates over one."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from batchwell._native.buffers import BufferPool
from batchwell._native.threads import core_share
from batchwell.compat.fuel.schemes import IterationScheme, SequentialExampleScheme
from batchwell.compat.fuel.sources import FuelSource
from batchwell.compat.fuel.subsets import FuelRequest, is_single, positions_of
from batchwell.io.context import ReadContext

_POOLED_BUFFERS = 8


def parse_names(argument: str, value: Iterable[str]) -> tuple[str, ...]:
    """Return the value of an argument that must be one or more strings."""
    names = () if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} should be an iterable of one or more strings, such as a tuple, not {value!r}.")
    return names


class FuelDataset(ABC):
    """The base of Fuel's datasets. They need no state to read, so the state is always None."""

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
    """An iterator over one epoch. It can be pickled at any point, which saves its place along with its stream."""

    def __init__(self, data_stream: DataStream, request_iterator: Iterator[FuelRequest] | None, as_dict: bool) -> None:
        self.data_stream, self.request_iterator, self.as_dict = data_stream, request_iterator, as_dict

    def __next__(self) -> Any:
        request = None if self.request_iterator is None else next(self.request_iterator)
        data = self.data_stream.get_data(request)
        return dict(zip(self.data_stream.sources, data, strict=True)) if self.as_dict else data


class DataStream:
    """Passes each request of `iteration_scheme` to `dataset`."""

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
            axis_labels = {name: tuple(axis for axis in axes if axis != "batch") for name, axes in axis_labels.items()}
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
