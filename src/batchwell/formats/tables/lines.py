"""Reads plain text as a row for each line."""

from __future__ import annotations

from collections.abc import Sequence

from batchwell._native.arrays import Rows
from batchwell._native.hashing import digest
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.tables.placing import by_split
from batchwell.formats.tables.records import RecordColumn, Records, open_files
from batchwell.formats.tables.text_file import NoRows
from batchwell.io.context import ReadContext


class _Lines(RecordColumn):
    """Each line without its end."""

    def __init__(self, records: Records, encoding: str | None) -> None:
        super().__init__(records, Field(TEXT, ()), "text", records.record_bytes)
        self._encoding = encoding

    def parse_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        lines: list[str] = []
        try:
            lines.extend(str(record, "utf-8").rstrip("\r\n") for record in self._records.read(rows, context))
        except UnicodeDecodeError:
            raise DataError(
                f"{self.locate(int(rows[len(lines)]))}: the text is not valid UTF-8. Save it as that, or name its "
                "encoding with encoding=."
            ) from None
        return lines

    def cache_key(self) -> str:
        return digest(super().cache_key(), str(self._encoding))


def describe_lines(name: str, paths: Sequence[str], encoding: str | None) -> Source:
    """Return the lines of some files, as the field `text`."""
    files, tables = dict(zip(paths, open_files(paths, encoding), strict=True)), {}
    for split, split_paths in by_split(paths).items():
        records = Records([files[path] for path in split_paths])
        if not sum(records.lengths):
            raise NoRows(split_paths[0])
        tables[split] = records.table({"text": _Lines(records, encoding)})
    return Source(name, "text", tables.get(None), {split: table for split, table in tables.items() if split})
