import io
import itertools
import os
import pickle
import platform
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import simplejpeg
from PIL import Image

import batchwell as bw
from batchwell import DataError
from batchwell.codecs import jpeg_kernels
from batchwell.ext import BatchContext, Field
from batchwell.transforms import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from tests.support import assert_same
from tests.transforms.references import run_fused

SIZES = [
    ((64, 48), (32, 24)),
    ((37, 53), (20, 41)),
    ((13, 9), (40, 50)),
    ((200, 150), (7, 5)),
    ((20, 90), (45, 30)),
    ((16, 16), (16, 16)),
    ((16, 30), (16, 11)),
    ((1, 1), (3, 4)),
    ((9, 14), (1, 2)),
]
FILTERS = list(itertools.product(["bilinear", "bicubic"], [True, False]))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(255, size=shape, dtype=np.uint8, endpoint=True)


def picture(height, width, seed=0):
    """Return an image that is smooth, as photographs are."""
    coarse = noise(height // 24 + 2, width // 24 + 2, 3, seed=seed)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, kind, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.fixture
def stored(tmp_path):
    """Return a function that opens encoded images as the field "x" of a dataset."""
    paths = (tmp_path / f"{number}.h5" for number in itertools.count())

    def store(files, **options):
        with h5py.File(path := next(paths), "w") as file:
            column = file.create_dataset("x", (len(files),), h5py.vlen_dtype(np.uint8))
            for row, data in enumerate(files):
                column[row] = np.frombuffer(data, np.uint8)
        return bw.open(path, **options)

    return store


def loader_of(transforms, data, workers=0):
    return bw.Loader(data, len(data), transforms={"x": transforms}, output="x", num_workers=workers, seed=0)


def apply(transforms, values, axes="hwc"):
    return transformed(transforms, bw.from_arrays({"x": values}, axes={"x": axes}))


def transformed(transforms, data, workers=0):
    (batch,) = loader_of(transforms, data, workers)
    return batch


def windows(height, width, count, **options):
    """Return the top, left, height and width that RandomResizedCrop gives each sample, from the pixels it shows."""
    field, rows, ends = Field(np.dtype(np.int16), (height, width), "hw"), np.arange(count), []
    for places, size in zip(np.indices((height, width), np.int16), [(2 * height, 1), (1, 2 * width)], strict=True):
        op = RandomResizedCrop(size, interpolation="nearest", **options).bind({"x": field}, "stream")
        ends.append(op({"x": [places] * count}, BatchContext(7, rows, rows))["x"].reshape(count, -1)[:, [0, -1]].T)
    (top, bottom), (left, right) = ends
    return np.stack([top, left, bottom + 1 - top, right + 1 - left], axis=1)


@pytest.fixture(scope="module")
def v2():
    return pytest.importorskip("torchvision.transforms.v2")


@pytest.fixture(scope="module")
def reference(v2):
    import torch

    def resize(batch, size, interpolation="bilinear", **options):
        planes = torch.from_numpy(batch.transpose(0, 3, 1, 2).copy())
        return v2.Resize(size, v2.InterpolationMode(interpolation), **options)(planes).numpy().transpose(0, 2, 3, 1)

    return resize


def assert_close(found, expected, most=2, mean=0.5):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    errors = abs(found.astype(float) - expected)
    assert errors.max() <= most
    assert errors.mean() <= mean or errors.size < 100


@pytest.mark.parametrize(("interpolation", "antialias"), FILTERS)
@pytest.mark.parametrize(("before", "after"), SIZES)
def test_filters_match_torchvision(reference, before, after, interpolation, antialias):
    # Black and white noise overshoots the most.
    batch = np.stack([noise(*before, 3), noise(*before, 3) // 128 * 255, np.asarray(picture(*before))])
    transforms = [Resize(after, interpolation, antialias=antialias)]
    assert_close(apply(transforms, batch), reference(batch, after, interpolation, antialias=antialias))
    floats = batch / np.float32(255)
    assert_close(apply(transforms, floats), reference(floats, after, interpolation, antialias=antialias), 1e-4)


@pytest.mark.parametrize("interpolation", ["nearest", "nearest-exact"])
def test_nearest_picks_torchvisions_pixels(reference, interpolation):
    sizes = np.random.default_rng(0).integers(1, 150, (100, 2, 2)).tolist()
    for before, after in [*SIZES, *sizes]:
        batch = noise(1, *before, 3)
        assert_same(apply([Resize(after, interpolation)], batch), reference(batch, after, interpolation))


def test_nearest_picks_pillows_pixels_even_on_an_edge():
    sizes = np.random.default_rng(0).integers(1, 150, (100, 2, 2)).tolist()
    for before, after in [((256, 2), (224, 7)), *SIZES, *sizes]:
        image, resize = noise(*before, 3), Resize(after, "nearest-pillow")
        expected = np.asarray(Image.fromarray(image).resize(after[::-1], Image.Resampling.NEAREST))
        assert_same(apply([resize], image[None])[0], expected)
        assert_same(apply([resize, RandomHorizontalFlip(1)], image[None])[0], expected[:, ::-1])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("before", "after"), SIZES)
def test_antialiased_filters_match_pillow(before, after, interpolation):
    image = noise(*before, 3)
    expected = Image.fromarray(image).resize(after[::-1], Image.Resampling[interpolation.upper()])
    assert_close(apply([Resize(after, interpolation)], image[None])[0], np.asarray(expected))


@pytest.mark.parametrize(("size", "max_size"), [(10, None), ([10], None), (10, 13), (10, 100), (None, 17)])
def test_one_number_sets_the_shorter_side(reference, size, max_size):
    images = [noise(20, 47, 3), noise(47, 20, 3), noise(31, 31, 3)]
    for image, found in zip(images, apply([Resize(size, max_size=max_size)], images), strict=True):
        assert_close(found, reference(image[None], size, max_size=max_size)[0])
        assert_same(apply([Resize(size, max_size=max_size)], image[None]), found[None])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 13])
