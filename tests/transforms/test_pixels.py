"""Tests crops, flips, scaling and channel order, alone and fused."""

import itertools
from collections import Counter

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.ext import Field
from tests.support import assert_same, numbered_images
from tests.transforms.references import run_fused

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)


def transformed(x, transforms, axes=None, **options):
    data = bw.from_arrays({"x": x}, axes=axes and {"x": axes})
    return next(
        iter(bw.Loader(data, len(x), transforms={"x": transforms}, output="x", num_workers=0, seed=0, **options))
    )


def windows(padded, height, width):
    """Return the place of every crop of a (height, width, channels) image, by its bytes."""
    places = itertools.product(range(padded.shape[0] - height + 1), range(padded.shape[1] - width + 1))
    return {padded[top : top + height, left : left + width].tobytes(): (top, left) for top, left in places}


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize(("dtype", "channels"), [("u1", 3), ("u1", 1), ("f4", 1), ("u2", 5), ("f2", 2)])
@pytest.mark.parametrize("axes", ["hwc", "chw"])
def test_random_crop_draws_evenly_from_the_windows_of_numpys_padding(mode, dtype, channels, axes):
    image = numbered_images(1, (9, 13, channels))[0].astype(dtype)
    padded = np.pad(image, ((2, 1), (3, 0), (0, 0)), mode, **({"constant_values": 7} if mode == "constant" else {}))
    known = windows(padded, 10, 13)
    x = np.broadcast_to(
        image if axes == "hwc" else image.transpose(2, 0, 1),
        (1200, *({"h": 9, "w": 13, "c": channels}[a] for a in axes)),
    )
    out = transformed(x, [T.RandomCrop((10, 13), (3, 2, 0, 1), fill=7, padding_mode=mode)], axes)
    counts = Counter(known[crop.tobytes()] for crop in (out if axes == "hwc" else out.transpose(0, 2, 3, 1)))
    assert len(counts) == 12
    assert 65 < min(counts.values()) <= max(counts.values()) < 135


@pytest.mark.parametrize(
    "arguments",
    [
        {"size": 6, "padding": 2, "padding_mode": "reflect"},
        {"size": (7, 5), "padding": (1, 2), "padding_mode": "symmetric"},
        {"size": 6, "padding": 1, "fill": (1, 2, 3)},
        {"size": (8, 5), "pad_if_needed": True, "padding_mode": "edge"},
    ],
)
def test_random_crop_gives_the_crops_that_torchvision_gives(arguments):
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    image, reference = numbered_images(1, (3, 6, 7))[0], v2.RandomCrop(**arguments)
    torch.manual_seed(0)
    expected = {reference(torch.from_numpy(image)).numpy().tobytes() for _ in range(500)}
    assert {crop.tobytes() for crop in transformed(np.stack([image] * 500), [T.RandomCrop(**arguments)])} == expected


