"""Lets the names of dimensions, as netCDF, xarray and AnnData give them, say which arrays have rows, and where."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from batchwell.errors import listing, unknown
from batchwell.formats.layout.evidence import ArrayInfo
from batchwell.formats.layout.names import NodePath, parts_of
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import SAMPLE_DIMENSION, SPACE_DIMENSION, TIME_DIMENSION, has_word

_AXIS_LETTERS = {"channel": "c", "channels": "c", "height": "h", "width": "w"}
# The parts of AnnData that have a row for each observation, with the group that names their columns, if any.
_ANNDATA_PARTS = {
    ("X",): "var",
    ("layers",): "var",
    ("raw", "X"): "raw/var",
    ("raw.X",): "raw.var",
    ("obs",): "",
    ("obsm",): "",
    ("obsp",): "obs",
}


def axes_of(labels: tuple[str, ...]) -> str | None:
    """Return the letters for a sample's axis labels, if each axis has a label and some letter has a meaning."""
    letters = "".join(_AXIS_LETTERS.get(label.lower(), "x") for label in labels)
    meant = letters.replace("x", "")
    return letters if all(labels) and meant and len(set(meant)) == len(meant) else None


def with_anndata_dimensions(array: ArrayInfo) -> ArrayInfo:
    """Name the dimensions of an array of AnnData by where it lies."""
    path = array.array_path
    columns = next((group for part, group in _ANNDATA_PARTS.items() if path[: len(part)] == part), None)
    describes = columns is None or "categories" in path[2:] or "__categories" in path
    first = "other" if describes else "obs"
    return dataclasses.replace(array, dimensions=(first, *[columns or "column"] * (len(array.shape) - 1)))


def anndata_column_table(array: ArrayInfo) -> NodePath | None:
    """Return the path of the table whose index names the columns of one of AnnData's matrices, if it has one."""
    is_matrix = array.row_axis == 0 and len(array.dimensions) == 2 and array.dimensions[0] == "obs"
    return parts_of(array.dimensions[1]) if is_matrix and array.dimensions[1] in _ANNDATA_PARTS.values() else None


def _is_named(array: ArrayInfo) -> bool:
    return bool(array.dimensions) and all(array.dimensions)


def counts_samples(dimension: str) -> bool:
    """Tell whether a dimension's name says that it holds samples or times."""
    return has_word(dimension, TIME_DIMENSION) or bool(SAMPLE_DIMENSION.fullmatch(dimension))


def require_known(where: str, arrays: Collection[ArrayInfo], along: str) -> None:
    """Raise ValueError unless some array has the dimension that the user named."""
    known = dict.fromkeys(name for array in arrays for name in array.dimensions if name)
    if along not in known:
        cause = unknown("dimension", along, known) if known else "the arrays' dimensions have no names."
        raise ValueError(f"{where}: {cause} Correct along=, or mark the axis of rows with an n in axes=.")


def row_dimension(where: str, arrays: Collection[ArrayInfo]) -> str | None:
    """Return the dimension of the rows: the largest array's one of samples, or its first, or else its time."""
    named = [array for array in arrays if _is_named(array)]
    if not named:
        return None
    of_samples = [array for array in named if any(map(SAMPLE_DIMENSION.fullmatch, array.dimensions))]
    largest = max(of_samples or named, key=lambda array: (array.size, any(map(counts_samples, array.dimensions))))
    first = next(filter(SAMPLE_DIMENSION.fullmatch, largest.dimensions), largest.dimensions[largest.row_axis or 0])
    if len(largest.dimensions) == 1 or not SPACE_DIMENSION.fullmatch(first):
        return first
    if dimension := next(filter(counts_samples, largest.dimensions), None):
        return dimension
    choices: list[Choice] = [({"along": name}, f"a row for each {name}") for name in dict.fromkeys(largest.dimensions)]
    raise Refusal(
        where,
        f"{'/'.join(largest.path)!r} has the dimensions {listing(largest.dimensions)}, of which none is one of time or "
        "of samples.",
        [({"records": "/"}, "each file is one sample"), *choices],
    )


def lacks(array: ArrayInfo, dimension: str | None) -> bool:
    """Tell whether an array's dimensions have names, and that of the rows is not among them."""
    return dimension is not None and _is_named(array) and dimension not in array.dimensions


def along_dimension(array: ArrayInfo, dimension: str | None) -> ArrayInfo:
    """Return the array with its rows on `dimension`, if it has that."""
    if dimension not in array.dimensions:
        return array
    return dataclasses.replace(array, row_axis=array.dimensions.index(dimension))
