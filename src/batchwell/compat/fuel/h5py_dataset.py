"""Fuel's H5PYDataset."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.compat.fuel import split_tables
from batchwell.compat.fuel.dataset import Dataset, names_in
from batchwell.compat.fuel.sources import Source, object_array
from batchwell.compat.fuel.subsets import Subset, is_single, positions_of, subset_positions
from batchwell.dataset.rows import as_array, compose, look_up
from batchwell.dataset.values import owned
from batchwell.errors import DataError, listing
from batchwell.formats.hdf5.storage.handles import Hdf5File
from batchwell.io.context import ReadContext

# These read one ordinary file, which the core does faster by itself.
_PLAIN_DRIVERS = (None, "sec2", "stdio", "core")


def _copied(values: Array, positions: Rows) -> Array:
    batch: Array = values[positions]
    return object_array([owned(sample) for sample in batch]) if batch.dtype == object and batch.ndim == 1 else batch


class H5PYDataset(Dataset):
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
    _unpickled = (*Dataset._unpickled, "external_file_handle", "data_sources", "source_shapes")
    external_file_handle: h5py.File | None = None

    create_split_array = staticmethod(split_tables.create_split_array)
    get_all_splits = staticmethod(split_tables.get_all_splits)
    get_all_sources = staticmethod(split_tables.get_all_sources)
    get_provided_sources = staticmethod(split_tables.get_provided_sources)
    get_vlen_sources = staticmethod(split_tables.get_vlen_sources)
    get_axis_labels = staticmethod(split_tables.get_axis_labels)
    get_subsets = staticmethod(split_tables.get_subsets)

    def __init__(
        self,
        file_or_path: str | os.PathLike[str] | h5py.File,
        which_sets: Iterable[str],
        subset: Any = None,
        load_in_memory: bool = False,
        driver: str | None = None,
        sort_indices: bool = True,
        *,
        sources: Iterable[str] | None = None,
        axis_labels: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.which_sets = names_in("which_sets", which_sets)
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
            split_tables.check_lengths(root, self.which_sets, self.sources)
            whole = self.get_subsets(root, self.which_sets, self.sources)
            positions = subset_positions(self.user_given_subset, whole[0].num_examples)
            self.subsets = [Subset(compose(one.rows, positions), one.original_num_examples) for one in whole]
            self._stored = self._sources_in(file)
        self.axis_labels = self.default_axis_labels if axis_labels is None else axis_labels
        self.num_examples = len(positions)
        self.load()

    def _choose_sources(self, root: h5py.File, wanted: Iterable[str] | None) -> None:
        split_tables.check_splits(root, self.which_sets)
        shared = set.intersection(*(set(self.get_provided_sources(root, split)) for split in self.which_sets))
        if not shared:
            raise ValueError(f"{self.path}: the splits {listing(self.which_sets)} have no source in common.")
        self.provides_sources = tuple(sorted(shared))
        self.sources = self.provides_sources if wanted is None else names_in("sources", wanted)
        if not shared.issuperset(self.sources):
            raise ValueError(
                f"{self.path}: unable to provide the sources {listing(s for s in self.sources if s not in shared)}. "
                f"In {listing(self.which_sets)} there are {listing(self.provides_sources)}."
            )

    def _file(self) -> Hdf5File:
        if self.external_file_handle:
            return Hdf5File(self.external_file_handle)
        path = self._absolute_path
        return Hdf5File(path if self.driver in _PLAIN_DRIVERS else h5py.File(path, "r", driver=self.driver))

    def _sources_in(self, file: Hdf5File) -> list[Source]:
        with file.opened() as root:
            stored = [Source(file, split_tables.array_of(root, name)) for name in self.sources]
        if [len(source) for source in stored] != [subset.original_num_examples for subset in self.subsets]:
            raise DataError(f"{self.path}: the file has changed since this dataset was pickled. Make a new one.")
        return stored

    def _open_sources(self) -> list[Source]:
        return self._sources_in(self._file())

    @functools.cached_property
    def data_sources(self) -> tuple[Array, ...] | None:
        """With `load_in_memory`, every example of each source."""
        if not self.load_in_memory:
            return None
        loaded = self._read(np.arange(self.num_examples, dtype=np.int64), ReadContext(threads=self._threads))
        self.close()
        return tuple(loaded)

    @functools.cached_property
    def source_shapes(self) -> tuple[Array | None, ...] | None:
        """With `load_in_memory`, the shape of every example of each source whose shapes vary."""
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

    def get_data(self, state: Any = None, request: Any = None) -> tuple[Any, ...]:
        """One example for an integer; for a slice or a list a batch, in the order asked. A value for each source."""
        positions = as_array(positions_of(request, self.num_examples))
        if self.data_sources is not None:
            batch = [_copied(values, positions) for values in self.data_sources]
        elif self.sort_indices or (np.diff(positions) >= 0).all():
            batch = self._read(positions, self._context())
        else:
            raise TypeError("With sort_indices=False a request must be in increasing order. Leave it True.")
        return tuple(values[0] for values in batch) if is_single(request) else tuple(batch)