def test_layouts_and_lists_agree(channels, interpolation):
    batch, transforms = noise(5, 30, 41, channels), [RandomResizedCrop((17, 35), interpolation=interpolation)]
    expected = apply(transforms, batch)
    assert_same(apply(transforms, list(batch)), expected)
    assert_same(apply(transforms, batch[..., -1].copy(), "hw"), expected[..., -1])
    for axes in ("chw", "whc"):
        order = (0, *("hwc".index(letter) + 1 for letter in axes))
        assert_same(apply(transforms, batch.transpose(order).copy(), axes), expected.transpose(order))


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int64", "float16", "bool"])
def test_other_types_are_rounded_and_never_wrap(dtype):
    dtype = np.dtype(dtype)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    batch = np.array([low, high], dtype)[noise(2, 9, 12, 2) % 2]
    exact = apply([Resize((21, 20), "bicubic")], batch.astype(np.float64))
    found = apply([Resize((21, 20), "bicubic")], batch)
    assert found.dtype == dtype
    assert exact.max() > high
    assert exact.min() < low
    expected = exact if dtype.kind == "f" else exact.clip(low, high)
    np.testing.assert_allclose(found.astype(np.float64), expected, 1e-6, 1e-3 if dtype.kind == "f" else 0.52)
    assert_same(apply([Resize((18, 24), "nearest")], batch), batch.repeat(2, 1).repeat(2, 2))


def test_nan_reaches_only_the_pixels_near_it():
    batch = np.ones((1, 40, 40), np.float32)
    batch[0, 0, 0] = np.nan
    assert np.argwhere(np.isnan(apply([Resize(20)], batch, "hw"))).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(("interpolation", "antialias"), [*FILTERS, ("nearest-exact", True)])
def test_a_random_window_is_cropped_and_then_resized(reference, interpolation, antialias):
    batch = noise(12, 40, 60, 3)
    transform, rows = RandomResizedCrop((24, 30), interpolation=interpolation, antialias=antialias), np.arange(12)
    op = transform.bind({"x": Field(batch.dtype, (40, 60), "hw")}, "stream")
    results = op({"x": batch[..., 0]}, BatchContext(7, rows, rows))["x"]
    for image, found, (top, left, height, width) in zip(batch, results, windows(40, 60, 12), strict=True):
        window = image[None, top : top + height, left : left + width]
        assert_close(found, reference(window, (24, 30), interpolation, antialias=antialias)[0, ..., 0])


