"""Without options, images come upright and whole from every container, by indexing and through a fused resize."""

import io
import tarfile

import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import batchwell as bw
from batchwell import transforms as T
from tests.codecs.support import chunk, column_of, decode, encode, noise, picture, pillow, read_all
from tests.codecs.test_pages_and_bands import PAGES, tiff
from tests.support import assert_same

PHOTO = picture(37, 53)


@pytest.fixture(params=["folder", "tar", "parquet", "hdf5"])
def stored(request, tmp_path):
    """Open image files from one kind of container, as the field `name`."""

    def make(files, name="image", **options):
        path, source_name = tmp_path / f"set{len(list(tmp_path.iterdir()))}.{request.param}", "image"
        if request.param == "folder":
            path.mkdir()
            for row, data in enumerate(files):
                (path / f"{row:02}.png").write_bytes(data)
        elif request.param == "tar":
            source_name = "png"
            with tarfile.open(path, "w") as archive:
                for row, data in enumerate(files):
                    for extension, content in (("png", data), ("cls", b"0")):
                        member = tarfile.TarInfo(f"{row:02}.{extension}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))
            options["format"] = "tar"
        elif request.param == "parquet":
            pq.write_table(pa.table({"image": files}), path, row_group_size=3)
        else:
            with h5py.File(path, "w") as file:
                array = file.create_dataset("image", len(files), h5py.vlen_dtype(np.uint8))
                for row, data in enumerate(files):
                    array[row] = np.frombuffer(data, np.uint8)
        return bw.open(path, fields={name: source_name}, **options)

    return make


def resized(data, *steps):
    return next(iter(bw.Loader(data, len(data), seed=1, transforms={"image": list(steps)})))["image"]


def assert_gives(data, expected):
    assert_same(data[:]["image"], expected)
    height = data.fields["image"].axes.index("h")
    for row, pixels in enumerate(expected):
        assert_same(resized(data.subset([row]), T.Resize(pixels.shape[height : height + 2]))[0], pixels)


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


def test_an_orientation_is_found_wherever_pillow_finds_it():
    block, xmp = tags(6).tobytes(), '<x tiff:Orientation="8"/>'
    as_text, as_xmp = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    as_text.add_text("Raw profile type exif", f"\nexif\n{len(block)}\n{block.hex()}", zip=True)
    as_xmp.add_itxt("XML:com.adobe.xmp", xmp)
    plain = encode(PHOTO, "PNG")
    files = [encode(PHOTO, "PNG", pnginfo=info) for info in (as_text, as_xmp)]
    files += [plain[:-12] + chunk(b"eXIf", block[6:]) + plain[-12:], encode(PHOTO, "JPEG", xmp=xmp.encode())]
    files += [encode(PHOTO, "JPEG", exif=block, xmp=xmp.encode()), encode(PHOTO.convert("CMYK"), "JPEG", exif=block)]
    files += [encode(PHOTO, "MPO", exif=block, save_all=True, append_images=[picture(9, 9)])]
    assert_same(read_all(column_of(files)), list(map(upright, files)))
    assert {upright(data).shape for data in files} == {(53, 37, 3)}
    for length in range(len(block)):
        assert decode(encode(PHOTO, "JPEG", exif=block[:length])).shape in ((37, 53, 3), (53, 37, 3))


def test_a_batch_of_a_fixed_shape_is_turned_too():
    files = [encode(noise(8, 8, 3), "PNG", exif=exif) for exif in (b"", tags(3), tags(6))]
    column = column_of(files, field=bw.Field(np.dtype(np.uint8), (8, 8, 3)), exif=True)
    assert_same(read_all(column), np.stack(list(map(upright, files))))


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


def test_partial_transparency_blends_and_an_unused_alpha_band_is_ignored():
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
