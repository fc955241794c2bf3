"""Defines what the core knows of samples that are stored as files, such as images."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from batchwell._native.arrays import Array, Bytes
from batchwell.io.context import ReadContext


class Decoder(Protocol):
    """Turns the encoded samples of a field into arrays. It is immutable, hashable and picklable."""

    def decode(self, samples: Sequence[Any], context: ReadContext) -> Array | list[Array]:
        """Decode a batch to one array, or to a list of them. Its samples may come from other decoders of this type."""

    def is_exact(self) -> bool:
        """Tell whether a transform gives the same for a decoded sample as for one that it decodes itself."""

    def for_any_size(self) -> Decoder:
        """Return the decoder without its samples' sizes. Parts of a field are decoded alike if these are equal."""
        return self

    def must_fit(self, kind: str | None, other_kind: str | None) -> bool:
        """Tell whether a sample of `kind` may decode so that it no longer fits its row's sample of `other_kind`."""
        return False

    def check_fit(self, sample: Any, read_other: Callable[[], Any], locate_other: Callable[[], str]) -> None:
        """Raise DataError unless the sample surely fits that other one, which is read only if there is doubt."""
        return


class Encoded(ABC):
    """A sample as it was stored. It stays so until a transform needs it, which can then decode just what it uses.

    It is immutable and picklable.
    """

    __slots__ = ()

    data: Bytes

    @property
    @abstractmethod
    def decoder(self) -> Decoder:
        """What decodes this sample."""

    @abstractmethod
    def size(self) -> tuple[int, ...]:
        """Return the sizes of the leading axes, as far as the header tells them: an image's height and width."""

    def detached(self) -> Encoded:
        """Return an equal sample that keeps nothing of its batch alive."""
        return copy.deepcopy(self)
