"""Tells which arrays belong to the samples, and whether anything shows that their first axis holds rows."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from batchwell._native.arrays import DType
from batchwell.formats.layout.names import NodePath, template_of
from batchwell.formats.layout.sparse import SparseLayout
from batchwell.formats.layout.words import DESCRIPTION, FIELD, PICTURE, has_word

# The sides of a picture or a volume are at least this long, and differ by at most this factor.
_SHORTEST_SIDE, _MOST_ASPECT = 16, 2.5
_MOST_CHANNELS = 4
_OFFSETS = re.compile("(.*_)?(ptr|indptr|offsets|row_splits|cumulative_length)", re.IGNORECASE)


@dataclass(frozen=True)
class ArrayInfo:
    """An array, or a member of a compound one, that could be a field."""

    array_path: NodePath
    shape: tuple[int, ...]  # of the array
    row_axis: int | None = 0  # None where only the user can say
    member: NodePath = ()
    member_shape: tuple[int, ...] = ()
    unusable: str | None = None  # what it holds, if that cannot be part of a batch
    dtype: DType | None = None  # of a plain array
    dimensions: tuple[str, ...] = ()  # the names of the axes, if any has one
    matrix: SparseLayout | None = None  # if it is no stored array, but a sparse matrix
    offsets: NodePath | None = None  # the array that cuts it into rows, which `shape` then counts in place of its items

    @property
    def path(self) -> NodePath:
        return self.array_path + self.member

    @property
    def size(self) -> int:
        return math.prod(self.shape + self.member_shape)

    @property
    def length(self) -> int:
        return self.shape[self.row_axis or 0]

    @property
    def sample_shape(self) -> tuple[int, ...]:
        axis = self.row_axis or 0
        return self.shape[:axis] + self.shape[axis + 1 :] + self.member_shape


def is_description(path: NodePath) -> bool:
    """Tell whether names say that an array describes the samples, as "x_mean" and "meta/rate" do."""
    if has_word(path[-1], DESCRIPTION):
        return True
    return not has_word(path[-1], FIELD) and any(has_word(part, DESCRIPTION) for part in path)


def is_named_as_offsets(path: NodePath) -> bool:
    """Tell whether an array's name says that it cuts another into samples, as "edge_ptr" does."""
    return bool(_OFFSETS.fullmatch(path[-1]))


def may_be_field(path: NodePath) -> bool:
    """Tell whether an array's name is one that fields usually have, so that it cannot be passed over."""
    return not is_description(path) and any(has_word(part, FIELD) for part in path[-2:])


def belongs_to_rows(array: ArrayInfo, fields: Sequence[ArrayInfo]) -> bool:
    """Tell whether an array that is not among `fields` may still be of their samples, unlike a mean or a land mask."""
    if array.offsets or is_description(array.path):
        return bool(array.offsets)
    fits_a_sample = any(field.sample_shape[-len(array.shape) :] == array.shape for field in fields)
    if fits_a_sample and len(array.shape) > 1:
        return False
    if has_word(array.path[-1], FIELD):
        return True
    if array.size <= 1:
        return False
    if any(array.length in field.sample_shape for field in fields):
        # Beside a lone array, it may be the labels of rows that lie along that other axis.
        return len(fields) == 1
    is_of_their_kind = bool(array.sample_shape) and any(array.sample_shape == field.sample_shape for field in fields)
    return is_of_their_kind or 2 * array.length > min(field.length for field in fields)


def _series_keys(array: ArrayInfo) -> Iterator[object]:
    """Yield what the array shares with others that differ from it by a number, or by the name of one group."""
    path = array.path
    for depth, name in enumerate(path):
        is_named_group = depth < len(path) - 1 and not has_word(name, FIELD)
        yield path[:depth], "*" if is_named_group else template_of(name), path[depth + 1 :], array.dtype


def in_series(arrays: Collection[ArrayInfo]) -> list[ArrayInfo]:
    """Return the arrays that are each one of a series, as "scan_1" and "ann/scan" are. They may be samples."""
    plain = [array for array in arrays if not array.member]
    counts = Counter(key for array in plain for key in _series_keys(array))
    return [array for array in plain if any(counts[key] > 1 for key in _series_keys(array))]


def shows_rows(arrays: Collection[ArrayInfo]) -> bool:
    """Tell whether arrays of one length are fields: by a usual name, or by being unlike and yet agreeing in length."""
    series = in_series(arrays)
    serial_paths, serial_shapes = {array.path for array in series}, {array.sample_shape for array in series}
    single = [array for array in arrays if array.path not in serial_paths]
    if any(array.member or may_be_field(array.path) for array in single):
        return True
    if series:
        return any(array.sample_shape not in serial_shapes for array in single)
    return len({(array.sample_shape, array.dtype) for array in single}) > 1


def _sides(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the sides of a picture or a volume of this shape, without any channels, or None if it is neither."""
    if len(shape) > 2 and shape[0] <= _MOST_CHANNELS:
        shape = shape[1:]
    elif len(shape) == 3 and (shape[-1] <= _MOST_CHANNELS or shape[0] == shape[1] > _MOST_ASPECT * shape[2]):
        shape = shape[:-1]
    fits = len(shape) in (2, 3) and min(shape) >= _SHORTEST_SIDE and max(shape) <= _MOST_ASPECT * min(shape)
    return shape if fits else None


def could_be_one_sample(arrays: Collection[ArrayInfo]) -> bool:
    """Tell whether every array, with its first axis, is shaped like a picture or a volume."""
    return all(not array.member and _sides(array.shape) for array in arrays)


def is_one_picture(arrays: Collection[ArrayInfo]) -> bool:
    """Tell whether the first axis of every array would be the lines of one picture."""
    if not all(not array.member and _sides(array.shape) == array.shape[:2] for array in arrays):
        return False
    has_colours = any(array.dtype == "uint8" and array.shape[2:] in ((3,), (4,)) for array in arrays)
    return has_colours or any(PICTURE.fullmatch(array.path[-1]) for array in arrays)
