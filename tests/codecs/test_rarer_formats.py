"""Every listed extension decodes, and PNM, AVIF and JPEG 2000 give Pillow's values."""

import imagecodecs
import numpy as np
import pytest
from PIL import ImageFile

import batchwell as bw
from batchwell.formats.layout.names import IMAGE_EXTENSIONS
from tests.codecs.support import dataset_of, encode, noise, picture, pillow
from tests.codecs.test_decoding import assert_as_stored, stored_forms
from tests.support import assert_same

PHOTO = picture(21, 30)


def pnm(kind, values, largest=None):
    header = f"P{kind}\n# a comment\n{values.shape[1]} {values.shape[0]}\n" + (f"{largest}\n" if largest else "")
    if kind < 4:
        return (header + " ".join(map(str, values.ravel())) + "\n").encode()
    body = np.packbits(values, axis=1) if kind == 4 else values.astype(">u2" if largest > 255 else "u1")
    return header.encode() + body.tobytes()


@pytest.mark.parametrize("extension", sorted(IMAGE_EXTENSIONS))
def test_every_listed_extension_decodes_in_a_folder_and_a_table(extension, tmp_path):
    path = tmp_path / "images" / f"a.{extension}"
    path.parent.mkdir()
    PHOTO.convert({"pbm": "1", "pgm": "L"}.get(extension, "RGB")).save(path)
    (tmp_path / "labels.csv").write_text(f"file,label\nimages/{path.name},1\n")
    for source in (path.parent, tmp_path / "labels.csv"):
        assert_same(bw.open(source)[0]["image"], pillow(path.read_bytes(), "RGB"))
        assert_same(bw.open(source, mode="L")[0]["image"], pillow(path.read_bytes(), "L"))


@pytest.mark.parametrize("largest", [7, 255, 1023, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_a_pnm_is_scaled_as_by_pillow_unless_it_is_read_unchanged(kind, largest, tmp_path):
    values = np.random.default_rng(0).integers(largest + 1, size=(5, 11, 3) if kind in (3, 6) else (5, 11))
    data = pnm(kind, values, largest)
    scaled = pillow(data)
    expected = pillow(encode((scaled >> 8).astype(np.uint8), "BMP") if scaled.itemsize > 1 else data, "RGB")
    assert_same(dataset_of(tmp_path, [data], mode="RGB")[0]["image"], expected)
    stored = values.astype(np.uint16 if largest > 255 else np.uint8)
    assert_same(dataset_of(tmp_path, [data], mode="unchanged")[0]["image"], stored)
    assert_same(dataset_of(tmp_path, [data])[0]["image"], stored if largest > 255 else expected)
    with pytest.raises(bw.DataError, match="truncated or damaged"):
        dataset_of(tmp_path, [data[:-20]])[0]


def test_bytes_in_hdf5_are_recognised(tmp_path):
    bits = noise(5, 11) % 2
    files = [pnm(1, bits), pnm(4, bits), pnm(2, bits, 1), encode(PHOTO, "PPM"), encode(PHOTO, "AVIF")]
    for data in [*files, encode(PHOTO, "JPEG2000"), encode(PHOTO, "JPEG2000", no_jp2=True)]:
        for path, _ in stored_forms(tmp_path, [data] * 2):
            assert_same(bw.open(path)[:]["x"], [pillow(data, "RGB")] * 2)


@pytest.mark.parametrize(
    "start", [b"P5", b"P6 ", b"P5 2 2 255\n", b"P4 8 8\n", b"P5 99 99 255\n", b"P1 1 1 0 ", b"\xff\x4f\xff\x51"]
)
def test_raw_rows_that_start_like_a_pnm_are_not_images(start, tmp_path):
    for path, stored in stored_forms(tmp_path, [start + noise(784, seed=seed).tobytes() for seed in range(4)]):
        assert_as_stored(bw.open(path), stored)


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(("kind", "mode"), [("AVIF", "RGB"), ("JPEG2000", "RGB"), ("PPM", "RGB"), ("PPM", "1")])
def test_cut_and_oversized_files_are_refused(kind, mode, lenient, monkeypatch, tmp_path):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = encode(PHOTO.convert(mode), kind)
    with pytest.raises(bw.DataError, match="truncated or damaged"):
        dataset_of(tmp_path, [data[:-20]])[0]
    with pytest.raises(bw.DataError, match="max_pixels=630"):
        dataset_of(tmp_path, [data], max_pixels=629)[0]


@pytest.mark.parametrize("bands", [(), (3,), (6,)])
def test_a_deep_jpeg_2000_comes_as_it_is_stored(bands, tmp_path):
    values = noise(32, 40, *bands, dtype=np.uint16) >> 4
    data = bytes(imagecodecs.jpeg2k_encode(values, bitspersample=12, reversible=True))
    assert_same(dataset_of(tmp_path, [data])[0]["image"], values)
    if bands == (6,):
        with pytest.raises(bw.DataError, match=r"6 bands.*mode='unchanged'"):
            dataset_of(tmp_path, [data], mode="RGB")[0]


def test_a_fourth_band_of_a_jpeg_2000_is_alpha_only_if_the_file_says_so(tmp_path):
    values = noise(32, 40, 4)
    assert_same(dataset_of(tmp_path, [encode(values, "JPEG2000", no_jp2=True)])[0]["image"], values)
    assert dataset_of(tmp_path, [encode(values, "JPEG2000")])[0]["image"].shape == (32, 40, 3)


@pytest.mark.parametrize("bands", [(), (3,), (4,)])
def test_a_deep_avif_keeps_its_bits(bands, tmp_path):
    data = bytes(imagecodecs.avif_encode(noise(16, 24, *bands, dtype=np.uint16) >> 6, bitspersample=10))
    assert_same(dataset_of(tmp_path, [data])[0]["image"], imagecodecs.avif_decode(data))
    assert_same(dataset_of(tmp_path, [data], mode="RGB")[0]["image"], pillow(data, "RGB"))
