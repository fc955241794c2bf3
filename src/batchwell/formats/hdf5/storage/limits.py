"""The largest sizes that a file may claim. Each is checked before memory is set aside for it."""

from __future__ import annotations

from batchwell.errors import DataError

MAX_ITEM_BYTES = 1 << 30
MAX_ROW_BYTES = 1 << 32


def check_row_size(where: str, size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise DataError(
            f"{where}: one row takes {size:,} bytes, over the limit of {MAX_ROW_BYTES:,}. "
            "If the rows lie along another axis, say so with axes=; else leave the array out with fields=."
        )
