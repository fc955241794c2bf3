"""The static helpers of H5PYDataset, which write and query a split table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from batchwell._native.arrays import Array
from batchwell.compat.fuel.subsets import Subset, sorted_union
from batchwell.dataset.rows import Selection
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.hdf5.fuel_shapes import axis_labels, row_scale
from batchwell.formats.hdf5.fuel_table import Line, is_fuel, read_lines, rows_of, source_array


def create_split_array(split_dict: Mapping[str, Mapping[str, Sequence[Any]]]) -> Array:
    """The value for a file's attribute "split", from `{split: {source: (start, stop, indices, comment)}}`.

    The last two are optional. `indices` is None, or a reference to an array of rows that overrides the first two.
    """
    sources = sorted({source for split in split_dict.values() for source in split})
    rows: list[tuple[Any, ...]] = []
    for split, given in split_dict.items():
        for source in sources:
            entry = tuple(given.get(source, (0, 0)))
            if not 2 <= len(entry) <= 4:
                raise ValueError(f"Give {source!r} in {split!r} as (start, stop[, indices[, comment]]), not {entry}.")
            start, stop, indices, comment = (*entry, None, None)[:4]
            names = split.encode(), source.encode()
            rows.append((*names, start, stop, indices or h5py.Reference(), source in given, (comment or ".").encode()))

    def text(column: int) -> str:
        return f"S{max([1, *(len(row[column]) for row in rows)])}"

    names_and_types = {
        "split": text(0),
        "source": text(1),
        "start": np.int64,
        "stop": np.int64,
        "indices": h5py.ref_dtype,
        "available": np.bool_,
        "comment": text(6),
    }
    return np.array(rows, list(names_and_types.items()))


def _lines(h5file: h5py.File) -> list[Line]:
    if not is_fuel(h5file):
        raise DataError(
            f"{h5file.filename}: the file has no split table. Set its attribute 'split' to the result of "
            "H5PYDataset.create_split_array, or read it with batchwell.open."
        )
    return read_lines(h5file)


def array_of(h5file: h5py.File, source: str) -> h5py.Dataset:
    try:
        return source_array(h5file, source)
    except DataError as error:
        raise DataError(f"{h5file.filename}: {error}") from None


def get_all_splits(h5file: h5py.File) -> tuple[str, ...]:
    """In the order of the split table."""
    return tuple(dict.fromkeys(line.split for line in _lines(h5file)))


def get_all_sources(h5file: h5py.File) -> tuple[str, ...]:
    """In alphabetical order."""
    return tuple(sorted({line.source for line in _lines(h5file)}))


def get_provided_sources(h5file: h5py.File, split: str) -> tuple[str, ...]:
    return tuple(line.source for line in _lines(h5file) if line.split == split and line.available)


def _arrays(h5file: h5py.File) -> dict[str, h5py.Dataset]:
    return {source: array_of(h5file, source) for source in get_all_sources(h5file) if source in h5file}


def get_vlen_sources(h5file: h5py.File) -> list[str]:
    """The sources that are stored flat, with their shapes in a dimension scale."""
    found = {source: array for source, array in _arrays(h5file).items() if row_scale(array, "shapes") is not None}
    for source, array in found.items():
        if array.ndim > 1:
            raise ValueError(f"{h5file.filename}: {source!r} has shapes, so it must have one axis, not {array.ndim}.")
    return list(found)


def get_axis_labels(h5file: h5py.File) -> dict[str, tuple[str, ...]]:
    return {source: axis_labels(array) for source, array in _arrays(h5file).items()}


def check_splits(h5file: h5py.File, splits: Iterable[str]) -> None:
    known = get_all_splits(h5file)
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


def get_subsets(h5file: h5py.File, splits: Sequence[str], sources: Sequence[str]) -> list[Subset]:
    """For each source, its rows in the union of `splits`."""
    check_splits(h5file, splits)
    rows = {}
    # The order of examples must not depend on which sources were chosen, so all that are sound have a say in it.
    for source in sorted({*get_all_sources(h5file), *sources}):
        try:
            rows[source] = _rows_by_split(h5file, splits, source)
        except ValueError:
            if source in sources:
                raise
    paired: dict[tuple[int, ...], list[str]] = {}
    for source, parts in rows.items():
        paired.setdefault(tuple(map(len, parts)), []).append(source)
    unions: dict[str, Selection] = {}
    for names in paired.values():
        unions.update(zip(names, sorted_union([rows[name] for name in names]), strict=True))
    return [Subset(unions[source], len(array_of(h5file, source))) for source in sources]


def check_lengths(h5file: h5py.File, splits: Sequence[str], sources: Sequence[str]) -> None:
    by_source = [_rows_by_split(h5file, splits, source) for source in sources]
    for split, parts in zip(splits, zip(*by_source, strict=True), strict=True):
        if len(set(map(len, parts))) > 1:
            lengths = ", ".join(f"{source!r} has {len(part):,}" for source, part in zip(sources, parts, strict=True))
            raise ValueError(
                f"{h5file.filename}: the sources have different lengths in the split {split!r}: {lengths}. "
                "Choose ones that match with sources=."
            )
