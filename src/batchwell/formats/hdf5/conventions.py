"""Applies what writers mean by an array beyond its type and shape: text, booleans, axes, images and lists of rows."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence

import h5py
import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.column import Column
from batchwell.dataset.field import TEXT, Field, is_text
from batchwell.dataset.table import Table
from batchwell.dataset.views import Conversion
from batchwell.errors import DataError
from batchwell.formats.hdf5.elements import raw_bytes_column
from batchwell.formats.hdf5.files import (
    LIBRARY_ERRORS,
    Hdf5Node,
    absolute,
    attribute,
    bytes_of,
    find,
    holds_values,
    text_of,
    walk,
)
from batchwell.formats.shared.array_layout import Tables
from batchwell.formats.shared.format import ImageOptions, Request
from batchwell.formats.shared.names import NodePath, in_split_order, split_affix
from batchwell.io.context import ReadContext

_AXIS_LETTERS = {"channel": "c", "channels": "c", "height": "h", "width": "w"}


def _word(array: h5py.Dataset, name: str) -> str:
    value = attribute(array, name)
    return "" if value is None else text_of(value[0] if np.shape(value) == (1,) else value)


def default_row_axis(array: h5py.Dataset) -> int | None:
    """Return the axis along which a PyTables EArray grows, else the first. For MATLAB it could be any: return None."""
    if _word(array, "MATLAB_class"):
        return None
    growing = attribute(array, "EXTDIM")
    return int(growing) if isinstance(growing, np.integer) and 0 < growing < array.ndim else 0


def is_matlab_scalar(array: h5py.Dataset) -> bool:
    """Tell whether this is a MATLAB number, stored as 1 x 1, or a string or empty array, stored as codes."""
    kind = _word(array, "MATLAB_class")
    return bool(kind) and (array.size == 1 or kind == "char" or "MATLAB_empty" in array.attrs)


def has_rows(array: h5py.Dataset) -> bool:
    """Tell whether an array could be a field: it is data, and no scalar."""
    return holds_values(array) and array.ndim > 0 and not is_matlab_scalar(array)


class _Booleans(Conversion):
    """This gives bytes as booleans."""

    def __init__(self, base: Column) -> None:
        super().__init__(base, dataclasses.replace(base.field, dtype=np.dtype(bool)))

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values = self.base.read(rows, context)
        return values != 0 if isinstance(values, np.ndarray) else [sample != 0 for sample in values]


class _CodedText(Conversion):
    """This gives text that is stored as a sequence of codes for each row."""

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
    if _word(array, "MATLAB_class") == "logical":
        return True
    kind = array.id.get_type()
    for name in member:
        kind = kind.get_member_type(kind.get_member_index(bytes_of(name)))
    while kind.get_class() in (h5py.h5t.ARRAY, h5py.h5t.VLEN):
        kind = kind.get_super()
    return kind.get_class() == h5py.h5t.BITFIELD and _word(array, "CLASS").endswith(("ARRAY", "TABLE"))


def with_booleans(column: Column, array: h5py.Dataset, member: NodePath = ()) -> Column:
    """Return `column` as booleans if that is what its bytes mean."""
    return _Booleans(column) if column.field.dtype == np.uint8 and is_boolean(array, member) else column


def with_text(column: Column, array: h5py.Dataset) -> Column:
    """Return a PyTables VLArray of strings as text. One of Python objects stays as its bytes, never unpickled."""
    decode = {"vlstring": _from_bytes, "vlunicode": _from_code_points}.get(_word(array, "PSEUDOATOM"))
    return _CodedText(column, decode) if decode and column.field.shape == (None,) else column


def dimension_labels(array: h5py.Dataset) -> tuple[str, ...]:
    """Return a label for each axis, or "". HDF5 can crash on labels that are not text, so that is checked first."""
    name = "DIMENSION_LABELS"
    is_text = name in array.attrs and array.attrs.get_id(name).get_type().get_class() == h5py.h5t.STRING
    labels = attribute(array, name) if is_text else ()
    return tuple(map(text_of, labels)) if np.shape(labels) == (array.ndim,) else ("",) * array.ndim


def axes_of(labels: tuple[str, ...]) -> str | None:
    """Return the letters for a sample's axis labels, if each axis has a label and some letter has a meaning."""
    letters = "".join(_AXIS_LETTERS.get(label.lower(), "x") for label in labels)
    meant = letters.replace("x", "")
    return letters if all(labels) and meant and len(set(meant)) == len(meant) else None


def warn_if_packed(where: str, path: str, array: h5py.Dataset) -> None:
    """Warn of the attributes that netCDF's readers apply, since users then expect other values than the stored."""
    found = [
        f"{name}={np.ravel(value)[0]}"
        for name, neutral in (("scale_factor", 1), ("add_offset", 0))
        if (value := attribute(array, name)) is not None and np.size(value) and np.ravel(value)[0] != neutral
    ]
    if _word(array, "_Unsigned").lower() == "true" and array.dtype.kind == "i":
        found.append("_Unsigned=true")
    if found:
        warnings.warn(
            f"{where}: the array {path!r} holds packed values ({', '.join(found)}), which are read as stored. Unpack "
            "them in a transform: view them as unsigned if so marked, multiply by scale_factor, and add add_offset.",
            stacklevel=2,
        )


