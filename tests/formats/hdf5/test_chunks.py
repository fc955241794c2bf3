"""Chunked arrays: what is decoded, the ways HDF5's own answers mislead, and damage."""

import ctypes
import os
import platform
import sys
import zlib

import h5py
import numpy as np
import pytest

from batchwell import DataError
from batchwell._native.symbols import address_of
from batchwell.ext import ReadContext
from batchwell.formats.hdf5 import chunk_listing
from tests.formats.hdf5.column_support import (
    FILTERS,
    assert_reads,
    column_of,
    either_path,
    filter_options,
    no_kernels,
    overwrite,
    read,
    write,
)
from tests.support import run_python

VALUES = (np.arange(40 * 30, dtype="<i4") // 7).reshape(40, 30)


def test_each_chunk_is_decoded_once_a_read(tmp_path):
    column = column_of(write(tmp_path / "a.h5", VALUES, chunks=(10, 8), compression="gzip", shuffle=True))
    context = ReadContext()
    assert_reads(column, VALUES, [35, 2, 35, 0, 31, 9], context)
    assert context.bytes_decoded == 2 * 4 * (10 * 8 * 4)
    assert 0 < context.bytes_read < context.bytes_decoded
    assert context.decode_seconds > 0
    assert column.blocks(np.array([9, 10, 39])).tolist() == [0, 1, 3]
    storage = column.storage()
    assert (storage.layout, storage.chunks, storage.filters) == ("chunked", (10, 8), ("shuffle", "gzip"))
    assert storage.amplification == pytest.approx(10 * 32 / 30)


def test_a_chunk_for_each_row_makes_no_blocks(tmp_path):
    assert column_of(write(tmp_path / "a.h5", VALUES, chunks=(1, 8), compression="gzip")).blocks(np.arange(4)) is None


def test_unfiltered_rows_are_read_by_offset(tmp_path):
    values = np.arange(500 * 600.0).reshape(500, 600)
    column, context = column_of(write(tmp_path / "a.h5", values, chunks=(250, 600))), ReadContext()
    assert_reads(column, values, [400, 3, 4, 100], context)
    assert (context.bytes_read, context.bytes_decoded) == (4 * 600 * 8, 0)
    assert column.blocks(np.arange(4)) is None


def test_rows_on_the_last_axis_of_a_contiguous_array_form_blocks(tmp_path):
    values = np.random.default_rng(0).random((4, 5, 3000))
    column = column_of(write(tmp_path / "a.h5", values), row_axis=2)
    assert (column.storage().layout, column.storage().fallback) == ("contiguous", None)
    assert 1 < len(set(column.blocks(np.arange(3000)).tolist())) < 100
    assert_reads(column, np.moveaxis(values, 2, 0))
    assert_reads(column, np.moveaxis(values, 2, 0), [2999, 0, 1500])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0,)])
@pytest.mark.parametrize("chunked", [False, True])
def test_empty_arrays(tmp_path, shape, chunked):
    options = {"maxshape": (None,) * len(shape), "chunks": (2,) * len(shape), "compression": "gzip"} if chunked else {}
    assert_reads(column_of(write(tmp_path / "a.h5", np.zeros(shape), **options)), np.zeros(shape))


def test_a_vast_array_that_is_mostly_unwritten(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (1 << 50,), "i2", chunks=(4,), compression="gzip", fillvalue=-1)[1 << 40] = 7
    assert read(column_of(tmp_path / "a.h5"), [1 << 40, 0, (1 << 50) - 1]).tolist() == [7, -1, -1]


@either_path
def test_filters_that_a_chunk_skips(tmp_path, monkeypatch, choose_path):
    choose_path(monkeypatch)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=VALUES, chunks=(10, 30), shuffle=True, compression="gzip")
        array.id.write_direct_chunk((0, 0), VALUES[:10].tobytes(), filter_mask=3)
        array.id.write_direct_chunk((10, 0), zlib.compress(VALUES[10:20].tobytes()), filter_mask=1)
        array.id.write_direct_chunk((20, 0), VALUES[20:30].view("u1").reshape(-1, 4).T.tobytes(), filter_mask=2)
    assert_reads(column_of(tmp_path / "a.h5"), VALUES)


@either_path
def test_filters_in_any_order(tmp_path, monkeypatch, choose_path):
    choose_path(monkeypatch)
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((7, 11))
    creation.set_fletcher32()
    creation.set_deflate(1)
    creation.set_shuffle()
    column = column_of(write(tmp_path / "a.h5", VALUES, dcpl=creation))
    assert (column.storage().filters, column.storage().fallback) == (("fletcher32", "gzip", "shuffle"), None)
    assert_reads(column, VALUES)


@either_path
def test_checksums_of_old_releases(tmp_path, monkeypatch, choose_path):
    choose_path(monkeypatch)
    with h5py.File(write(tmp_path / "a.h5", VALUES, chunks=(10, 30), fletcher32=True), "r+") as file:
        data = file["x"].id.read_direct_chunk((0, 0))[1]
        file["x"].id.write_direct_chunk((0, 0), data[:-4] + bytes(data[index] for index in (-3, -4, -1, -2)))
    assert_reads(column_of(tmp_path / "a.h5"), VALUES)


