"""Writes stores with zarr-python, which is the reference."""

import warnings
import zipfile

import numpy as np
import zarr

from batchwell.ext import ReadContext, Region
from tests.support import DATA, column_behind

FIXTURES = DATA / "zarr"


def write(path, arrays, version=3, attributes=None, **options):
    """A group of arrays, by path. `options` go to each, and `attributes` maps the paths of nodes to theirs."""
    # It warns of every type and codec that the specification lacks.
    with warnings.catch_warnings(action="ignore"):
        group = zarr.open_group(path, mode="a", zarr_format=version)
        for name, values in arrays.items():
            values = np.asarray(values)
            settings = {"dtype": values.dtype, "config": {"write_empty_chunks": True}, **options}
            group.create_array(name, shape=values.shape, **settings)[...] = values
        for name, node_attributes in (attributes or {}).items():
            (group[name] if name else group).attrs.update(node_attributes)
    return path


def zipped(folder, method=zipfile.ZIP_STORED, top=""):
    with zipfile.ZipFile(f"{folder}.zip", "w", method) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, top + path.relative_to(folder).as_posix())
    return folder.with_name(f"{folder.name}.zip")


def ramp(*shape, dtype="i4"):
    return np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def read_boxes(data, name, rows, corners, shape):
    """Return a region of each row, and the bytes that were read for them."""
    context = ReadContext()
    region = Region(np.array(corners, np.int64), shape)
    return column_behind(data, name).read(np.array(rows, np.int64), context, region), context.bytes_read
