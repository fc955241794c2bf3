"""Train a small 3-D segmenter on patches of NIfTI scans that are centred on their lesions. Needs torch and nibabel."""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch import nn

import batchwell as bw
from batchwell import transforms as T

PAIR = ("image", "label")
PATCH = (range(16),) * 3


def write_scans(root: Path) -> None:
    """Write noisy scans of several sizes, each with a bright lesion and a dark one. Some are thinner than a patch."""
    rng = np.random.default_rng(0)
    for case in range(16):
        shape = (*rng.integers(32, 48, 2), rng.integers(12, 30))
        voxels, label = np.moveaxis(np.indices(shape), 0, -1), np.zeros(shape, np.uint8)
        for lesion in (1, 2):
            label[np.linalg.norm(voxels - rng.uniform(5, np.subtract(shape, 5)), axis=-1) < 5] = lesion
        image = rng.normal(np.array([50, 140, -40])[label], 20).astype(np.int16)
        affine = np.diag([1.5, 1.5, 2.0, 1.0])
        nibabel.Nifti1Image(image, affine).to_filename(root / f"ct_{case}.nii.gz")
        # The masks are stored mirrored, as another program may have saved them. Their headers say so.
        mirrored = nibabel.Nifti1Image(label, affine).as_reoriented([[0, -1], [1, 1], [2, 1]])
        mirrored.to_filename(root / f"label_{case}.nii.gz")


def train_and_score(cases: bw.Dataset) -> float:
    train_cases, val_cases = cases.holdout(0.25)
    patches = train_cases.windows(dict.fromkeys(PAIR, PATCH), pad="fit", fill={"image": 50, "label": 0})
    # The mask takes the flips and the channel axis, and passes over the steps that change values.
    prepare = [T.ToFloat(max=1), T.Clip(-100, 200, to=(-1, 1)), T.ChannelsFirst()]
    sampler = bw.samplers.Foreground("label", 120, share=2 / 3)
    augment = {PAIR: [T.RandomFlip("dhw"), *prepare]}
    train = bw.Loader(patches, 4, sampler=sampler, transforms=augment, output=PAIR, to="torch")
    grid = val_cases.windows(dict.fromkeys(PAIR, PATCH), stride=16, cover=True, pad="fit")
    val = bw.Loader(grid, 16, transforms={PAIR: prepare}, output=(*PAIR, "label_valid"), to="torch")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 3, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(4):
        for images, labels in train:
            loss = nn.functional.cross_entropy(model(images), labels[:, 0].long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    # The score leaves out the background, most of which any model finds, and the padding.
    right = counted = 0
    for images, labels, is_real in val:
        predicted, labels = model(images).argmax(1), labels[:, 0]
        counts = ((labels > 0) | (predicted > 0)) & is_real
        right, counted = right + (predicted == labels)[counts].sum().item(), counted + counts.sum().item()
    return right / counted


def main() -> None:
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as folder:
        write_scans(Path(folder))
        with bw.open({"image": "ct_{id}.nii.gz", "label": "label_{id}.nii.gz"}, root=folder) as cases:
            print(f"accuracy: {train_and_score(cases):.2f}")


if __name__ == "__main__":
    main()