@pytest.mark.parametrize(
    ("size", "options"),
    [((375, 500), {}), ((20, 300), {}), ((300, 20), {"scale": (0.9, 1)}), ((32, 32), {"ratio": (0.2, 1)})],
)
def test_windows_have_torchvisions_distribution(v2, size, options):
    import torch

    stats = pytest.importorskip("scipy.stats")
    torch.manual_seed(0)
    theirs, image = v2.RandomResizedCrop(8, **options), torch.empty(1, *size)
    expected = np.array([list(theirs.make_params([image]).values()) for _ in range(1500)])
    found = windows(*size, 5000, **options)
    for figure in (*(lambda box, at=at: box[:, at] for at in range(4)), lambda box: box[:, 2] / box[:, 3]):
        assert stats.ks_2samp(figure(found), figure(expected), method="asymp").pvalue > 1e-3
    assert (found[:, :2] + found[:, 2:] <= size).all()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_following_flips_and_crops_fuse_and_change_nothing(interpolation):
    images = [noise(30 + index, 50 - index, 3) for index in range(16)]
    transforms = [
        Resize(20, interpolation),
        RandomHorizontalFlip(),
        RandomCrop(17),
        RandomVerticalFlip(),
        CenterCrop(12),
    ]
    field, rows = Field(np.dtype(np.uint8), (None, None, 3), "hwc"), np.arange(16)
    fields, apart = {"x": field}, {"x": images}
    for index, transform in enumerate(transforms):
        op = transform.bind(fields, str(index))
        fields, apart = op.outputs, op(apart, BatchContext(0, rows, rows))
    fused, passes = run_fused(transforms, images, field)
    assert passes == 1
    assert_same(fused, apart["x"])


def test_padding_after_a_resize_still_pads():
    found = apply([Resize(4), RandomCrop(6, padding=1)], np.full((1, 9, 9), 5, np.uint8), "hw")
    assert_same(found[0], np.pad(np.full((4, 4), 5, np.uint8), 1))


def test_a_mask_keeps_its_values_and_follows_its_image():
    labels = (noise(8, 6, 8) % 2).repeat(10, 1).repeat(10, 2)
    data = bw.from_arrays({"x": labels * np.uint8(255), "y": labels * np.int64(2**60 + 1)}, kinds={"y": "mask"})
    transforms = {("x", "y"): [RandomResizedCrop(48), RandomHorizontalFlip()]}
    ((image, mask),) = bw.Loader(data, 8, transforms=transforms, output=("x", "y"), seed=0)
    assert set(np.unique(mask).tolist()) == {0, 2**60 + 1}
    assert ((image > 127) == (mask > 0)).mean() > 0.95


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("transform", [Resize(16), Resize((9, 40)), RandomResizedCrop(20)], ids=repr)
def test_encoded_images_give_what_decoded_ones_do(stored, transform, mode):
    files = [encode(noise(200 + at, 240 - at, 3), kind) for at, kind in enumerate(["JPEG", "PNG", "BMP"] * 2)]
    data = stored(files, mode=mode)
    expected = apply([transform], data[:]["x"], data.fields["x"].axes)
    assert_same(transformed([transform], data), expected)
    # An epoch's last batch is spread over the workers.
    assert_same(transformed([pickle.loads(pickle.dumps(transform))], data, workers=2), expected)


def many_jpegs(count):
    rng, files = np.random.default_rng(0), []
    for seed in range(count):
        pixels = noise(*rng.integers(1, 140, 2), 3, seed=seed)
        if seed % 5 == 0:
            files.append(simplejpeg.encode_jpeg(pixels, colorsubsampling=rng.choice(["440", "411"]).item()))
        else:
            options = {"subsampling": seed % 3, "progressive": seed % 7 == 0, "restart_marker_blocks": seed % 4}
            files.append(encode(pixels[..., 0] if seed % 11 == 0 else pixels, "JPEG", **options))
    return files


