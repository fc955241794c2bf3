import io
import pickle
import struct

import h5py
import imagecodecs
import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile, ImageOps

import batchwell as bw
from batchwell import DataError, Field
from batchwell import transforms as T
from batchwell.codecs import jpeg_kernels, png_kernels
from batchwell.ext import ReadContext
from tests.codecs.support import (
    PHOTO,
    assert_gives,
    declared,
    encode,
    noise,
    picture,
    pillow,
    png_of,
    random_png,
    resized,
    with_fast_paths,
)
from tests.support import assert_same, column_behind, corpus_files, run_python

UINT8 = np.dtype(np.uint8)
FILES = {
    "jpeg": encode(PHOTO, "JPEG"),
    "jpeg 4:4:4": encode(PHOTO, "JPEG", subsampling=0),
    "jpeg 4:2:2": encode(PHOTO, "JPEG", subsampling=1),
    "jpeg of rgb": encode(PHOTO, "JPEG", keep_rgb=True),
    "jpeg grey": encode(PHOTO.convert("L"), "JPEG"),
    "jpeg cmyk": encode(PHOTO.convert("CMYK"), "JPEG"),
    "jpeg progressive": encode(PHOTO, "JPEG", progressive=True),
    "jpeg of one pixel": encode(PHOTO.resize((1, 1)), "JPEG"),
    "jpeg with stray bytes": encode(PHOTO, "JPEG").replace(b"\xff\xda", b"\0\0\xff\xda"),
    "jpeg with two frames": encode(PHOTO, "MPO", save_all=True, append_images=[picture(37, 53, 1)]),
    "png": encode(PHOTO, "PNG"),
    "png grey": encode(PHOTO.convert("L"), "PNG"),
    "png alpha": encode(noise(9, 7, 4), "PNG"),
    "png grey alpha": encode(noise(9, 7, 2), "PNG"),
    "png palette": encode(PHOTO.quantize(200), "PNG", transparency=bytes(range(200))),
    "png small palette": encode(PHOTO.quantize(4), "PNG"),
    "png one bit": encode(PHOTO.convert("1"), "PNG"),
    "png animated": encode(PHOTO, "PNG", save_all=True, append_images=[picture(37, 53, 1)]),
    "webp": encode(PHOTO, "WEBP"),
    "webp lossless": encode(noise(9, 7, 4), "WEBP", lossless=True),
    "bmp": encode(PHOTO, "BMP"),
    "tiff": encode(PHOTO, "TIFF"),
    "tiff lzw": encode(PHOTO, "TIFF", compression="tiff_lzw"),
    "gif": encode(PHOTO, "GIF"),
}
STILLS = sorted(set(FILES) - {"png animated"})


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


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_decides_pixels_and_size_alike(kind, orientation, opened):
    tags = Image.Exif()
    tags[274] = orientation
    data = encode(PHOTO, kind, exif=tags)
    for exif, expected in ((False, pillow(data)), (None, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))):
        photos = opened([data], exif=exif)
        assert_gives(photos, [np.asarray(expected)])
        # This takes its size from the header, and leaves the shorter side as it is.
        assert_same(resized(photos, T.Resize(37))[0], np.asarray(expected))


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("name", sorted(set(STILLS) - {"jpeg with two frames", "tiff lzw"}))
def test_half_a_file_is_an_error_whatever_pillow_is_set_to(name, lenient, monkeypatch, opened):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = FILES[name]
    with pytest.raises(DataError, match=r"row 1: .*truncated or damaged"):
        opened([data, data[: len(data) * 3 // 4]])[:]


@pytest.mark.parametrize("ending", [b"\0" * 5000, b"\xff\xd9"], ids=["zeros", "end marker"])
@pytest.mark.parametrize("name", ["jpeg", "jpeg cmyk"])
def test_a_cut_jpeg_is_an_error_even_when_padded_or_closed(name, ending, decode):
    with pytest.raises(DataError, match="truncated or damaged"):
        decode(FILES[name][:-200] + ending)


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "is empty"), (b"<html><body>404", "<html>"), (encode(PHOTO, "EPS"), "%!PS"), (b"P7\nWIDTH", "P7")],
    ids=["empty", "html", "eps", "pam"],
)
def test_other_content_reaches_no_decoder(data, words, decode):
    with pytest.raises(DataError, match=f"row 0: not an image.*{words}"):
        decode(data)


