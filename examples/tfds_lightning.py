"""Train with Lightning on a TFDS folder, from a recipe. Needs the `lightning` extra, and no TensorFlow."""

import io
import json
import struct
import tempfile
from pathlib import Path

import lightning
import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from batchwell.lightning import DataModule

RECIPE = """
data: {source: digits}
holdout: {fraction: 0.1, stratify: label}
train:
  split: train
  batch_size: 64
  shuffle: true
  transforms:
    image: [{RandomCrop: {size: 16, padding: 1, padding_mode: reflect}}, ToFloat, ChannelsFirst]
val: &evaluation
  batch_size: 256
  transforms: {image: [ToFloat, ChannelsFirst]}
test: {<<: *evaluation, split: test}
"""


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 4, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 7 * 7, 10))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def training_step(self, batch: dict, index: int) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch["image"]), batch["label"])

    def validation_step(self, batch: dict, index: int) -> None:
        right = self.layers(batch["image"]).argmax(1) == batch["label"]
        self.log("accuracy", right.float().mean(), batch_size=len(right))

    test_step = validation_step


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as folder:
        write_digits(Path(folder, "digits", "1.0.0"))
        Path(folder, "recipe.yaml").write_text(RECIPE)

        model, data = Classifier(), DataModule(Path(folder, "recipe.yaml"))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=10, accelerator="cpu", enable_model_summary=False, **quiet)
        trainer.fit(model, data)
        (scores,) = trainer.test(model, data, verbose=False)
        print(f"accuracy: {scores['accuracy']:.2f}")


# The rest stands in for `tfds build`, which needs TensorFlow.


def part(number: int, content: bytes) -> bytes:
    """One field of a protocol buffer, of under 16 KiB."""
    high, low = divmod(len(content), 128)
    return bytes([number << 3 | 2, *([low | 128, high] if high else [low])]) + content


def with_checksum(data: bytes) -> bytes:
    """Append TFRecord's masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(digit: np.ndarray, label: int) -> bytes:
    Image.fromarray((digit * 15).astype(np.uint8)).resize((16, 16), 0).convert("RGB").save(png := io.BytesIO(), "PNG")
    features = {b"image": part(1, part(1, png.getvalue())), b"label": part(3, part(1, bytes([label])))}
    example = part(1, b"".join(part(1, part(1, name) + part(2, value)) for name, value in features.items()))
    return with_checksum(struct.pack("<Q", len(example))) + with_checksum(example)


def write_digits(folder: Path) -> None:
    folder.mkdir(parents=True)
    digits = load_digits()
    records = list(map(record, digits.images, digits.target))
    splits = {"train": [one for row, one in enumerate(records) if row % 5], "test": records[::5]}
    for name, chosen in splits.items():
        (folder / f"digits-{name}.tfrecord-00000-of-00001").write_bytes(b"".join(chosen))
    listed = [{"name": name, "shardLengths": [str(len(chosen))]} for name, chosen in splits.items()]
    (folder / "dataset_info.json").write_text(
        json.dumps({"name": "digits", "fileFormat": "tfrecord", "splits": listed})
    )

    def feature(name: str, **content: dict) -> dict:
        return {"pythonClassName": f"tensorflow_datasets.core.features.{name}", **content}

    image = feature("image_feature.Image", image={"dtype": "uint8", "shape": {"dimensions": ["16", "16", "3"]}})
    label = feature("class_label_feature.ClassLabel", classLabel={"numClasses": "10"})
    features = feature("features_dict.FeaturesDict", featuresDict={"features": {"image": image, "label": label}})
    (folder / "features.json").write_text(json.dumps(features))


if __name__ == "__main__":
    main()
