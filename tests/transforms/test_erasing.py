import numpy as np
import pytest
from scipy import stats

from batchwell.transforms import RandomErasing
from tests.transforms.references import (
    LAYOUTS,
    apply,
    assert_independent_of_the_batch,
    assert_same_distribution,
    bind,
    copies,
    noise,
)

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")


def rectangles(erased):
    """Return the top, left, height and width of the true pixels, which must form a rectangle."""
    rows, columns = erased.any(axis=2), erased.any(axis=1)
    assert (erased == rows[:, :, None] & columns[:, None]).all()
    return np.stack([rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)], axis=1)


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "bool", "float16", "float32"])
def test_a_rectangle_is_erased_as_torchvision_does(dtype, axes):
    value = (1, 0, 1, 1, 0) if dtype == "bool" else (1, 0, 20, 3, 4)
    transform, images = RandomErasing(1, value=value), noise((20, 5, 17, 24), dtype)
    boxes = rectangles(apply(transform, np.zeros_like(images), axes)[:, 0] == 1)
    fill = torch.from_numpy(np.array(value, dtype).reshape(5, 1, 1))
    for image, box, found in zip(images, boxes.tolist(), apply(transform, images, axes), strict=True):
        assert box[2] > 0
        np.testing.assert_array_equal(found, v2.functional.erase(torch.from_numpy(image), *box, fill).numpy())


# With the last, ten attempts often all fail.
@pytest.mark.parametrize(
    "arguments", [{}, {"p": 0.9, "ratio": (0.1, 1)}, {"p": 1, "scale": (0.5, 1), "ratio": (0.6, 4)}]
)
def test_draws_follow_torchvision(arguments):
    image = np.ones((1, 20, 32), np.uint8)
    torch.manual_seed(0)
    reference = v2.RandomErasing(**arguments)
    expected = np.stack([reference(torch.from_numpy(image)) for _ in range(2000)])
    found = apply(RandomErasing(**arguments), copies(image, 8000), "hw")
    assert_same_distribution(rectangles(found[:, 0] == 0), rectangles(expected[:, 0] == 0))


def test_probability_zero_changes_nothing():
    images = noise((50, 3, 9, 9))
    np.testing.assert_array_equal(apply(RandomErasing(0), images), images)


def test_noise_is_standard_normal_independent_and_the_same_in_each_layout():
    transform = RandomErasing(1, (0.25, 0.25), (1, 1), "random")
    images = np.full((200, 3, 18, 18), 99, np.float32)
    found = apply(transform, images)
    np.testing.assert_array_equal(apply(transform, images, "hwc"), found)
    values = found[found != 99].reshape(200, 3, 9, 9)
    assert stats.kstest(values.ravel(), "norm").pvalue > 1e-3
    for axis in range(4):
        assert abs(np.mean(values * np.roll(values, 1, axis))) < 0.02


def test_noise_in_integers_is_cut_and_wrapped_as_in_torchvision():
    transform = RandomErasing(1, value="random")
    floats = apply(transform, np.full((20, 1, 16, 16), 99, np.float32))
    expected = torch.from_numpy(floats).to(torch.int64).to(torch.uint8).numpy()
    np.testing.assert_array_equal(apply(transform, np.full((20, 1, 16, 16), 99, np.uint8)), expected)


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("value", [0, "random"])
def test_a_sample_does_not_depend_on_its_batch(value, axes):
    assert_independent_of_the_batch(RandomErasing(value=value), axes)


@pytest.mark.parametrize(
    ("name", "value"), [("p", 2), ("scale", (0.5, 1.1)), ("scale", (0.3, 0.1)), ("ratio", (0, 1)), ("value", "noise")]
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        RandomErasing(**{name: value})


@pytest.mark.parametrize(
    ("value", "dtype", "message"), [((1, 2), "uint8", "2 values"), (300, "uint8", "range"), ("random", "bool", "bool")]
)
def test_a_value_that_does_not_fit_the_field_is_refused(value, dtype, message):
    with pytest.raises(ValueError, match=message):
        bind(RandomErasing(value=value), dtype, (3, 8, 8), "chw")
