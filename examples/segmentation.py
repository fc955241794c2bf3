"""Train a small segmentation model on images and masks, with a torchvision pipeline. Needs torch and torchvision."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import tv_tensors
from torchvision.transforms import v2

import batchwell as bw

COLOURS = {1: (220, 160, 60), 2: (70, 170, 220)}
IGNORED = 255


def write_pictures(root: Path) -> None:
    """Write noisy pictures of several sizes, each with a rectangle and a disc, and a mask for each."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 256), ("val", 32)):
        (root / split).mkdir()
        for number in range(count):
            size = rng.integers(40, 64, 2)
            image = Image.fromarray(rng.integers(0, 120, (*size, 3), np.uint8))
            mask = Image.new("L", image.size)
            for label, shape in ((1, ImageDraw.ImageDraw.rectangle), (2, ImageDraw.ImageDraw.ellipse)):
                corner = rng.integers(0, size[::-1] - 22)
                shape(ImageDraw.Draw(image), [*corner, *corner + 22], COLOURS[label])
                shape(ImageDraw.Draw(mask), [*corner, *corner + 22], label)
            image.save(root / split / f"{number}.jpg", quality=90)
            mask.save(root / split / f"{number}_mask.png")


def train_and_score(data: bw.Dataset) -> float:
    types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    prepare = [v2.ToImage(), v2.ToDtype(types, scale=True), v2.Normalize([0.4] * 3, [0.25] * 3)]
    augment = [
        v2.ScaleJitter((48, 48), (0.5, 1.5)),
        # The loss passes over the padding, which belongs to no class.
        v2.RandomCrop(40, pad_if_needed=True, fill={tv_tensors.Mask: IGNORED, "others": 0}),
        v2.RandomHorizontalFlip(),
    ]
    pair = ("image", "mask")
    train_steps, val_steps = v2.Compose([*augment, *prepare]), v2.Compose([v2.Resize((48, 48)), *prepare])
    train = bw.Loader(data.split("train"), 16, shuffle=True, transforms={pair: train_steps}, output=pair, to="torch")
    val = bw.Loader(data.split("val"), 32, transforms={pair: val_steps}, output=pair, to="torch")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 3, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(3):
        for images, masks in train:
            loss = nn.functional.cross_entropy(model(images), masks, ignore_index=IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    # The score leaves out the background, most of which any model finds.
    ((images, masks),) = val
    predicted = model(images).argmax(1)
    return (predicted == masks)[(masks > 0) | (predicted > 0)].float().mean().item()


def main() -> None:
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(Path(folder))
        patterns = {"image": "{split}/{id}.jpg", "mask": "{split}/{id}_mask.png"}
        with bw.open(patterns, root=folder, kinds={"mask": "mask"}) as data:
            print(f"accuracy: {train_and_score(data):.2f}")


if __name__ == "__main__":
    main()
