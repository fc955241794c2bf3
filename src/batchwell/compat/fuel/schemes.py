"""Fuel's iteration schemes, which give the requests of an epoch. Their iterators can be pickled at any point."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from batchwell.errors import whole_number

_DEFAULT_SEED = 1
_Generator: TypeAlias = np.random.RandomState | np.random.Generator


class IterationScheme(Protocol):
    """Gives the requests of an epoch, each for one example or for a batch."""

    requests_examples: bool

    def get_request_iterator(self) -> Iterator[int | list[int]]: ...


class _Batches(Iterator[list[int]]):
    """Cuts indices into batches. Unlike a generator, it can be pickled."""

    def __init__(self, indices: Sequence[int], size: int, sort: bool = False) -> None:
        self._indices, self._size, self._sort = indices, size, sort
        self._start = 0

    def __next__(self) -> list[int]:
        batch = list(self._indices[self._start : self._start + self._size])
        if not batch:
            raise StopIteration
        self._start += self._size
        return sorted(batch) if self._sort else batch


def _indices(examples: int | Iterable[int]) -> Sequence[int]:
    if isinstance(examples, Iterable):
        return examples if isinstance(examples, Sequence) else list(examples)
    return range(whole_number("examples", examples))


def _generator(rng: _Generator | None) -> _Generator:
    return np.random.RandomState(_DEFAULT_SEED) if rng is None else rng


def _shuffled(indices: Sequence[int], rng: _Generator) -> list[int]:
    order = list(indices)
    rng.shuffle(order)
    return order


class SequentialScheme:
    """Asks for batches of `examples`, a count or the indices themselves, in order. The last may be short."""

    requests_examples = False

    def __init__(self, examples: int | Iterable[int], batch_size: int) -> None:
        self.indices = _indices(examples)
        self.batch_size = whole_number("batch_size", batch_size, 1)

    def get_request_iterator(self) -> Iterator[list[int]]:
        return _Batches(self.indices, self.batch_size)


class ShuffledScheme(SequentialScheme):
    """Asks for batches in a new order each epoch, drawn from `rng`. `sorted_indices` sorts within each batch."""

    def __init__(
        self,
        examples: int | Iterable[int],
        batch_size: int,
        *,
        rng: _Generator | None = None,
        sorted_indices: bool = False,
    ) -> None:
        super().__init__(examples, batch_size)
        self.rng = _generator(rng)
        self.sorted_indices = sorted_indices

    def get_request_iterator(self) -> Iterator[list[int]]:
        return _Batches(_shuffled(self.indices, self.rng), self.batch_size, self.sorted_indices)


class SequentialExampleScheme:
    """Asks for one example at a time, in order."""

    requests_examples = True

    def __init__(self, examples: int | Iterable[int]) -> None:
        self.indices = _indices(examples)

    def get_request_iterator(self) -> Iterator[int]:
        return iter(self.indices)


class ShuffledExampleScheme(SequentialExampleScheme):
    """Asks for one example at a time, in a new order each epoch, drawn from `rng`."""

    def __init__(self, examples: int | Iterable[int], *, rng: _Generator | None = None) -> None:
        super().__init__(examples)
        self.rng = _generator(rng)

    def get_request_iterator(self) -> Iterator[int]:
        return iter(_shuffled(self.indices, self.rng))


def cross_validation(
    scheme_class: Callable[..., IterationScheme],
    num_examples: int,
    num_folds: int,
    strict: bool = True,
    **kwargs: object,
) -> Iterator[tuple[Any, ...]]:
    """Yield a training and a validation scheme for each fold, which is a run of consecutive examples.

    With `strict=False` the folds may differ in size, and each pair is followed by the size of its validation fold.
    """
    whole_number("num_folds", num_folds, 1)
    if strict and num_examples % num_folds:
        raise ValueError(
            f"{num_examples:,} examples do not divide into {num_folds} equal folds. Pass strict=False to let the "
            "folds differ in size."
        )
    for fold in range(num_folds):
        val = range(num_examples * fold // num_folds, num_examples * (fold + 1) // num_folds)
        train = [*range(val.start), *range(val.stop, num_examples)]
        schemes = scheme_class(train, **kwargs), scheme_class(val, **kwargs)
        yield schemes if strict else (*schemes, len(val))
