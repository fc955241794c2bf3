"""The steps of timm's `create_transform` become kernels, which give timm's pixels and draw as timm does."""

import random

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import assert_same_distribution, copies, difference, noise, one_batch

torch = pytest.importorskip("torch")
v1 = pytest.importorskip("torchvision.transforms")
timm_data = pytest.importorskip("timm.data")
policies, erasing = timm_data.auto_augment, timm_data.random_erasing

IMAGES = noise((4, 37, 50, 3))
# Its channels have different, uneven histograms that do not span the range.
PICTURE = (255 * (0.1 + noise((37, 50, 3), np.float32) ** 2 * [0.9, 0.5, 0.7])).astype(np.uint8)
SMOOTH = np.asarray(Image.fromarray(noise((3, 4, 3))).resize((50, 37)))
# Two grey levels, after ImageNet's normalisation.
TOLERANCE = 2 / 255 / 0.224 + 1e-4
EXACT = ("Equalize", "Invert", "Posterize", "Solarize")
# Pillow rounds its grey to the nearest level, and the kernels down.
GREYING = ("Color", "Contrast", "Desaturate")


def run(transforms, images=IMAGES):
    """Return the one batch of images, and the steps that were not fused."""
    data = bw.from_arrays({"image": images}, axes={"image": "hwc"[: images.ndim - 1]})
    loader = bw.Loader(data, len(images), transforms=transforms, to="torch", seed=0, num_workers=0)
    (batch,) = loader
    return batch["image"], loader.stats()["unfused"]


def sample_by_sample(pipeline, images=IMAGES):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return torch.stack([pipeline(Image.fromarray(image)) for image in images])


def both_ways(steps, images):
    """Return the images from our kernels and from timm."""
    pipeline = v1.Compose(steps)
    batch, unfused = run(pipeline, images)
    assert unfused == []
    return batch.numpy(), sample_by_sample(pipeline, images).numpy()


@pytest.mark.parametrize(
    ("options", "unfused"),
    [
        ({}, []),
        ({"interpolation": "bicubic", "crop_mode": "squash"}, []),
        ({"crop_mode": "border"}, ["ResizeKeepRatio", "CenterCropOrPad"]),
        ({"normalize": False}, []),
        ({"use_prefetcher": True}, []),
    ],
)
def test_the_validation_pipeline(options, unfused):
    pipeline = timm_data.create_transform(24, **options)
    expected = sample_by_sample(pipeline)
    images, names = run(pipeline)
    assert names == unfused
    torch.testing.assert_close(images, expected, rtol=0, atol=TOLERANCE if expected.is_floating_point() else 2)
    for form in ["pil"] if unfused else ["pil", "numpy"]:
        torch.testing.assert_close(run({"image": T.PerSample(pipeline, form)})[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"re_count": 3, "re_mode": "rand"},
        {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_mode": "pixel"},
        {"auto_augment": "rand-m7-n3-mstd101-tweights", "interpolation": "random"},
        {"auto_augment": "original"},
        {"auto_augment": "v0-mstd0.5"},
    ],
    ids=str,
)
def test_the_training_pipeline_draws_as_it_does_alone(options):
    pipeline = timm_data.create_transform(16, is_training=True, re_prob=0.5, **options)
    batch, expected = both_ways(pipeline.transforms, copies(SMOOTH, 600))
    assert (batch.shape, batch.dtype) == (expected.shape, expected.dtype)
    assert_same_distribution(*(np.hstack([x.mean((2, 3)), x.std((2, 3)), x[:, :, 6, 2]]) for x in (batch, expected)))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "random"])
def test_the_crop_resizes_as_pillow_does(interpolation):
    crop = timm_data.RandomResizedCropAndInterpolation((20, 28), (1, 1), (1, 1), interpolation)
    batch, expected = both_ways([crop, v1.PILToTensor()], copies(IMAGES[0], 40))
    variants = np.unique(expected, axis=0)
    matches = np.array([[difference(image, variant).max() <= 2 for variant in variants] for image in batch])
    assert matches.any(axis=1).all()
    assert (matches.sum(axis=0) > 10).all()


