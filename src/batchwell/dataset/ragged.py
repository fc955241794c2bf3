"""Holds samples that vary in length as one buffer."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Array, Rows, Values, offsets_of
from batchwell.io.context import ReadContext


@dataclass(frozen=True, eq=False)
class Ragged:
    """Samples end to end. Sample `i` is `values[offsets[i]:offsets[i + 1]]`, and may be empty.

    It is for use inside the package. Users get such a field as a list of arrays.
    """

    values: Array
    offsets: Rows

    @classmethod
    def of_lengths(cls, values: Array, lengths: Rows) -> Ragged:
        """Cut `values` into samples of these lengths."""
        return cls(values, offsets_of(lengths))

    @classmethod
    def of_samples(cls, samples: Values, context: ReadContext) -> Ragged:
        """Join one or more samples that differ only in their length."""
        if isinstance(samples, np.ndarray):
            values = samples.reshape(len(samples) * samples.shape[1], *samples.shape[2:])
            return cls(values, np.arange(len(samples) + 1) * samples.shape[1])
        lengths = np.fromiter(map(len, samples), np.int64, len(samples))
        out = context.empty((int(lengths.sum()), *samples[0].shape[1:]), samples[0].dtype)
        return cls.of_lengths(np.concatenate(samples, out=out), lengths)

    @property
    def lengths(self) -> Rows:
        """The length of each sample."""
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def samples(self) -> list[Array]:
        """Return the samples, as views of the buffer."""
        values = self.values
        return [values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def stacked(self) -> Array:
        """Return samples that are all equally long as one array."""
        return self.values.reshape(len(self), int(self.offsets[1]), *self.values.shape[1:])
