"""What a transform is: a description that binds to a field, giving an operation on batches."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.storage.context import ReadContext
from batchwell.storage.random import derive_key
from batchwell.storage.types import Array, Rows, Values


@dataclass(frozen=True)
class Target:
    """Where a transform stands in a pipeline."""

    name: str
    field: Field
    # Keys the draws. Fields that share their draws have the same one.
    stream: str
    # Whether this is a mask under the same key as other fields, whose arguments for values are not meant for it.
    follows_image: bool = False


class Run:
    """One batch on its way through a pipeline."""

    def __init__(self, key: int, positions: Rows, rows: Rows, context: ReadContext, own_globals: bool = False) -> None:
        self.key = key  # of the seed and the epoch
        self.positions = positions
        self.rows = rows  # in the dataset, for messages
        self.context = context
        # Whether no other thread uses the global random generators, so that they can be seeded for users' code.
        self.own_globals = own_globals
        # Fields that operations add to the batch.
        self.added: dict[str, Values] = {}

    def stream_key(self, stream: str) -> int:
        return derive_key(self.key, stream)

    def uniform(self, stream: str, count: int) -> Array:
        """`count` float64 draws in [0, 1) for each sample: a function of seed, epoch, position and stream alone."""
        from batchwell.storage.random_kernels import fill_uniform

        out = np.empty((len(self.positions), count))
        fill_uniform(self.stream_key(stream), self.positions, out)
        return out


class Op(ABC):
    """A transform bound to a field. It has no changing state, as threads share it."""

    # None where only running it tells.
    output: Field | None
    # Whether it decodes `Encoded` samples itself. Otherwise it never meets one.
    takes_encoded = False
    # The fields that it puts in `run.added`.
    adds: tuple[tuple[str, Field], ...] = ()

    @abstractmethod
    def __call__(self, values: Values, run: Run) -> Values:
        """Transform a batch that is not empty. It may change `values`, and returns memory that nothing else holds."""

    def fuse(self, following: Op) -> Op | None:
        """One operation with the results of this one and then `following`, if that saves a pass over memory."""
        return None


class ArrayOp(Op):
    """Applies a function of a batch array. Where shapes vary, each sample is a batch of its own."""

    def __init__(self, output: Field, function: Callable[[Array], Array]) -> None:
        self.output: Field = output
        self._function = function

    def __call__(self, values: Values, run: Run) -> Values:
        if isinstance(values, np.ndarray):
            # Bad data goes on to the loop, which finds its row.
            with contextlib.suppress(DataError):
                return np.ascontiguousarray(self._function(values))
        samples = []
        for index, row in enumerate(run.rows):
            try:
                samples.append(np.ascontiguousarray(self._function(np.asarray(values[index])[None]))[0, ...])
            except DataError as error:
                raise DataError(f"Row {row}: {error}") from None
        return samples if None in self.output.shape else np.stack(samples)


class Transform(ABC):
    """An immutable description of a change to one field."""

    # Whether it draws random numbers.
    _random: ClassVar[bool] = False
    # Whether it changes values rather than places, and so passes over a mask that shares an image's transforms.
    _changes_values: ClassVar[bool] = False

    @abstractmethod
    def _bind(self, target: Target) -> Op:
        """Raise ValueError, with the cause and the fix, if it cannot apply to the field."""

    def __repr__(self) -> str:
        # Disk caches are keyed by this, so public attributes hold every argument as plain numbers, text and tuples.
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({arguments})"
