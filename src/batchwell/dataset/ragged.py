"""Holds samples that vary in length as one buffer."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Array, Rows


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
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def samples(self) -> list[Array]:
        """Return the samples, as views of the buffer."""
        values = self.values
        return [values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def stacked(self) -> Array:
        """Return samples that are all equally long as one array."""
        return self.values.reshape(len(self), int(self.offsets[1]), *self.values.shape[1:])
