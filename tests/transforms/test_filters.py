"""The blur, random grey and solarising against torchvision."""

import numpy as np
import pytest
from scipy import ndimage

from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import (
    LAYOUTS,
    apply,
    assert_independent_of_the_batch,
    assert_same_distribution,
    copies,
    difference,
    noise,
    one_batch,
)

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")

TOLERANCES = {"uint8": 1, "float32": 1e-5}


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GaussianBlur", (1, 1.0)),
        ("GaussianBlur", (23, 0.1)),
        ("GaussianBlur", (23, 2.0)),
        ("GaussianBlur", ((3, 9), 5.0)),
        ("RandomGrayscale", (1.0,)),
    ],
)
def test_fixed_parameters_match_torchvision(name, arguments, dtype, axes):
    image = noise((3, 37, 50), dtype)
    found = apply(getattr(T, name)(*arguments), image[None], axes)[0]
    errors = difference(found, getattr(v2, name)(*arguments)(torch.from_numpy(image)))
    assert errors.max() <= TOLERANCES[dtype]
    assert errors.mean() <= 0.05


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 9), (5, 3, 2), (3, 20, 33)])
def test_the_blur_is_a_mirrored_gaussian_filter_at_any_size(shape, axes):
    image = noise(shape, "float64")
    expected = ndimage.gaussian_filter(image, 1.5, mode="mirror", radius=(3, 5), axes=(1, 2))
    assert difference(apply(T.GaussianBlur((11, 7), 1.5), [image], axes)[0], expected).max() < 1e-10


@pytest.mark.parametrize(
    ("dtype", "threshold"), [("uint8", 0), ("uint8", 128), ("uint8", 99.5), ("uint8", 255), ("float32", 0.3)]
)
def test_solarising_equals_torchvisions(dtype, threshold):
    image = noise((3, 37, 50), dtype)
    expected = v2.RandomSolarize(threshold, 1)(torch.from_numpy(image)).numpy()
    assert_same(apply(T.RandomSolarize(threshold, 1), image[None])[0], expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("GaussianBlur", (9, (0.3, 2.0))), ("RandomGrayscale", (0.3,)), ("RandomSolarize", (0.5, 0.3))],
)
def test_draws_are_as_torchvisions(name, arguments):
    image = noise((3, 12, 12), "float32")
    torch.manual_seed(0)
    expected = np.stack([getattr(v2, name)(*arguments)(torch.from_numpy(image)) for _ in range(1000)])
    found = apply(getattr(T, name)(*arguments), copies(image, 1000))
    assert_same_distribution(*(np.abs(images - image).mean(axis=(2, 3)) for images in (found, expected)))


@pytest.mark.parametrize("transform", [T.GaussianBlur(5), T.RandomGrayscale(0.5), T.RandomSolarize(99)], ids=repr)
def test_a_sample_is_the_same_in_any_batch_and_its_mask_is_left(transform):
    assert_independent_of_the_batch(transform, "hwc")
    pair = {"image": noise((8, 12, 14, 3)), "mask": noise((8, 12, 14))}
    assert_same(one_batch(pair, {("image", "mask"): [transform]}, {"mask": "mask"})["mask"], pair["mask"])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="must be odd"):
        T.GaussianBlur(4)
    with pytest.raises(ValueError, match="sigma must be above 0"):
        T.GaussianBlur(3, 0)
    with pytest.raises(ValueError, match="above white, which is 1 here"):
        apply(T.RandomSolarize(128), noise((1, 3, 5, 5), "float32"))
