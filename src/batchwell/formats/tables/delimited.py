"""Reads CSV and other delimited text as columns of text, through pyarrow."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchwell._native.threads import core_share, map_on_cores
from batchwell.errors import DataError
from batchwell.formats.layout.names import is_media_name
from batchwell.formats.layout.words import is_path_heading
from batchwell.formats.tables import lists, text_file
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.header import Header, HeaderFinder
from batchwell.formats.tables.options import TextOptions
from batchwell.formats.tables.part import THREADED_ROWS, Part, headed_part
from batchwell.formats.tables.sound_corpora import COMMON_VOICE_HEADER, transcript_headings
from batchwell.formats.tables.text_file import DELIMITED_SUFFIXES, EXCEL_HINT, HEAD_ROWS, NoRows, NumberedRow, TextFile

# A row must fit in one block. Small blocks stay in the processor's cache, but each costs time for each column.
_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN = 1 << 28, 1 << 14
_LEAST_PIECE_BYTES, _HEADER_BYTES = 1 << 19, 256
_CELL_WITH_DOUBLED_QUOTES = re.compile(rb'\t"[^"\t\r\n]*+(?:""[^"\t\r\n]*+)++"(?=[\t\r\n])')
_STRAY_QUOTE = re.compile(rb'"(?<![^\t\r\n]")(?!(?:[^"\t\r\n]|"")*+" *+[\t\r\n])')


def _was_saved_again(tabbed: bytes) -> bool:
    """Tell whether pandas or a spreadsheet has saved a table whose quotes were plain text, and so doubled them all."""
    return b'"' not in _CELL_WITH_DOUBLED_QUOTES.sub(b"", tabbed)


def _has_quotes(file: TextFile, separator: str) -> bool:
    """Tell whether quotes enclose cells. Most programs that write tabs leave quotes in the text as they are."""
    if separator == "\t" and COMMON_VOICE_HEADER in file.data[:_HEADER_BYTES]:
        return _was_saved_again(file.data)
    if separator != "\t" or not _STRAY_QUOTE.search(file.data):
        return True
    return len({line.count(b"\t") for line in file.data.splitlines() if b"\t" in line}) > 1


def _pieces(data: bytes, start: int) -> list[memoryview]:
    """Cut text that has no quotes, from `start` on, into whole lines for each core."""
    most = (len(data) - start) // _LEAST_PIECE_BYTES
    count = min(core_share(), most) if most else 1
    cuts = (data.find(b"\n", start + (len(data) - start) * piece // count) + 1 for piece in range(1, count))
    edges = sorted({start, *filter(None, cuts), len(data)})
    return [memoryview(data)[first:last] for first, last in itertools.pairwise(edges)]


def _parse(data: bytes, start: int, width: int, separator: str, has_quotes: bool, blanks: list[str]) -> list[pa.Array]:
    """Return the columns as tidy text, with a null for each of the `blanks` that is not in quotes."""
    names = list(map(str, range(width)))
    has_quotes = has_quotes and data.find(b'"', start) >= 0
    block_size = _BLOCK_BYTES if has_quotes else min(_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * max(width, 64))

    def parse(piece: memoryview) -> pa.Table:
        # pyarrow's own threads would follow OMP_NUM_THREADS, which launchers set to 1.
        return pa.csv.read_csv(
            pa.BufferReader(piece),
            pa.csv.ReadOptions(use_threads=False, block_size=block_size, column_names=names),
            pa.csv.ParseOptions(
                delimiter=separator, quote_char='"' if has_quotes else False, newlines_in_values=has_quotes
            ),
            pa.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=blanks,
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )

    pieces = [memoryview(data)[start:]] if has_quotes else _pieces(data, start)
    table = pa.concat_tables(map_on_cores(parse, pieces, len(pieces) > 1))
    return map_on_cores(lambda cells: _tidied(cells.combine_chunks()), table.columns, len(table) >= THREADED_ROWS)


def _has_line_ends(cells: pa.Array) -> bool:
    data = np.frombuffer(cells.buffers()[2], np.uint8)
    return bool(data.min(initial=ord(" ")) < ord(" ") and (ord("\n") in data or ord("\r") in data))


def _tidied(cells: pa.Array) -> pa.Array:
    """Return text without the spaces round it, with "\\n" for any line end, and with a null for a blank."""
    # As signed bytes, control characters and all that are not ASCII come before the space.
    if np.frombuffer(cells.buffers()[2], np.int8).min(initial=127) <= ord(" "):
        cells = pc.utf8_trim_whitespace(cells)
        if _has_line_ends(cells):
            cells = pc.replace_substring_regex(cells, "\r\n?", "\n")
    edges = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1)
    is_blank = edges[1:] == edges[:-1]
    return pc.if_else(is_blank, None, cells) if np.count_nonzero(is_blank) > cells.null_count else cells


def _rewritten(rows: Iterator[NumberedRow], header: Header, name: str) -> bytes:
    """Return the rows as plain CSV, each as wide as the header. Raise DataError for one that does not fit it."""
    width, out = len(header.headings), io.StringIO()
    least = max((place + 1 for place, heading in enumerate(header.headings) if heading), default=width)
    writer = csv.writer(out, quoting=csv.QUOTE_ALL)
    for line, cells in rows:
        if len(cells) < least or any(cells[width:]):
            fix = "Put quotes round cells that hold the separator" if len(cells) > width else "Add the missing cells"
            raise DataError(
                f"{name}, line {line}: this row has {len(cells)} cells, but the table has {least} columns. {fix}, or "
                "name the header's line with header=."
            )
        writer.writerow(cells[:width] + [""] * (width - len(cells)))
    return out.getvalue().encode()


def _with_whole_paths(rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """Join the words of each path that has spaces. Paths start where the shortest of the first ones does."""

    def end_of_path(words: list[str]) -> int:
        return next((place + 1 for place, word in enumerate(words) if is_media_name(word)), 0)

    head = list(itertools.islice(rows, HEAD_ROWS))
    shortest_end = min(filter(None, (end_of_path(words) for _, words in head)), default=0)
    for line, words in itertools.chain(head, rows):
        if shortest_end and (end := end_of_path(words)) > shortest_end:
            words[shortest_end - 1 : end] = [" ".join(words[shortest_end - 1 : end])]
        yield line, words


def _read_columns(file: TextFile, header: Header, separator: str, has_quotes: bool) -> list[pa.Array]:
    """Return the columns from the header's first line on, without the rows that are blank."""
    width, first_lines = len(header.headings), file.first_lines()
    rows = file.rows(separator, has_quotes, header.first_line)
    arrays = None
    if separator == " ":
        rows = _with_whole_paths(rows)
    elif separator.isascii() and not any(f'{separator} "' in f"{separator}{line}" for line in first_lines):
        line_ends = itertools.islice(re.finditer(rb"\r\n?|\n", file.data), header.first_line - 1)
        start = max((end.end() for end in line_ends), default=0)
        # R puts all text in quotes, and so marks a blank by a bare NA.
        blanks = ["", "NA"] if first_lines[0].startswith('"') else [""]
        with contextlib.suppress(pa.ArrowInvalid):
            arrays = _parse(file.data, start, width, separator, has_quotes, blanks)
    if arrays is None or (width == 1 and arrays[0].null_count and re.search(rb"[\r\n][ \t]++[\r\n]", file.data)):
        # pyarrow takes no aligned columns, spaces before quotes, lines of only spaces, or rows of uneven length.
        arrays = _parse(_rewritten(rows, header, file.name), 0, width, ",", True, [""])
    elif b'"' in file.data and any(map(_has_line_ends, arrays)):
        # This raises if a stray quote made one cell of several lines.
        for _ in rows:
            pass
    if width > 1 and all(cells.null_count for cells in arrays):
        is_filled = functools.reduce(pc.or_, map(pc.is_valid, arrays))
        if is_filled.false_count:
            arrays = [cells.filter(is_filled) for cells in arrays]
    return arrays


