"""Without options, images keep their depth, show their transparent drawings and are masks if so named."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.codecs.support import PHOTO, assert_gives, encode, noise, pillow, resized
from tests.codecs.test_pages_and_bands import PAGES, tiff
from tests.support import assert_same


@pytest.mark.parametrize(
    ("values", "write"),
    [
        (noise(9, 7, dtype=np.uint16) >> 4, imagecodecs.png_encode),
        (noise(9, 7, 3, dtype=np.uint16), imagecodecs.png_encode),
        (noise(9, 7).astype(np.float32) - 99.5, tiff),
        (noise(9, 7, 4), lambda values: tiff(values, photometric="rgb", extrasamples=["unspecified"])),
        (noise(3, 9, 7), lambda values: tiff(values, **PAGES)),
    ],
    ids=["12 bits", "16-bit colour", "floats", "infrared", "stack"],
)
def test_depth_bands_and_pages_are_kept_or_are_an_error_of_their_row(values, write, stored):
    deep, ordinary = bytes(write(values)), encode(PHOTO, "PNG")
    assert_gives(stored([deep] * 2), [values] * 2)
    for row in (0, 1):
        files = [ordinary] * 12
        files[row] = deep
        data = stored(files)
        assert_same(data[2]["image"], np.asarray(PHOTO))
        for read in (lambda rows: rows[:], lambda rows: resized(rows, T.Resize((4, 4)))):
            with pytest.raises(bw.DataError, match=r"its field holds ordinary.*mode="):
                read(data)
    assert_same(stored([ordinary] + [deep] * 11)[5]["image"], values)


def test_a_mixture_of_ordinary_pictures_is_rgb(stored):
    files = [encode(PHOTO.convert(mode), kind) for mode, kind in (("L", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"))]
    files += [encode(PHOTO.convert("1"), "TIFF"), encode(PHOTO.convert("RGBA"), "PNG")]
    assert_gives(stored(files), [pillow(data, "RGB") for data in files])


@pytest.mark.parametrize(("inks", "ground"), [((0, 0), 255), ((255, 255), 0), ((0, 255), 128)])
def test_a_drawing_shows_on_its_background(inks, ground, stored):
    drawing, expected = np.zeros((8, 8, 4), np.uint8), np.full((8, 8, 3), ground, np.uint8)
    drawing[..., :3] = inks[0]
    for row, ink in zip((2, 5), inks, strict=True):
        drawing[row], expected[row] = (ink, ink, ink, 255), ink
    image, keyed = Image.fromarray(drawing), np.where(drawing[..., 3:], drawing[..., :3], np.uint8(7))
    files = [encode(image, kind, lossless=True) for kind in ("PNG", "WEBP", "TIFF", "GIF")]
    files += [encode(image.convert("LA"), "PNG"), encode(keyed, "PNG", transparency=(7, 7, 7))]
    assert_gives(stored(files), [expected] * len(files))
    assert_same(stored(files, mode="RGB")[0]["image"], drawing[..., :3])


def test_partial_transparency_blends_and_an_unused_alpha_band_is_ignored(decode):
    pixels = noise(9, 7, 4) // (2, 2, 2, 1)
    image = Image.fromarray(pixels.astype(np.uint8))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    np.testing.assert_allclose(decode(encode(image, "PNG")), np.asarray(expected, int)[..., :3], atol=1)
    image.putalpha(0)
    assert_same(decode(encode(image, "PNG")), np.asarray(image)[..., :3])


def test_a_field_named_as_a_mask_is_one_unless_kinds_says_otherwise(stored):
    labels = noise(9, 7) % 3
    mask = Image.fromarray(labels)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    files = [encode(mask, "PNG")] * 2
    data = stored(files, "roadMask")
    assert data.fields["roadMask"].kind == "mask"
    assert_same(data[:]["roadMask"], [labels] * 2)
    assert_same(stored(files, "seg", kinds={"seg": "image"})[0]["seg"], pillow(files[0], "RGB"))
    assert stored(files, "unmasked").fields["unmasked"].kind == "image"


@pytest.mark.parametrize("mode", [None, "RGB"])
def test_a_packed_file_treats_transparency_as_its_source_did(mode, stored, tmp_path):
    data = stored([encode(noise(9, 7, 4), "PNG")] * 2, mode=mode)
    bw.write(tmp_path / "packed.h5", data)
    assert_same(bw.open(tmp_path / "packed.h5")[:], data[:])
