"""Applies what writers mean by an array beyond its type and shape: text, booleans, axes, images and CF encoding."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import h5py
import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell.dataset.column import Column, Region
from batchwell.dataset.field import TEXT, Field, is_text
from batchwell.dataset.views import Conversion
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions, Request
from batchwell.formats.columns.cf_decoding import CfEncoding, netcdf_fill
from batchwell.formats.hdf5.element_columns import raw_bytes_column
from batchwell.formats.hdf5.files import LIBRARY_ERRORS, attribute, holds_values, innermost_type, text_of
from batchwell.formats.layout.names import NodePath, parts_of
from batchwell.io.context import ReadContext


def _text_attribute(array: h5py.Dataset, name: str) -> str:
    value = attribute(array, name)
    return "" if value is None else text_of(value[0] if np.shape(value) == (1,) else value)


def default_row_axis(array: h5py.Dataset) -> int | None:
    """Return the axis along which a PyTables EArray grows, else the first. For MATLAB it could be any: return None."""
    if _text_attribute(array, "MATLAB_class"):
        return None
    growing = attribute(array, "EXTDIM")
    return int(growing) if isinstance(growing, np.integer) and 0 < growing < array.ndim else 0


def is_matlab_scalar(array: h5py.Dataset) -> bool:
    """Tell whether this is a MATLAB number, stored as 1 x 1, or a string or empty array, stored as codes."""
    kind = _text_attribute(array, "MATLAB_class")
    return bool(kind) and (array.size == 1 or kind == "char" or "MATLAB_empty" in array.attrs)


def has_rows(array: h5py.Dataset) -> bool:
    """Tell whether an array could be a field: it is data, and no scalar."""
    return holds_values(array) and array.ndim > 0 and not is_matlab_scalar(array)


class _Booleans(Conversion):
    """Bytes, read as booleans."""

    def __init__(self, base: Column) -> None:
        super().__init__(base, dataclasses.replace(base.field, dtype=np.dtype(bool)))

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        values = self.base.read(rows, context, region)
        return values != 0 if isinstance(values, np.ndarray) else [sample != 0 for sample in values]


class _CodedText(Conversion):
    """Text that is stored as a sequence of character codes for each row."""

    def __init__(self, base: Column, decode: Callable[[Array], str]) -> None:
        super().__init__(base, Field(TEXT, ()), decode)
        self._decode = decode

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        texts = []
        for row, codes in zip(rows.tolist(), self.base.read(rows, context), strict=True):
            try:
                texts.append(self._decode(codes))
            except UnicodeDecodeError as error:
                raise DataError(
                    f"{self.locate(row)}: the text is damaged: {error.reason}. Restore the file."
                ) from error
        return texts


def _from_bytes(codes: Array) -> str:
    return text_of(codes.tobytes())


def _from_code_points(codes: Array) -> str:
    return codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


def is_boolean(array: h5py.Dataset, member: NodePath) -> bool:
    """Tell whether PyTables or MATLAB means the bytes of an array, or of its `member`, as booleans."""
    if _text_attribute(array, "MATLAB_class") == "logical":
        return True
    is_pytables = _text_attribute(array, "CLASS").endswith(("ARRAY", "TABLE"))
    return is_pytables and innermost_type(array, member).get_class() == h5py.h5t.BITFIELD


def with_booleans(column: Column, array: h5py.Dataset, member: NodePath = ()) -> Column:
    """Return `column` as booleans if that is what its bytes mean."""
    return _Booleans(column) if column.field.dtype == np.uint8 and is_boolean(array, member) else column


def with_text(column: Column, array: h5py.Dataset) -> Column:
    """Return a PyTables VLArray of strings as text. One of Python objects stays as its bytes, never unpickled."""
    decode = {"vlstring": _from_bytes, "vlunicode": _from_code_points}.get(_text_attribute(array, "PSEUDOATOM"))
    return _CodedText(column, decode) if decode and column.field.shape == (None,) else column


def dimension_labels(array: h5py.Dataset) -> tuple[str, ...]:
    """Return a label for each axis, or "". HDF5 can crash on labels that are not text, so that is checked first."""
    name = "DIMENSION_LABELS"
    holds_text = name in array.attrs and array.attrs.get_id(name).get_type().get_class() == h5py.h5t.STRING
    labels = attribute(array, name) if holds_text else ()
    return tuple(map(text_of, labels)) if np.shape(labels) == (array.ndim,) else ("",) * array.ndim


def _scales(array: h5py.Dataset) -> list[h5py.Dataset]:
    """Return the scale of each axis if each has just one, which is flat, as in netCDF. Otherwise return none."""
    attached = attribute(array, "DIMENSION_LIST")
    if not isinstance(attached, np.ndarray) or attached.shape != (array.ndim,):
        return [array] if array.ndim == 1 and _text_attribute(array, "CLASS") == "DIMENSION_SCALE" else []
    try:
        scales = [array.file[reference] for (reference,) in attached if isinstance(reference, h5py.Reference)]
    except LIBRARY_ERRORS:
        return []
    are_flat = all(isinstance(scale, h5py.Dataset) and scale.ndim == 1 for scale in scales)
    return scales if are_flat and len(scales) == array.ndim else []


def dimension_names(array: h5py.Dataset, name_cache: dict[int, str]) -> tuple[str, ...]:
    """Return netCDF's name for each axis, or none. They are cached, as HDF5 searches the file for each."""
    scales = _scales(array)
    for scale in scales:
        if hash(scale.id) not in name_cache:
            name_cache[hash(scale.id)] = text_of(scale.name or "").rpartition("/")[2]
    return tuple(name_cache[hash(scale.id)] for scale in scales)


