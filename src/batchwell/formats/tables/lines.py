"""Reads plain text as a row for each line."""

from __future__ import annotations

from collections.abc import Sequence

from batchwell._native.arrays import Rows
from batchwell._native.hashing import digest
from batchwell.dataset.field import TEXT, Field
from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.layout.names import distinguishing_letters, split_words
from batchwell.formats.layout.shards import named_split, names_of_given
from batchwell.formats.tables.options import PlainTextOptions
from batchwell.formats.tables.placing import by_split
from batchwell.formats.tables.records import DROP_FIX, ParsedColumn, Records, open_files, without_bad_rows
from batchwell.formats.tables.splitting import NOT_UTF8
from batchwell.formats.tables.text_file import NoRows
from batchwell.io.context import ReadContext


def _is_utf8(record: bytes) -> bool:
    try:
        str(record, "utf-8")
    except UnicodeDecodeError:
        return False
    return True


class _Lines(ParsedColumn):
    """Each line without its end."""

    def __init__(self, records: Records, encoding: str | None) -> None:
        super().__init__(records, Field(TEXT, ()), "text", records.record_bytes)
        self._encoding = encoding

    def parse_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        lines: list[str] = []
        try:
            lines.extend(str(record, "utf-8").rstrip("\r\n") for record in self._records.read(rows, context))
        except UnicodeDecodeError:
            raise DataError(f"{self.locate(int(rows[len(lines)]))}: {NOT_UTF8} {DROP_FIX}") from None
        return lines

    def bad_places(self, rows: Rows, context: ReadContext) -> list[int]:
        return [place for place, record in enumerate(self._records.read(rows, context)) if not _is_utf8(record)]

    def cache_key(self) -> str:
        return digest(super().cache_key(), str(self._encoding))


def _are_named_for_splits(names: Sequence[str]) -> bool:
    """Tell whether the split words in some paths name splits, and are not just words in titles such as "The Test".

    They do if every path has one, if one is a whole name or a folder's, or if paths differ in nothing else.
    """
    marked = [name for name in names if split_words(name)]
    stems = (part.partition(".")[0] for name in marked for part in name.split("/"))
    if len(marked) == len(names) or any(split_words(stem) and not distinguishing_letters(stem) for stem in stems):
        return True
    splits_by_title: dict[str, set[str | None]] = {}
    for name in marked:
        splits_by_title.setdefault(distinguishing_letters(name), set()).add(named_split(name))
    return any(len(splits) > 1 for splits in splits_by_title.values())


def describe_lines(name: str, paths: Sequence[str], options: PlainTextOptions) -> Source:
    """Return the lines of some files, as the field `text`."""
    files = dict(zip(paths, open_files(paths, options.encoding), strict=True))
    splits = by_split(paths) if _are_named_for_splits(names_of_given(paths)) else {None: list(paths)}
    tables, dropped = {}, []
    for split, split_paths in splits.items():
        records = Records([files[path] for path in split_paths])
        if not sum(records.lengths):
            raise NoRows(split_paths[0])
        column = _Lines(records, options.encoding)
        tables[split] = records.table({"text": column})
        if options.missing == "drop":
            tables[split], _, counts = without_bad_rows(tables[split], records, [column])
            dropped += counts
    named = {split: table for split, table in tables.items() if split}
    return Source(name, "text", tables.get(None), named, dropped=dropped)
