import os
import pickle
import shutil

import numpy as np
import pytest
from batchwell.storage.images import file_kernels

from batchwell.dataset.column import read_decoded
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.formats.shared.format import Request
from batchwell.formats.shared.images import image_files
from batchwell.io.context import ReadContext
from tests.storage.images.support import encode, noise, read_all
from tests.support import assert_same, run_python

NAMES = ["0.jpg", "b é.png", "2"]


def files_column(root, names=NAMES, **options):
    return image_files(str(root), TextColumn(map(str, names)), Request(options=options), "image")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for index, name in enumerate(NAMES):
        (tmp_path / "images" / name).write_bytes(encode(noise(4, 5, 3, seed=index), "PNG"))
    return tmp_path / "images"


@pytest.mark.parametrize("native", [True, False])
def test_rows_come_in_the_order_asked(root, native, monkeypatch):
    monkeypatch.setattr(file_kernels, "CAN_READ_FILES", native and file_kernels.CAN_READ_FILES)
    names, rows = [*NAMES[:2], root / NAMES[2]], np.array([2, 0, 2, 1])
    column = pickle.loads(pickle.dumps(files_column(root, names)))
    assert_same(read_decoded(column, rows, ReadContext()), [noise(4, 5, 3, seed=row) for row in rows])
    context = ReadContext()
    stored = files_column(root, names, decode=False).read(rows, context)
    assert [data.tobytes() for data in stored] == [(root / NAMES[row]).read_bytes() for row in rows]
    assert context.bytes_read == sum(map(len, stored))


def test_files_are_read_and_decoded_without_any_c_function(root):
    code = """
        import sys
        from tests.storage.images.test_files import files_column, noise, read_all
        print((read_all(files_column(sys.argv[1]))[1] == noise(4, 5, 3, seed=1)).all())
    """
    assert run_python(code, root, env={"BATCHWELL_NO_NATIVE": "1"}).strip() == "True"


def test_large_files_wait_until_they_are_decoded(root):
    large = noise(700, 700, 3)
    (root / NAMES[1]).write_bytes(encode(large, "BMP"))
    context = ReadContext()
    images = files_column(root).read(np.array([1, 0]), context)
    assert context.bytes_read < 1000
    assert_same(pickle.loads(pickle.dumps(images[0])).decode(), large)
    assert_same(type(images[0]).decode_all(images, context), [large, noise(4, 5, 3)])


def make_huge(path):
    with path.open("wb") as file:
        file.truncate(1 << 30)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: None, "cannot read"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("<html>"), "not an image"),
        (lambda path: path.write_bytes(encode(noise(40, 40, 3), "JPEG")[:900]), "truncated"),
        (lambda path: path.mkdir(), "cannot read"),
        (getattr(os, "mkfifo", None), "not a regular file"),
        (make_huge, "max_pixels"),
    ],
)
def test_a_bad_file_is_named_with_its_row(root, make, words):
    if make is None:
        pytest.skip("no named pipes")
    column = files_column(root)
    (root / NAMES[1]).unlink()
    make(root / NAMES[1])
    with pytest.raises(DataError, match=words) as caught:
        read_all(column)
    assert str(caught.value).startswith(f"{root / NAMES[1]}, row 1: ")
    assert len(read_decoded(column, np.array([0, 2]), ReadContext())) == 2


def test_a_zero_in_a_name_does_not_read_another_file(root):
    with pytest.raises(DataError, match="row 0"):
        read_all(files_column(root, [NAMES[0] + "\0.png"]))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_no_descriptor_stays_open(root):
    (root / "folder").mkdir()
    column = files_column(root, [*NAMES, "folder"] * 50)
    column.read(np.arange(1), ReadContext())
    before = len(os.listdir("/proc/self/fd"))
    column.read(np.arange(200), ReadContext())
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_copy_has_the_same_fingerprint_and_a_change_gives_another_cache_key(root):
    column = files_column(root)
    assert files_column(shutil.copytree(root, root.with_name("copy"))).fingerprint() == column.fingerprint()
    assert files_column(root, NAMES[::-1]).fingerprint() != column.fingerprint()
    key, status = column.cache_key(), (root / NAMES[2]).stat()
    assert files_column(root).cache_key() == key
    os.utime(shutil.copy(root / NAMES[0], root / "new"), ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace(root / "new", root / NAMES[2])
    assert column.cache_key() != key
