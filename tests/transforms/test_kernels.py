"""Says in plain NumPy what each kernel computes. The twins of padding and scaling are in test_pixels.py."""

import colorsys

import numpy as np
import pytest

from batchwell import transforms as T
from tests.transforms.references import LAYOUTS, apply, noise

IMAGE = 0.1 + 0.8 * noise((3, 29, 43), np.float64)
# These are the places of some operations among the 14 of a policy.
SHARPNESS, POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE = range(9, 14)


def grey(image):
    return np.tensordot([0.2989, 0.587, 0.114], image, 1)[None]


def blend(image, other, factor):
    return (image * factor + other * (1 - factor)).clip(0, 1)


def turn_hue(image, turns):
    hue, saturation, value = np.vectorize(colorsys.rgb_to_hsv)(*image)
    return np.stack(np.vectorize(colorsys.hsv_to_rgb)((hue + turns) % 1, saturation, value))


def blur(image):
    blurred = image.copy()
    sums = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2)).sum((3, 4))
    blurred[:, 1:-1, 1:-1] = (sums + 4 * image[:, 1:-1, 1:-1]) / 13
    return blurred


def stretch_contrast(image):
    return (image - image.min((1, 2), keepdims=True)) / np.ptp(image, (1, 2), keepdims=True)


def equalize(plane):
    levels = (plane * 255.999).astype(int)
    counts = np.bincount(levels.ravel())
    per_level = (plane.size - counts[-1]) // 255
    return ((counts.cumsum() - counts + per_level // 2) // per_level).clip(0, 255)[levels] / 255


def assert_gives(transform, draws, axes, expected):
    found = apply(transform, IMAGE[None], axes, draws=draws and [draws])[0]
    np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize(
    ("transform", "twin"),
    [
        (T.Grayscale(), grey),
        (T.ColorJitter(brightness=(1.4, 1.4)), lambda image: blend(image, 0, 1.4)),
        (T.ColorJitter(contrast=(1.4, 1.4)), lambda image: blend(image, grey(image).mean(), 1.4)),
        (T.ColorJitter(saturation=(1.4, 1.4)), lambda image: blend(image, grey(image), 1.4)),
        (T.ColorJitter(hue=(0.3, 0.3)), lambda image: turn_hue(image, 0.3)),
    ],
)
def test_changes_of_colour(transform, twin, axes):
    assert_gives(transform, None, axes, twin(IMAGE))


@pytest.mark.parametrize(
    ("operation", "twin"),
    [
        (SHARPNESS, lambda image: blend(image, blur(image), 1.495)),
        (POSTERIZE, lambda image: np.floor(image * 2**5) / 2**5),
        (SOLARIZE, lambda image: np.where(image >= 0.5, 1 - image, image)),
        (AUTOCONTRAST, stretch_contrast),
        (EQUALIZE, lambda image: np.stack([equalize(plane) for plane in image])),
    ],
)
def test_operations_of_a_policy_at_half_strength(operation, twin):
    assert_gives(T.TrivialAugmentWide(3), [(operation + 0.5) / 14, 0.5, 0.9], "chw", twin(IMAGE))


def pixels_at(rows, columns):
    """Return the image's pixels at whole positions, and 0 outside it."""
    _, height, width = IMAGE.shape
    bordered = np.pad(IMAGE, ((0, 0), (1, 1), (1, 1)))
    return bordered[:, rows.clip(-1, height).astype(int) + 1, columns.clip(-1, width).astype(int) + 1]


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize(("degrees", "scale"), [(0, 1), (33, 0.83)])
def test_warps_and_shifts(degrees, scale, interpolation):
    down, right, middle = -4, 6, np.reshape([14, 21], (2, 1, 1))
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    places = np.indices((29, 43)) - middle - np.reshape([down, right], (2, 1, 1))
    y, x = np.tensordot([[cos, -sin], [sin, cos]], places, 1) / scale + middle
    expected = pixels_at(np.rint(y), np.rint(x))
    if interpolation == "bilinear":
        corners = [(np.floor(y) + below, np.floor(x) + beside) for below in (0, 1) for beside in (0, 1)]
        expected = sum(pixels_at(row, column) * (1 - abs(y - row)) * (1 - abs(x - column)) for row, column in corners)
    transform = T.RandomAffine((degrees, degrees), (1, 1), (scale, scale), interpolation=interpolation, fill=None)
    assert_gives(transform, [0, 0.5 + right / 86, 0.5 + down / 58, 0, 0, 0], "chw", expected)


def weights(before, after, interpolation):
    """Return the matrix that resizes one axis, with antialiasing."""
    scale, places = before / after, np.arange(after)[:, None]
    if interpolation == "nearest":
        return np.arange(before) == (places * scale).astype(int)
    far = abs(np.arange(before) + 0.5 - (places + 0.5) * scale) / max(scale, 1)
    cubic = np.select([far < 1, far < 2], [1.5 * far**3 - 2.5 * far**2 + 1, -0.5 * far**3 + 2.5 * far**2 - 4 * far + 2])
    matrix = cubic if interpolation == "bicubic" else (1 - far).clip(0)
    return matrix / matrix.sum(1, keepdims=True)


def resize(image, size, interpolation="bilinear"):
    return weights(image.shape[1], size[0], interpolation) @ image @ weights(image.shape[2], size[1], interpolation).T


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(11, 17), (40, 9), (31, 64)])
def test_resizing(size, interpolation, axes):
    assert_gives(T.Resize(size, interpolation), None, axes, resize(IMAGE, size, interpolation))


def rectangle(share, ratio, down, across):
    """Return the part of the image with this share of its area and ratio of height to width, placed by two draws."""
    height, width = (round(np.sqrt(29 * 43 * share * factor)) for factor in (ratio, 1 / ratio))
    top, left = int(down * (29 - height + 1)), int(across * (43 - width + 1))
    return np.s_[:, top : top + height, left : left + width]


def test_a_window_is_the_first_attempt_that_fits():
    draws = [0.3, 0.8, 1, 0, *[0.25, 1] * 9]
    expected = resize(IMAGE[rectangle(0.25, 1 / 2, 0.3, 0.8)], (8, 9))
    assert_gives(T.RandomResizedCrop((8, 9), (0, 1), (0.5, 2)), draws, "chw", expected)


@pytest.mark.parametrize("axes", LAYOUTS)
def test_erasing_takes_the_first_attempt_that_fits(axes):
    expected = IMAGE.copy()
    expected[rectangle(0.25, 2, 0.3, 0.8)] = np.reshape([1, 2, 3], (3, 1, 1))
    draws = [0, 0.3, 0.8, 0, 1, 1, *[0.25, 1] * 9]
    assert_gives(T.RandomErasing(1, (0, 1), (0.5, 2), (1, 2, 3)), draws, axes, expected)