@pytest.mark.parametrize("name", [name for name in policies.NAME_TO_OP if "Blur" not in name])
def test_each_operation_gives_timms_pixels(name):
    grey = PICTURE[..., 0]
    for magnitude, resample, image in (
        (0, 3, PICTURE),
        (3.7, 2, PICTURE),
        (9, 3, PICTURE),
        (10, 3, grey),
        (23, 2, grey),
    ):
        fill = (124, 116, 104) if image is PICTURE else 99
        settings = {"translate_const": 11, "img_mean": fill, "interpolation": resample, "magnitude_max": 21}
        policy = policies.RandAugment([policies.AugmentOp(name, 1, magnitude, settings)], 1)
        batch, expected = both_ways([policy, v1.PILToTensor()], copies(image, 12))
        # There is a variant for each sign.
        errors = np.array([[difference(ours, theirs).max() for theirs in expected] for ours in batch])
        most = 0 if name.startswith(EXACT) else 2 if name.startswith(GREYING) else 1
        assert max(errors.min(axis=0).max(), errors.min(axis=1).max()) <= most, magnitude


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 2)])
def test_tiny_images_are_warped_as_by_pillow(size):
    policy = policies.RandAugment([policies.AugmentOp("Rotate", 1, 9, {"interpolation": 3})], 1)
    batch, expected = both_ways([policy, v1.PILToTensor()], copies(noise((*size, 3)), 12))
    assert all(min(difference(ours, theirs).max() for theirs in expected) <= 1 for ours in batch)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [({"magnitude_std": 2}, None), ({"magnitude_std": np.inf}, None), ({"magnitude_max": 7}, [0.7, 0.2, 0.1])],
)
def test_a_policy_draws_operations_and_magnitudes_as_timm_does(settings, weights):
    # On a dark, flat image, each of these adds exactly its own amount.
    ops = [policies.AugmentOp("SolarizeAdd", p, magnitude, settings) for p, magnitude in ((0.9, 1), (0.5, 4), (0.7, 9))]
    steps = [policies.RandAugment(ops, 2, weights), v1.PILToTensor()]
    batch, expected = both_ways(steps, np.zeros((3000, 2, 2, 3), np.uint8))
    assert_same_distribution(batch[:, :1, 0, 0], expected[:, :1, 0, 0])


@pytest.mark.parametrize("mode", ["const", "rand", "pixel"])
@pytest.mark.parametrize("counts", [{}, {"min_count": 2, "max_count": 4}])
def test_erasing_draws_as_timm_does(mode, counts):
    def figures(images):
        erased = images[:, 0] != 1
        sides = [erased.any(axis=axis) for axis in (1, 2)]
        distinct = [len(np.unique(image)) for image in images]
        places = [figure for side in sides for figure in (side.sum(axis=1), side.argmax(axis=1))]
        return np.stack([erased.sum(axis=(1, 2)), *places, distinct, images.min(axis=(1, 2, 3))], axis=1)

    steps = [v1.ToTensor(), erasing.RandomErasing(0.7, max_aspect=1.5, mode=mode, **counts)]
    assert_same_distribution(*map(figures, both_ways(steps, np.full((1500, 14, 20, 3), 255, np.uint8))))


@pytest.mark.parametrize(
    ("options", "unfused"),
    [({"auto_augment": "3a"}, "AutoAugment"), ({"interpolation": "lanczos"}, "RandomResizedCropAndInterpolation")],
)
def test_a_step_that_no_kernel_takes_is_called(options, unfused):
    batch, names = run(timm_data.create_transform(16, is_training=True, **options))
    assert (batch.shape, names) == ((4, 3, 16, 16), [unfused])


def test_a_mask_follows_the_crop_but_no_policy_pads_it():
    arrays = {"image": IMAGES, "mask": IMAGES[..., 0]}
    options = {"is_training": True, "interpolation": "nearest", "color_jitter": None, "normalize": False}
    batch = one_batch(arrays, {"image": timm_data.create_transform(16, **options)}, {"mask": "mask"}, seed=0)
    assert_same(batch["mask"], batch["image"][:, 0])
    with pytest.raises(ValueError, match="RandAugment of timm takes one image"):
        one_batch(arrays, timm_data.create_transform(16, is_training=True, auto_augment="rand"), {"mask": "mask"})


def test_jpegs_give_what_their_pixels_give_in_any_batch(tmp_path):
    for row, image in enumerate(noise((12, 70, 90, 3))):
        Image.fromarray(image[row:]).save(tmp_path / f"{row:02}.jpg")
    files = bw.open(tmp_path)
    arrays = bw.from_arrays({"image": files[:]["image"]})
    pipeline = timm_data.create_transform(
        24, is_training=True, auto_augment="rand-n4", interpolation="random", re_prob=1
    )
    decoded, plain = (
        np.concatenate(list(bw.Loader(data, size, transforms={"image": pipeline}, output="image", seed=0)))
        for data, size in ((files, 12), (arrays, 5))
    )
    assert_same(decoded, plain)
