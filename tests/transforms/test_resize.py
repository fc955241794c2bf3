import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from batchwell.cli.target import Target
from batchwell.codecs import jpeg_kernels
from batchwell.dataset.field import Field
from batchwell.dataset.pipeline import Pipeline
from batchwell.dataset.transform import BatchContext
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.transforms.placement import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomVerticalFlip
from batchwell.transforms.resize import RandomResizedCrop, Resize
from tests.storage.images.support import column_of, encode, noise, picture, read_all
from tests.support import assert_same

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


def new_run(count, threads=1):
    return BatchContext(7, np.arange(count), np.arange(count), ReadContext(threads=threads))


def field_of(values, axes, kind=None):
    shapes = zip(*(sample.shape for sample in values), strict=True)
    return Field(values[0].dtype, tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in shapes), axes, kind)


def apply(transforms, values, axes="hwc", field=None, threads=1):
    pipeline = Pipeline({"x": transforms}, {"x": field or field_of(values, axes)})
    return pipeline.run({"x": values}, new_run(len(values), threads))[0]["x"]


def from_files(transforms, column, threads=1):
    return apply(transforms, column.read(np.arange(len(column)), ReadContext()), field=column.field, threads=threads)


def windows(transform, height, width, count):
    """The top, left, height and width that each sample gets."""
    op = transform._bind(Target("x", Field(np.dtype(np.uint8), (height, width), "hw"), "stream"))
    jobs = op._jobs(np.broadcast_to(np.uint8(0), (count, height, width)), new_run(count))
    return op, jobs[:, :, :2].transpose(0, 2, 1).reshape(count, 4)


@pytest.fixture(scope="module")
def v2():
    return pytest.importorskip("torchvision.transforms.v2")


@pytest.fixture(scope="module")
def reference(v2):
    import torch

    def resize(batch, *arguments, **options):
        planes = torch.from_numpy(batch.transpose(0, 3, 1, 2).copy())
        return v2.Resize(*arguments, **options)(planes).numpy().transpose(0, 2, 3, 1)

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
    op, boxes = windows(RandomResizedCrop((24, 30), interpolation=interpolation, antialias=antialias), 40, 60, 12)
    for image, found, (top, left, height, width) in zip(batch, op(batch[..., 0], new_run(12)), boxes, strict=True):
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
    found = windows(RandomResizedCrop(8, **options), *size, 5000)[1]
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
    field, fused, apart = field_of(images, "hwc"), None, images
    for index, transform in enumerate(transforms):
        op = transform._bind(Target("x", field, str(index)))
        fused, apart, field = fused.fuse(op) if fused else op, op(apart, new_run(16)), op.output
    assert_same(fused(images, new_run(16)), apart)


def test_padding_after_a_resize_still_pads():
    found = apply([Resize(4), RandomCrop(6, padding=1)], np.full((1, 9, 9), 5, np.uint8), "hw")
    assert_same(found[0], np.pad(np.full((4, 4), 5, np.uint8), 1))


def test_a_mask_keeps_its_values_and_follows_its_image():
    labels = (noise(8, 6, 8) % 2).repeat(10, 1).repeat(10, 2)
    batch = {"x": labels * np.uint8(255), "y": labels * np.int64(2**60 + 1)}
    fields = {"x": field_of(batch["x"], "hw"), "y": field_of(batch["y"], "hw", "mask")}
    pipeline = Pipeline({("x", "y"): [RandomResizedCrop(48), RandomHorizontalFlip()]}, fields)
    image, mask = pipeline.run(batch, new_run(8))[0].values()
    assert set(np.unique(mask).tolist()) == {0, 2**60 + 1}
    assert ((image > 127) == (mask > 0)).mean() > 0.95


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("transform", [Resize(16), Resize((9, 40)), RandomResizedCrop(20)], ids=repr)
def test_encoded_images_give_what_decoded_ones_do(transform, mode):
    files = [encode(noise(200 + at, 240 - at, 3), kind) for at, kind in enumerate(["JPEG", "PNG", "BMP"] * 2)]
    column = column_of(files, mode=mode)
    expected = apply([transform], read_all(column), field=column.field)
    assert_same(from_files([transform], column), expected)
    assert_same(from_files([pickle.loads(pickle.dumps(transform))], column, threads=2), expected)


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
def test_decoding_only_a_window_changes_no_pixel(size, options, monkeypatch):
    column, transforms = column_of(many_jpegs(300), **options), [RandomResizedCrop(size, (0.001, 1), (0.2, 5))]
    found = from_files(transforms, column)
    monkeypatch.setattr(jpeg_kernels, "CAN_DECODE", False)
    assert_same(found, from_files(transforms, column))


@pytest.mark.skipif(not jpeg_kernels.CAN_DECODE, reason="libjpeg-turbo cannot be called directly")
def test_plain_jpegs_need_no_call_for_each_image(monkeypatch):
    monkeypatch.delattr(simplejpeg, "decode_jpeg")
    assert from_files([RandomResizedCrop(8)], column_of(many_jpegs(60))).shape == (60, 8, 8, 3)


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_damage_outside_the_window_is_found(ending):
    data = encode(noise(200, 200, 3), "JPEG")
    with pytest.raises(DataError, match=r"row 1: .*truncated"):
        from_files([RandomResizedCrop(8, (0.01, 0.01))], column_of([data, data[:-300] + ending]))


def test_full_size_images_are_never_batched():
    column = column_of([encode(picture(600, 600), "JPEG")] * 20)
    from_files([Resize((8, 8))], column)
    tracemalloc.start()
    try:
        from_files([Resize((8, 8))], column)
        assert tracemalloc.get_traced_memory()[1] < 4 * 600 * 600 * 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_fast_jpeg_is_near_the_exact_result(interpolation, orientation):
    tags = Image.Exif()
    tags[274] = orientation
    files = [encode(picture(401, 523, seed), "JPEG", quality=95, subsampling=0, exif=tags) for seed in range(3)]
    exact, fast = (column_of(files, exif=True, jpeg=jpeg) for jpeg in ("exact", "fast"))
    for transform in (Resize(24, interpolation), RandomResizedCrop(40, interpolation=interpolation)):
        found, expected = (np.concatenate(from_files([transform], column), None) for column in (fast, exact))
        assert_close(found, expected, 16, 1)
        assert (found != expected).any()


@pytest.mark.parametrize(("size", "factor"), [(65, 1), (64, 2), (33, 2), (32, 4), (16, 8), (2, 8)])
def test_fast_jpeg_keeps_twice_the_target(size, factor):
    column, run = column_of([encode(picture(256, 256), "JPEG")], jpeg="fast"), new_run(1)
    Resize((8, size))._bind(Target("x", column.field, ""))(column.read(run.rows, run.context), run)
    assert run.context.bytes_decoded == (256 // factor) ** 2 * 3
    assert run.context.decode_seconds > 0


@pytest.mark.parametrize("transforms", [[], [Resize(8, "nearest")], [Resize(8, antialias=False)]], ids=repr)
def test_fast_jpeg_is_exact_without_a_smoothing_resize(transforms):
    files = [encode(picture(100, 100), "JPEG")]
    assert_same(from_files(transforms, column_of(files, jpeg="fast")), from_files(transforms, column_of(files)))


def test_images_that_cannot_be_resized_name_their_row():
    with pytest.raises(DataError, match="row 1: not an image"):
        from_files([Resize(4)], column_of([encode(noise(4, 4), "PNG"), b"junk"]))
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
