"""The pipelines of albumentations and transformers give what they give sample by sample, as under DataLoader."""

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import noise

torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")
IMAGES = noise((4, 37, 50, 3))


def run(transforms, images=IMAGES, **options):
    """Return the one batch of images, and the steps that were not fused."""
    loader = bw.Loader(
        bw.from_arrays({"image": images}), len(images), transforms=transforms, to="torch", seed=0, **options
    )
    (batch,) = loader
    return batch["image"], loader.stats()["unfused"]


def sample_by_sample(pipeline, images=IMAGES):
    return torch.utils.data.default_collate([pipeline(Image.fromarray(image)) for image in images])


def test_an_albumentations_compose_moves_images_and_masks():
    A = pytest.importorskip("albumentations")

    def pipeline():
        steps = [A.RandomCrop(20, 24), A.HorizontalFlip(), A.RandomBrightnessContrast(), A.Normalize(), A.ToTensorV2()]
        return A.Compose(steps, seed=3)

    masks, pasted, alone = IMAGES[..., 0] // 64, pipeline(), pipeline()
    data = bw.from_arrays({"image": IMAGES, "mask": masks}, kinds={"mask": "mask"})
    (batch,) = bw.Loader(data, 4, transforms=T.PerSample(lambda sample: pasted(**sample)), seed=0)
    samples = [alone(image=image, mask=mask) for image, mask in zip(IMAGES, masks, strict=True)]
    assert_same(batch, {name: np.stack([sample[name] for sample in samples]) for name in ("image", "mask")})


@pytest.mark.parametrize("name", ["ViTImageProcessor", "CLIPImageProcessor"])
def test_an_image_processor_of_transformers(name):
    processor = getattr(pytest.importorskip("transformers"), name)()

    def pixel_values(image):
        return processor(image, return_tensors="pt")["pixel_values"][0]

    torch.testing.assert_close(run({"image": T.PerSample(pixel_values)})[0], sample_by_sample(pixel_values))
    torch.testing.assert_close(run({"image": T.PerSample(processor)})[0], dict(sample_by_sample(processor)))
