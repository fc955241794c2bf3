"""Images of every common format give Pillow's pixels, under each option."""

import io
import pickle

import h5py
import imagecodecs
import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile, ImageOps

import batchwell as bw
from batchwell import DataError, Field
from batchwell.codecs import jpeg_kernels, png_kernels
from batchwell.ext import ReadContext
from tests.codecs.support import (
    FILES,
    PHOTO,
    STILLS,
    declared,
    encode,
    noise,
    pillow,
    with_fast_paths,
)
from tests.support import assert_same, column_behind, corpus_files

UINT8 = np.dtype(np.uint8)


@with_fast_paths
def test_plain_pngs_and_jpegs_take_the_fast_paths(opened, monkeypatch):
    assert png_kernels.CAN_DECODE
    assert jpeg_kernels.CAN_DECODE
    files = [FILES["png"], FILES["jpeg"], FILES["jpeg grey"]]
    expected = [pillow(data, "RGB") for data in files]
    monkeypatch.delattr(simplejpeg, "decode_jpeg")
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert_same(opened(files)[:]["image"], expected)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_batch_of_every_format_matches_pillow(mode, native, monkeypatch, opened):
    for kernels in (jpeg_kernels, png_kernels):
        monkeypatch.setattr(kernels, "CAN_DECODE", native and kernels.CAN_DECODE)
    loader = bw.Loader(opened(FILES.values(), mode=mode), len(FILES), output="image", memory=1)
    (images,) = loader
    assert_same(images, [pillow(data, mode) for data in FILES.values()])
    assert all(image.flags.carray for image in images)
    assert loader.stats()["bytes_decoded"] == sum(image.nbytes for image in images)


@pytest.mark.parametrize("name", STILLS)
def test_unchanged_gives_what_is_stored(name, opened):
    expected = pillow(FILES[name]).astype(np.uint8)
    for arguments in ({"mode": "unchanged"}, {"kinds": {"image": "mask"}, "mode": "RGB"}):
        data = opened([FILES[name]], **arguments)
        field = data.fields["image"]
        assert (field.dtype, field.shape) == (UINT8, (None, None, *expected.shape[2:]))
        assert_same(data[:]["image"], [expected])


@pytest.mark.parametrize("path", corpus_files("images"), ids=lambda path: path.name)
def test_the_corpus_matches_pillow(path, decode):
    data = path.read_bytes()
    stored = pillow(data)
    for mode in ("RGB", "L"):
        expected = pillow(encode((stored >> 8).astype(np.uint8), "BMP") if stored.itemsize == 2 else data, mode)
        assert_same(decode(data, mode=mode, exif=False), expected)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if path.name.endswith("16.png"):
        assert_same(decode(data), imagecodecs.png_decode(data))
    elif not upright.has_transparency_data:
        assert_same(decode(data), np.asarray(upright.convert("RGB")))


@pytest.mark.parametrize("channels", [(), (3,), (4,)])
@pytest.mark.parametrize("write", [imagecodecs.png_encode, imagecodecs.tiff_encode])
def test_16_bits_are_scaled_or_kept(write, channels, decode):
    values = np.resize(np.array([0, 255, 256, 40000, 65535], np.uint16), (6, 7, *channels))
    data = bytes(write(values, **({"photometric": "rgb"} if channels and write is imagecodecs.tiff_encode else {})))
    assert_same([decode(data), decode(data, mode="unchanged")], [values] * 2)
    high = (values >> 8).astype(np.uint8)
    assert_same(decode(data, mode="RGB"), high[..., :3] if channels else np.stack([high] * 3, -1))


def test_big_endian_and_float_tiffs(decode):
    values = noise(4, 5, dtype=np.uint16)
    big = encode(Image.frombytes("I;16B", (5, 4), values.astype(">u2").tobytes()), "TIFF")
    assert_same(decode(big, mode="unchanged"), values)
    floats = encode(values.astype(np.float32), "TIFF")
    assert_same(decode(floats), values.astype(np.float32))
    with pytest.raises(DataError, match="mode='unchanged'"):
        decode(floats, mode="RGB")


