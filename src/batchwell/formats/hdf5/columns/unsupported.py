"""The refusal of a type that no batch can hold."""

from __future__ import annotations

from batchwell.errors import DataError


class UnsupportedArray(DataError):
    """An array that is sound, but cannot be part of a batch."""


def unsupported(where: str, what: object) -> UnsupportedArray:
    return UnsupportedArray(f"{where}: it holds {what}, which cannot be part of a batch. Leave it out with fields=.")