@pytest.mark.parametrize("size", [4, (5, 8), (8, 3), (9, 13)])
@pytest.mark.parametrize("axes", ["hwc", "chw"])
def test_a_fixed_pipeline_matches_torchvision(size, axes):
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    x = numbered_images(4, (3, 9, 13))
    moves = [v2.RandomVerticalFlip(1), v2.CenterCrop(size), v2.RandomHorizontalFlip(1)]
    expected = v2.Compose([*moves, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])(torch.from_numpy(x))
    chain = [
        T.RandomVerticalFlip(1),
        T.CenterCrop(size),
        T.RandomHorizontalFlip(1),
        T.ToFloat(),
        T.Normalize(MEAN, STD),
    ]
    found = transformed(x if axes == "chw" else x.transpose(0, 2, 3, 1), [*chain, T.ChannelsFirst()], axes)
    np.testing.assert_allclose(found, expected.numpy(), atol=1e-6, strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_fusing_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    modes = ["constant", "edge", "reflect", "symmetric"]
    chain = [
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(),
        T.RandomCrop((11, 12), 4, fill=(9, 8, 7), padding_mode=modes[seed % 4]),
        T.RandomCrop(11, 2, padding_mode=modes[seed // 4 % 4]),
        T.CenterCrop(11),
        T.ChannelsFirst(),
        T.ChannelsLast(),
        T.ToFloat(),
    ]
    chain = [chain[index] for index in rng.permutation(len(chain))[: rng.integers(2, 9)]]
    chain += [T.ToFloat(), T.Normalize(MEAN, STD)] * (seed % 2)
    x = numbered_images(16, (12, 19, 3))
    x = [image[: 11 + n % 2, n % 5 :] for n, image in enumerate(x)] if seed % 3 == 0 else x
    # A transform that does nothing stands in each gap, so that both lists draw alike.
    fused = transformed(x, [t for transform in chain for t in (transform, T.RandomVerticalFlip(0))], "hwc")
    apart = transformed(x, [t for transform in chain for t in (transform, T.PerBatch(lambda x: x))], "hwc")
    for one, other in zip(fused, apart, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6, strict=True)


def test_the_usual_chain_is_one_pass():
    x = numbered_images(4, (9, 13, 3))
    chain = [T.RandomCrop(8, 2), T.RandomHorizontalFlip(), T.ToFloat(), T.Normalize(MEAN, STD), T.ChannelsFirst()]
    field = Field(x.dtype, x.shape[1:], "hwc")
    assert run_fused(chain, x, field)[1] == 1
    # The fill of a padding that follows the scaling is not scaled.
    assert run_fused([*chain, T.RandomCrop(8, 2)], x, field)[1] == 2


@pytest.mark.parametrize("width", [1, 7, 8, 9, 16, 33])
@pytest.mark.parametrize("axes", ["hw", "wh", "cwh", "hcw", "thwc"])
def test_flips_follow_the_named_axes(width, axes):
    x = numbered_images(3, [{"h": 5, "w": width}.get(letter, 2) for letter in axes])
    assert_same(transformed(x, [T.RandomHorizontalFlip(1)], axes), np.flip(x, axes.index("w") + 1))
    assert_same(transformed(x, [T.RandomVerticalFlip(1)], axes), np.flip(x, axes.index("h") + 1))


def test_a_flip_is_drawn_for_each_sample():
    flipped = transformed(np.tile(np.array([[0, 1]], np.uint8), (4000, 1, 1)), [T.RandomHorizontalFlip(0.25)])[:, 0, 0]
    assert abs(flipped.mean() - 0.25) < 0.025


def test_sixteen_bit_values_keep_their_range():
    x = np.array([[[0, 255, 256, 40000, 65535]]], np.uint16)
    np.testing.assert_allclose(transformed(x, [T.ToFloat(65535)]), (x / 65535).astype("f4"), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "axes"),
    [("f8", (3, 5, 5), None), ("f2", (3, 5, 5), None), ("f4", (3, 9), "ct"), ("f4", (3,), None)],
)
def test_normalize_keeps_the_float_type(dtype, shape, axes):
    x = (numbered_images(4, shape) / 255).astype(dtype)
    mean, std = (np.reshape(figure, (3,) + (1,) * (len(shape) - 1)) for figure in (MEAN, STD))
    tolerance = 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(
        transformed(x, [T.Normalize(MEAN, STD)], axes), ((x - mean) / std).astype(dtype), atol=tolerance, strict=True
    )


def test_channel_order_shape_and_type():
    x = numbered_images(4, (5, 6, 3))
    assert_same(transformed(x, [T.ChannelsFirst()]), x.transpose(0, 3, 1, 2))
    assert_same(transformed(x, [T.ChannelsFirst(), T.Cast("f2"), T.ChannelsLast()]), x.astype("f2"))
    assert_same(transformed(x[..., 0], [T.ChannelsFirst()]), x[:, None, :, :, 0])
    assert_same(transformed(x[..., 0], [T.ChannelsLast()], "ct"), x[..., 0].transpose(0, 2, 1))
    assert_same(transformed(x, [T.Reshape(-1)]), x.reshape(4, 90))
    assert_same(transformed(x[:, 0, 0, 2:], [T.Reshape(()), T.Cast("int64")]), x[:, 0, 0, 2].astype("i8"))
    assert_same(transformed(np.array([2, -1, 0]), [T.OneHot(3)]), np.array([[0, 0, 1], [0, 0, 0], [1, 0, 0]], "f4"))


def test_pad_to_longest_reports_each_shape():
    data = bw.from_arrays({"x": [np.ones((1, 3), "u1"), np.full((2, 2), 2, "u1")]})
    (batch,) = bw.Loader(data, 2, transforms={"x": [T.PadToLongest(9), T.RandomHorizontalFlip(1)]})
    assert batch["x"].tolist() == [[[1, 1, 1], [9, 9, 9]], [[9, 2, 2], [9, 2, 2]]]
    (shapes,) = bw.Loader(data, 2, transforms={"x": [T.PadToLongest()]}, output="x_shape")
    assert shapes.tolist() == batch["x_shape"].tolist() == [[1, 3], [2, 2]]
    with pytest.raises(ValueError, match="'x_shape', but there already is one"):
        bw.Loader(bw.zip(data, bw.from_arrays({"x_shape": [0, 0]})), 2, transforms={"x": [T.PadToLongest()]})


@pytest.mark.parametrize(
    ("shape", "dtype", "transform", "message"),
    [
        ((8, 8, 3), "u1", T.RandomCrop(11, 1), "larger than the image of 8 x 8"),
        ((8, 8, 3), "u1", T.CenterCrop((4, 9)), "larger than the image"),
        ((8, 8, 3), "u1", T.RandomCrop(8, 1, fill=300), "outside the range"),
        ((8, 8, 3), "u1", T.Normalize(MEAN, STD), "ToFloat"),
        ((8, 8, 4), "f4", T.Normalize(MEAN, STD), "4 channels"),
        ((8, 8, 3), "u2", T.ToFloat(), "max=65535"),
        ((3, 8, 3), "u1", T.RandomHorizontalFlip(), "axes="),
        ((8, 8, 8), "u1", T.ChannelsFirst(), "axes="),
        ((8,), "u1", T.RandomHorizontalFlip(), "height and a width"),
        ((8,), "u1", T.Reshape((3, -1)), "cannot take the shape"),
        ((), "i8", T.OneHot(), "no class list"),
    ],
)
def test_a_transform_that_cannot_apply_fails_when_the_loader_is_made(shape, dtype, transform, message):
    with pytest.raises(ValueError, match=f"{type(transform).__name__} on the field 'x'.*{message}"):
        bw.Loader(bw.from_arrays({"x": np.zeros((2, *shape), dtype)}), 2, transforms={"x": [transform]})


@pytest.mark.parametrize(
    ("x", "transform", "message"),
    [
        ([np.zeros((9, 9)), np.zeros((9, 3))], T.RandomCrop(4), "row 1.*9 x 3"),
        (np.array([1, 300]), T.Cast("uint8"), "300 does not fit"),
        (np.array([1, np.nan]), T.Cast("int64"), "nan does not fit"),
        (np.array([1, 3]), T.OneHot(3), "Row 1.*label 3"),
    ],
)
def test_values_that_do_not_fit_are_errors(x, transform, message):
    with pytest.raises(bw.DataError, match=message):
        transformed(x, [transform])
