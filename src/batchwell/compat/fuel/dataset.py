"""What Fuel's datasets have in common."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batchwell._native.buffers import BufferPool
from batchwell._native.threads import core_share
from batchwell.compat.fuel.schemes import SequentialExampleScheme
from batchwell.compat.fuel.sources import Source
from batchwell.compat.fuel.streams import DataStream
from batchwell.compat.fuel.subsets import is_single, positions_of
from batchwell.io.context import ReadContext

_POOLED_BUFFERS = 8


def names_in(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    names = () if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} should be an iterable of one or more strings, such as a tuple, not {given!r}.")
    return names


class Dataset(ABC):
    """Files are read through the core's pool of descriptors, so no state is needed to read, and it is always None."""

    # Triples of a class, its arguments after the stream, and its keyword arguments.
    default_transformers: Sequence[tuple[Any, Sequence[Any], Mapping[str, Any]]] = ()
    # What a pickle leaves out, to be made again on first use.
    _unpickled: tuple[str, ...] = ("_stored", "_pool", "_threads")

    provides_sources: tuple[str, ...]
    sources: tuple[str, ...]
    axis_labels: Mapping[str, Sequence[str]] | None
    num_examples: int

    @abstractmethod
    def get_data(self, state: Any = None, request: Any = None) -> Sequence[Any]: ...

    @abstractmethod
    def _open_sources(self) -> list[Source]: ...

    @functools.cached_property
    def _stored(self) -> list[Source]:
        return self._open_sources()

    @functools.cached_property
    def _pool(self) -> BufferPool:
        return BufferPool(_POOLED_BUFFERS)

    @functools.cached_property
    def _threads(self) -> int:
        return core_share()

    @functools.cached_property
    def example_iteration_scheme(self) -> Any:
        return SequentialExampleScheme(self.num_examples)

    def _context(self) -> ReadContext:
        return ReadContext(self._pool, self._threads)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._unpickled}

    def __len__(self) -> int:
        return self.num_examples

    def __getitem__(self, request: Any) -> Sequence[Any]:
        """`get_data` with Python's rules for an integer, which makes this a dataset for torch's DataLoader."""
        if is_single(request):
            request = positions_of(request + len(self) if request < 0 else request, len(self), IndexError)[0]
        return self.get_data(None, request)

    def open(self) -> Any:
        return None

    def close(self, state: Any = None) -> Any:
        """Release the file. A later read takes it again."""
        for source in vars(self).get("_stored", ()):
            source.close()

    def reset(self, state: Any) -> Any:
        self.close(state)
        return self.open()

    def next_epoch(self, state: Any) -> Any:
        return self.reset(state)

    def get_example_stream(self) -> DataStream:
        return DataStream(self, iteration_scheme=self.example_iteration_scheme)

    def apply_default_transformers(self, stream: Any) -> Any:
        for transformer, arguments, keywords in self.default_transformers:
            stream = transformer(stream, *arguments, **keywords)
        return stream

    def filter_sources(self, data: Iterable[Any]) -> tuple[Any, ...]:
        """From a value for each of `provides_sources`, those of `sources`."""
        return tuple(value for value, name in zip(data, self.provides_sources, strict=False) if name in self.sources)
