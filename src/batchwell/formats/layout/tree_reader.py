"""Defines what a format whose files are trees gives the layout rules, and what they all do alike."""

from __future__ import annotations

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.memory import memory_column
from batchwell.dataset.schema import settled
from batchwell.dataset.views import concatenate, with_meaning
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.api import Request
from batchwell.formats.layout import meanings
from batchwell.formats.layout.array_layout import (
    ArrayLayout,
    Tables,
    fields_by_length,
)
from batchwell.formats.layout.dimensions import with_anndata_dimensions
from batchwell.formats.layout.evidence import ArrayInfo
from batchwell.formats.layout.names import NodePath, absolute, parts_of
from batchwell.formats.layout.record_fields import (
    FieldOrigin,
    OneValue,
)
from batchwell.formats.layout.record_groups import RecordGroups
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.sparse import sparse_matrices
from batchwell.formats.layout.trees import Node, Tree
from batchwell.io.context import ReadContext

_MOST_LISTED = 1000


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
        self.start: float | None = None  # the time of the first row
        self.is_declared = False  # whether the layout is the writer's own

    @abstractmethod
    def describe_array(self, node: Node, unread: list[str]) -> list[ArrayInfo]:
        """Describe an array, or each member of a compound one. Members that cannot be read go to `unread`."""

    @abstractmethod
    def rows_of(self, array: ArrayInfo, name: str) -> Column:
        """Return an array or a member as the field `name`, with its rows along its `row_axis`."""

    @abstractmethod
    def sample_of(self, node: Node, name: str) -> Column:
        """Return a whole array as one row of the field `name`."""

    def attribute_of(self, value: Any, name: str) -> object:
        """Return an attribute as a sample, or None if the node lacks it."""
        return value.attrs.get(name)

    def has_rows(self, array: Any) -> bool:
        """Tell whether an array could be a field: it is data, and no scalar."""
        return self.tree.holds_values(array) and bool(array.shape)

    def unreadable(self, arrays: Sequence[Node]) -> list[str]:
        """Return the paths of those of `arrays` that may be data, although they have no rows to read."""
        return []

    def kept_records(self, finding: object) -> RecordGroups | None:
        """Return the records that an earlier run found in the same way, for a format that keeps them."""
        return None

    def record_columns(self, records: RecordGroups, origins: Mapping[str, FieldOrigin]) -> dict[str, Column]:
        """Return a column with a row for each record, for each field. A format may have a faster way."""
        columns, places = {}, [f"{self.where}, /{path}" for path in records.paths]
        for name, origin in origins.items():
            parts = [self._of_record(parts_of(path), origin, name) for path in records.paths]
            if origin.attribute is None:
                columns[name] = concatenate(name, settled(name, parts, places), places)
            else:
                columns[name] = self.in_memory(name, parts)
        return columns

    def own_layout(self) -> Tables | None:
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

    def _foreign(self, arrays: Sequence[ArrayInfo]) -> Iterator[tuple[str, set[NodePath]]]:
        """Yield a sentence about each sparse matrix or pandas store, with the arrays that are its parts."""
        paths = dict.fromkeys(array.array_path for array in arrays)
        for name, parts in sparse_matrices(paths):
            fix = "Load it with SciPy or the library that wrote it, and pass its .toarray() to batchwell.from_arrays."
            yield f"{name!r} is a sparse matrix, whose stored arrays are not its rows. {fix}", parts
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
        """Refuse arrays that are the parts of a sparse matrix or of a pandas store."""
        if foreign := list(self._foreign(arrays)):
            parts = {path for _, paths in foreign for path in paths}
            others = {
                "/".join(array.path): array for array in arrays if offers_others and array.array_path not in parts
            }
            raise Refusal(self.where, foreign[0][0], fields_by_length(others, by_path=True))

    def described(self, nodes: Sequence[Node], unread: list[str]) -> list[ArrayInfo]:
        """Describe arrays and their members, with the dimensions that AnnData implies."""
        arrays = [array for node in nodes for array in self.describe_array(node, unread)]
        is_anndata = self.tree.text(self.tree.root, "encoding-type") == "anndata"
        if is_anndata or all(self.tree.has((part,)) for part in ("X", "obs", "var")):
            return list(map(with_anndata_dimensions, arrays))
        return arrays

    def column(self, array: ArrayInfo, name: str) -> Column:
        """Return the rows of an array, with what the same field of other files must agree on."""
        meaning = meanings.coordinates(self.tree, array)
        units = self.tree.text(self.tree.find(array.array_path), "units")
        if units and " since " not in units and not self._gives_stored_values:
            meaning["units"] = repr(units)
        if self.start is None and self.request.file_set != "alone" and not self._gives_stored_values:
            # A time that NumPy cannot hold leaves the files in the order of their names.
            with contextlib.suppress(DataError):
                self.start = self._first_time(array)
        return with_meaning(self.rows_of(array, name), meaning)

    def _first_time(self, array: ArrayInfo) -> float | None:
        """Return the time of an array's first row, if a coordinate gives one."""
        times = array.dimensions and meanings.coordinate(self.tree, array, array.row_axis or 0)
        if not times or not array.length or " since " not in self.tree.text(times.value, "units"):
            return None
        column = self.rows_of(self.describe_array(times, [])[0], times.path[-1])
        return float(np.asarray(column.read(np.zeros(1, np.int64), ReadContext())).astype(np.float64)[0])

    def at_paths(self, names: Sequence[str]) -> dict[str, Column]:
        """Return the columns that paths from the top of the file name."""
        arrays = {name: self._array_at(name) for name in names}
        chosen = ArrayLayout(self.where, [], self.request, self.along).chosen(arrays)
        return {name: self.column(array, name) for name, array in chosen.items()}

    def _array_at(self, name: str) -> ArrayInfo:
        where, tree, path = self.where, self.tree, parts_of(name)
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
        value = (
            None if origin.attribute is None or node.value is None else self.attribute_of(node.value, origin.attribute)
        )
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
