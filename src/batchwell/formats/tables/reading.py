"""Reads files and DataFrames as parts, types their columns together, and sends them down the path of Arrow tables."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batchwell._native.threads import map_on_cores
from batchwell.dataset.provenance import file_rows
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request
from batchwell.formats.columnar.schema import ANY_VALUE
from batchwell.formats.columnar.source import describe_in_hand
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.tables import cell_types
from batchwell.formats.tables.delimited import read_delimited
from batchwell.formats.tables.finder import ImageFinder, root_of
from batchwell.formats.tables.meaning import Meaning
from batchwell.formats.tables.objects import read_frame, read_json
from batchwell.formats.tables.options import TextOptions
from batchwell.formats.tables.part import THREADED_ROWS, Part, any_values, leaf_names
from batchwell.formats.tables.piece import Piece
from batchwell.formats.tables.placing import by_split, name_of
from batchwell.formats.tables.recognition import first_lines, is_frame, is_json, is_workbook
from batchwell.formats.tables.roles import Roles
from batchwell.formats.tables.text_file import NoRows, TextFile
from batchwell.formats.tables.workbook import read_workbook
from batchwell.io.fetching import concurrently
from batchwell.io.paths import outer_store

_JUDGED_COLUMNS = 256
# pyarrow keeps the memory that text took. That speeds up the next small file, but wastes much after a large one.
_MOST_RETAINED_BYTES = 1 << 26
# A part, with its split and the finder of its images.
PlacedPart: TypeAlias = tuple[Part, str | None, ImageFinder]


def read_part(location: Location, finder: ImageFinder, options: TextOptions, is_list: bool = False) -> Part:
    """Read a DataFrame, a workbook, JSON or delimited text."""
    value: Any = location.value
    if is_frame(value):
        options.refuse(("encoding", "separator", "header", "sheet"), "a DataFrame")
        return read_frame(value)
    if is_workbook(location):
        options.refuse(("encoding", "separator"), "a workbook")
        return read_workbook(value, finder, options)
    path = location.required_path()
    if not location.is_file() or (options.encoding is None and first_lines(location) is None):
        raise DataError(f"{path}: this is not a text file. Leave format= out to have the format found.")
    options.refuse(("sheet",), "a text file")
    if is_json(str(path), first_lines(location) or []):
        options.refuse(("separator", "header"), "JSON")
        with contextlib.closing(location.file()) as file:
            return read_json(file, options.encoding, options.text)
    return read_delimited(TextFile(path, options.encoding), finder, options, is_list)


def _joined(arrays: list[pa.Array]) -> pa.Array:
    """Return one column of several parts in a type that holds them all, which at worst is text or ANY_VALUE."""
    if len(arrays) == 1:
        return arrays[0]
    with contextlib.suppress(pa.ArrowException):
        if all(array.type != ANY_VALUE for array in arrays):
            tables = [pa.table([array], ["cells"]) for array in arrays]
            return pa.concat_tables(tables, promote_options="permissive").column(0).combine_chunks()
    if any(types.is_nested(array.type) for array in arrays):
        return any_values(sum(map(len, arrays)))
    values = (value for array in arrays for value in array.to_pylist())
    return pa.array((None if value is None else str(value) for value in values), pa.string())


def _counts_rows(cells: pa.Array, parts: Sequence[Part]) -> bool:
    """Tell whether a column is the index that pandas or R wrote, which may start anew in each part."""
    if not types.is_integer(cells.type) or cells.null_count:
        return False
    runs = np.split(cells.to_numpy(), np.cumsum(list(map(len, parts)))[:-1])
    return runs[0][0] in (0, 1) and all((np.diff(run) == 1).all() for run in runs)


class _Columns:
    """The columns of some parts, each joined over the parts that have it, so that all get one type."""

    def __init__(self, where: str, parts: Sequence[Part], request: Request[TextOptions]) -> None:
        self._parts, self._options = parts, request.options
        names = dict.fromkeys(name for part in parts for name in part.columns)
        self.cells = columns = {name: _joined([part.columns[name] for part in self._having(name)]) for name in names}
        # To refer to `self` would make a cycle, and keep the whole text in memory until the next collection.
        self.sample = functools.cache(lambda name: cell_types.sample_of(columns[name]) if name in columns else [])
        leaves = [leaf for name, cells in self.cells.items() for leaf in leaf_names(name, cells.type)]
        self.roles = Roles(where, leaves, self.sample, request)

    def _having(self, name: str) -> list[Part]:
        return [part for part in self._parts if name in part.columns]

    def _written(self, name: str) -> pa.Array:
        """Return a column with blanks for the fractions that a workbook stores, which no decimal mark applies to."""
        cells = self.cells[name]
        stored = [part.fractions.get(name, ()) for part in self._parts]
        if not (any(stored) and types.is_string(cells.type)):
            return cells
        return pc.if_else(pc.is_in(cells, pa.array(map(str, itertools.chain(*stored)))), None, cells)

    def _written_sample(self, name: str) -> list[str]:
        written = self._written(name)
        return self.sample(name) if written is self.cells[name] else cell_types.sample_of(written)

    @functools.cached_property
    def _marks(self) -> dict[str, str]:
        if decimal := self._options.decimal:
            return dict.fromkeys(".,", decimal)
        names = [name for name in self.cells if name not in (*self.roles.text, *self.roles.tags, self.roles.path)]
        return cell_types.decimal_marks(map(self._written_sample, names[:_JUDGED_COLUMNS]), self._parts[0].separator)

    def _refusal(self, name: str, error: cell_types.BadCell) -> Refusal:
        row = error.row
        for part in self._having(name):
            if row < len(part):
                break
            row -= len(part)
        return error.refusal(part.locate(row), name, self.cells[name], self.roles.text)

    def _parsed(self, name: str) -> pa.Array:
        cells = self.cells[name]
        roles = self.roles
        spelling = self._having(name)[0].spelling
        if spelling == "list" and (vectors := cell_types.as_vectors(cells, self._marks)) is not None:
            return vectors
        if spelling == "text" or name in roles.classes:
            return cells
        if spelling != "list" and (dates := cell_types.as_dates(cells, self.sample(name), self._options.date_order)):
            return dates
        if spelling == "dates":
            return cells
        if (written := self._written(name)) is not cells:
            numbers = cell_types.as_typed(written, cell_types.sample_of(written), self._marks, is_list=False)
            if types.is_integer(numbers.type) or types.is_floating(numbers.type):
                return pc.coalesce(numbers, pc.if_else(written.is_null(), cells, None).cast(pa.float64()))
        return cell_types.as_typed(cells, self.sample(name), self._marks, spelling == "list")

    def typed(self, name: str) -> pa.Array:
        """Return a column in the type that its cells spell, unless its role keeps it as text."""
        cells, roles = self.cells[name], self.roles
        is_text = name in roles.as_written
        if types.is_null(cells.type):
            return cells.cast(pa.string() if is_text else pa.float64())
        if types.is_string(cells.type) and not is_text:
            try:
                cells = self._parsed(name)
            except cell_types.BadCell as error:
                classes = self._options.classes
                if not isinstance(classes, Sequence) or cells[error.row].as_py() not in classes:
                    raise self._refusal(name, error) from None
        return cells


def _table_of(
    part: Part, arrays: dict[str, pa.Array], text: Sequence[str], needed: Sequence[str] | None, request: Request[Any]
) -> Table:
    """Describe a part's typed `arrays` as an Arrow table is, with those of the fields `needed` that it has."""

    def is_here(leaf: str) -> bool:
        return leaf in arrays or leaf.partition("/")[0] in arrays

    fields = None if needed is None else tuple(filter(is_here, needed))
    request = dataclasses.replace(request.with_options(text=list(filter(is_here, text))), fields=fields)
    untyped = (column for column, cells in arrays.items() if cells.type == ANY_VALUE and column not in part.originals)
    originals = part.originals | {column: part.columns[column].to_pylist() for column in untyped}
    table = describe_in_hand(pa.table(arrays), request, originals).tables()[0]
    path, _, sheet = part.name.partition(", sheet ")
    return dataclasses.replace(table, files=file_rows(path, table, sheet))


