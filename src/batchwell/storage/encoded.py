"""Samples that are read but not yet decoded, so that a resize can decode them one at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from batchwell.storage.context import ReadContext
from batchwell.storage.types import Array, Bytes


class Encoded(ABC):
    """One encoded image. Immutable and picklable."""

    __slots__ = ()

    data: Bytes

    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The height and width that decoding gives, from the header alone."""

    @classmethod
    @abstractmethod
    def decode_all(cls, images: Sequence[Self], context: ReadContext) -> Array | list[Array]:
        """Decode a batch: to one array, or to a list of them."""
