"""Depth, pages and bands come whole unless a mode asks for less."""

import io

import numpy as np
import pytest
import tifffile

import batchwell as bw
from batchwell import transforms as T
from tests.codecs.support import encode, noise, picture, pillow
from tests.support import assert_same, run_python

BANDS = {"photometric": "minisblack", "planarconfig": "contig"}
PAGES = {"photometric": "minisblack"}


def tiff(*pages, **options):
    """Each of `pages` is an array, or an array with options of its own."""
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer, byteorder=options.pop("byteorder", "<")) as writer:
        for page in pages:
            values, own = page if isinstance(page, tuple) else (page, {})
            writer.write(values, **{**options, **own})
    return buffer.getvalue()


@pytest.fixture
def folder(tmp_path):
    def make(*files, extension="tif"):
        path = tmp_path / f"set{len(list(tmp_path.iterdir()))}"
        path.mkdir()
        for row, data in enumerate(files):
            (path / f"{row}.{extension}").write_bytes(data)
        return path

    return make


@pytest.fixture(params=[None, "unchanged"])
def whole(folder, request):
    return lambda *files, **options: bw.open(folder(*files), mode=request.param, fields=["image"], **options)


@pytest.fixture
def unchanged(folder):
    return lambda *files: bw.open(folder(*files), mode="unchanged", fields=["image"])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "uint32", "int64", "float16", "float32", "complex64"])
@pytest.mark.parametrize("compression", [None, "lzw", "zstd"])
def test_bands_come_last(dtype, compression, whole, unchanged):
    for bands, order in ((1, "<"), (1, ">"), (2, "<"), (3, ">"), (4, "<"), (13, "<")):
        values = (noise(9, 7, bands, dtype=np.uint32) >> (20 if dtype == "float16" else 0)).astype(dtype)
        options = {**PAGES, "compression": compression, "byteorder": order}
        files = [tiff(values[..., 0], **options)] * 2
        if bands > 1:
            separate = tiff(np.moveaxis(values, -1, 0), planarconfig="separate", **options)
            files = [tiff(values, planarconfig="contig", **options), separate]
        data = whole(*files) if (dtype, bands) != ("uint8", 1) else unchanged(*files)
        assert data.fields["image"].axes == ("hwc" if bands > 1 else "hw")
        assert_same(data[:]["image"], [values.squeeze()] * 2)


@pytest.mark.parametrize("compression", ["png", "jpeg2000", "lerc", "jpegxl"])
def test_compressions_that_pillow_lacks(compression, whole, folder):
    values = noise(32, 32, 3)
    data = tiff(values, photometric="rgb", compression=compression)
    assert_same(whole(data)[0]["image"], tifffile.imread(io.BytesIO(data)))
    with pytest.raises(bw.DataError, match=r"3 band.*mode='unchanged'"):
        bw.open(folder(data), mode="RGB")[0]


def test_what_pillow_reads_whole_keeps_its_values(unchanged):
    photo, grey = picture(16, 24), noise(9, 7)
    files = [encode(photo.convert(mode), "TIFF") for mode in ("1", "P", "LA", "CMYK", "RGBA", "I", "F")]
    files += [encode(photo, "TIFF", compression="jpeg"), encode(photo.convert("1"), "TIFF", compression="group4")]
    files += [tiff(grey, photometric="miniswhite"), tiff(grey > 99), tiff(grey.astype(np.int16) - 99)]
    files += [tiff(noise(9, 7, 4), photometric="rgb", extrasamples=["assocalpha"])]
    separate = {"photometric": "rgb", "planarconfig": "separate"}
    files += [tiff(noise(3, 9, 7), **separate)]
    files += [tiff(noise(4, 9, 7), **separate, extrasamples=["assocalpha"], compression="zlib")]
    files += [tiff(grey.astype(np.float32), extratags=[(274, "H", 1, turn)]) for turn in range(1, 9)]
    for data in files:
        expected = pillow(data)
        assert_same(unchanged(data)[0]["image"], expected.astype(np.uint8) if expected.dtype == bool else expected)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((6, 9, 7), PAGES),
        ((2, 9, 7, 3), {"photometric": "rgb", "compression": "zlib"}),
        ((2, 9, 7, 5), BANDS),
        ((6, 9, 7), {**PAGES, "truncate": True}),
        ((6, 16, 16), {**PAGES, "volumetric": True, "tile": (2, 16, 16)}),
    ],
)
def test_pages_lie_on_a_leading_axis(shape, options, whole):
    values = noise(*shape, dtype=np.uint16)
    data = whole(tiff(values, **options))
    assert data.fields["image"] == bw.Field(
        values.dtype, (shape[0], None, None, *shape[3:]), "thwc"[: len(shape)], "image"
    )
    assert_same(data[0]["image"], values)


def test_thumbnails_levels_and_masks_are_not_pages(unchanged, folder):
    values = noise(32, 48)
    small, mask = (values[:5, :5], {"subfiletype": 1}), (values > 9, {"subfiletype": 4, "photometric": "mask"})
    files = [tiff(values, small, mask), tiff(values, values[::2, ::2], values[::4, ::4]), tiff(small, values)]
    assert_same(unchanged(*files)[:]["image"], [values] * 3)
    for mode in (None, "RGB"):
        assert_same(bw.open(folder(*files), mode=mode)[:]["image"], [np.stack([values] * 3, -1)] * 3)


