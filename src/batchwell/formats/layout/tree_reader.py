"""Defines what a format whose files are trees gives the layout rules, and what they all do alike."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.matrices import is_matrix
from batchwell.dataset.memory import memory_column
from batchwell.dataset.schema import settled
from batchwell.dataset.table import Table
from batchwell.dataset.views import concatenate, with_field, with_meaning
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.api import Request
from batchwell.formats.layout import composites, meanings
from batchwell.formats.layout.array_layout import ArrayLayout, Tables, fields_by_length
from batchwell.formats.layout.dimensions import anndata_column_table, with_anndata_dimensions
from batchwell.formats.layout.evidence import ArrayInfo
from batchwell.formats.layout.names import NodePath, absolute, parts_of
from batchwell.formats.layout.offsets import Offsets
from batchwell.formats.layout.record_fields import FieldOrigin, OneValue
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.sparse import SparseLayout, how_to_convert, matrix_in_group, sparse_matrices
from batchwell.formats.layout.trees import Node, Tree
from batchwell.io.context import ReadContext

_MOST_LISTED = 1000


def _matrix_info(matrix: SparseLayout) -> ArrayInfo:
    return ArrayInfo(matrix.path, matrix.shape or (0, 0), dimensions=("row", "column"), matrix=matrix)


class TreeReader(ABC):
    """Makes columns of the arrays of an HDF5 file, a Zarr store or an npz file, once the layout has chosen them.

    A format's subclass says what its arrays are, and how each is read.
    """

    format_name: str

    def __init__(self, where: str, tree: Tree, request: Request[Any]) -> None:
        self.where, self.tree = where, tree
        self.pattern: str | None = request.options.records
        self.along: str | int | None = request.options.along
        self._gives_stored_values = getattr(request.options, "unpack", None) is False
        if not isinstance(self.pattern, str | None):
            raise TypeError(f"records must be '/' or a pattern of names, such as 'data/*', not {self.pattern!r}.")
        if not isinstance(self.along, str | None) and self.along != 0:
            raise TypeError(f"along must be the name of a dimension, or 0, not {self.along!r}.")
        self.request = request
        self.skipped: list[str] = []
        self.offsets = Offsets(where, tree, request)
        self.start: float | None = None  # the time of the first row
        self.is_declared = False  # whether the layout is the writer's own
        self._column_names: dict[NodePath, tuple[str, ...] | None] = {}  # of columns, which several matrices may share

    @abstractmethod
    def describe_array(self, node: Node, unread: list[str]) -> list[ArrayInfo]:
        """Describe an array, or each member of a compound one. Members that cannot be read go to `unread`."""

    @abstractmethod
    def rows_of(self, array: ArrayInfo, name: str) -> Column:
        """Return an array or a member as the field `name`, with its rows along its `row_axis`."""

    @abstractmethod
    def sample_of(self, node: Node, name: str) -> Column:
        """Return a whole array as one row of the field `name`."""

    def flat_array(self, path: NodePath) -> Column:
        """Return one of the arrays of a sparse matrix, of a categorical or of a nullable column."""
        array = self.describe_array(Node(path, self.tree.find(path)), [])[0]
        if array.unusable or array.member:
            raise DataError(
                f"{self.where}: {absolute(path)!r} holds {array.unusable or 'compound elements'}, not plain values. "
                "The file is damaged; restore it from its source."
            )
        return self.rows_of(dataclasses.replace(array, row_axis=0), path[-1])

    @functools.cached_property
    def is_anndata(self) -> bool:
        """Whether the source is AnnData, which did not always say so."""
        is_declared = self.tree.text(self.tree.root, "encoding-type") == "anndata"
        return is_declared or all(self.tree.has((part,)) for part in ("X", "obs", "var"))

    def attribute_of(self, value: Any, name: str) -> object:
        """Return an attribute as a sample, or None if the node lacks it."""
        return value.attrs.get(name)

    def has_rows(self, array: Any) -> bool:
        """Tell whether an array could be a field: it is data, and no scalar."""
        return self.tree.holds_values(array) and bool(array.shape)

    def unreadable(self, arrays: Sequence[Node]) -> list[str]:
        """Return the paths of those of `arrays` that may be data, although they have no rows to read."""
        return []

    def cached_records(self, search_key: object) -> RecordGroups | None:
        """Return the records that an earlier run found in the same way, for a format that caches them."""
        return None

    def record_columns(self, records: RecordGroups, origins: Mapping[str, FieldOrigin]) -> dict[str, Column]:
        """Return a column with a row for each record, for each field. A format may have a faster way."""
        columns = {}
        places = [f"{self.where}, /{path}" for path in records.paths]
        for name, origin in origins.items():
            parts = [self._of_record(parts_of(path), origin, name) for path in records.paths]
            if origin.attribute is None:
                columns[name] = concatenate(name, settled(name, parts, places), places)
            else:
                columns[name] = self.in_memory(name, parts)
        return columns

    def declared_layout(self) -> Tables | None:
        """Return the tables if the file's writer says what they are, as Fuel does."""
        return None

    def refuse_along(self) -> None:
        """Refuse `along` for a source whose rows lie along no dimension."""
        if self.along is not None:
            raise ValueError(f"{self.where}: the rows are records or Fuel's, and lie along no axis. Leave along= out.")

    def refuse_unread(self, unread: Sequence[str], fields: Sequence[str]) -> None:
        """Refuse to leave out what may belong to the samples, unless the user chose the fields."""
        if unread and self.request.fields is None:
            raise Refusal(
                self.where,
                f"{listing(unread)} may belong to the samples, but cannot be read as a field of theirs.",
                [({"fields": list(fields)}, "only these")] if fields else [],
            )

    def _how_to_convert(self, matrix: SparseLayout) -> str:
        return how_to_convert(matrix, self.where, self.format_name, self.is_anndata)

    def _foreign(self, arrays: Sequence[ArrayInfo], are_rows: bool) -> Iterator[tuple[str, set[NodePath]]]:
        """Yield a sentence about each pandas store, and each sparse matrix that cannot be read, with its arrays."""
        for matrix in filter(None, (array.matrix for array in arrays)):
            if not matrix.is_by_rows:
                yield self._how_to_convert(matrix), {matrix.path}
            elif not are_rows:
                fix = "Save the records as the rows of one matrix, or name its arrays in fields=."
                yield f"each record has a sparse matrix of its own, such as {absolute(matrix.path)!r}. {fix}", set()
        paths = dict.fromkeys(array.array_path for array in arrays)
        for group in dict.fromkeys(path[:-1] for path in paths if path[-1] in ("table", "axis0", "values")):
            parts = {path for path in paths if path[: len(group)] == group}
            # A table with every column under its own name is read as it is.
            has_blocks = any(
                array.path[-1].startswith("values_block_") for array in arrays if array.array_path in parts
            )
            if (len(parts) > 1 or has_blocks) and self.tree.text(self.tree.find(group), "pandas_type"):
                call = f"bw.open(pd.DataFrame(pd.read_hdf({self.where!r}, {absolute(group)!r})))"
                yield f"{absolute(group)!r} is a pandas store, which keeps its columns in blocks. Use `{call}`.", parts

    def refuse_foreign(self, arrays: Sequence[ArrayInfo], *, offers_others: bool) -> None:
        """Refuse a pandas store, or a sparse matrix that cannot be read. Only arrays of rows have others to offer."""
        if foreign := list(self._foreign(arrays, are_rows=offers_others)):
            parts = {path for _, paths in foreign for path in paths}
            others = {
                "/".join(array.path): array for array in arrays if offers_others and array.array_path not in parts
            }
            raise Refusal(self.where, foreign[0][0], fields_by_length(others, by_path=True))

    def described(self, nodes: Sequence[Node], unread: list[str]) -> list[ArrayInfo]:
        """Describe arrays, their members and the sparse matrices among them, with the dimensions of AnnData."""
        matrices = list(sparse_matrices(self.tree, dict.fromkeys(node.path for node in nodes)))
        plain = (node for node in nodes if not any(matrix.holds(node.path) for matrix in matrices))
        arrays = [array for node in plain for array in self.describe_array(node, unread)]
        return self._with_dimensions([*map(_matrix_info, matrices), *arrays])

    def _with_dimensions(self, arrays: list[ArrayInfo]) -> list[ArrayInfo]:
        return list(map(with_anndata_dimensions, arrays)) if self.is_anndata else arrays

    def _matrix(self, matrix: SparseLayout, row_axis: int | None) -> Column:
        if not matrix.is_by_rows:
            raise Refusal(self.where, self._how_to_convert(matrix))
        if row_axis:
            raise ValueError(
                f"{self.where}: {absolute(matrix.path)!r} is a sparse matrix, whose rows lie along its first axis "
                "only. Leave along= and the n of axes= out, or save it transposed."
            )
        fills_gaps = getattr(self.request.options, "missing", None) == "fill"
        return composites.matrix_column(self.where, self.tree, matrix, self.flat_array, fills_gaps)

    def _with_column_names(self, column: Column, array: ArrayInfo, path: NodePath) -> Column:
        if path not in self._column_names:
            self._column_names[path] = composites.names_at(self.where, self.tree, path)
        names = self._column_names[path]
        if names is None or not is_matrix(column):
            return column
        if column.field.shape != (len(names),):
            raise DataError(
                f"{self.where}: {absolute(array.path)!r} has {column.field.shape[0]:,} columns, but {absolute(path)!r} "
                f"names {len(names):,}. Correct the file or, to read the columns without names, pass along=0."
            )
        return with_field(column, dataclasses.replace(column.field, axes="c", columns=names))

    def _inner_column_table(self, array: ArrayInfo) -> NodePath | None:
        """Return the table that names a matrix's columns if that lies in AnnData within the file, as in MuData."""
        for depth in range(1, len(array.array_path) if self.along is None else 0):
            group = array.path[:depth]
            if self.tree.text(self.tree.find(group), "encoding-type") == "anndata":
                inner = dataclasses.replace(array, array_path=array.path[depth:], member=())
                table = anndata_column_table(with_anndata_dimensions(inner))
                return table and group + table
        return None

    def column(self, array: ArrayInfo, name: str) -> Column:
        """Return the rows of an array, with what the same field of other files must agree on."""
        names_path = anndata_column_table(array) if self.is_anndata else self._inner_column_table(array)
        if array.offsets:
            is_flat = len(array.shape) == 1 and not array.member
            return self.offsets.column(array, self.flat_array(array.path) if is_flat else self.rows_of(array, name))
        if array.matrix:
            column = self._matrix(array.matrix, array.row_axis)
            names_path = None if self.along == 0 else names_path or array.matrix.gene_ids
        elif values_path := composites.values_of_table_column(self.tree, array.array_path):
            column = composites.table_column(self.where, self.tree, values_path, self.flat_array)
        elif names_path or (self.is_anndata and len(array.shape) == 1):
            column = self.rows_of(array, name)
        else:
            column = self._with_coordinates(array, name)
        return self._with_column_names(column, array, names_path) if names_path else column

    def _with_coordinates(self, array: ArrayInfo, name: str) -> Column:
        meaning = meanings.coordinates(self.tree, array)
        units = self.tree.text(self.tree.find(array.array_path), "units")
        if units and " since " not in units and not self._gives_stored_values:
            meaning["units"] = repr(units)
        return with_meaning(self.rows_of(array, name), meaning)

    def _times(self, array: ArrayInfo) -> Column | None:
        """Return the time of each of an array's rows, if a coordinate gives it. Note the first as `start`."""
        node = meanings.coordinate(self.tree, array, array.row_axis or 0) if array.dimensions else None
        if not node or not array.length or " since " not in self.tree.text(node.value, "units"):
            return None
        times = self.rows_of(self.describe_array(node, [])[0], node.path[-1])
        if times.field.dtype.kind == "f" and not self._gives_stored_values:
            times = meanings.Durations(times)
        times = with_meaning(times, {"name": node.path[-1]})
        if self.start is None and self.request.file_set != "alone" and not self._gives_stored_values:
            self.start = float(np.asarray(times.read(np.zeros(1, np.int64), ReadContext())).astype(np.float64)[0])
        return times

    def table(self, arrays: Mapping[str, ArrayInfo]) -> Table:
        """Return the table of some arrays, by their names as fields."""
        columns = {name: self.column(array, name) for name, array in arrays.items()}
        times = None
        # A time that NumPy cannot hold leaves the files in the order of their names.
        with contextlib.suppress(DataError):
            times = next((times for times in map(self._times, arrays.values()) if times is not None), None)
        return Table(columns, times=times)

    def at_paths(self, names: Sequence[str], paths: Mapping[str, NodePath] | None = None) -> Table:
        """Return the table that paths from the top of the file name, or that `paths` has for the names."""
        arrays = {name: self._array_at(absolute(paths[name]) if paths else name) for name in names}
        cut = {array.path: array for array in self.offsets.applied(list(arrays.values()))}
        arrays = {name: cut.get(array.path, array) for name, array in arrays.items()}
        return self.table(ArrayLayout(self.where, [], self.request, self.along).checked_choice(arrays))

    def composite_at(self, path: NodePath) -> ArrayInfo | None:
        """Describe a group that is one field: a sparse matrix, a categorical or a nullable column."""
        if not path or not self.tree.is_group(self.tree.find(path)):
            return None
        if values_path := composites.values_of_table_column(self.tree, path):
            return self._with_dimensions([ArrayInfo(path, self.tree.find(values_path).shape)])[0]
        matrix = matrix_in_group(self.tree, path)
        return self._with_dimensions([_matrix_info(matrix)])[0] if matrix else None

    def why_unreadable(self, path: NodePath) -> str | None:
        """Say why what lies at a path cannot be a field, if it cannot."""
        try:
            array = self._array_at(absolute(path))
        except ValueError:
            return f"{absolute(path)!r} belongs to the samples, but cannot be read as a field of theirs."
        if array.matrix and not array.matrix.is_by_rows:
            return self._how_to_convert(array.matrix)
        return array.unusable and f"{absolute(path)!r} holds {array.unusable}, which cannot be part of a batch."

    def _array_at(self, name: str) -> ArrayInfo:
        where, tree, path = self.where, self.tree, parts_of(name)
        if composite := self.composite_at(path):
            return composite
        depth = next(depth for depth in range(len(path), -1, -1) if tree.find(path[:depth]) is not None)
        node = Node(path[:depth], tree.find(path[:depth]))
        if not tree.is_array(node.value):
            group = node if tree.is_group(node.value) else Node((), tree.root)
            if depth < len(path) and path[depth] in tree.child_names(group.value):
                raise DataError(
                    f"{where}: {absolute(path[: depth + 1])!r} is a link that leads nowhere, or is damaged. "
                    "Restore the node or the file that it names."
                )
            nearest = [absolute(below.path) for below in itertools.islice(tree.arrays(group.path), _MOST_LISTED)]
            raise ValueError(f"{where}: {unknown('array', name, nearest)}")
        if not node.value.shape:
            raise DataError(f"{where}: {absolute(node.path)!r} is a scalar, and has no rows. Leave it out of fields=.")
        members = self.described([node], [])
        for member in members:
            if "/".join(member.path) == "/".join(path):
                return member
        if depth == len(path):
            return ArrayInfo(path, node.value.shape, members[0].row_axis if members else 0)
        raise ValueError(f"{where}: {unknown('member', name, (absolute(member.path) for member in members))}")

    def _of_record(self, record: NodePath, origin: FieldOrigin, name: str) -> Any:
        """Return an array of a record as a column of one row, or the value of an attribute."""
        node = Node(record + origin.path, self.tree.find(record + origin.path))
        if origin.attribute is None and self.tree.is_array(node.value):
            return self.sample_of(node, name)
        value = None
        if origin.attribute is not None and node.value is not None:
            value = self.attribute_of(node.value, origin.attribute)
        if value is None:
            raise DataError(
                f"{self.where}: the record {absolute(record)!r} lacks {name!r}. Leave that out of fields=, or narrow "
                "the records with records=."
            )
        return value

    def in_memory(self, name: str, values: list[Any]) -> Column:
        """Return a column of the values of attributes."""
        try:
            return memory_column(name, values) if len(values) > 1 else OneValue(name, values[0])
        except ValueError as error:
            raise DataError(f"{self.where}: {name!r} cannot be used. {error} Leave it out of fields=.") from error