@pytest.mark.parametrize("filters", ["shuffle", "gzip", "shuffle+gzip+fletcher32"])
@pytest.mark.parametrize("can_ask", [True, False])
def test_partial_chunks_left_unfiltered(tmp_path, monkeypatch, filters, can_ask):
    address = address_of("H5Pset_chunk_opts", "h5py.h5p")
    if address is None:
        assert (sys.platform, platform.machine()) != ("linux", "x86_64") or "BATCHWELL_NO_NATIVE" in os.environ
        pytest.skip("HDF5's own functions cannot be reached")
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((16, 16))
    for name in filters.split("+"):
        getattr(creation, "set_deflate" if name == "gzip" else f"set_{name}")()
    assert ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_uint)(address)(creation.id, 2) == 0
    values = VALUES.copy()
    values[32:, 16:] = 0  # so that the last chunk cannot show it
    write(tmp_path / "a.h5", values, dcpl=creation, file_options={"libver": "latest"})
    if not can_ask:
        monkeypatch.setattr(chunk_listing, "_library_function", lambda name: None)
    column = column_of(tmp_path / "a.h5")
    assert (column.storage().fallback is None) == can_ask
    assert_reads(column, values)


def test_offsets_that_leave_out_the_user_block_are_noticed(tmp_path, monkeypatch):
    write(tmp_path / "a.h5", VALUES, chunks=(10, 8), file_options={"userblock_size": 512})
    listed = chunk_listing.list_chunks
    monkeypatch.setattr(chunk_listing, "list_chunks", lambda array, rank: listed(array, rank) - [512, 0, 0, 0, 0])
    column = column_of(tmp_path / "a.h5")
    assert "not where HDF5 says" in column.storage().fallback
    assert_reads(column, VALUES)


def test_a_decoder_that_disagrees_with_h5py_is_not_used(tmp_path, monkeypatch):
    write(tmp_path / "a.h5", VALUES, chunks=(10, 8), compression="gzip")
    monkeypatch.setattr("batchwell.formats.hdf5.spot_check._unfiltered", lambda *arguments: bytes(10 * 8 * 4))
    column = column_of(tmp_path / "a.h5")
    assert "differs from h5py" in column.storage().fallback
    assert_reads(column, VALUES)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("filters", [name for name in FILTERS if name != "plain"])
@pytest.mark.parametrize("chunk", [1, 3])
def test_a_chunk_cut_short_is_named_and_spares_the_others(tmp_path, monkeypatch, filters, plain, chunk):
    if plain:
        no_kernels(monkeypatch)
    with h5py.File(write(tmp_path / "a.h5", VALUES, chunks=(10, 30), **filter_options(filters)), "r+") as file:
        data = file["x"].id.read_direct_chunk((chunk * 10, 0))[1]
        file["x"].id.write_direct_chunk((chunk * 10, 0), data[: len(data) // 2])
    column = column_of(tmp_path / "a.h5")
    assert_reads(column, VALUES, [25, 0])
    with pytest.raises(DataError, match=rf"a\.h5, /x, row {chunk}2: the chunk at byte .* is damaged"):
        read(column, [0, chunk * 10 + 2, 21])


@either_path
@pytest.mark.parametrize("filters", ["gzip", "blosc"])
def test_bytes_after_a_compressed_stream_are_ignored(tmp_path, monkeypatch, filters, choose_path):
    choose_path(monkeypatch)
    with h5py.File(write(tmp_path / "a.h5", VALUES, chunks=(10, 30), **filter_options(filters)), "r+") as file:
        skipped, data = file["x"].id.read_direct_chunk((0, 0))
        file["x"].id.write_direct_chunk((0, 0), data + bytes(7), skipped)
    assert_reads(column_of(tmp_path / "a.h5"), VALUES)


@either_path
@pytest.mark.parametrize(
    ("stored", "cause"),
    [(b"nonsense", "its gzip data is corrupt"), (zlib.compress(bytes(8)), "it decodes to 8 bytes instead of 1,200")],
    ids=["corrupt", "short"],
)
def test_a_damaged_chunk_names_the_cause(tmp_path, monkeypatch, stored, cause, choose_path):
    choose_path(monkeypatch)
    with h5py.File(write(tmp_path / "a.h5", VALUES, chunks=(10, 30), compression="gzip", shuffle=True), "r+") as file:
        file["x"].id.write_direct_chunk((10, 0), stored)
    with pytest.raises(DataError, match=rf"a\.h5, /x, row 12: the chunk at byte .* is damaged: {cause}"):
        read(column_of(tmp_path / "a.h5"), [0, 12])


@pytest.mark.parametrize(("mode", "message"), [("r", "row 25.*checksum"), ("r+", "row 25.*damaged")])
def test_a_failed_checksum_is_an_error(tmp_path, mode, message):
    path = write(tmp_path / "a.h5", VALUES, chunks=(10, 30), fletcher32=True)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(2).byte_offset
    overwrite(path, offset + 40, b"\x55")
    with h5py.File(path, mode) as file:
        column = column_of(file)
        assert_reads(column, VALUES, [0, 39])
        with pytest.raises(DataError, match=message):
            read(column, [25])


def test_a_missing_codec_function_leaves_the_work_to_its_library(tmp_path):
    code = """
        import sys, batchwell as bw
        from batchwell.codecs import filter_kernels
        print(filter_kernels.HAS_C_FUNCTIONS, bw.open(sys.argv[1])[:]["x"].tolist())
    """
    path = write(tmp_path / "a.h5", VALUES, compression="gzip")
    printed = run_python(code, path, env={"BATCHWELL_NO_NATIVE": "libdeflate_zlib_decompress"})
    assert printed.strip() == f"False {VALUES.tolist()}"


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_what_a_library_call_raises_is_not_taken_for_damage(tmp_path, monkeypatch, error):
    def interrupt(*arguments):
        raise error

    column = column_of(write(tmp_path / "a.h5", VALUES, compression="gzip"))
    monkeypatch.setattr("batchwell.codecs.filter_kernels.HAS_C_FUNCTIONS", False)
    with monkeypatch.context() as patch:
        patch.setattr("batchwell.codecs.filter_kernels.call_library", interrupt)
        with pytest.raises(error):
            read(column, [0])
    assert_reads(column, VALUES)
