"""Public files from many writers."""

import re

import h5py
import numpy as np
import pytest

from batchwell.formats.hdf5.columns import array_column, member_columns
from batchwell.formats.hdf5.files import Hdf5File
from tests.formats.hdf5.column_support import assert_equal, assert_reads, read
from tests.support import corpus_files

_NOT_DIRECT = {"szip", "nbit", "scaleoffset", "blosc2", "bzip2"}


def arrays_in(root):
    arrays = []
    root.visititems(lambda _, node: arrays.append(node) if isinstance(node, h5py.Dataset) and node.shape else None)
    return arrays


def member(values, name):
    for part in name.split("/"):
        values = values[part]
    return values


@pytest.mark.parametrize("path", corpus_files("hdf5"), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_array_equals_h5py(path):
    pytest.importorskip("hdf5plugin")
    file = Hdf5File(path)
    with file.opened() as root:
        for array in arrays_in(root):
            column = array_column(file, array)
            storage = column.storage()
            if storage.fallback and not _NOT_DIRECT & set(storage.filters):
                assert re.search("virtual|objects|unlimited axis", storage.fallback), (array.name, storage)
            if len(array) > 1 << 30:
                rows = [len(array) - 1, 0, *range(2**32 - 8, 2**32 + 8)]
                assert_equal(read(column, rows), np.array([array[row] for row in rows]))
                continue
            expected = array[()]
            assert_reads(column, expected)
            if array.ndim > 1:
                assert_reads(array_column(file, array, array.ndim - 1), np.moveaxis(expected, array.ndim - 1, 0))
            if array.dtype.names:
                for name, member_column in member_columns(file, array).items():
                    assert member_column.storage().fallback is None or _NOT_DIRECT & set(storage.filters)
                    assert_reads(member_column, member(expected, name))
