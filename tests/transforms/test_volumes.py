"""RandomFlip and Clip, against their twins in NumPy."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.ext import Field
from tests.support import assert_same
from tests.transforms.references import GivenDraws, run_fused

RNG = np.random.default_rng(0)


def batch_of(data, transforms, **options):
    return next(iter(bw.Loader(data, len(data), transforms=transforms, seed=0, num_workers=0, **options)))


@pytest.mark.parametrize("dtype", ["u1", "bool", "f2", "f4", "c16"])
@pytest.mark.parametrize(
    ("axes", "letters"), [("dhw", "dhw"), ("dhwc", "wd"), ("cdhw", "h"), ("tc", "t"), ("thwc", "ctw")]
)
def test_flips_equal_numpy(dtype, axes, letters):
    draws = RNG.random((16, len(letters)))
    for is_list in (False, True):
        shapes = np.broadcast_to(RNG.integers(1, 7, (16 if is_list else 1, len(axes))), (16, len(axes)))
        samples = [RNG.integers(0, 2 if dtype == "bool" else 99, shape).astype(dtype) for shape in shapes]
        flipped = [
            [axes.index(letter) for letter, draw in zip(letters, row, strict=True) if draw < 0.4] for row in draws
        ]
        expected = list(map(np.flip, samples, flipped))
        field = Field(np.dtype(dtype), (None,) * len(axes) if is_list else samples[0].shape, axes)
        op = T.RandomFlip(letters, 0.4).bind({"x": field}, "stream")
        result = op({"x": list(map(np.copy, samples)) if is_list else np.stack(samples)}, GivenDraws(draws))
        assert_same(list(result["x"]), expected)


@pytest.mark.parametrize("key", ["ct", ("ct", "seg"), ("ct", "pet", "seg")])
def test_masks_other_volumes_and_the_real_steps_follow(key):
    volumes = RNG.integers(1, 99, (40, 3, 4, 5)).astype("f4")
    data = bw.from_arrays({"ct": volumes, "pet": volumes + 1, "seg": volumes.astype("u1")}, kinds={"seg": "mask"})
    patches = data.windows(dict.fromkeys(data.fields, (range(4), range(4), range(5))), pad="fit", fill=0)
    batch = batch_of(patches, [{key: T.RandomFlip("dhw")}, {"ct": T.Clip(None, 50)}])
    assert_same(batch["ct"], batch["seg"].clip(0, 50).astype("f4"))
    assert_same(batch["pet"], np.where(batch["seg"], batch["seg"] + np.float32(1), 0))
    for name in ("ct", "pet", "seg"):
        assert_same(batch[f"{name}_valid"], batch["seg"] > 0)
    assert 5 < batch["ct_valid"][:, 0].all(axis=(1, 2)).sum() < 35
    assert_same(batch_of(patches, {key: T.RandomFlip("dhw")}, output="pet"), batch["pet"])


def test_another_volume_takes_no_step_that_is_meant_for_the_first():
    volumes = RNG.random((9, 5, 6, 7))
    data = bw.from_arrays({"ct": volumes, "pet": volumes, "small": volumes[:, 1:]})
    batch = batch_of(data, {"ct": [T.RandomFlip("dhw"), T.Clip(0, 0.5)]})
    assert_same(batch["pet"].clip(0, 0.5), batch["ct"])
    assert batch["pet"].max() > 0.5
    assert_same(batch["small"], volumes[:, 1:])
    with pytest.raises(ValueError, match="'pet' lies on the grid of 'ct'"):
        batch_of(data, {"ct": T.RandomApply([T.RandomFlip("dhw"), T.Clip(0, 0.5)])})


def test_a_reversed_window_keeps_its_real_steps():
    windows = bw.from_arrays({"x": np.ones((1, 9, 2))}).windows({"x": range(5)}, pad="all", fill=0)
    batch = batch_of(windows, {"x": T.RandomFlip("t", 1)})
    assert_same(batch["x_valid"], batch["x"][..., 0] > 0)
    assert not batch["x_valid"][-1, 0]


@pytest.mark.parametrize(("letter", "twin"), [("w", T.RandomHorizontalFlip(1)), ("h", T.RandomVerticalFlip(1))])
def test_boxes_and_keypoints_follow(letter, twin):
    arrays = {
        "image": RNG.random((2, 9, 8, 3)),
        "boxes": [np.array([[1.0, 2, 4, 7]])] * 2,
        "points": np.ones((2, 1, 2)),
    }
    data = bw.from_arrays(arrays, kinds={"image": "image", "boxes": "boxes", "points": "keypoints"})
    assert_same(batch_of(data, {"image": T.RandomFlip(letter, 1)}), batch_of(data, {"image": twin}))


def test_axes_that_a_field_lacks_are_refused():
    data = bw.from_arrays(
        {"x": np.zeros((1, 5, 5, 5)), "mask": np.zeros((1, 5, 5, 5))}, axes={"mask": "thw"}, kinds={"mask": "mask"}
    )
    for letters, field in [("dhw", "mask"), ("t", "x"), ("w", "x")]:
        with pytest.raises(ValueError, match=f"RandomFlip on the field '{field}'.*axes="):
            batch_of(data, {"x": T.RandomFlip(letters)})
    with pytest.raises(ValueError, match="letters of different axes"):
        T.RandomFlip((0, 1))


def clipped(values, low, high, to=None, nan=np.nan):
    values = np.clip(values, low, high)
    values = (values - low) / np.subtract(high, low) * (to[1] - to[0]) + to[0] if to else values
    return np.where(np.isnan(values), nan, values)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("axes", "shape"), [("dhwc", (7, 9, 11, 3)), ("cdhw", (3, 4, 5, 6)), ("chw", (3, 2, 5)), ("c", (3,))]
)
@pytest.mark.parametrize("options", [{}, {"to": (1, -1), "nan": 0}])
@pytest.mark.parametrize(("low", "high"), [(-1, 0.5), ([-1, 0, 0.25], 2)])
def test_clip_equals_numpy_and_fuses_with_normalize(dtype, axes, shape, options, low, high):
    values = RNG.normal(size=(3, *shape)).astype(dtype)
    values.flat[:3] = np.nan, np.inf, -np.inf
    field, clip, mean, std = Field(values.dtype, shape, axes), T.Clip(low, high, **options), [1, 2, 3], [2, -4, 1]
    expected, channel = clipped(np.moveaxis(values, 1 + axes.index("c"), -1), low, high, **options), 1 + axes.index("c")
    for steps, twin in [([clip], expected), ([clip, T.Normalize(mean, std)], (expected - mean) / std)]:
        result, passes = run_fused(steps, values.copy(), field)
        assert (result.dtype, passes) == (dtype, 1)
        np.testing.assert_allclose(np.moveaxis(result, channel, -1), twin, atol=4 * np.finfo(dtype).eps)


def test_clip_takes_in_the_conversion_before_it():
    values = RNG.integers(-1000, 1000, (2, 4, 5, 6), "i2")
    steps = [T.ToFloat(max=2), T.Clip(-57, 164, to=(0, 1))]
    result, passes = run_fused(steps, values, Field(values.dtype, (4, 5, 6), "dhw"))
    assert (passes, result.min(), result.max()) == (1, 0, 1)
    np.testing.assert_allclose(result, clipped(values / 2, -57, 164, (0, 1)), atol=1e-6)


def test_clip_skips_masks_and_takes_lists():
    samples = [RNG.normal(0, 9, (size, 4)) for size in (0, 2, 3)]
    data = bw.from_arrays({"x": samples, "mask": samples}, kinds={"mask": "mask"})
    batch = batch_of(data, {("x", "mask"): T.Clip(0, None)})
    assert_same(batch, {"x": [sample.clip(0) for sample in samples], "mask": samples})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((1, 1), "below high"),
        ((0, None, (0, 1)), "both bounds"),
        ((0, 1, (1, 1)), "two different"),
        (([0, 0], [1, 1, 1]), "low has 2"),
        (([0, 0], 1), "has 3 channels"),
        ((0, 1, None, (0, 1)), "nan must be one"),
    ],
)
def test_bad_bounds_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        T.Clip(*arguments).bind({"x": Field(np.dtype("f4"), (3,))}, "stream")
