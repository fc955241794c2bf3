"""Reads a column that has a file of text for each row, such as a transcript or a caption."""

from __future__ import annotations

import json

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Wrapper
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.io.context import ReadContext


class TextFiles(Wrapper):
    """The text of each file, without the line ends at its end."""

    def __init__(self, files: FileBytes) -> None:
        super().__init__(files, TextColumn.field)

    def _text(self, row: int, content: bytes) -> str:
        try:
            return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").rstrip("\n")
        except UnicodeDecodeError as error:
            raise DataError(
                f"{self.locate(row)}: the text is not UTF-8 (at byte {error.start}). Save it as that, or pass "
                "decode=False for the files' bytes."
            ) from None

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        return list(map(self._text, rows.tolist(), map(bytes, self.base.read(rows, context))))