@pytest.mark.parametrize("name", STILLS)
def test_the_pixel_limit_is_exact(name, decode):
    height, width = decode(FILES[name]).shape[:2]
    assert decode(FILES[name], max_pixels=height * width).shape == (height, width, 3)
    if height * width > 1:
        with pytest.raises(DataError, match=f"max_pixels={height * width}"):
            decode(FILES[name], max_pixels=height * width - 1)


def test_huge_images_are_refused_within_a_memory_cap(tmp_path):
    pytest.importorskip("resource")
    jpeg, bmp, gif = FILES["jpeg"], FILES["bmp"], FILES["gif"]
    frame = jpeg.index(b"\xff\xc0") + 5
    webp = encode(noise(9, 7, 4), "WEBP")
    tiff = FILES["tiff"]
    for tag, size in ((256, 53), (257, 37)):
        tiff = tiff.replace(struct.pack("<HHII", tag, 4, 1, size), struct.pack("<HHII", tag, 4, 1, 60000))
    files = [
        jpeg[:frame] + struct.pack(">HH", 60000, 60000) + jpeg[frame + 4 :],
        png_of(b"", 60000, 60000, 3),
        png_of(b"", 60000, 60000, 3, depth=16),
        bmp[:18] + struct.pack("<II", 60000, 60000) + bmp[26:],
        gif[:6] + struct.pack("<HH", 60000, 60000) + gif[10:],
        webp[:24] + (59999).to_bytes(3, "little") * 2 + webp[30:],
        tiff,
    ]
    (tmp_path / "files").write_bytes(pickle.dumps(files))
    code = """
        import pickle, resource, sys
        from pathlib import Path
        from PIL import Image
        from batchwell import DataError
        from tests.codecs.support import dataset_of
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        limit = Image.MAX_IMAGE_PIXELS
        for data in pickle.loads(Path(sys.argv[1]).read_bytes()):
            for mode in ("RGB", "unchanged"):
                try:
                    dataset_of(Path(sys.argv[1]).parent, [data], mode=mode)[0]
                except DataError as error:
                    print(error)
        assert Image.MAX_IMAGE_PIXELS == limit
    """
    printed = run_python(code, tmp_path / "files")
    # From its release 13 on, Pillow's own limit meets the TIFF first.
    assert printed.count("60,000 x 60,000 pixels, over the limit of 100,000,000") >= 2 * (len(files) - 1)
    assert printed.count("max_pixels=") == 2 * len(files)


def test_unchanged_images_must_be_alike(opened):
    data = opened([b"", FILES["png grey"], FILES["png"]], kinds={"image": "mask"})
    assert data.fields["image"] == Field(UINT8, (None, None), "hw", "mask")
    with pytest.raises(DataError, match=r"row 2: .*3 channel"):
        data[2]


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
@pytest.mark.parametrize("size", [(37, 53), (None, 53), (None, None)])
def test_a_declared_field_gets_its_shape(tmp_path, size, channels, mode):
    files = [FILES[name] for name in ("png", "png grey", "jpeg", "jpeg grey", "webp")]
    data = declared(tmp_path, files, (*size, channels))
    images = data[:]["image"]
    assert data.fields["image"] == Field(UINT8, (*size, channels), "hwc", "image")
    assert isinstance(images, list if None in size else np.ndarray)
    assert_same(list(images), [pillow(file, mode).reshape(37, 53, channels) for file in files])


def test_what_does_not_fit_a_declaration_is_an_error(tmp_path):
    deep = noise(4, 5, 1, dtype=np.uint16)
    assert_same(declared(tmp_path, [encode(deep[..., 0], "PNG")], (4, 5, 1), "uint16")[:]["image"], deep[None])
    with pytest.raises(DataError, match=r"record 1, .*37 high and 53 wide.*\(4, 5, 3\)"):
        declared(tmp_path, [random_png(4, 5, 3), FILES["png"]], (4, 5, 3))[:]
    with pytest.raises(DataError, match="uint8, but the field has 3 of uint16"):
        declared(tmp_path, [FILES["png"]], (None, None, 3), "uint16")[:]


def test_a_mode_overrides_the_declared_channels(tmp_path):
    images = declared(tmp_path, [FILES["png grey"]], (37, 53, 1), mode="RGB")[:]["image"]
    assert_same(images, pillow(FILES["png grey"], "RGB")[None])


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
