import collections
import itertools

import numpy as np
import pytest
from scipy import stats

from batchwell.transforms import ColorJitter, Grayscale
from tests.transforms.references import (
    LAYOUTS,
    apply,
    assert_independent_of_the_batch,
    assert_same_distribution,
    bind,
    copies,
    difference,
    noise,
)

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")

TOLERANCES = {"uint8": 1, "float16": 5e-4, "float32": 1e-5, "float64": 1e-5}
FACTORS = (0.0, 0.37, 1.21, 2.9)
AMOUNTS = {"brightness": FACTORS, "contrast": FACTORS, "saturation": FACTORS, "hue": (-0.5, -0.13, 0.02, 0.41, 0.5)}


def colors(channels, dtype):
    """Return noise, with black, white, greys and pure colours in the first row."""
    image = noise((3, 33, 47), dtype)
    image[:, 0, :27] = np.transpose(list(itertools.product((0, 0.5, 1), repeat=3))) * (255 if dtype == "uint8" else 1)
    return image[:channels]


def tensor(image):
    return torch.from_numpy(image.astype(np.float32) if image.dtype == np.float16 else image)


@pytest.mark.parametrize(("channels", "axes"), [(3, "chw"), (3, "hwc"), (3, "wch"), (1, "hwc"), (1, "hw")])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_fixed_amounts_match_torchvision(dtype, channels, axes):
    image = colors(channels, dtype)
    for name, amounts in AMOUNTS.items():
        for amount in amounts:
            found = apply(ColorJitter(**{name: (amount, amount)}), image[None], axes)[0]
            errors = difference(found, getattr(v2.functional, f"adjust_{name}")(tensor(image), amount))
            assert errors.max() <= TOLERANCES[dtype], (name, amount)
            assert errors.mean() < 0.05, (name, amount)


def test_every_order_of_the_changes_is_equally_likely():
    image = noise((3, 8, 8), np.float32)
    amounts = {"brightness": 1.6, "contrast": 1.9, "saturation": 2.2, "hue": 0.2}
    orders = []
    for names in itertools.permutations(amounts):
        orders.append(torch.from_numpy(image))
        for name in names:
            orders[-1] = getattr(v2.functional, f"adjust_{name}")(orders[-1], amounts[name])
    found = apply(ColorJitter(**{name: (amount, amount) for name, amount in amounts.items()}), copies(image, 2400))
    errors = np.abs(found[:, None] - np.stack(orders)).max(axis=(2, 3, 4))
    assert errors.min(axis=1).max() < 1e-5
    # Some orders give the same picture.
    alike = np.abs(np.stack(orders)[:, None] - np.stack(orders)).max(axis=(2, 3, 4)) < 1e-4
    shares = collections.Counter(alike.argmax(axis=1))
    counts = collections.Counter((errors < 1e-4).argmax(axis=1))
    assert len(shares) > 10
    assert stats.chisquare([counts[order] for order in shares], [100 * n for n in shares.values()]).pvalue > 1e-3


@pytest.mark.parametrize(
    "arguments", [(1.5, 0, 0, 0), (0, (0.2, 0.9), 0, 0), (0, 0, 0.6, 0), (0, 0, 0, 0.3), (0.4, 0.4, 0.4, (-0.1, 0.2))]
)
def test_draws_follow_torchvision(arguments):
    image = noise((3, 1, 2), np.float32) / 2
    torch.manual_seed(0)
    reference = v2.ColorJitter(*arguments)
    expected = np.stack([reference(torch.from_numpy(image)) for _ in range(800)])
    found = apply(ColorJitter(*arguments), copies(image, 4000))
    assert_same_distribution(found.reshape(-1, 6), expected.reshape(-1, 6))


def test_no_amounts_change_nothing():
    images = noise((4, 3, 5, 6))
    np.testing.assert_array_equal(apply(ColorJitter(), images), images)
    np.testing.assert_array_equal(apply(ColorJitter(0, (1, 1), 0, 0), images), images)


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("transform", [ColorJitter(0.5, 0.5, 0.5, 0.2), Grayscale(3)], ids=repr)
def test_a_sample_does_not_depend_on_its_batch(transform, axes):
    assert_independent_of_the_batch(transform, axes)


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "float32"])
def test_grayscale_matches_torchvision(dtype, axes):
    for channels, out_channels in itertools.product((1, 3), repeat=2):
        images = noise((2, channels, 21, 30), dtype)
        expected = v2.functional.rgb_to_grayscale(tensor(images), out_channels).numpy()
        for given in (images, list(images)):
            found = np.stack(apply(Grayscale(out_channels), given, axes))
            assert difference(found, expected).max() <= TOLERANCES.get(dtype, 1)
            assert difference(found, expected).mean() < 0.01


def test_grayscale_leaves_an_image_without_channels():
    images = noise((2, 1, 4, 5))
    np.testing.assert_array_equal(apply(Grayscale(), images, "hw"), images)


@pytest.mark.parametrize(
    ("name", "value"),
    [("brightness", -0.1), ("contrast", (-1, 1)), ("saturation", (2, 1)), ("saturation", (1, 2, 3)), ("hue", 0.6)],
)
def test_bad_amounts_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        ColorJitter(**{name: value})


def test_grayscale_gives_one_or_three_channels():
    with pytest.raises(ValueError, match="1 or 3"):
        Grayscale(2)


@pytest.mark.parametrize(
    ("transform", "dtype", "shape", "axes", "message"),
    [
        (ColorJitter(0.1), "uint16", (3, 8, 8), "chw", "ToFloat"),
        (ColorJitter(0.1), "uint8", (8, 8, 4), "hwc", "1 or 3 channels"),
        (Grayscale(), "uint8", (8, 8, None), "hwc", "1 or 3 channels"),
        (Grayscale(), "bool", (8, 8, 3), "hwc", "not bool"),
        (Grayscale(3), "uint8", (8, 8), "hw", "ChannelsFirst"),
    ],
)
def test_fields_without_such_colors_are_refused(transform, dtype, shape, axes, message):
    with pytest.raises(ValueError, match=message):
        bind(transform, dtype, shape, axes)
