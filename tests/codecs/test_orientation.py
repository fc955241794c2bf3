"""Images come upright from every container, by indexing and through a fused resize."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import batchwell as bw
from batchwell import transforms as T
from tests.codecs.support import (
    PHOTO,
    assert_gives,
    chunk,
    declared,
    encode,
    noise,
    picture,
    pillow,
    resized,
)
from tests.support import assert_same


def tags(orientation, endian="<"):
    exif = Image.Exif()
    exif[271], exif[274], exif.endian = "maker", orientation, endian
    return exif


def upright(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def test_photographs_come_upright(stored):
    files = [encode(PHOTO, kind, exif=tags(turn, "<>"[turn % 2])) for turn in range(1, 9) for kind in ("JPEG", "PNG")]
    assert_gives(stored(files), list(map(upright, files)))
    assert_same(stored(files, exif=False)[:]["image"], list(map(pillow, files)))


@pytest.mark.parametrize("jpeg", ["exact", "fast"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_kernel_turns_a_crop_as_the_other_decoder_does(jpeg, mode, tmp_path, monkeypatch):
    for turn in range(1, 9):
        picture(203, 301, turn).convert(mode).save(tmp_path / f"{turn}.jpg", exif=tags(turn))
    data, crop = bw.open(tmp_path, mode=mode, jpeg=jpeg), T.RandomResizedCrop((12, 9))
    fused = resized(data, crop)
    monkeypatch.setattr("batchwell.codecs.jpeg_kernels.CAN_DECODE", False)
    assert_same(fused, resized(data, crop))


def test_an_orientation_is_found_wherever_pillow_finds_it(opened, decode):
    block, xmp = tags(6).tobytes(), '<x tiff:Orientation="8"/>'
    as_text, as_xmp = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    as_text.add_text("Raw profile type exif", f"\nexif\n{len(block)}\n{block.hex()}", zip=True)
    as_xmp.add_itxt("XML:com.adobe.xmp", xmp)
    plain = encode(PHOTO, "PNG")
    files = [encode(PHOTO, "PNG", pnginfo=info) for info in (as_text, as_xmp)]
    files += [plain[:-12] + chunk(b"eXIf", block[6:]) + plain[-12:], encode(PHOTO, "JPEG", xmp=xmp.encode())]
    files += [encode(PHOTO, "JPEG", exif=block, xmp=xmp.encode()), encode(PHOTO.convert("CMYK"), "JPEG", exif=block)]
    files += [encode(PHOTO, "MPO", exif=block, save_all=True, append_images=[picture(9, 9)])]
    assert_same(opened(files)[:]["image"], list(map(upright, files)))
    assert {upright(data).shape for data in files} == {(53, 37, 3)}
    for length in range(len(block)):
        assert decode(encode(PHOTO, "JPEG", exif=block[:length])).shape in ((37, 53, 3), (53, 37, 3))


def test_a_batch_of_a_fixed_shape_is_turned_too(tmp_path):
    files = [encode(noise(8, 8, 3), "PNG", exif=exif) for exif in (b"", tags(3), tags(6))]
    assert_same(declared(tmp_path, files, (8, 8, 3), exif=True)[:]["image"], np.stack(list(map(upright, files))))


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