def row_scale(array: h5py.Dataset, name: str) -> h5py.Dataset | None:
    """Return the dimension scale called `name` on the axis of rows. Its own path may be anything."""
    attached = attribute(array, "DIMENSION_LIST")
    for reference in np.ravel(attached[0]) if isinstance(attached, np.ndarray) and attached.ndim == 1 else ():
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


def _could_hold_files(column: Column) -> bool:
    dtype, shape = column.field.dtype, column.field.shape
    if dtype.kind == "V":
        return dtype.names is None
    is_bytes = dtype.kind in "iu" and dtype.itemsize == 1 and len(shape) == 1
    return is_bytes and (shape[0] is None or shape[0] >= _SMALLEST_IMAGE_BYTES)


def with_images(column: Column, request: Request[ImageOptions], name: str, otherwise: Column | None = None) -> Column:
    """Return the images in `column`, or with `decode=False` their bytes. Failing that, return `otherwise` or itself.

    The image modules load only if the column could hold image files.
    """
    otherwise = column if otherwise is None else otherwise
    stored = raw_bytes_column(column) if is_text(column.field) else column
    if stored is None or not _could_hold_files(stored):
        return otherwise
    from batchwell.formats.shared.images import images_if_encoded

    images = images_if_encoded(stored, request, name)
    if images is not stored or stored is otherwise:
        return images
    if not request.options.decodes:
        # Images left as they are must not pass for text.
        decoding = request.with_options(decode=True)
        if images_if_encoded(stored, decoding, name) is not stored:
            return stored
    return otherwise


_LIST_GROUPS = ("indices", "splits")
_LIST_WORDS = ("idx", "idxs", "id", "ids", "ind", "inds", "index", "indices", "rows", "mask")
# A list is read whole, and a small file can claim any length.
MOST_LISTED_ROWS = 1 << 30


def _is_list(array: h5py.Dataset) -> bool:
    # An empty Python list is stored as floats.
    return bool(array.shape) and (array.size == 0 or (array.size == max(array.shape) and array.dtype.kind in "iub"))


def find_row_lists(arrays: Sequence[Hdf5Node]) -> dict[str, Hdf5Node]:
    """Return by split the arrays of a group "indices" or "splits", if all are flat and of integers or booleans."""
    groups: dict[NodePath, list[Hdf5Node]] = {}
    for node in arrays:
        if len(node.path) > 1 and node.path[-2].lower() in _LIST_GROUPS:
            groups.setdefault(node.path[:-1], []).append(node)
    lists: dict[str, Hdf5Node] = {}
    for nodes in groups.values():
        if all(_is_list(node.value) for node in nodes):
            for node in nodes:
                affix = split_affix(node.path[-1])
                name = affix[1].lower() if affix and affix[0].lower() in _LIST_WORDS else node.path[-1]
                lists["/".join(node.path) if name in lists else name] = node
    return {name: lists[name] for name in in_split_order(lists)}


def row_lists_beside(root: h5py.File, parent: NodePath) -> dict[str, Hdf5Node]:
    """Return the row lists in `parent`, or at the top of the file."""
    places = [(*top, name) for top in dict.fromkeys([parent, ()]) for name in _LIST_GROUPS]
    groups = [place for place in places if isinstance(find(root, place), h5py.Group)]
    return find_row_lists(
        [node for place in groups for node in walk(root, place) if isinstance(node.value, h5py.Dataset)]
    )


def read_row_list(array: h5py.Dataset, length: int, what: str, *, integer_masks: bool = False) -> Rows:
    """Return the rows that a list of numbers, or a mask, takes from `length`. Errors start with `what`.

    With `integer_masks`, a 0 or 1 for each row is a mask, and not the first two rows over and over.
    """
    if not _is_list(array) or array.size > MOST_LISTED_ROWS:
        raise DataError(
            f"{what} must be a flat array of at most {MOST_LISTED_ROWS:,} integers, but is {array.dtype} of shape "
            f"{array.shape}. Rewrite it."
        )
    values = np.ravel(array[()])
    is_flags = integer_masks and len(values) == length > 2 and values.min() >= 0 and values.max() <= 1
    if is_flags or values.dtype.kind == "b":
        if len(values) != length:
            raise DataError(f"{what} is a mask of {len(values):,} entries, but there are {length:,} rows. Rewrite it.")
        return np.flatnonzero(values).astype(np.int64)
    outside = np.flatnonzero((values < 0) | (values >= length))
    if len(outside):
        raise DataError(
            f"{what} holds {values[outside[0]]} at position {outside[0]:,}, which is out of range: the rows are "
            f"numbered from 0 to {length - 1:,}. Correct it, or name the arrays by absolute paths to read every row."
        )
    return values.astype(np.int64)


def split_by_lists(where: str, table: Table, lists: Mapping[str, Hdf5Node]) -> Tables:
    """Return a table for each list. A bad list fails only its own split, when that is used."""
    table.checked(where)
    tables: Tables = {}
    for name, node in lists.items():
        try:
            what = f"the row list {absolute(node.path)!r}"
            tables[name] = table.take(read_row_list(node.value, len(table), what, integer_masks=True))
        except DataError as error:
            tables[name] = dataclasses.replace(table.take(range(0)), problem=str(error))
    return tables
