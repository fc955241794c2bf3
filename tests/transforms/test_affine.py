import numpy as np
import pytest

from batchwell import DataError
from batchwell.transforms import RandomAffine
from tests.transforms.references import (
    LAYOUTS,
    apply,
    assert_independent_of_the_batch,
    assert_same_distribution,
    bind,
    copies,
    difference,
    for_torchvision,
    noise,
)

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")

# Angle, shift in pixels, scale, shears, centre.
WARPS = [
    (33.3, (0, 0), 1.0, (0, 0), None),
    (0, (5, -7), 1.0, (0, 0), None),
    (0, (0, 0), 1.37, (0, 0), None),
    (0, (0, 0), 1.0, (21.7, -11.3), None),
    (-151.1, (-3, 2), 0.61, (-9.1, 14.2), (7.3, 11.9)),
]


def both(image, warp, axes, **options):
    """Return our result and torchvision's for fixed parameters."""
    angle, shift, scale, shear, center = warp
    transform = RandomAffine((angle, angle), (1, 1), (scale, scale), np.repeat(shear, 2), center=center, **options)
    draws = [0, 0.5 + shift[0] / (2 * image.shape[2]), 0.5 + shift[1] / (2 * image.shape[1]), 0, 0, 0]
    found = apply(transform, image[None], axes, draws=[draws])[0]
    # Torchvision computes in float32 or less, and lacks some types.
    exact = torch.from_numpy(image.astype(np.float64))
    options = for_torchvision({"fill": 0, **options})
    expected = v2.functional.affine(exact, angle, list(shift), scale, list(shear), center=center, **options).numpy()
    return found, expected


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64", "bool", "float16", "float32", "float64"])
def test_fixed_parameters_match_torchvision(dtype, axes):
    image = noise((3, 37, 50), dtype)
    tolerance = {"float16": 5e-4, "float32": 2e-5, "float64": 1e-12, "uint16": 2}.get(dtype, 0.51)
    for warp in WARPS:
        found, expected = both(image, warp, axes, interpolation="bilinear")
        assert difference(found, expected).max() <= tolerance
        found, expected = both(image, warp, axes, fill=1)
        assert (found != expected).mean() < 1e-3


@pytest.mark.parametrize("axes", [*LAYOUTS, "whc"])
@pytest.mark.parametrize("channels", [1, 2, 4, 5, 9])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_any_number_of_channels_each_with_its_fill(interpolation, channels, axes):
    image, fill = noise((channels, 20, 27)), list(range(255, 255 - 20 * channels, -20))
    found, expected = both(image, WARPS[-1], axes, interpolation=interpolation, fill=fill)
    assert difference(found, expected).max() <= 0.51


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (2, 3), (70, 300)])
def test_images_without_a_channel_axis_of_any_size(size):
    for fill in (None, 200):
        found, expected = both(noise((1, *size)), WARPS[0], "hw", interpolation="bilinear", fill=fill)
        assert difference(found, expected).max() <= 0.52


def test_nearest_keeps_values_that_floats_cannot_hold():
    image = np.arange(2**62, 2**62 + 36).reshape(1, 1, 6, 6)
    np.testing.assert_array_equal(apply(RandomAffine((90, 90)), image), np.rot90(image, -1, (2, 3)))


def test_missing_values_do_not_spread_into_the_fill():
    image = np.full((1, 1, 20, 20), np.nan, np.float32)
    found = apply(RandomAffine(0, scale=(0.5, 0.5), interpolation="bilinear", fill=7), image)[0, 0]
    assert np.isnan(found[5:15, 5:15]).all()
    assert (found[:3] == 7).all()
    assert (found[:, :3] == 7).all()


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("options", [{"scale": (1e-320, 1e-320)}, {"center": (1e9, -1e9)}])
def test_degenerate_matrices_give_the_fill(options, interpolation):
    transform = RandomAffine((10, 10), interpolation=interpolation, fill=9, **options)
    assert (apply(transform, noise((1, 3, 8, 8))) == 9).all()


def test_draws_follow_torchvision():
    arguments = {"degrees": (-10, 40), "translate": (0.1, 0.2), "scale": (0.8, 1.3), "shear": (-5, 20, -15, 0)}
    ramps = np.indices((41, 61), np.float32)

    def matrices(images):
        """Bilinear samples of ramps are the source's coordinates."""
        middle = images[:, :, 20, 30]
        return np.hstack([middle, images[:, :, 20, 31] - middle, images[:, :, 21, 30] - middle])

    torch.manual_seed(0)
    reference = v2.RandomAffine(**arguments, interpolation=v2.InterpolationMode.BILINEAR)
    expected = np.stack([reference(torch.from_numpy(ramps)) for _ in range(1000)])
    found = apply(RandomAffine(**arguments, interpolation="bilinear"), copies(ramps, 3000))
    assert_same_distribution(matrices(found), matrices(expected))


def test_one_number_is_a_symmetric_range_and_shears_along_x_only():
    transform = RandomAffine(15, shear=5, interpolation=v2.InterpolationMode.BILINEAR)
    assert (transform.degrees, transform.shear, transform.interpolation) == ((-15, 15), (-5, 5), "bilinear")
    rows = np.indices((9, 9), np.float32)[:1]
    assert (apply(RandomAffine(0, shear=30), copies(rows, 20))[:, 0, :, 4] == np.arange(9)).all()


def test_a_mask_takes_its_images_pixels_unblended():
    labels = copies(np.arange(1, 30 * 41 + 1).reshape(1, 30, 41), 50)
    arguments = {"degrees": 180, "translate": (0.2, 0.2), "scale": (0.5, 2), "shear": 20}
    mask = apply(RandomAffine(**arguments, interpolation="bilinear", fill={"mask": 0}), labels, "hw", kind="mask")
    np.testing.assert_array_equal(mask, apply(RandomAffine(**arguments), labels.astype(np.float32), "hwc"))


@pytest.mark.parametrize("axes", LAYOUTS)
def test_a_sample_does_not_depend_on_its_batch(axes):
    assert_independent_of_the_batch(RandomAffine(30, (0.2, 0.2), (0.7, 1.2), 10, "bilinear"), axes)


def test_an_image_too_long_to_warp_is_refused():
    with pytest.raises(DataError, match=r"row 1: 1 x 1,048,577 pixels are too many"):
        apply(RandomAffine(5), [noise((1, 4, 4)), np.zeros((1, 1, 2**20 + 1), np.uint8)])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("degrees", -1),
        ("degrees", (5, 1)),
        ("degrees", float("nan")),
        ("translate", (0.1,)),
        ("translate", (0.1, 1.5)),
        ("scale", (0, 1)),
        ("scale", 2),
        ("shear", (1, 2, 3)),
        ("interpolation", "bicubic"),
        ("center", (1, 2, 3)),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        RandomAffine(**{"degrees": 0, name: value})


@pytest.mark.parametrize(("fill", "message"), [((1, 2), "2 values"), (256, "range of uint8"), (-1, "range of uint8")])
def test_a_fill_that_does_not_fit_the_field_is_refused(fill, message):
    with pytest.raises(ValueError, match=message):
        bind(RandomAffine(5, fill=fill), "uint8", (3, 8, 8), "chw")
