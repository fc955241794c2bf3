"""Damaged annotations either raise DataError, or open with boxes that lie in their images and have a label each."""

import random
import shutil

import pytest

import batchwell as bw
from tests.fuzz.test_tables import ROUNDS, SEED, mutated
from tests.support import DATA

FILES = {
    "annotations/instances_train.json": ("annotations/instances_train.json", {"format": "coco"}),
    "labels/train/2.txt": ("data.yaml", {"split": "train"}),
    "data.yaml": ("data.yaml", {"format": "yolo"}),
    "voc/Annotations/2.xml": ("voc", {"split": "train"}),
}


@pytest.mark.parametrize("name", FILES)
def test_damaged_annotations(name, tmp_path):
    folder, rng, (source, options) = (
        shutil.copytree(DATA / "detection", tmp_path / "a"),
        random.Random(SEED),
        FILES[name],
    )
    refused = 0
    for _ in range(ROUNDS):
        (folder / name).write_bytes(mutated((DATA / "detection" / name).read_bytes(), rng))
        try:
            data = bw.open(folder / source, **options)
            batch = (data.split(data.splits[0]) if data.splits and "split" not in options else data)[:]
        except bw.DataError:
            refused += 1
            continue
        for image, boxes, labels in zip(batch["image"], batch.get("boxes", ()), batch.get("labels", ()), strict=False):
            assert len(boxes) == len(labels)
            assert ((boxes[:, :2] >= 0) & (boxes[:, :2] <= boxes[:, 2:]) & (boxes[:, 2:] <= image.shape[1::-1])).all()
    assert 0 < refused < ROUNDS
