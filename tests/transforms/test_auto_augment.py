import itertools

import numpy as np
import pytest

import batchwell as bw
from batchwell.transforms import RandAugment, TrivialAugmentWide
from tests.support import assert_same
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
v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")

OPERATIONS = list(v2.TrivialAugmentWide._AUGMENTATION_SPACE)  # noqa: SLF001
GEOMETRIC = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
EXACT_IN_UINT8 = ("Identity", "TranslateX", "TranslateY", "Posterize", "Solarize", "Equalize")


def picture(channels=3, dtype="uint8", size=(36, 44)):
    """Return channels with different, uneven histograms that do not span the range."""
    image = 0.1 + noise((channels, *size), np.float32) ** 2 * np.array([0.9, 0.5, 0.7])[:channels, None, None]
    return (image * 255 if dtype == "uint8" else image).astype(dtype)


def draws_for(name, strength, sign, bins=31):
    return [(OPERATIONS.index(name) + 0.5) / 14, (strength + 0.5) / bins, 0.5 + sign / 4]


def torchvisions(policy, image, name, strength, sign):
    """Return what `policy` gives when it draws this operation."""
    magnitudes, signed = policy._AUGMENTATION_SPACE[name]  # noqa: SLF001
    table = magnitudes(policy.num_magnitude_bins, *image.shape[1:])
    magnitude = 0.0 if table is None else float(table[strength]) * (sign if signed else 1)
    tensor = torch.from_numpy(image)
    return policy._apply_image_or_video_transform(tensor, name, magnitude, policy.interpolation, policy._fill).numpy()  # noqa: SLF001


def assert_close(found, expected, name, interpolation):
    errors = difference(found, expected)
    if interpolation == "nearest" and name.startswith(("Shear", "Rotate")):
        # A position half-way between two pixels may take either.
        assert (errors > 0).mean() < 0.01, name
    elif found.dtype == np.uint8:
        assert errors.max() <= (0 if name in EXACT_IN_UINT8 else 1), name
        assert errors.mean() < 0.05, name
    else:
        assert errors.max() < 2e-5, name


@pytest.mark.parametrize(
    ("dtype", "channels", "axes", "options"),
    [
        ("uint8", 3, "hwc", {"interpolation": "bilinear"}),
        ("uint8", 3, "chw", {"fill": (9, 99, 199)}),
        ("uint8", 1, "hw", {"interpolation": "bilinear", "fill": 128, "num_magnitude_bins": 5}),
        ("float32", 3, "chw", {"interpolation": "bilinear", "fill": 0.5}),
        ("float32", 3, "hwc", {"num_magnitude_bins": 10}),
        ("float32", 1, "hwc", {"interpolation": "bilinear", "num_magnitude_bins": 5}),
    ],
)
def test_every_trivial_operation_matches_torchvision_at_every_strength(dtype, channels, axes, options):
    image, reference = picture(channels, dtype), v2.TrivialAugmentWide(**for_torchvision(options))
    bins = reference.num_magnitude_bins
    cases = list(itertools.product(range(bins), (-1, 1)))
    for name in OPERATIONS:
        draws = [draws_for(name, *case, bins) for case in cases]
        found = apply(TrivialAugmentWide(**options), copies(image, len(cases)), axes, draws=draws)
        expected = np.stack([torchvisions(reference, image, name, *case) for case in cases])
        assert_close(found, expected, name, options.get("interpolation", "nearest"))


@pytest.mark.parametrize("magnitude", [0, 4, 9, 15, 22, 30])
def test_every_rand_augment_operation_matches_torchvision(magnitude):
    options = {"num_ops": 1, "magnitude": magnitude, "interpolation": "bilinear"}
    image, reference = picture(), v2.RandAugment(**for_torchvision(options))
    for name, sign in itertools.product(OPERATIONS, (-1, 1)):
        found = apply(RandAugment(**options), image[None], "hwc", draws=[draws_for(name, 0, sign)])[0]
        assert_close(found, torchvisions(reference, image, name, magnitude, sign), name, "bilinear")


def test_rand_augment_applies_its_operations_in_turn():
    image = expected = picture()
    names = ["Solarize", "TranslateX", "Equalize"]
    for name in names:
        expected = torchvisions(v2.RandAugment(), expected, name, 9, 1)
    draws = [draw for name in names for draw in draws_for(name, 0, 1)]
    np.testing.assert_array_equal(apply(RandAugment(3), image[None], "hwc", draws=[draws])[0], expected)
    np.testing.assert_array_equal(apply(RandAugment(0), image[None])[0], image)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("size", [(1, 1), (2, 7), (7, 2), (3, 3), (20, 20)])
def test_tiny_and_flat_images_match_torchvision(size, dtype):
    reference = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
    for image in (picture(3, dtype, size), np.tile(picture(3, dtype, (1, 1)), size)):
        draws = [draws_for(name, 7, 1) for name in OPERATIONS]
        found = apply(TrivialAugmentWide(interpolation="bilinear"), copies(image, 14), "hwc", draws=draws)
        expected = np.stack([torchvisions(reference, image, name, 7, 1) for name in OPERATIONS])
        assert difference(found, expected).max() <= (1 if dtype == "uint8" else 2e-5)


def test_equalize_puts_floats_out_of_range_in_the_end_levels():
    image = picture(1, "float32")
    wild, tame = image.copy(), image.copy()
    wild[0, 0, :5], tame[0, 0, :5] = (np.nan, -np.inf, -3, np.inf, 1e30), (0, 0, 0, 1, 1)
    found = apply(TrivialAugmentWide(), np.stack([wild, tame]), draws=[draws_for("Equalize", 0, 1)] * 2)
    np.testing.assert_array_equal(found[0], found[1])


