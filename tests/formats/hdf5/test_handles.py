"""Locks, writers, open files, fork and threads."""

import contextlib
import errno
import gc
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from batchwell import DataError
from batchwell._native.threads import LIBRARY_LOCK
from tests.formats.hdf5.column_support import assert_reads, column_of, compact, read, write
from tests.support import run_python

VALUES = np.arange(200 * 3).reshape(200, 3)
STORAGES = {"contiguous": dict, "chunked": lambda: {"compression": "gzip"}, "fallback": lambda: {"dcpl": compact()}}


@pytest.fixture(params=STORAGES)
def path(request, tmp_path):
    return write(tmp_path / "a.h5", VALUES, **STORAGES[request.param]())


def open_files():
    gc.collect()
    return h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot open"), (b"", "not an HDF5 file"), (b"x" * 5000, "not an HDF5 file")]
)
def test_files_that_are_not_hdf5(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.h5").write_bytes(content)
    with pytest.raises(DataError, match=rf"a\.h5: .*{message}"):
        column_of(tmp_path / "a.h5")


def test_a_truncated_file(path):
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(DataError, match=r"a\.h5: the file is truncated"):
        column_of(path)


@pytest.mark.parametrize(
    "options", [{}, {"locking": False}, {"locking": True}, {"locking": "best-effort"}, {"swmr": True}]
)
def test_the_user_may_keep_the_file_open_in_any_way(path, options):
    with h5py.File(path, **options) as file:
        for source in (path, file):
            column = column_of(source)
            assert_reads(column, VALUES)
            column.close()
        assert file["x"].shape == VALUES.shape
    assert "HDF5_USE_FILE_LOCKING" not in os.environ


def test_a_file_system_without_locks(path, monkeypatch):
    open_file = h5py.h5f.open

    def refuse_locks(name, flags, fapl):
        if fapl.get_file_locking()[0]:
            raise OSError(errno.ENOLCK, "Unable to synchronously open file (unable to lock file, errno = 37)")
        return open_file(name, flags, fapl=fapl)

    monkeypatch.setattr(h5py.h5f, "open", refuse_locks)
    assert_reads(column_of(path), VALUES)


@pytest.mark.parametrize("swmr", [False, True])
def test_a_writer_in_another_process(tmp_path, swmr):
    path = write(tmp_path / "a.h5", VALUES, chunks=True, file_options={"libver": "latest"})
    code = f"""import h5py, sys
with h5py.File(sys.argv[1], "r+", libver="latest") as file:
    if {swmr}: file.swmr_mode = True
    print(flush=True); sys.stdin.read()"""
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(DataError, match=r"a\.h5: a writer holds the file"):
            column_of(path)
    assert_reads(column_of(path), VALUES)


def test_a_writer_in_this_process(path):
    with h5py.File(path, "r+") as file:
        with pytest.raises(DataError, match=r"a writer in this process.*pass the open h5py\.File"):
            column_of(path)
        assert file["x"].shape == VALUES.shape


@pytest.mark.parametrize("release", ["close", "collect"])
def test_the_file_can_be_rewritten_afterwards(path, release):
    before = open_files()
    column = column_of(path)
    assert open_files() == before
    read(column)
    if release == "close":
        column.close()
    else:
        del column
    assert open_files() == before
    write(path, VALUES + 1)
    assert_reads(column_of(path), VALUES + 1)


@pytest.mark.parametrize("change", ["truncate", "rewrite", "delete", "replace"])
def test_a_file_that_changes_after_opening(path, change):
    column = column_of(path)
    column.close()
    if change == "truncate":
        read(column)
        os.truncate(path, 2100)
    elif change == "rewrite":
        write(path, np.zeros((300, 3)))
    elif change == "delete":
        path.unlink()
    else:
        write(path.with_suffix(".new"), VALUES + 1).replace(path)
    with pytest.raises(DataError, match=r"a\.h5: (the file was changed|cannot open)"):
        read(column)


def test_few_files_stay_open(tmp_path):
    before = open_files()
    columns = [column_of(write(tmp_path / f"{n}.h5", VALUES + n, dcpl=compact())) for n in range(40)]
    for number, column in [*enumerate(columns)] * 2:
        assert_reads(column, VALUES + number, [3])
    assert open_files() - before <= 16


def test_a_file_open_for_reading_gets_the_direct_path_and_outlives_its_handle(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", VALUES, compression="gzip")) as file:
        column = column_of(file)
        column.close()
        assert file
    assert column.storage().fallback is None
    assert_reads(pickle.loads(pickle.dumps(column)), VALUES)


def test_an_open_file_whose_path_now_leads_elsewhere(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", VALUES)) as file:
        write(tmp_path / "b.h5", VALUES + 1).replace(tmp_path / "a.h5")
        assert_reads(column_of(file), VALUES)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_a_file_open_for_writing(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=VALUES, **options)
        column = column_of(file)
        array[0] = -1
        expected = array[()]
        assert_reads(column, expected)
        copy = pickle.loads(pickle.dumps(column))
        assert_reads(copy, expected)
        assert column.cache_key() != column_of(file).cache_key()
    assert_reads(column, expected)
    assert_reads(copy, expected)
    write(tmp_path / "a.h5", VALUES.astype("c16"))
    with pytest.raises(DataError, match="resized or replaced"):
        read(column)


@pytest.mark.parametrize("kind", ["core", "file object"])
def test_a_file_in_memory(tmp_path, kind):
    options = {"driver": "core", "backing_store": False} if kind == "core" else {}
    with h5py.File(tmp_path / "a.h5" if options else io.BytesIO(), "w", **options) as file:
        file["x"] = VALUES
        column = column_of(file)
        assert_reads(column, VALUES)
        assert column.paths() == []
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(column)
    with pytest.raises(DataError, match="was closed"):
        read(column)
    with pytest.raises(ValueError, match="is closed"):
        column_of(file)


def test_a_pickled_column_works_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = [column_of(write(f"{name}.h5", VALUES, **options())) for name, options in STORAGES.items()]
    columns.append(column_of(write("text.h5", ["a", "bc"])))
    expected = [np.asarray(read(column, [1, 0])).tolist() for column in columns]
    (tmp_path / "pickled").write_bytes(pickle.dumps(columns))
    code = """
        import pickle, sys, numpy
        from tests.formats.hdf5.column_support import read
        print([numpy.asarray(read(column, [1, 0])).tolist() for column in pickle.load(open(sys.argv[1], "rb"))])
    """
    # Without any C function, which also shows that each has a fallback.
    assert run_python(code, tmp_path / "pickled", cwd="/", env={"BATCHWELL_NO_NATIVE": "1"}).strip() == str(expected)


def read_often(column, expected):
    for _ in range(20):
        assert_reads(column, expected)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_threads_read_one_column_of_text(tmp_path, mode):
    texts = [str(row) * row for row in range(100)]
    with h5py.File(write(tmp_path / "a.h5", texts, compression="gzip"), mode) as file, ThreadPoolExecutor(4) as pool:
        column = column_of(file)
        list(pool.map(read_often, [column] * 4, [texts] * 4))


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_readers_while_a_thread_keeps_reading(path):
    column, stop = column_of(path), threading.Event()
    read(column)

    def keep_reading():
        while not stop.wait(0.001):
            with LIBRARY_LOCK:
                assert_reads(column, VALUES)

    children = [multiprocessing.get_context("fork").Process(target=read_often, args=(column, VALUES)) for _ in "ab"]
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as cleanup:
        reading = pool.submit(keep_reading)
        cleanup.callback(stop.set)
        for child in children:
            child.start()
            cleanup.callback(child.kill)
        for child in children:
            child.join(60)
    reading.result()
    assert [child.exitcode for child in children] == [0, 0]
