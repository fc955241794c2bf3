"""Fuel's PytablesDataset, without the PyTables package."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from batchwell import DataError
from batchwell._native.arrays import Rows
from batchwell.compat.fuel.sources import FuelSource
from batchwell.compat.fuel.streams import FuelDataset, parse_names
from batchwell.compat.fuel.subsets import FuelRequest, is_single, positions_of
from batchwell.dataset.rows import as_array, parse_rows
from batchwell.errors import unknown, whole_number
from batchwell.formats.hdf5.files import Hdf5File, attribute, child_names, find, open_for_reading, text_of
from batchwell.formats.layout.names import absolute, parts_of
from batchwell.io.context import ReadContext


class NoSuchNodeError(DataError, AttributeError, LookupError):
    """A missing node. It has the name and the built-in bases of PyTables' error."""


class _PytablesNode(FuelSource):
    """A stand-in for a PyTables node. It has `len`, `nrows`, `shape` and `dtype`, and is indexed by row."""

    def __init__(self, file: Hdf5File, array: h5py.Dataset) -> None:
        super().__init__(file, array)
        self.nrows = len(self)
        self._pseudo_atom = text_of(attribute(array, "PSEUDOATOM"))

    def read(self, rows: Rows, context: ReadContext) -> Any:
        values = super().read(rows, context)
        if self._pseudo_atom == "vlunicode":
            return ["".join(map(chr, codes)) for codes in values]
        if self._pseudo_atom in ("vlstring", "object"):
            return [codes.tobytes() for codes in values]
        return list(values) if values.dtype == object else values

    def __getitem__(self, rows: FuelRequest) -> Any:
        if is_single(rows):
            return self[np.array([rows])][0]
        return self.read(as_array(parse_rows(rows, len(self))), ReadContext())


class PytablesDataset(FuelDataset):
    """The rows `start` to `stop` of nodes in a PyTables file.

    Args:
        path: The file.
        sources: The names of the sources.
        start: The first row.
        stop: The row after the last. By default, the length of the first node.
        data_node: The group that holds the nodes.
        sources_in_file: The nodes' names, if they are not those of `sources`.
    """

    not_pickled = (*FuelDataset.not_pickled, "h5file")

    def __init__(
        self,
        path: str | os.PathLike[str],
        sources: Iterable[str],
        start: int = 0,
        stop: int | None = None,
        data_node: str = "Data",
        sources_in_file: Iterable[str] | None = None,
    ) -> None:
        self.sources = self.provides_sources = self.sources_in_file = parse_names("sources", sources)
        if sources_in_file is not None:
            self.sources_in_file = parse_names("sources_in_file", sources_in_file)
        if len(self.sources_in_file) != len(self.sources):
            raise ValueError(f"sources_in_file must name a node for each of {self.sources}.")
        self.path, self.data_node, self.axis_labels = path, data_node, None
        self._absolute_path = os.path.abspath(path)
        self.start = whole_number("start", start)
        self.stop = 0  # opening the nodes checks their lengths against it
        self.stop = len(self.nodes[0]) if stop is None else whole_number("stop", stop)
        if self.start > self.stop:
            raise ValueError(f"{path}: start is {self.start:,}, but the rows stop at {self.stop:,}.")
        self._check_lengths(self.nodes)
        self.num_examples = self.stop - self.start

    def _check_lengths(self, nodes: list[FuelSource]) -> None:
        for name, node in zip(self.sources_in_file, nodes, strict=True):
            if len(node) < self.stop:
                raise DataError(
                    f"{self.path}: the node {name!r} has {len(node):,} rows, but stop is {self.stop:,}. Lower it."
                )

    def _array(self, root: h5py.File, name: str) -> h5py.Dataset:
        path = parts_of(f"{self.data_node}/{name}")
        array = find(root, path)
        if isinstance(array, h5py.Dataset) and array.shape:
            return array
        # The choices are the children of the deepest group on the path.
        group = path[:-1]
        while not isinstance(find(root, group), h5py.Group):
            group = group[:-1]
        choices = [absolute((*group, child)) for child in sorted(child_names(find(root, group)))]
        raise NoSuchNodeError(f"{self.path}: {unknown('array', absolute(path), choices)}")

    def _open_sources(self) -> list[FuelSource]:
        file = Hdf5File(self._absolute_path)
        with file.opened() as root:
            nodes: list[FuelSource] = [_PytablesNode(file, self._array(root, name)) for name in self.sources_in_file]
        self._check_lengths(nodes)
        return nodes

    @property
    def nodes(self) -> list[FuelSource]:
        return self._stored

    @functools.cached_property
    def h5file(self) -> h5py.File:
        """The file as an h5py.File, opened on first use. Reading examples does not need it."""
        return open_for_reading(self._absolute_path)

    def open_file(self, path: str | os.PathLike[str]) -> None:
        """Read from `path` from now on."""
        self.close_file()
        self.path, self._absolute_path = path, os.path.abspath(path)
        self._stored = self._open_sources()

    def load(self) -> None:
        self.open_file(self._absolute_path)

    def close_file(self) -> None:
        """Release the file. A later read opens it again."""
        self.close()
        vars(self).pop("_stored", None)
        if "h5file" in vars(self):
            vars(self).pop("h5file").close()

    def get_data(self, state: object = None, request: FuelRequest | None = None) -> list[Any]:
        """Return one example for an integer, or a batch in the order of a slice or a list. They count from `start`."""
        rows = as_array(positions_of(request, self.num_examples, IndexError)) + self.start
        context = self._context()
        batch = [node.read(rows, context) for node in self.nodes]
        return [values[0] for values in batch] if is_single(request) else batch
