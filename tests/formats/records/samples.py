"""The values in tests/data/writers, and the script with which each project's own writer stored them.

To write them again, install tensorflow-cpu, array-record, mosaicml-streaming and megatron-core, and run this file with
the names of some folders: tfrecord, array_record, mds or megatron. They were written with tensorflow-cpu 2.22.1,
array-record 0.10.0, mosaicml-streaming 0.13.0 and megatron-core 0.16.1.
"""

import decimal
import io
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parents[2] / "data" / "writers"
COUNT = 6
COMPRESSIONS = ["br", "bz2", "gz", "snappy", "zstd:7"]
# Each document is a list of sentences.
DOCUMENTS = [[[5, 6, 7]], [[50256]], [[1, 2], [3], [4, 65000]], [], [[9] * 20], [[8, 8], [7]]]


def pixels(row, channels=3):
    shape = (4 + row % 2, 5, channels) if channels > 1 else (4 + row % 2, 5)
    return (np.arange(np.prod(shape)).reshape(shape) * 3 + row).astype(np.uint8)


def image_file(array, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind)
    return file.getvalue()


def example(row):
    return {
        "image/encoded": [image_file(pixels(row))],
        "label": [row - 2],
        "name": [f"naïve {row}".encode()],
        "point": [row / 2, 1.5, -1.0],
        "raw": [bytes([255, row, 0])],
        "tokens": list(range(1000, 1000 + row)),
        "words": [b"a", b"bc"][: row % 3],
    }


def mds_sample(row):
    """Each column's encoding and value."""
    photo, grey = Image.fromarray(pixels(row)), Image.fromarray(pixels(row, 1))
    return {
        "any_array": ("ndarray", np.full((row + 1, 2), row, np.int16)),
        "blob": ("bytes", bytes([255] * row)),
        "decimal": ("str_decimal", decimal.Decimal(f"{row}.10")),
        "depth": ("pil", Image.fromarray(pixels(row, 1).astype(np.uint16) * 200)),
        "fixed": ("ndarray:float32:2,3", np.full((2, 3), row / 4, np.float32)),
        "frames": ("list[png]", [photo, grey][: row % 3]),
        "half": ("float16", row / 8),
        "jpeg": ("jpeg", photo),
        "jpeg_array": ("jpeg_array", [image_file(pixels(row), "JPEG")]),
        "label": ("int", row - 2),
        "mask": ("pil", grey),
        "meta": ("json", {"row": row, "tags": ["a", None]}),
        "object": ("pkl", {"row": row}),
        "pil": ("pil", grey if row == 3 else photo),
        "pil_list": ("list[pil]", [photo]),
        "png": ("png", photo),
        "ratio": ("str_float", row / 3),
        "small": ("uint8", 250 + row),
        "spelt": ("str_int", -(10**row)),
        "text": ("str", f"naïve {row}"),
        "tokens": ("ndarray:int32", np.arange(1 + 60 * row, dtype=np.int32)),
    }


def write_tfrecord(folder):
    import tensorflow as tf

    def features(values):
        lists = {"point": "float_list", "label": "int64_list", "tokens": "int64_list"}
        return {"feature": {name: {lists.get(name, "bytes_list"): {"value": items}} for name, items in values.items()}}

    def write(name, records, compression=None):
        (folder / name).parent.mkdir(exist_ok=True)
        with tf.io.TFRecordWriter(str(folder / name), compression) as writer:
            for record in records:
                writer.write(record)

    records = [tf.train.Example(features=features(example(row))).SerializeToString() for row in range(COUNT)]
    for name, part in [("train-00000-of-00002", records[:4]), ("train-00001-of-00002", records[4:])]:
        write(f"plain/{name}", part)
        write(f"gzip/{name}.tfrecord.gz", part, "GZIP")
    write("plain/validation-00000-of-00001", records[1:3])
    write("zlib.tfrecord", records, "ZLIB")
    steps = {"feature_list": {"step": {"feature": [{"int64_list": {"value": [1]}}] * 2}}}
    sequence = tf.train.SequenceExample(context=features({"label": [7]}), feature_lists=steps)
    write("sequences.tfrecord", [sequence.SerializeToString()] * 2)


def write_array_record(folder):
    import tensorflow as tf
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(folder / "examples.array_record"), "group_size:4")
    for record in tf.data.TFRecordDataset(str(FOLDER / "tfrecord/zlib.tfrecord"), "ZLIB"):
        writer.write(record.numpy())
    writer.close()


def write_mds(folder):
    from streaming import MDSWriter
    from streaming.base.util import merge_index

    def write(name, rows, columns=None, **options):
        columns = {name: encoding for name, (encoding, _) in mds_sample(0).items() if name in (columns or [name])}
        with MDSWriter(out=str(folder / name), columns=columns, **options) as writer:
            for row in rows:
                writer.write({name: value for name, (_, value) in mds_sample(row).items()})

    write("kinds", range(COUNT), size_limit=10_000)
    for compression in COMPRESSIONS:
        options = {"compression": compression, "hashes": ["sha1", "xxh64"], "size_limit": 3000}
        write(compression.partition(":")[0], range(COUNT), ["label", "text", "tokens"], **options)
    for name, rows in {"train/0": [0, 1], "train/1": [2, 3], "val/0": [4], "val/1": [5]}.items():
        write(f"parts/{name}", rows, ["label", "text"])
    merge_index(str(folder / "parts/train"), keep_local=True)


def write_megatron(folder):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    def write(name, dtype, documents, ends=True, **options):
        builder = IndexedDatasetBuilder(str(folder / f"{name}.bin"), dtype, **options)
        for sentences in documents:
            for sentence in sentences:
                builder.add_item(torch.tensor(sentence))
            if ends:
                builder.end_document()
        builder.finalize(str(folder / f"{name}.idx"))

    whole = [[[token for sentence in document for token in sentence]] for document in DOCUMENTS]
    write("web_text_document", np.uint16, whole)
    write("web_text_sentence", np.int32, DOCUMENTS)
    write("with_modes", np.int32, DOCUMENTS, multimodal=True)
    write("without_ends", np.int64, whole, ends=False)


if __name__ == "__main__":
    for kind in sys.argv[1:]:
        shutil.rmtree(FOLDER / kind, ignore_errors=True)
        (FOLDER / kind).mkdir(parents=True)
        globals()[f"write_{kind}"](FOLDER / kind)
