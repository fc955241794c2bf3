"""From one HDF5 array to the column that reads it.

One column reads the array's elements as they are stored (`stored` chooses it), and others on top of it turn them into
samples (`samples`). Call these functions inside `file.opened()`.
"""

from __future__ import annotations

import h5py

from batchwell.dataset.column import Column
from batchwell.dataset.views import Member
from batchwell.errors import listing
from batchwell.formats.hdf5.columns.place import ArrayLocation
from batchwell.formats.hdf5.columns.samples import raw_bytes_column, sample_column
from batchwell.formats.hdf5.columns.stored import stored_column
from batchwell.formats.hdf5.columns.unsupported import UnsupportedArray, unsupported
from batchwell.formats.hdf5.storage.elements import Element, Kind, UnsupportedType, describe_array
from batchwell.formats.hdf5.storage.handles import Hdf5File, reporting
from batchwell.formats.hdf5.storage.heap import Heap

__all__ = ["UnsupportedArray", "array_column", "member_columns", "raw_bytes_column"]


def _describe(file: Hdf5File, array: h5py.Dataset, row_axis: int) -> tuple[ArrayLocation, Element]:
    place = ArrayLocation(file.holder(array), h5py.h5i.get_name(array.id) or b"", row_axis)
    if not array.shape:
        raise unsupported(place.where, "a single value or none instead of rows")
    if not 0 <= row_axis < len(array.shape):
        raise ValueError(f"{place.where}: its shape is {array.shape}, so the rows cannot lie along axis {row_axis}.")
    try:
        with reporting(place.where):
            return place, describe_array(array.id)
    except UnsupportedType as error:
        raise unsupported(place.where, error) from error


def _heap(place: ArrayLocation, array: h5py.Dataset, element: Element) -> Heap | None:
    return Heap(place.file.raw, h5py.h5i.get_file_id(array.id)) if place.file.raw and element.on_heap else None


def _left_out(element: Element) -> list[str]:
    return [*element.left_out, *(name for member in element.members.values() for name in _left_out(member))]


def array_column(file: Hdf5File, array: h5py.Dataset, row_axis: int = 0) -> Column:
    """The rows of `array` along `row_axis`. A compound array gives a structured dtype."""
    place, element = _describe(file, array, row_axis)
    if _left_out(element):
        raise unsupported(place.where, f"references or times in the members {listing(_left_out(element))}")
    with reporting(place.where):
        objects = element.kind is Kind.COMPOUND and element.on_heap
        stored = stored_column(place, array.id, element, "its rows hold Python objects" if objects else None)
        return sample_column(stored, element, _heap(place, array, element))


def member_columns(file: Hdf5File, array: h5py.Dataset, row_axis: int = 0) -> dict[str, Column]:
    """A column for each member of a compound array that can be part of a batch. They share one read."""
    place, element = _describe(file, array, row_axis)
    with reporting(place.where):
        stored, heap = stored_column(place, array.id, element), _heap(place, array, element)

    def below(parent: Element, path: tuple[str, ...]) -> dict[str, Column]:
        columns = {}
        for name, member in parent.members.items():
            if member.kind is Kind.COMPOUND:
                columns.update(below(member, (*path, name)))
            else:
                columns["/".join((*path, name))] = sample_column(Member(stored, (*path, name)), member, heap)
        return columns

    return below(element, ())
