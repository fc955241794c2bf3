"""Small files that claim to hold a great deal are refused before memory is set aside."""

import struct
import zlib

import h5py
import numpy as np
import pytest

from batchwell import DataError
from tests.formats.hdf5.column_support import column_of, overwrite, read, write
from tests.support import run_python


def test_refusals_under_a_cap_on_memory(tmp_path):
    pytest.importorskip("resource")
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        for name, options in {"chunk": {"compression": "gzip"}, "chunk for h5py": {"scaleoffset": 0}}.items():
            array = file.create_dataset(name, (1 << 31,), "u1", chunks=((1 << 30) + 1,), **options)
            array.id.write_direct_chunk((0,), zlib.compress(b"x"))
        file.create_dataset("row", (2, 1 << 20, 1 << 20), "u1", chunks=(1, 8, 8))
        packer = zlib.compressobj(1)
        bomb = b"".join([*(packer.compress(bytes(1 << 20)) for _ in range(8)), packer.flush()])
        file.create_dataset("bomb", (100,), "u1", chunks=(100,), compression="gzip").id.write_direct_chunk((0,), bomb)
        items = file.create_dataset("item", data=np.array([np.arange(2), np.arange(3)], h5py.vlen_dtype("i8")))
        file["sound"] = ["a"]
        offset = items.id.get_offset()
    overwrite(path, offset, struct.pack("<I", 0xFFFFFFFF))
    code = """
        import resource, sys
        from batchwell import DataError
        from tests.formats.hdf5.column_support import column_of, read

        def attempt(name):
            try:
                read(column_of(sys.argv[1], name), [0])
            except DataError as error:
                print(error)

        attempt("sound")
        attempt("bomb")
        if sys.platform == "linux":
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 28),) * 2)
        for name in ("chunk", "chunk for h5py", "row", "item"):
            attempt(name)
    """
    bomb, *refusals = run_python(code, path).splitlines()
    assert "too long" in bomb
    assert len(refusals) == 4
    assert all("a.h5" in line and "the limit of" in line for line in refusals)


def test_items_that_together_claim_more_than_the_file_holds(tmp_path):
    path = write(tmp_path / "a.h5", ["x" * 3000] + ["y"] * 9)
    assert read(column_of(path), [0] * 50) == ["x" * 3000] * 50
    with h5py.File(path) as file:
        offset = file["x"].id.get_offset()
    for row in range(10):
        overwrite(path, offset + 16 * row, struct.pack("<I", 3000))
    with pytest.raises(DataError, match="more bytes than the file holds"):
        read(column_of(path))
