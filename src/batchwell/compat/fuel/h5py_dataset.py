"""Fuel's H5PYDataset, with its static helpers that write and query a split table."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from batchwell import DataError
from batchwell._native.arrays import Array, Rows
from batchwell.compat.fuel.sources import FuelSource, object_array
from batchwell.compat.fuel.streams import FuelDataset, parse_names
from batchwell.compat.fuel.subsets import FuelRequest, Subset, is_single, positions_of, sorted_union, subset_positions
from batchwell.dataset.field import owned
from batchwell.dataset.rows import Selection, as_array, compose, look_up
from batchwell.errors import listing, unknown
from batchwell.formats.hdf5.conventions import row_scale
from batchwell.formats.hdf5.files import Hdf5File
from batchwell.formats.hdf5.fuel import SplitLine, axis_labels, is_fuel, read_lines, rows_of, source_array, split_array
from batchwell.io.context import ReadContext

# These read one ordinary file, which the core does faster by itself.
_PLAIN_DRIVERS = (None, "sec2", "stdio", "core")


def _lines(h5file: h5py.File) -> list[SplitLine]:
    if not is_fuel(h5file):
        raise DataError(
            f"{h5file.filename}: the file has no split table. Set its attribute 'split' to the result of "
            "H5PYDataset.create_split_array, or read it with batchwell.open."
        )
    return read_lines(h5file)


def _array_of(h5file: h5py.File, source: str) -> h5py.Dataset:
    try:
        return source_array(h5file, source)
    except DataError as error:
        raise DataError(f"{h5file.filename}: {error}") from None


def _arrays(h5file: h5py.File) -> dict[str, h5py.Dataset]:
    return {source: _array_of(h5file, source) for source in H5PYDataset.get_all_sources(h5file) if source in h5file}


def _check_splits(h5file: h5py.File, splits: Iterable[str]) -> None:
    known = H5PYDataset.get_all_splits(h5file)
    for split in splits:
        if split not in known:
            raise ValueError(f"{h5file.filename}: {unknown('split', split, known)}")


def _rows_by_split(h5file: h5py.File, splits: Sequence[str], source: str) -> list[Selection]:
    lines = {line.split: line for line in _lines(h5file) if line.source == source and line.available}
    missing = [split for split in splits if split not in lines]
    if missing:
        raise ValueError(f"{h5file.filename}: the source {source!r} is not available in {listing(missing)}.")
    try:
        return [rows_of(h5file, lines[split]) for split in splits]
    except DataError as error:
        raise DataError(f"{h5file.filename}: {error}") from None


def _check_lengths(h5file: h5py.File, splits: Sequence[str], sources: Sequence[str]) -> None:
    by_source = [_rows_by_split(h5file, splits, source) for source in sources]
    for split, parts in zip(splits, zip(*by_source, strict=True), strict=True):
        if len(set(map(len, parts))) > 1:
            lengths = ", ".join(f"{source!r} has {len(part):,}" for source, part in zip(sources, parts, strict=True))
            raise ValueError(
                f"{h5file.filename}: the sources have different lengths in the split {split!r}: {lengths}. "
                "Choose ones that match with sources=."
            )


def _copied(values: Array, positions: Rows) -> Array:
    """Return a batch that shares no memory with `values`, even if its samples are arrays of their own."""
    batch: Array = values[positions]
    if batch.dtype == object and batch.ndim == 1:
        return object_array([owned(sample) for sample in batch])
    return batch


class H5PYDataset(FuelDataset):
    """The examples of one or more splits of a file in Fuel's layout.

    Args:
        file_or_path: A path, or an open h5py.File.
        which_sets: Names of splits. Their examples are joined in the order of their rows, each once.
        subset: A slice or a list of positions in that union. A list is sorted, and its repeats are dropped.
        load_in_memory: Read everything now.
        driver: h5py's file driver.
        sort_indices: False refuses a list request that is not in order, unless the data is in memory.
        sources: Which sources `get_data` gives, and in what order. By default, all that every chosen split has.
        axis_labels: Replaces the labels in the file.
    """

    interface_version = "0.3"
    not_pickled = (*FuelDataset.not_pickled, "external_file_handle", "data_sources", "source_shapes")
    external_file_handle: h5py.File | None = None

    def __init__(
        self,
        file_or_path: str | os.PathLike[str] | h5py.File,
        which_sets: Iterable[str],
        subset: FuelRequest | None = None,
        load_in_memory: bool = False,
        driver: str | None = None,
        sort_indices: bool = True,
        *,
        sources: Iterable[str] | None = None,
        axis_labels: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.which_sets = parse_names("which_sets", which_sets)
        if isinstance(file_or_path, h5py.File):
            self.external_file_handle = file_or_path
            file_or_path = file_or_path.filename
        self.path = os.fspath(file_or_path)
        self._absolute_path = os.path.abspath(self.path)
        self.user_given_subset = slice(None) if subset is None else subset
        self.load_in_memory, self.driver, self.sort_indices = load_in_memory, driver, sort_indices

        file = self._file()
        with file.opened() as root:
            self._choose_sources(root, sources)
            self.vlen_sources = self.get_vlen_sources(root)
            self.default_axis_labels = self.get_axis_labels(root)
            _check_lengths(root, self.which_sets, self.sources)
            unions = self.get_subsets(root, self.which_sets, self.sources)
            positions = subset_positions(self.user_given_subset, unions[0].num_examples)
            self.subsets = [Subset(compose(union.rows, positions), union.original_num_examples) for union in unions]
            self._stored = self._sources_in(file)
        self.axis_labels = self.default_axis_labels if axis_labels is None else axis_labels
        self.num_examples = len(positions)
        self.load()

    def _choose_sources(self, root: h5py.File, wanted: Iterable[str] | None) -> None:
        _check_splits(root, self.which_sets)
        shared = set.intersection(*(set(self.get_provided_sources(root, split)) for split in self.which_sets))
        if not shared:
            raise ValueError(f"{self.path}: the splits {listing(self.which_sets)} have no source in common.")
        self.provides_sources = tuple(sorted(shared))
        self.sources = self.provides_sources if wanted is None else parse_names("sources", wanted)
        if missing := [source for source in self.sources if source not in shared]:
            raise ValueError(
                f"{self.path}: unable to provide the sources {listing(missing)}. "
                f"In {listing(self.which_sets)} there are {listing(self.provides_sources)}."
            )

    def _file(self) -> Hdf5File:
        if self.external_file_handle:
            return Hdf5File(self.external_file_handle)
        path = self._absolute_path
        return Hdf5File(path if self.driver in _PLAIN_DRIVERS else h5py.File(path, "r", driver=self.driver))

    def _sources_in(self, file: Hdf5File) -> list[FuelSource]:
        with file.opened() as root:
            stored = [FuelSource(file, _array_of(root, name)) for name in self.sources]
        if [len(source) for source in stored] != [subset.original_num_examples for subset in self.subsets]:
            raise DataError(f"{self.path}: the file has changed since this dataset was pickled. Make a new one.")
        return stored

    def _open_sources(self) -> list[FuelSource]:
        return self._sources_in(self._file())

    @functools.cached_property
    def data_sources(self) -> tuple[Array, ...] | None:
        """Every example of each source, or None without `load_in_memory`."""
        if not self.load_in_memory:
            return None
        loaded = self._read(np.arange(self.num_examples, dtype=np.int64), ReadContext(threads=self._threads))
        self.close()
        return tuple(loaded)

    @functools.cached_property
    def source_shapes(self) -> tuple[Array | None, ...] | None:
        """The shape of every example of each source whose shapes vary, or None without `load_in_memory`."""
        if self.data_sources is None:
            return None
        return tuple(
            np.array([sample.shape for sample in values]) if name in self.vlen_sources else None
            for name, values in zip(self.sources, self.data_sources, strict=True)
        )

    def load(self) -> None:
        """Read the data again, if it is kept in memory."""
        vars(self).pop("data_sources", None)
        vars(self).pop("source_shapes", None)
        _ = self.data_sources

    def _read(self, positions: Rows, context: ReadContext) -> list[Array]:
        pairs = zip(self._stored, self.subsets, strict=True)
        return [source.read(look_up(subset.rows, positions), context) for source, subset in pairs]

    def get_data(self, state: object = None, request: FuelRequest | None = None) -> tuple[Any, ...]:
        """Return a value for each source: one example for an integer, or a batch in the order of a slice or a list."""
        positions = as_array(positions_of(request, self.num_examples))
        if self.data_sources is not None:
            batch = [_copied(values, positions) for values in self.data_sources]
        elif self.sort_indices or (np.diff(positions) >= 0).all():
            batch = self._read(positions, self._context())
        else:
            raise TypeError("With sort_indices=False a request must be in increasing order. Leave it True.")
        return tuple(values[0] for values in batch) if is_single(request) else tuple(batch)

    @staticmethod
    def create_split_array(split_dict: Mapping[str, Mapping[str, Sequence[Any]]]) -> Array:
        """Return the value for a file's attribute "split", from `{split: {source: (start, stop, indices, comment)}}`.

        The last two are optional. `indices` is None, or a reference to an array of rows that overrides the first two.
        """
        sources = sorted({source for split in split_dict.values() for source in split})
        lines = []
        for (split, entries), source in itertools.product(split_dict.items(), sources):
            entry = tuple(entries.get(source, (0, 0)))
            if not 2 <= len(entry) <= 4:
                raise ValueError(f"Give {source!r} in {split!r} as (start, stop[, indices[, comment]]), not {entry}.")
            start, stop = entry[:2]
            indices = entry[2] if len(entry) > 2 else None
            comment = entry[3] if len(entry) > 3 else None
            lines.append(SplitLine(split, source, start, stop, indices, source in entries, comment or "."))
        return split_array(lines)

    @staticmethod
    def get_all_splits(h5file: h5py.File) -> tuple[str, ...]:
        """Return the names of the splits, in the order of the split table."""
        return tuple(dict.fromkeys(line.split for line in _lines(h5file)))

    @staticmethod
    def get_all_sources(h5file: h5py.File) -> tuple[str, ...]:
        """Return the names of the sources, in alphabetical order."""
        return tuple(sorted({line.source for line in _lines(h5file)}))

    @staticmethod
    def get_provided_sources(h5file: h5py.File, split: str) -> tuple[str, ...]:
        """Return the names of the sources that are available in `split`."""
        return tuple(line.source for line in _lines(h5file) if line.split == split and line.available)

    @staticmethod
    def get_vlen_sources(h5file: h5py.File) -> list[str]:
        """Return the sources that are stored flat, with their shapes in a dimension scale."""
        flat = {source: array for source, array in _arrays(h5file).items() if row_scale(array, "shapes") is not None}
        for source, array in flat.items():
            if array.ndim > 1:
                raise ValueError(
                    f"{h5file.filename}: {source!r} has shapes, so it must have one axis, not {array.ndim}."
                )
        return list(flat)

    @staticmethod
    def get_axis_labels(h5file: h5py.File) -> dict[str, tuple[str, ...]]:
        """Return the labels of each source's axes."""
        return {source: axis_labels(array) for source, array in _arrays(h5file).items()}

    @staticmethod
    def get_subsets(h5file: h5py.File, splits: Sequence[str], sources: Sequence[str]) -> list[Subset]:
        """Return each source's rows in the union of `splits`."""
        _check_splits(h5file, splits)
        rows = {}
        # The order of examples must not depend on which sources were chosen, so all that are valid have a say in it.
        for source in sorted({*H5PYDataset.get_all_sources(h5file), *sources}):
            try:
                rows[source] = _rows_by_split(h5file, splits, source)
            except ValueError:
                if source in sources:
                    raise
        # Sources that have equally many rows in each split form examples together.
        sources_by_lengths: dict[tuple[int, ...], list[str]] = {}
        for source, parts in rows.items():
            sources_by_lengths.setdefault(tuple(map(len, parts)), []).append(source)
        unions: dict[str, Selection] = {}
        for names in sources_by_lengths.values():
            unions.update(zip(names, sorted_union([rows[name] for name in names]), strict=True))
        return [Subset(unions[source], len(_array_of(h5file, source))) for source in sources]
