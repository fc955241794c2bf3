"""`Clip` against its twin in NumPy."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.ext import Field
from tests.support import assert_same
from tests.transforms.references import batch_of, run_fused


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
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3, *shape)).astype(dtype)
    values.flat[:3] = np.nan, np.inf, -np.inf
    field, clip, mean, std = Field(values.dtype, shape, axes), T.Clip(low, high, **options), [1, 2, 3], [2, -4, 1]
    expected, channel = clipped(np.moveaxis(values, 1 + axes.index("c"), -1), low, high, **options), 1 + axes.index("c")
    for steps, twin in [([clip], expected), ([clip, T.Normalize(mean, std)], (expected - mean) / std)]:
        result, passes = run_fused(steps, values.copy(), field)
        assert (result.dtype, passes) == (dtype, 1)
        np.testing.assert_allclose(np.moveaxis(result, channel, -1), twin, atol=4 * np.finfo(dtype).eps)


def test_clip_takes_in_the_conversion_before_it():
    rng = np.random.default_rng(0)
    values = rng.integers(-1000, 1000, (2, 4, 5, 6), "i2")
    steps = [T.ToFloat(max=2), T.Clip(-57, 164, to=(0, 1))]
    result, passes = run_fused(steps, values, Field(values.dtype, (4, 5, 6), "dhw"))
    assert (passes, result.min(), result.max()) == (1, 0, 1)
    np.testing.assert_allclose(result, clipped(values / 2, -57, 164, (0, 1)), atol=1e-6)


def test_clip_skips_masks_and_takes_lists():
    rng = np.random.default_rng(0)
    samples = [rng.normal(0, 9, (size, 4)) for size in (0, 2, 3)]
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