def _check_is_table(name: str, head: list[NumberedRow], header_finder: HeaderFinder, separator: str) -> None:
    """Raise DataError for text that shows no sign of being a table. Any lines of words would parse as one."""
    width = len(head[-1][1])
    has_numbers = len(header_finder.number_columns) >= (min(width, 8) if separator == " " else 1)
    has_heading = any(is_path_heading(cell) for _, cells in head for cell in cells[: 1 if separator == " " else None])
    if not (has_numbers or has_heading or header_finder.image_columns):
        raise DataError(
            f"{name}: the content is not recognised. If it is a table, pass its separator=. If it names images, pass "
            "their folder as root=. For a row from each line of plain text, pass format='text'. For a file of bare "
            "numbers, give their type, as in dtype='uint16'."
        )


def _is_commented_header(line: str) -> bool:
    """Tell whether a line is a header as NumPy writes it, such as `# file,age`, and no comment above a list."""
    first, separator, _ = text_file.split_line(line.removeprefix("# "))
    return line.startswith("# ") and bool(separator) and is_path_heading(first)


def read_delimited(file: TextFile, finder: ImageFinder, options: TextOptions, is_list: bool) -> Part:
    """Return the table or list in a text file. With `is_list`, it has no header unless the options give one."""
    header_option = False if is_list and options.header is None else options.header
    start = header_option if isinstance(header_option, int) and header_option else 1
    lines = file.first_lines()
    if not (lines and EXCEL_HINT.fullmatch(lines[0])):
        lines = file.first_lines(start)
    if not lines:
        raise NoRows(file.name)
    headings = transcript_headings(lines, finder) if options.separator in (None, "|") else None
    if headings is not None:
        options = dataclasses.replace(options, separator="|")
        header_option = options.header or headings or False
    may_be_list = not header_option and options.separator in (None, " ", "\t", ",", ";")
    may_be_list &= not (header_option is None and _is_commented_header(lines[0]))
    if may_be_list and lists.starts_with_paths(file, finder, options, need_extension=header_option is None):
        return lists.read_list(file, finder, options)
    is_named = file.name.lower().endswith(DELIMITED_SUFFIXES)
    separator = options.separator or text_file.find_separator(lines, finder.has if is_named else None) or " "
    has_quotes = _has_quotes(file, separator) if headings is None else _was_saved_again(file.data.replace(b"|", b"\t"))
    head = list(itertools.islice(file.rows(separator, has_quotes, start), HEAD_ROWS))
    if separator == " ":
        head = list(_with_whole_paths(iter(head)))
    header_finder = HeaderFinder(head, finder, file.name, "line")
    if not (is_named or header_option is not None or options.separator or options.root or options.path_column):
        _check_is_table(file.name, head, header_finder, separator)
    header = header_finder.header(header_option)
    if may_be_list and not any(header.headings) and lists.starts_with_paths(file, finder, options):
        return lists.read_list(file, finder, options)
    body = [cells for line, cells in head if line >= header.first_line]
    if separator in " \t" and all(len(cells) == len(header.headings) + 1 for cells in body):
        # CelebA's lists and R's tables give the column of names no heading.
        header.headings.insert(0, "")
    arrays = _read_columns(file, header, separator, has_quotes)

    def place(row: int) -> str:
        numbered = itertools.islice(file.rows(separator, has_quotes, header.first_line), row, None)
        return f"line {next(numbered, (header.first_line + row,))[0]}"

    if separator == " " and header_option is None and len(head[0][1]) == 1 and head[0][0] < header.first_line:
        lists.check_count(head[0][1][0], len(arrays[0]), f"{file.name}, line {head[0][0]}")
    return headed_part(file.name, header, arrays, place, separator)
