import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import numbered_images, write_hdf5


@pytest.mark.parametrize(("shape", "over"), [((8, 6, 3), (0, 1, 2)), ((3, 8, 6), (0, 2, 3)), ((8, 6), None)])
def test_figures_are_numpys_for_each_channel(shape, over):
    x = numbered_images(50, shape)
    mean, std = bw.from_arrays({"x": x}).mean_std("x", transforms=[T.ToFloat()])
    assert mean.dtype == std.dtype == np.float64
    np.testing.assert_allclose(mean, np.ravel((x / 255).mean(over)), rtol=1e-6)
    np.testing.assert_allclose(std, np.ravel((x / 255).std(over)), rtol=1e-6)


def test_many_runs_with_a_large_mean_stay_exact(tmp_path):
    x = 1e9 + np.random.default_rng(0).normal(size=(3000, 2, 500))
    data = bw.open(write_hdf5(tmp_path / "d.h5", {"x": x}, chunks=(700, 1, 500), compression="lzf"), axes={"x": "ct"})
    np.testing.assert_allclose(data.mean_std("x")[1], x.std((0, 2)), rtol=1e-7)


def test_samples_of_different_sizes_count_by_pixel():
    mean, std = bw.from_arrays({"x": [np.zeros((1, 1, 3)), np.ones((3, 1, 3))]}, axes={"x": "hwc"}).mean_std("x")
    np.testing.assert_allclose([mean, std], [[0.75] * 3, [np.std([0, 1, 1, 1])] * 3])


def test_what_has_no_mean_is_refused():
    x = np.zeros((5, 4))
    x[3, 1] = np.nan
    data = bw.from_arrays({"x": x, "text": list("abcde"), "square": np.zeros((5, 3, 3, 3))})
    for name, message in [("x", "row 3.*NaN"), ("text", "real numbers"), ("square", "axes=")]:
        with pytest.raises(ValueError, match=message):
            data.mean_std(name)
    with pytest.raises(ValueError, match="no values"):
        data.subset([]).mean_std("x")


def test_a_field_that_the_transforms_make_is_measured():
    data, stack = bw.from_arrays({"a": np.arange(5.0), "b": np.arange(5.0) * 2}), [T.Stack(["a", "b"], "x")]
    np.testing.assert_allclose(data.mean_std("x", transforms=stack), [[2, 4], [2**0.5, 8**0.5]])
    np.testing.assert_allclose(data.min_max("x", transforms=stack), [[0, 0], [4, 8]])
    with pytest.raises(TypeError, match="the name of one field"):
        data.mean_std(["a", "b"])
