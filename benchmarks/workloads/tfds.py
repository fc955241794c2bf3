"""PNGs of 64 by 64 in TFDS's ArrayRecord files, which are cropped, flipped, augmented and normalised."""

import functools
import io
import json

import numpy as np
from PIL import Image

import batchwell as bw
from benchmarks import floors, peers
from benchmarks.ours import CACHE, FILES, Task, decoding_row
from benchmarks.rows import Target, generated
from benchmarks.timing import BATCH, MEAN, STD, WORKERS
from benchmarks.workloads import encode, pictures

SHARDS, SHARD_LENGTH = 4, 5_000


def _varint(value):
    low, high = value & 0x7F, value >> 7
    return bytes([low | 0x80]) + _varint(high) if high else bytes([low])


def _field(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _example(image, label):
    """Serialise a tf.train.Example with a bytes `image` and an int64 `label`."""
    features = {b"image": _field(1, _field(1, image)), b"label": _field(3, _field(1, _varint(label)))}
    return _field(1, b"".join(_field(1, _field(1, key) + _field(2, value)) for key, value in features.items()))


def _feature(python_class, **settings):
    return {"pythonClassName": f"tensorflow_datasets.core.features.{python_class}", **settings}


@generated("tfds")
def data(out, rng):
    from array_record.python.array_record_module import ArrayRecordWriter

    folder = out / "imagenet_resized/64x64/0.1.0"
    folder.mkdir(parents=True)
    splits, template = [], "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
    for split, shards, length in (("train", SHARDS, SHARD_LENGTH), ("validation", 1, 1_000)):
        for shard in range(shards):
            name = f"imagenet_resized-{split}.array_record-{shard:05}-of-{shards:05}"
            writer = ArrayRecordWriter(str(folder / name), "group_size:1")
            for image in pictures(rng, length, 64, distinct=1000):
                writer.write(_example(encode(Image.fromarray(image), "PNG"), int(rng.integers(1000))))
            writer.close()
        lengths = [str(length)] * shards
        splits.append({"name": split, "shardLengths": lengths, "numBytes": "1", "filepathTemplate": template})
    info = {"name": "imagenet_resized", "configName": "64x64", "version": "0.1.0", "fileFormat": "array_record"}
    image = _feature("image_feature.Image", image={"dtype": "uint8", "shape": {"dimensions": ["64", "64", "3"]}})
    label = _feature("class_label_feature.ClassLabel", classLabel={"numClasses": "1000"})
    features = _feature("features_dict.FeaturesDict", featuresDict={"features": {"image": image, "label": label}})
    (folder / "dataset_info.json").write_text(json.dumps(info | {"splits": splits}, indent=2))
    (folder / "features.json").write_text(json.dumps(features, indent=2))


def paths(root):
    return sorted(map(str, root.rglob("*-train.array_record*")))


def task(root):
    T = bw.transforms
    steps = [T.RandomCrop(64, padding=4, padding_mode="reflect"), T.RandomHorizontalFlip()]
    steps += [T.TrivialAugmentWide(interpolation="bilinear"), T.ToFloat(), T.Normalize(MEAN, STD), T.ChannelsFirst()]
    dataset = bw.open(root / "imagenet_resized", split="train")
    return Task(dataset, transforms={"image": steps}, output=("image", "label"))


def record_pipeline():
    """Return a function from a record to its augmented image. It skips TFDS's own parsing, which favours the peers."""
    import torch
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    steps = [v2.ToImage(), v2.RandomCrop(64, padding=4, padding_mode="reflect"), v2.RandomHorizontalFlip()]
    steps += [v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR), v2.ToDtype(torch.float, scale=True)]
    augment = v2.Compose([*steps, v2.Normalize(MEAN, STD), v2.ToPureTensor()])
    return lambda record: augment(np.array(Image.open(io.BytesIO(record[record.index(b"\x89PNG") :]))))


def torch_peer(root):
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    # A reader that is opened before the fork crashes the workers.
    source, pipeline = functools.cache(lambda: ArrayRecordDataSource(paths(root))), record_pipeline()
    return peers.per_sample(SHARDS * SHARD_LENGTH, lambda row: (pipeline(source()[row]), 0))


def grain_peer(root):
    import grain
    from absl import flags

    flags.FLAGS(["peers"])
    source, pipeline = grain.sources.ArrayRecordDataSource(paths(root)), record_pipeline()
    samples = grain.MapDataset.source(source).shuffle(0).repeat().map(lambda record: pipeline(record).numpy())
    dataset = samples.to_iter_dataset(grain.ReadOptions(0, 0)).batch(BATCH)
    batches = iter(dataset.mp_prefetch(grain.MultiprocessingOptions(WORKERS)))
    return lambda: map(len, batches)


def floor(root):
    """Inflate each image's stream, without the checksums of its chunks and without undoing its row filters."""
    from array_record.python.array_record_module import ArrayRecordReader

    reader, streams = ArrayRecordReader(paths(root)[0]), []
    for record in reader.read_all():
        start = record.index(b"IDAT") + 4
        streams.append(record[start : start + int.from_bytes(record[start - 8 : start - 4])])
    reader.close()
    return floors.inflating(streams, 64 * (64 * 3 + 1), 1)


OTHERS = {
    "torch": peers.peer(torch_peer, "torchvision"),
    "Grain": peers.peer(grain_peer, "grain"),
    "floor": floors.floor(floor),
}
ROWS = {"tfds": decoding_row(data, task, OTHERS, Target(FILES, 14, "torch"), Target(CACHE, 25))}
