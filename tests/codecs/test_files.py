"""Images that lie in a file each are read once, in the order asked, and a bad one is named."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import simplejpeg
from PIL import Image

import batchwell as bw
from batchwell import DataError
from batchwell import transforms as T
from batchwell.ext import ReadContext
from batchwell.io import local_kernels
from tests.codecs.support import dataset_of, encode, noise, with_fast_paths
from tests.support import assert_same, column_behind, run_python

NAMES = ["0.jpg", "b é.png", "2"]


def listed(root, names=NAMES, **options):
    (root.parent / "list").write_text("\n".join(map(str, names)), "utf-8")
    return bw.open(root.parent / "list", root=root, fields=["image"], **options)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for index, name in enumerate(NAMES):
        (tmp_path / "images" / name).write_bytes(encode(noise(4, 5, 3, seed=index), "PNG"))
    return tmp_path / "images"


@pytest.fixture
def small_buffer(monkeypatch):
    monkeypatch.setattr("batchwell.formats.columns.file_bytes._MOST_BATCH_BYTES", 1 << 12)


@pytest.mark.parametrize("native", [True, False])
def test_rows_come_in_the_order_asked(root, native, monkeypatch):
    monkeypatch.setattr(local_kernels, "CAN_READ", native and local_kernels.CAN_READ)
    names, rows = [*NAMES[:2], root / NAMES[2]], np.array([2, 0, 2, 1])
    data = pickle.loads(pickle.dumps(listed(root, names)))
    assert_same(data[rows]["image"], [noise(4, 5, 3, seed=row) for row in rows])
    loader = bw.Loader(listed(root, names, decode=False), 4, sampler=rows, output="image", memory=1)
    (stored,) = loader
    assert [file.tobytes() for file in stored] == [(root / NAMES[row]).read_bytes() for row in rows]
    assert loader.stats()["bytes_read"] == sum(map(len, stored))


def test_files_are_read_and_decoded_without_any_c_function(root):
    code = """
        import sys
        from tests.codecs.test_files import Path, listed, noise
        print((listed(Path(sys.argv[1]))[:]["image"][1] == noise(4, 5, 3, seed=1)).all())
    """
    assert run_python(code, root, env={"BATCHWELL_NO_NATIVE": "1"}).strip() == "True"


def test_files_beyond_the_buffer_wait_until_they_are_decoded(root, small_buffer):
    large = noise(700, 700, 3)
    (root / NAMES[1]).write_bytes(encode(large, "BMP"))
    context = ReadContext()
    images = column_behind(listed(root), "image").read(np.array([1, 0]), context)
    assert context.bytes_read < 1000
    assert_same(pickle.loads(pickle.dumps(images[0])).decode(), large)
    assert_same(images[0].decoder.decode(images, context), [large, noise(4, 5, 3)])


def resized(data):
    """Return all the images after a resize, and how many bytes the process read for them."""

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    loader = bw.Loader(data, len(data), memory=1, num_workers=0, transforms={"image": [T.Resize((8, 8))]})
    # The first epoch loads modules and kernels.
    list(loader)
    before = bytes_read()
    (batch,) = loader
    return batch["image"], bytes_read() - before


@with_fast_paths
def test_large_photographs_are_read_once_and_take_the_kernel(tmp_path, monkeypatch):
    # These have 2 to 3 MB each, and over 64 MiB together.
    files = [encode(noise(1200, 1400 + 300 * seed, 3, seed=seed), "JPEG", quality=95) for seed in range(3)] * 10
    assert sum(map(len, files)) > 64 << 20
    monkeypatch.delattr(simplejpeg, "decode_jpeg")
    images, count = resized(dataset_of(tmp_path, files))
    assert images.shape == (30, 8, 8, 3)
    assert sum(map(len, files)) <= count < sum(map(len, files)) + 100_000


def turned():
    tags = Image.Exif()
    tags[274] = 6
    return tags


@with_fast_paths
@pytest.mark.parametrize("options", [{}, {"exif": False}, {"jpeg": "fast"}], ids=str)
@pytest.mark.parametrize(
    ("kind", "mode", "saving"),
    [
        ("JPEG", "RGB", {"quality": 100}),
        ("JPEG", "RGB", {"quality": 100, "icc_profile": bytes(70_000)}),
        ("JPEG", "CMYK", {"quality": 100}),
        ("PNG", "RGB", {}),
        ("PNG", "I;16", {}),
        ("BMP", "RGB", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("WEBP", "RGB", {"lossless": True, "method": 0}),
    ],
    ids=["jpeg", "jpeg with long metadata", "jpeg cmyk", "png", "png 16", "bmp", "tiff", "webp"],
)
def test_a_file_beyond_the_buffer_is_not_read_whole_for_its_size(tmp_path, request, kind, mode, saving, options):
    pixels = (
        Image.fromarray(noise(700, 900, dtype=np.uint16)) if mode == "I;16" else Image.fromarray(noise(700, 900, 3))
    )
    file = encode(pixels.convert(mode), kind, exif=turned(), **saving)
    data = dataset_of(tmp_path, [file], **options)
    expected, _ = resized(data)
    request.getfixturevalue("small_buffer")
    images, count = resized(data)
    assert_same(images, expected)
    # Pillow finds the orientation of a WebP only in the whole file.
    whole_reads = 2 if kind == "WEBP" and "exif" not in options else 1
    assert len(file) > 1_000_000
    assert count < whole_reads * len(file) + 200_000


def test_a_file_that_is_replaced_after_its_size_was_read_is_refused(root, small_buffer):
    (root / NAMES[0]).write_bytes(encode(noise(70, 70, 3), "BMP"))
    (image,) = column_behind(listed(root), "image").read(np.arange(1), ReadContext())
    assert image.size() == (70, 70)
    (root / NAMES[0]).write_bytes(encode(noise(7, 7, 3), "BMP"))
    with pytest.raises(DataError, match=r"row 0: .*size that its header gives"):
        image.decode()


def test_a_file_over_the_limit_is_refused_although_the_sampled_sizes_make_room_for_it(root):
    os.truncate(root / NAMES[0], 65 << 20)
    with pytest.raises(DataError, match="over the limit of 67,109,024"):
        bw.open(root, format="folder", max_pixels=20)[0]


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
    data = listed(root)
    (root / NAMES[1]).unlink()
    make(root / NAMES[1])
    with pytest.raises(DataError, match=words) as caught:
        data[:]
    assert str(caught.value).startswith(f"{root / NAMES[1]}, row 1: ")
    assert len(data[[0, 2]]["image"]) == 2


def test_a_zero_in_a_name_does_not_read_another_file(root):
    with pytest.raises(DataError, match="row 0"):
        bw.open(pa.table({"image": [NAMES[0] + "\0.png"]}), root=root, path_column="image")[:]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_no_descriptor_stays_open(root):
    shutil.copy(root / NAMES[0], root / "folder")
    data = listed(root, [*NAMES, "folder"] * 50)
    (root / "folder").unlink()
    (root / "folder").mkdir()
    data[0]
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(DataError, match="row 3"):
        data[:]
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_state_resumes_on_a_copy_but_not_on_other_names(root):
    state = bw.Loader(listed(root), 1).state_dict()
    bw.Loader(listed(shutil.copytree(root, root.with_name("copy"))), 1).load_state_dict(state)
    with pytest.raises(ValueError, match="other data"):
        bw.Loader(listed(root, NAMES[::-1]), 1).load_state_dict(state)


def test_a_file_that_is_replaced_with_the_same_size_and_time_rebuilds_a_cache(root, tmp_path):
    def cache_files():
        bw.open(tmp_path / "list", root=root, fields=["image"]).cache(tmp_path / "cache")
        return len(list((tmp_path / "cache").iterdir()))

    listed(root)
    assert (cache_files(), cache_files()) == (1, 1)
    status = (root / NAMES[2]).stat()
    os.utime(shutil.copy(root / NAMES[2], root / "new"), ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace(root / "new", root / NAMES[2])
    assert cache_files() == 2