def pasted(step, images):
    """Return what a step of torchvision's makes of some images, as a kernel."""
    loader = bw.Loader(bw.from_arrays({"x": images}), len(images), transforms=v2.Compose([v2.ToImage(), step]), seed=0)
    (batch,) = loader
    assert loader.stats()["unfused"] == []
    return batch["x"]


@pytest.mark.parametrize(("module", "attribute"), [(v1, "policies"), (v2, "_policies")], ids=["v1", "v2"])
@pytest.mark.parametrize("name", [*OPERATIONS[1:], "Invert"])
def test_every_auto_augment_operation_matches_torchvision(module, attribute, name):
    image, step = picture(), module.AutoAugment(interpolation=module.InterpolationMode.BILINEAR, fill=[9, 99, 199])
    torch.manual_seed(0)
    for strength in (None,) if name in ("AutoContrast", "Equalize", "Invert") else (0, 3, 6, 9):
        setattr(step, attribute, [((name, 1.0, strength), ("Invert", 0.0, None))])
        found, expected = pasted(step, copies(image, 12)), [step(torch.from_numpy(image)) for _ in range(12)]
        # There is a variant for each sign.
        errors = np.array([[difference(ours, theirs).max() for theirs in expected] for ours in found])
        assert max(errors.min(axis=0).max(), errors.min(axis=1).max()) <= (name not in EXACT_IN_UINT8), strength


@pytest.mark.parametrize("name", ["TrivialAugmentWide", "RandAugment", "IMAGENET", "CIFAR10", "SVHN"])
def test_draws_follow_torchvision(name):
    image = picture(size=(24, 40))

    def figures(images):
        images = images.astype(np.float64)
        halves = [images[:, :, :12], images[:, :, :, :20]]
        parts = [images, np.abs(images - image), 255 * (images == 0), np.abs(np.diff(images, axis=1)), *halves]
        means = np.stack([part.mean(axis=(1, 2, 3)) for part in parts], axis=1)
        # The noise hides the rounding in which a result that is drawn often may differ.
        return means + noise(means.shape, np.float64, len(images))

    torch.manual_seed(0)
    reference = v2.AutoAugment(v2.AutoAugmentPolicy[name]) if name.isupper() else getattr(v2, name)()
    expected = np.stack([reference(torch.from_numpy(image)) for _ in range(2000)])
    assert_same_distribution(figures(pasted(reference, copies(image, 4000))), figures(expected))


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_a_mask_gets_the_geometry_only_unblended(dtype):
    labels = copies(picture(1), 14 * 3)
    names = OPERATIONS * 3
    draws = [draws_for(name, index % 30 + 1, (-1) ** index) for index, name in enumerate(names)]
    images = apply(TrivialAugmentWide(), labels, draws=draws)
    transform = TrivialAugmentWide(interpolation="bilinear", fill={"image": (1, 2, 3), "mask": 0})
    masks = apply(transform, labels.astype(dtype), "hw", kind="mask", draws=draws)
    for name, image, mask in zip(names, images, masks, strict=True):
        np.testing.assert_array_equal(mask, image if name in GEOMETRIC else labels[0])


def test_a_mask_stays_aligned_through_several_operations():
    # At this strength the other colour operations keep dark pixels below 100, and light ones above.
    names = np.random.default_rng(0).choice([name for name in OPERATIONS if name != "Solarize"], (200, 3))
    draws = [[draw for name in row for draw in draws_for(name, 0, 1)] for row in names]
    pattern = noise((1, 30, 30), bool)
    images = apply(RandAugment(3, 3), copies(pattern.astype(np.uint8) * 200, 200), draws=draws)
    masks = apply(RandAugment(3, 3, fill={"mask": 0}), copies(pattern, 200), kind="mask", draws=draws)
    assert (masks != pattern).any()
    np.testing.assert_array_equal(images > 100, masks)


@pytest.mark.parametrize("sizes", [[(9, 12), (9, 12)], [(9, 12), (14, 7)]])
def test_a_loader_augments_repeats_of_a_row_apart_and_leaves_the_data(sizes):
    images = [picture(size=size).transpose(1, 2, 0).copy() for size in sizes]
    data = bw.from_arrays({"x": images if sizes[0] != sizes[1] else np.stack(images)}, axes={"x": "hwc"})
    before = [image.copy() for image in images]

    def epoch(batch_size):
        options = {"transforms": {"x": [RandAugment()]}, "output": "x", "num_workers": 0}
        return [
            image for batch in bw.Loader(data.subset([0, 0, 1] * 6), batch_size, seed=0, **options) for image in batch
        ]

    assert_same(epoch(18), epoch(1))
    assert_same(list(data[:]["x"]), before)


@pytest.mark.parametrize("axes", LAYOUTS)
@pytest.mark.parametrize("transform", [TrivialAugmentWide(interpolation="bilinear"), RandAugment(4)], ids=repr)
def test_a_sample_does_not_depend_on_its_batch(transform, axes):
    assert_independent_of_the_batch(transform, axes)


@pytest.mark.parametrize(
    ("name", "value"), [("num_ops", -1), ("magnitude", 31), ("num_magnitude_bins", 1), ("interpolation", "bicubic")]
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        RandAugment(**{name: value})


@pytest.mark.parametrize(("dtype", "channels", "message"), [("int16", 3, "ToFloat"), ("uint8", 2, "1 or 3 channels")])
def test_fields_without_such_colors_are_refused(dtype, channels, message):
    with pytest.raises(ValueError, match=message):
        bind(TrivialAugmentWide(), dtype, (channels, 8, 8), "chw")