def _default_fill(array: h5py.Dataset, dtype: DType) -> object:
    """Return what netCDF writes for a gap if there is no `_FillValue`, or None for any other writer's array."""
    fill = netcdf_fill(dtype)
    if fill is None or array.id.get_type().get_class() not in (h5py.h5t.INTEGER, h5py.h5t.FLOAT):
        return None
    is_netcdf = "_Netcdf4Coordinates" in array.attrs or "_Netcdf4Dimid" in array.attrs or array.fillvalue == fill
    return fill if is_netcdf else None


def cf_encoding_of(array: h5py.Dataset, dtype: DType) -> CfEncoding:
    """Return the CF encoding that an array's attributes give its values, which are of `dtype`."""
    if array.shape and not len(array.attrs):
        return CfEncoding(dtype)

    def cf_attribute(name: str) -> object:
        value = attribute(array, name)
        if value is None and name in ("units", "calendar") and array.shape[1:] == (2,):
            # The bounds of times have the units of those times.
            owners = [
                scale
                for scale in _scales(array)
                if _text_attribute(scale, "bounds") == parts_of(text_of(array.name))[-1]
            ]
            return attribute(owners[0], name) if owners else None
        return value

    return CfEncoding.of(dtype, cf_attribute, _default_fill(array, dtype))


def row_scale(array: h5py.Dataset, name: str) -> h5py.Dataset | None:
    """Return the dimension scale called `name` on the axis of rows. Its own path may be anything."""
    attached = attribute(array, "DIMENSION_LIST")
    if not isinstance(attached, np.ndarray) or attached.ndim != 1:
        return None
    for reference in np.ravel(attached[0]):
        try:
            scale = array.file[reference]
        except LIBRARY_ERRORS as error:
            raise DataError(
                f"{array.file.filename}: a dimension scale of {text_of(array.name)!r} is missing, so the shapes of its "
                "samples are unknown. Convert the file again."
            ) from error
        if isinstance(scale, h5py.Dataset) and text_of(attribute(scale, "NAME")) == name:
            return scale
    return None


# No image file is shorter.
_SMALLEST_IMAGE_BYTES = 24
# Narrower arrays of bytes are common, and too narrow for frames, so they are not looked into.
_SMALLEST_FRAME_BYTES = 256


def _could_hold_files(column: Column) -> bool:
    dtype, shape = column.field.dtype, column.field.shape
    if dtype.kind == "V":
        return dtype.names is None
    is_bytes = dtype.kind in "iu" and dtype.itemsize == 1 and len(shape) == 1
    return is_bytes and (shape[0] is None or shape[0] >= _SMALLEST_IMAGE_BYTES)


def with_images(column: Column, request: Request[MediaOptions], name: str, otherwise: Column | None = None) -> Column:
    """Return the images in `column`, or with `decode=False` their bytes. Failing that, return `otherwise` or itself.

    The image modules load only if the column could hold image files.
    """
    otherwise = column if otherwise is None else otherwise
    stored = raw_bytes_column(column) if is_text(column.field) else column
    if stored is None or not _could_hold_files(stored):
        return otherwise
    from batchwell.formats.columns.media import media_if_encoded

    images = media_if_encoded(stored, request, name)
    if images is not stored or stored is otherwise:
        return images
    if not request.options.decodes:
        # Images left as they are must not pass for text.
        decoding = request.with_options(decode=True)
        if media_if_encoded(stored, decoding, name) is not stored:
            return stored
    return otherwise


def with_frames(column: Column, request: Request[MediaOptions], name: str) -> Column:
    """Return the frames in `column` if each record holds a sequence of image files, and otherwise `column` itself."""
    stored = raw_bytes_column(column) if is_text(column.field) else column
    if stored is None or stored.encoded or stored.field.dtype != np.uint8 or len(stored.field.shape) != 2:
        return column
    if not request.options.decodes or (stored.field.shape[1] or _SMALLEST_FRAME_BYTES) < _SMALLEST_FRAME_BYTES:
        return column
    from batchwell.formats.columns.frames import frames_if_encoded

    return frames_if_encoded(stored, request, name) or column
