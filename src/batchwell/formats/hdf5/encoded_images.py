"""Finds the columns whose bytes are image files. The image modules load only when one could be."""

from __future__ import annotations

from batchwell.dataset.column import Column
from batchwell.dataset.field import is_text
from batchwell.formats.hdf5.columns import raw_bytes_column
from batchwell.formats.shared.format import Request

# No image file is shorter.
_SMALLEST_IMAGE_BYTES = 24


def _could_hold_files(column: Column) -> bool:
    dtype, shape = column.field.dtype, column.field.shape
    if dtype.kind == "V":
        return dtype.names is None
    is_bytes = dtype.kind in "iu" and dtype.itemsize == 1 and len(shape) == 1
    return is_bytes and (shape[0] is None or shape[0] >= _SMALLEST_IMAGE_BYTES)


def with_images(column: Column, request: Request, name: str, otherwise: Column | None = None) -> Column:
    """The images in `column`, or with `decode=False` their bytes. If it holds none: `otherwise`, or itself."""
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
