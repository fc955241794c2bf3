"""Train a scikit-learn model on a Fuel file whose images differ in size. Needs no extra."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import batchwell as bw
from batchwell import transforms as T


def write_fuel_file(path: Path) -> None:
    """As Fuel's converters write: `features` with channels first, `targets` of shape (1,), and a split table."""
    digits = load_digits()
    sizes = np.random.default_rng(0).integers(12, 33, (len(digits.images), 2)).tolist()
    images = [
        np.asarray(Image.fromarray((image * 15).astype(np.uint8)).resize(size))[None]
        for image, size in zip(digits.images, sizes, strict=True)
    ]
    data = bw.from_arrays({"features": images, "targets": digits.target[:, None]}, axes={"features": "chw"})
    train, test = data.holdout(0.2, stratify=digits.target)
    bw.write(path, {"train": train, "test": test})


def train_and_score(data: bw.Dataset) -> float:
    train, test = data.split("train"), data.split("test")
    print("shapes as stored:", [image.shape for image in train[:3]["features"]])

    def loader(rows: bw.Dataset, resize: T.Resize | T.RandomResizedCrop, shuffle: bool) -> bw.Loader:
        # Once resized, a batch is one array rather than a list.
        transforms = {"features": [resize, T.ToFloat(), T.Reshape(-1)], "targets": [T.Reshape(())]}
        return bw.Loader(rows, 64, shuffle=shuffle, transforms=transforms, output=("features", "targets"))

    model = MLPClassifier(hidden_layer_sizes=(64,), learning_rate_init=0.005, random_state=0)
    train_loader = loader(train, T.RandomResizedCrop(12, scale=(0.85, 1), ratio=(1 / 3, 3)), shuffle=True)
    for epoch in range(15):
        for images, labels in train_loader:
            model.partial_fit(images, labels, classes=range(10))
        print(f"epoch {epoch}: last loss {model.loss_:.3f}")

    test_loader = loader(test, T.Resize((12, 12)), shuffle=False)
    return sum((model.predict(images) == labels).sum() for images, labels in test_loader) / len(test)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.hdf5")
        write_fuel_file(path)
        with bw.open(path) as data:
            print(f"accuracy: {train_and_score(data):.2f}")


if __name__ == "__main__":
    main()
