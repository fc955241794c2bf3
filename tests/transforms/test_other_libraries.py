"""The pipelines of timm, albumentations and transformers give what they give sample by sample, as under DataLoader."""

import random

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import assert_same_distribution, copies, noise

torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")
IMAGES = noise((4, 37, 50, 3))
# Two grey levels, after ImageNet's normalisation.
TOLERANCE = 2 / 255 / 0.224 + 1e-4


def run(transforms, images=IMAGES, **options):
    """Return the one batch of images, and the steps that were not fused."""
    loader = bw.Loader(bw.from_arrays({"image": images}), len(images), transforms=transforms, to="torch", **options)
    (batch,) = loader
    return batch["image"], loader.stats()["unfused"]


def sample_by_sample(pipeline, images=IMAGES):
    return torch.utils.data.default_collate([pipeline(Image.fromarray(image)) for image in images])


@pytest.mark.parametrize(
    ("options", "unfused"),
    [
        ({}, ["MaybeToTensor"]),
        ({"interpolation": "bicubic", "crop_mode": "squash"}, ["MaybeToTensor"]),
        ({"crop_mode": "border"}, ["ResizeKeepRatio", "CenterCropOrPad", "MaybeToTensor"]),
        ({"normalize": False}, ["MaybePILToTensor"]),
        ({"use_prefetcher": True}, ["MaybePILToTensor"]),
    ],
)
def test_timms_validation_pipeline(options, unfused):
    pipeline = pytest.importorskip("timm.data").create_transform(24, **options)
    expected = sample_by_sample(pipeline)
    tolerance = TOLERANCE if expected.is_floating_point() else 2
    images, names = run(pipeline)
    assert names == unfused
    torch.testing.assert_close(images, expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(run({"image": T.PerSample(pipeline, "pil")})[0], expected, rtol=0, atol=0)


def test_timms_validation_pipeline_under_per_sample():
    pipeline = pytest.importorskip("timm.data").create_transform(24)
    torch.testing.assert_close(run({"image": T.PerSample(pipeline)})[0], sample_by_sample(pipeline), rtol=0, atol=0)


@pytest.mark.parametrize("policy", [None, "rand-m9-mstd0.5-inc1", "original"])
def test_timms_training_pipeline_draws_as_it_does_alone(policy):
    create_transform = pytest.importorskip("timm.data").create_transform
    pipeline = create_transform(16, is_training=True, auto_augment=policy, re_prob=0.5, re_mode="pixel")
    images = copies(np.asarray(Image.fromarray(noise((3, 4, 3))).resize((50, 37))), 600)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    expected = sample_by_sample(pipeline, images)
    batch, unfused = run(pipeline, images, seed=0, num_workers=0)
    assert (batch.shape, batch.dtype) == (expected.shape, expected.dtype)
    assert {"RandomHorizontalFlip", "ColorJitter", "Normalize"}.isdisjoint(unfused)
    assert_same_distribution(
        *(torch.cat([x.mean((2, 3)), x.std((2, 3)), x[:, :, 6, 2]], 1).numpy() for x in (batch, expected))
    )


def test_an_albumentations_compose_moves_images_and_masks():
    A = pytest.importorskip("albumentations")

    def pipeline():
        steps = [A.RandomCrop(20, 24), A.HorizontalFlip(), A.RandomBrightnessContrast(), A.Normalize(), A.ToTensorV2()]
        return A.Compose(steps, seed=3)

    masks, pasted, alone = IMAGES[..., 0] // 64, pipeline(), pipeline()
    data = bw.from_arrays({"image": IMAGES, "mask": masks}, kinds={"mask": "mask"})
    (batch,) = bw.Loader(data, 4, transforms=T.PerSample(lambda sample: pasted(**sample)))
    samples = [alone(image=image, mask=mask) for image, mask in zip(IMAGES, masks, strict=True)]
    assert_same(batch, {name: np.stack([sample[name] for sample in samples]) for name in ("image", "mask")})


@pytest.mark.parametrize("name", ["ViTImageProcessor", "CLIPImageProcessor"])
def test_an_image_processor_of_transformers(name):
    processor = getattr(pytest.importorskip("transformers"), name)()

    def pixel_values(image):
        return processor(image, return_tensors="pt")["pixel_values"][0]

    torch.testing.assert_close(run({"image": T.PerSample(pixel_values)})[0], sample_by_sample(pixel_values))
    torch.testing.assert_close(run({"image": T.PerSample(processor)})[0], dict(sample_by_sample(processor)))
