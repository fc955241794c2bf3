"""Train on a CSV of names and tags beside a folder of images, with rare tags drawn as often as common ones."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

import batchwell as bw
from batchwell import transforms as T

EPOCHS = 15


def make_data(folder):
    """Write scikit-learn's digits as images/0000.png and so on, and their tags as train.csv."""
    tags = {"even": {0, 2, 4, 6, 8}, "large": {5, 6, 7, 8, 9}, "prime": {2, 3, 5, 7}, "zero": {0}}
    digits = load_digits()
    (folder / "images").mkdir()
    with (folder / "train.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image_name", "tags"])
        for row, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
            Image.fromarray((pixels * 15).astype(np.uint8)).save(folder / "images" / f"{row:04}.png")
            table.writerow([f"{row:04}", " ".join(tag for tag, members in tags.items() if digit in members)])


def main(folder):
    make_data(folder)
    data = bw.open(folder / "train.csv", root=folder / "images", multilabel="tags", mode="L")
    classes = data.fields["tags"].classes
    train, held = data.holdout(0.2)
    # Image files may differ in size, so a batch is one array only after a resize or a crop.
    common = {"transforms": {"image": [T.Resize((8, 8)), T.ToFloat()]}, "to": "torch"}

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, len(classes))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = bw.Loader(train, 64, sampler=bw.samplers.Balanced("tags"), output=("image", "tags"), **common)
    for _ in range(EPOCHS):
        for images, tags in loader:
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(images), tags).backward()
            optimizer.step()

    def names(vector):
        return [name for name, present in zip(classes, vector, strict=True) if present]

    results = []
    with torch.no_grad():
        for batch in bw.Loader(held, 256, **common):
            predictions = model(batch["image"]) > 0
            results += zip(batch["image_name"], map(names, predictions), map(names, batch["tags"]), strict=True)
    for name, predicted, true in results[:5]:
        print(f"{name}: predicted {predicted}, true {true}")
    # A row counts only if all its tags are right.
    print(f"accuracy: {np.mean([predicted == true for _, predicted, true in results]):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