@pytest.mark.parametrize("options", [{}, {"jpeg": "fast"}, {"mode": "L"}], ids=str)
@pytest.mark.parametrize("size", [3, 48])
def test_decoding_only_a_window_changes_no_pixel(stored, size, options, monkeypatch):
    data, transforms = stored(many_jpegs(300), **options), [RandomResizedCrop(size, (0.001, 1), (0.2, 5))]
    found = transformed(transforms, data)
    monkeypatch.setattr(jpeg_kernels, "CAN_DECODE", False)
    assert_same(found, transformed(transforms, data))


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or "BATCHWELL_NO_NATIVE" in os.environ,
    reason="libjpeg-turbo is sure to be called directly only on Linux x86-64",
)
def test_plain_jpegs_need_no_call_for_each_image(stored, monkeypatch):
    assert jpeg_kernels.CAN_DECODE
    data = stored(many_jpegs(60))
    monkeypatch.delattr(simplejpeg, "decode_jpeg")
    assert transformed([RandomResizedCrop(8)], data).shape == (60, 8, 8, 3)


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_damage_outside_the_window_is_found(stored, ending):
    whole = encode(noise(200, 200, 3), "JPEG")
    with pytest.raises(DataError, match=r"row 1: .*truncated"):
        transformed([RandomResizedCrop(8, (0.01, 0.01))], stored([whole, whole[:-300] + ending]))


def test_full_size_images_are_never_batched(stored):
    data = stored([encode(picture(600, 600), "JPEG")] * 20)
    transformed([Resize((8, 8))], data)
    tracemalloc.start()
    try:
        transformed([Resize((8, 8))], data)
        assert tracemalloc.get_traced_memory()[1] < 4 * 600 * 600 * 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_fast_jpeg_is_near_the_exact_result(stored, interpolation, orientation):
    tags = Image.Exif()
    tags[274] = orientation
    files = [encode(picture(401, 523, seed), "JPEG", quality=95, subsampling=0, exif=tags) for seed in range(3)]
    exact, fast = (stored(files, exif=True, jpeg=jpeg) for jpeg in ("exact", "fast"))
    for transform in (Resize(24, interpolation), RandomResizedCrop(40, interpolation=interpolation)):
        found, expected = (np.concatenate(transformed([transform], data), None) for data in (fast, exact))
        assert_close(found, expected, 16, 1)
        assert (found != expected).any()


@pytest.mark.parametrize(("size", "factor"), [(65, 1), (64, 2), (33, 2), (32, 4), (16, 8), (2, 8)])
def test_fast_jpeg_keeps_twice_the_target(stored, size, factor):
    loader = loader_of([Resize((8, size))], stored([encode(picture(256, 256), "JPEG")], jpeg="fast"))
    list(loader)
    assert loader.stats()["bytes_decoded"] == (256 // factor) ** 2 * 3
    assert loader.stats()["decode_seconds"] > 0


@pytest.mark.parametrize("transforms", [[], [Resize(8, "nearest")], [Resize(8, antialias=False)]], ids=repr)
def test_fast_jpeg_is_exact_without_a_smoothing_resize(stored, transforms):
    files = [encode(picture(100, 100), "JPEG")]
    assert_same(transformed(transforms, stored(files, jpeg="fast")), transformed(transforms, stored(files)))


def test_images_that_cannot_be_resized_name_their_row(stored):
    with pytest.raises(DataError, match="row 1: not an image"):
        transformed([Resize(4)], stored([encode(noise(4, 4), "PNG"), b"junk"]))
    with pytest.raises(DataError, match=r"row 1: .*no pixels"):
        apply([Resize(4)], [noise(4, 4), noise(0, 4)], "hw")
    with pytest.raises(DataError, match=r"row 1: .*max_size"):
        apply([Resize(1000)], [noise(4, 4), noise(1, 50000)], "hw")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Resize(0),
        lambda: Resize(None),
        lambda: Resize((4, 4), max_size=9),
        lambda: Resize(9, max_size=9),
        lambda: Resize(4, "hamming"),
        lambda: RandomResizedCrop(4, scale=(1, 0.5)),
        lambda: RandomResizedCrop(4, scale=0.5),
        lambda: RandomResizedCrop(4, ratio=(0, 1)),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(ValueError, match=r"size|scale|ratio|interpolation"):
        make()


def test_torchvisions_enum_is_accepted(v2):
    assert repr(Resize(4, v2.InterpolationMode.NEAREST_EXACT)) == repr(Resize([4], "nearest-exact"))