def test_unchanged_images_must_be_alike(opened):
    data = opened([b"", FILES["png grey"], FILES["png"]], kinds={"image": "mask"})
    assert data.fields["image"] == Field(UINT8, (None, None), "hw", "mask")
    with pytest.raises(DataError, match=r"row 2: .*3 channel"):
        data[2]


def stored_forms(folder, files):
    """Yield an HDF5 file for each way to store bytes, with its rows."""
    longest = max(map(len, files)) + 3
    padded = np.array([list(data.ljust(longest, b"\0")) for data in files], np.uint8)
    ragged = np.empty(len(files), h5py.vlen_dtype(np.uint8))
    for row, data in enumerate(files):
        ragged[row] = np.frombuffer(data, np.uint8)
    for index, stored in enumerate([ragged, padded, padded.view(f"V{longest}")[:, 0]]):
        with h5py.File(folder / f"{index}.h5", "w") as file:
            dataset = file.create_dataset("x", stored.shape, stored.dtype)
            for row, value in enumerate(stored):
                dataset[row] = value
        yield folder / f"{index}.h5", stored


def assert_as_stored(data, stored):
    assert data.fields["x"].kind is None
    assert [row.tobytes() for row in data[:]["x"]] == [row.tobytes() for row in stored]


def test_images_are_recognised_in_every_form_of_bytes(tmp_path):
    files = [FILES[name] for name in ("jpeg", "jpeg cmyk", "png", "png small palette", "webp", "bmp", "gif", "tiff")]
    for path, stored in stored_forms(tmp_path, files):
        assert_same(bw.open(path)[:]["x"], [pillow(data, "RGB") for data in files])
        assert_as_stored(bw.open(path, decode=False), stored)


@pytest.mark.parametrize("start", [b"BM", b"\xff\xd8", b"\xff\xd8\xff\xe0", b"\xff\xd8\xff\xfe", b"II*\0", b""])
def test_raw_rows_are_not_taken_for_images(start, tmp_path):
    for path, stored in stored_forms(tmp_path, [start + noise(784, seed=seed).tobytes() for seed in range(4)]):
        assert_as_stored(bw.open(path), stored)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"mode": "rgb"}, ValueError),
        ({"jpeg": True}, ValueError),
        ({"exif": "no"}, TypeError),
        ({"decode": 0}, TypeError),
        ({"max_pixels": 0}, ValueError),
        ({"max_pixels": "1e9"}, TypeError),
    ],
)
def test_bad_options_are_named(options, error, opened):
    with pytest.raises(error, match=next(iter(options))):
        opened([FILES["png"]], **options)


def test_options_are_part_of_the_cache_key_and_decode_false_gives_the_bytes(tmp_path):
    options = [
        {},
        {"mode": "L"},
        {"exif": False},
        {"mode": "RGB"},
        {"jpeg": "fast"},
        {"mode": "unchanged"},
        {"decode": False},
    ]
    (tmp_path / "a.png").write_bytes(FILES["png"])
    for arguments in options:
        bw.open(tmp_path / "*.png", **arguments).cache(tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == len(options)
    assert bw.open(tmp_path / "*.png", decode=False)[0]["image"].tobytes() == FILES["png"]


def test_a_sample_pickles_without_its_column(opened):
    column = column_behind(opened([FILES["bmp"]] * 50 + [FILES["png"], b"junk"]), "image")
    good, bad = map(pickle.dumps, column.read(np.array([50, 51]), ReadContext()))
    assert len(good) < len(FILES["png"]) + 1000
    assert_same(pickle.loads(good).decode(), np.asarray(PHOTO))
    with pytest.raises(DataError, match="row 51"):
        pickle.loads(bad).decode()


@pytest.mark.parametrize("size", [(128, 128), (None, None)])
def test_threads_give_the_same_batch(tmp_path, size):
    files = [encode(noise(128, 128, 3, seed=seed), ("PNG", "BMP")[seed % 2]) for seed in range(12)]
    data = declared(tmp_path, files, (*size, 3))
    # With one batch at a time, all the workers share in it.
    (images,) = bw.Loader(data, 12, output="image", num_workers=3, prefetch=1, memory=1)
    assert_same(list(images), list(map(pillow, files)))