def test_stacks_may_differ_in_length(whole):
    stacks = [noise(count, 9, 7) for count in (1, 3, 5)]
    data = whole(*(tiff(stack.squeeze(), **PAGES) for stack in stacks))
    assert data.fields["image"] == bw.Field(np.dtype(np.uint8), (None, None, None), "thw", "image")
    assert_same(data[:]["image"], stacks)
    (batch,) = bw.Loader(data, 3)
    assert_same(batch["image"], stacks)


def test_files_that_differ_from_the_rest_are_refused_by_name(whole):
    one, three, five = (tiff(noise(count, 9, 7, dtype=np.uint16).squeeze(), **PAGES) for count in (1, 3, 5))
    for usual, other in ((one, three), (three, five), (three, one)):
        with pytest.raises(bw.DataError, match=r"1\.tif, row 1: .*page\(s\).*mode="):
            whole(usual, other, *[usual] * 20)[:]
    with pytest.raises(bw.DataError, match=r"1\.tif, row 1: .*5 channel"):
        whole(one, tiff(noise(5, 9, 7, dtype=np.uint16), **PAGES, planarconfig="separate"))[:]
    with pytest.raises(bw.DataError, match=r"0\.tif, row 0: .*2 pages of the TIFF differ"):
        whole(tiff(noise(9, 7), noise(8, 8)))[0]


@pytest.mark.parametrize("options", [PAGES, BANDS, {**BANDS, "compression": "zlib", "rowsperstrip": 2}])
def test_the_limit_counts_pages_and_bands_and_a_cut_file_is_damaged(options, whole):
    data = tiff(noise(6, 6, 6), **options)
    assert whole(data, max_pixels=216)[0]["image"].size == 216
    with pytest.raises(bw.DataError, match="max_pixels=216"):
        whole(data, max_pixels=215)[0]
    with pytest.raises(bw.DataError, match="truncated or damaged"):
        whole(data[: len(data) * 3 // 4])[0]


def test_a_sound_file_that_rgb_cannot_take_is_not_called_damaged(folder):
    for data in (tiff(noise(8, 8, 13, dtype=np.uint16), **BANDS), tiff(np.ones((8, 8)))):
        with pytest.raises(bw.DataError, match="mode='unchanged'") as caught:
            bw.open(folder(data), mode="RGB")[0]
        assert "damaged" not in str(caught.value).partition("row 0")[2]


def test_a_mode_asks_for_the_first_page_and_its_colours(folder):
    stack, infrared = noise(6, 9, 7), noise(9, 7, 4)
    path = folder(tiff(stack, **PAGES))
    assert_same(bw.open(path, mode="L")[0]["image"], stack[0])
    for mode, expected in ((None, stack), ("RGB", stack[0])):
        assert_same(bw.open(path, mode=mode, kinds={"image": "mask"})[0]["image"], expected)
    path = folder(tiff(infrared, photometric="rgb", extrasamples=["unspecified"]))
    assert_same(bw.open(path, mode="RGB")[0]["image"], infrared[..., :3])


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_is_an_error_of_its_row(kind, folder):
    still = encode(picture(16, 16), kind)
    moving = encode(picture(16, 16), kind, save_all=True, append_images=[picture(16, 16, 1)])
    path = folder(still, moving, extension=kind.lower())
    for options in ({}, {"mode": "unchanged"}, {"kinds": {"image": "mask"}}):
        data = bw.open(path, **options)
        assert data[0]["image"].shape[:2] == (16, 16)
        with pytest.raises(bw.DataError, match=r"row 1: the image is animated.*mode='RGB'"):
            data[1]
    assert_same(bw.open(path, mode="RGB")[1]["image"], pillow(moving, "RGB"))


def test_plain_images_open_quietly_without_pillow(folder):
    photo = picture(16, 16)
    camera = encode(photo, "MPO", save_all=True, append_images=[photo])
    code = """
        import sys, warnings, batchwell as bw
        warnings.simplefilter("error")
        bw.open(sys.argv[1])
        assert not {"PIL", "tifffile"} & set(sys.modules)
    """
    run_python(code, folder(encode(photo, "PNG"), camera, extension="png"))


@pytest.mark.parametrize(("shape", "options"), [((8, 10, 13), BANDS), ((5, 8, 10), PAGES), ((2, 8, 10, 5), BANDS)])
def test_the_new_shapes_go_through_loaders_caches_and_files(shape, options, whole, tmp_path):
    values = noise(3, *shape, dtype=np.uint16)
    data = whole(*[tiff(one, **options) for one in values])
    pages = (slice(None),) * (1 + data.fields["image"].axes.index("h"))

    def batch(source, *steps):
        return next(iter(bw.Loader(source, 3, transforms={"image": list(steps)})))["image"]

    bw.write(tmp_path / "packed.h5", data)
    for source in (data, bw.open(tmp_path / "packed.h5"), data.cache(tmp_path / "cache.h5")):
        assert source.fields == data.fields
        assert_same(source[:]["image"], list(values))
        cropped = batch(source, T.CenterCrop(4), T.RandomHorizontalFlip(1.0))
        assert_same(cropped, values[(*pages, slice(2, 6), slice(6, 2, -1))])
        halved = batch(source, T.Resize((4, 5), interpolation="nearest"))
        assert_same(halved, values[(*pages, slice(0, 8, 2), slice(0, 10, 2))])
    assert bw.preview(data).width > 8


def test_a_file_with_other_pages_is_not_packed(unchanged, tmp_path):
    with pytest.raises(bw.DataError, match=r"1\.tif"):
        bw.write(tmp_path / "packed.h5", unchanged(tiff(noise(9, 7)), tiff(noise(5, 9, 7), **PAGES)))