def describe_parts(name: str, placed: Sequence[PlacedPart], request: Request[TextOptions], format_name: str) -> Source:
    """Return the source that some parts make together."""
    parts, _, finders = zip(*placed, strict=True)
    columns = _Columns(name, parts, request)
    roles, incidental = columns.roles, parts[0].incidental
    roles.find_images(finders[0], columns.cells)
    roles.find_lone_label(incidental)
    needed = roles.needed()
    if not set(needed or ()) <= {*roles.names, *roles.parents}:
        needed = None  # The unknown name is reported later, with all the choices.
    wanted = {part for leaf in needed or () for part in (leaf, leaf.partition("/")[0])}
    names = [column for column in columns.cells if needed is None or column in wanted]
    typed = dict(zip(names, map_on_cores(columns.typed, names, sum(map(len, parts)) >= THREADED_ROWS), strict=True))
    has_index = needed is None and len(typed) > 1 and "column_1" in incidental & set(typed)
    if has_index and _counts_rows(typed["column_1"], parts):
        del typed["column_1"]
    starts = dict.fromkeys(typed, 0)
    pieces = []
    for part, split, finder in placed:
        arrays = {
            column: cells.slice(starts[column], len(part)) for column, cells in typed.items() if column in part.columns
        }
        starts |= {column: starts[column] + len(part) for column in arrays}
        table = _table_of(part, arrays, roles.text, needed, request)
        pieces.append(Piece(part.name, split, table, finder, part.locate))
    return Meaning(pieces, roles, request).source(name, format_name)


def describe_files(locations: Sequence[Location], request: Request[TextOptions], format_name: str) -> Source:
    """Return the source that some tables or lists make together."""
    finder_at = functools.cache(ImageFinder)
    paths = [str(location.path) for location in locations]
    splits = {path: split for split, files in by_split(paths).items() for path in files}
    empty: list[tuple[str | None, NoRows]] = []

    def read(location: Location) -> PlacedPart | None:
        finder = finder_at(root_of(str(location.path.parent) if location.path else None, request.options.root))
        split = splits.get(str(location.path))
        try:
            return read_part(location, finder, request.options, format_name == "list"), split, finder
        except NoRows as error:
            empty.append((split, error))
            return None

    placed = list(filter(None, concurrently(read, locations, outer_store(locations[0].path).files_at_once)))
    # Spark writes parts without rows. A split needs some, and a lone line that is not its header may be anything.
    for split, error in empty:
        if not any(split == other and {*error.args[1:]} <= {"", *part.columns} for part, other, _ in placed):
            raise error
    order = list(dict.fromkeys([*splits.values(), None]))
    placed.sort(key=lambda item: order.index(item[1]))
    if placed[0][0].spelling == "list":
        format_name = "list"
    source = describe_parts(name_of(locations), placed, request, format_name)
    text_bytes = sum(cells.get_total_buffer_size() for part, _, _ in placed for cells in part.columns.values())
    if text_bytes > _MOST_RETAINED_BYTES:
        placed.clear()
        pa.default_memory_pool().release_unused()
    return source
