"""Defines the recording: a sound or a video that is not yet decoded, of which a clip decodes only its own steps."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.codecs.encoded import Decoder, Encoded
from batchwell.io.context import ReadContext

# Some steps of a recording. A range rises; an array may have any order, and repeats.
Steps: TypeAlias = range | Rows


def as_index(steps: Steps, first: int = 0) -> slice | Rows:
    """Return the index of some steps in an array that starts at the step `first`."""
    return slice(steps.start - first, steps.stop - first, steps.step) if isinstance(steps, range) else steps - first


class Recording(Encoded):
    """A sample whose first axis is time. A subclass defines `decoder`, `data`, `size` and `read`.

    `size` starts with the number of steps. It and `read` raise DataError, which names the file, for bad data.
    """

    __slots__ = ()

    @abstractmethod
    def read(self, start: int, stop: int, context: ReadContext) -> Array:
        """Decode the steps from `start` up to `stop`, which exist or are none, into an array that the caller owns."""

    def take(self, steps: Steps, context: ReadContext) -> Array | Recording:
        """Return one or more steps that exist: as an array, or as a recording if later transforms can save work."""
        first, last = (steps[0], steps[-1]) if isinstance(steps, range) else (int(steps.min()), int(steps.max()))
        return np.ascontiguousarray(self.read(first, last + 1, context)[as_index(steps, first)])

    def preloaded(self, clips: Sequence[Steps], context: ReadContext) -> Recording:
        """Return an equal recording, from which `take` gives all these clips for the cost of one decode."""
        return self


@dataclass(frozen=True)
class RecordingDecoder(Decoder):
    """Decodes whole recordings. Parts of a field are decoded alike if their `settings` are equal."""

    settings: Hashable
    # Whether the loader may decode whole recordings in order to keep them, which is wasteful if they are long.
    is_worth_keeping: bool = False

    def decode(self, samples: Sequence[Any], context: ReadContext) -> list[Array]:
        return [sample.read(0, sample.size()[0], context) for sample in samples]

    def is_exact(self) -> bool:
        return self.is_worth_keeping
