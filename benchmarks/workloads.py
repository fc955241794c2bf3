"""Writes the benchmark data.

Pixels are random crops of the photographs that scikit-image ships, so they compress and decode as photographs do.
"""

import io
import json
import shutil
from functools import cache
from importlib.resources import files

import h5py
import numpy as np
from PIL import Image

from benchmarks import remote_workloads, shard_workloads, vision_workloads, window_workloads, zarr_workload
from benchmarks.document_workloads import documents
from benchmarks.shard_workloads import parquet_table

PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "ihc.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "motorcycle_right.png",
    "hubble_deep_field.jpg",
)
TAGS = ("clear", "primary", "agriculture", "road", "water", "haze", "habitation", "cloudy")


@cache
def photos():
    return [Image.open(files("skimage") / "data" / name).convert("RGB") for name in PHOTOS]


def picture(rng, width, height):
    photo = photos()[rng.integers(len(PHOTOS))]
    zoom = min(photo.width / width, photo.height / height) * rng.uniform(0.6, 0.999)
    left = rng.uniform(0, photo.width - width * zoom)
    top = rng.uniform(0, photo.height - height * zoom)
    box = (left, top, left + width * zoom, top + height * zoom)
    return photo.resize((width, height), Image.BILINEAR, box=box, reducing_gap=2.0)


def pictures(rng, count, side, distinct=4000):
    pool = np.stack([np.asarray(picture(rng, side, side)) for _ in range(min(count, distinct))])
    return pool[rng.integers(len(pool), size=count)]


def encode(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def fuel(out, rng, count=50_000):
    with h5py.File(out / "data.h5", "w") as file:
        file["features"] = pictures(rng, count, 32).transpose(0, 3, 1, 2)
        file["targets"] = rng.integers(10, size=(count, 1), dtype="u1")
        for name, labels in (("features", "batch channel height width"), ("targets", "batch index")):
            for dim, label in zip(file[name].dims, labels.split(), strict=True):
                dim.label = label
        row = np.dtype(
            [
                ("split", "S5"),
                ("source", "S8"),
                ("start", "i8"),
                ("stop", "i8"),
                ("indices", h5py.ref_dtype),
                ("available", "?"),
                ("comment", "S1"),
            ]
        )
        file.attrs["split"] = np.array(
            [("train", name, 0, count, h5py.Reference(), True, ".") for name in ("features", "targets")], row
        )


def records(out, rng):
    with h5py.File(out / "data.h5", "w") as file:
        for index, image in enumerate(pictures(rng, 20_000, 64)):
            group = file.create_group(str(index))
            group["data"] = image
            group["target"] = rng.integers(1000)


def flow_rows(rng):
    count = 20_000
    delays = np.round(rng.exponential(8, (count, 4, 300)), 2)
    sizes = rng.choice([0.052, 0.595, 1.138, 1.5], (count, 4, 300))
    return np.concatenate([delays, sizes], axis=1).astype("f4"), rng.integers(2, size=count).astype("f4")


def flows(out, rng, chunks):
    x, y = flow_rows(rng)
    with h5py.File(out / "data.h5", "w") as file:
        file.create_dataset("data/x", data=x, chunks=chunks, compression="gzip")
        file["data/y"] = y


def gzip_rows(out, rng):
    flows(out, rng, chunks=(1, 8, 300))


def gzip_auto(out, rng):
    flows(out, rng, chunks=True)


def s3_hdf5(out, rng):
    remote_workloads.write_links(out, [build(out.parent, "gzip_rows") / "data.h5"], "part-{:02}.h5")


def s3_tar(out, rng):
    remote_workloads.write_links(out, build(out.parent, "tar").glob("*.tar"), "train-{:06}.tar")


def zarr(out, rng):
    zarr_workload.write(out, *flow_rows(rng))


def episodes(out, rng):
    window_workloads.write_episodes(out, rng, pictures(rng, 500, 84))


def tokens(out, rng):
    window_workloads.write_tokens(out, rng)


def planet(out, rng):
    (out / "train-jpg").mkdir()
    lines = ["image_name,tags"]
    for index in range(5_000):
        (out / f"train-jpg/train_{index}.jpg").write_bytes(encode(picture(rng, 256, 256), "JPEG", quality=85))
        lines.append(f"train_{index}," + " ".join(rng.choice(TAGS, rng.integers(1, 4), replace=False)))
    (out / "train.csv").write_text("\n".join(lines) + "\n")


def imagenet(out, rng):
    for index in range(2_560):
        folder = out / f"n{index % 10:02}"
        folder.mkdir(exist_ok=True)
        size = [(500, 375), (500, 333), (375, 500)][rng.integers(3)]
        (folder / f"{index}.JPEG").write_bytes(encode(picture(rng, *size), "JPEG", quality=95))


def objects(out, rng):
    vision_workloads.write_objects(out, rng, build(out.parent, "imagenet"))


def varint(value):
    low, high = value & 0x7F, value >> 7
    return bytes([low | 0x80]) + varint(high) if high else bytes([low])


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def example(image, label):
    """Serialise a tf.train.Example with a bytes `image` and an int64 `label`."""
    features = {b"image": field(1, field(1, image)), b"label": field(3, field(1, varint(label)))}
    return field(1, b"".join(field(1, field(1, key) + field(2, value)) for key, value in features.items()))


def tfds(out, rng):
    from array_record.python.array_record_module import ArrayRecordWriter

    folder = out / "imagenet_resized/64x64/0.1.0"
    folder.mkdir(parents=True)
    splits = []
    for split, shards, length in (("train", 4, 5_000), ("validation", 1, 1_000)):
        for shard in range(shards):
            name = f"imagenet_resized-{split}.array_record-{shard:05}-of-{shards:05}"
            writer = ArrayRecordWriter(str(folder / name), "group_size:1")
            for image in pictures(rng, length, 64, distinct=1000):
                writer.write(example(encode(Image.fromarray(image), "PNG"), int(rng.integers(1000))))
            writer.close()
        splits.append(
            {
                "name": split,
                "shardLengths": [str(length)] * shards,
                "numBytes": "1",
                "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
            }
        )
    info = {
        "name": "imagenet_resized",
        "configName": "64x64",
        "version": "0.1.0",
        "fileFormat": "array_record",
        "splits": splits,
    }
    core = "tensorflow_datasets.core.features."
    features = {
        "pythonClassName": core + "features_dict.FeaturesDict",
        "featuresDict": {
            "features": {
                "image": {
                    "pythonClassName": core + "image_feature.Image",
                    "image": {"dtype": "uint8", "shape": {"dimensions": ["64", "64", "3"]}},
                },
                "label": {
                    "pythonClassName": core + "class_label_feature.ClassLabel",
                    "classLabel": {"numClasses": "1000"},
                },
            }
        },
    }
    (folder / "dataset_info.json").write_text(json.dumps(info, indent=2))
    (folder / "features.json").write_text(json.dumps(features, indent=2))


def fuel_large(out, rng):
    fuel(out, rng, 500_000)


def parquet_images(out, rng):
    shard_workloads.write_parquet_images(out, build(out.parent, "imagenet"), compression="snappy", row_group_size=100)


def parquet_whole(out, rng):
    shard_workloads.write_parquet_images(out, build(out.parent, "imagenet"), compression="none", use_dictionary=False)


def tar(out, rng):
    shard_workloads.write_tars(out, build(out.parent, "imagenet"))


def zip_images(out, rng):
    shutil.make_archive(out / "images", "zip", build(out.parent, "imagenet"))


def deepcorr(out, rng):
    with h5py.File(out / "data.h5", "w") as file:
        file["data/x"] = rng.exponential(8, (5_000, 8, 300))
        file["data/y"] = rng.integers(2, size=5_000).astype("f8")
        file["indices/train"], file["indices/test"] = np.split(rng.permutation(5_000), [1_000])


def small_rows(out, rng):
    """The same rows of 256 bytes in one file and in 300, in each of three kinds of storage."""
    rows = rng.random((30_000, 64), np.float32)
    for name, part in {"all": rows, **{f"part{n}": part for n, part in enumerate(np.split(rows, 300))}}.items():
        np.save(out / f"{name}.npy", part)
        for suffix, options in (("h5", {}), ("gzip.hdf5", {"chunks": (1, 64), "compression": "gzip"})):
            with h5py.File(out / f"{name}.{suffix}", "w") as file:
                file.create_dataset("data", data=part, **options)


WRITERS = {
    writer.__name__: writer
    for writer in (
        fuel,
        fuel_large,
        records,
        gzip_rows,
        s3_hdf5,
        s3_tar,
        gzip_auto,
        planet,
        imagenet,
        objects,
        tfds,
        deepcorr,
        small_rows,
        zarr,
        episodes,
        tokens,
        documents,
        parquet_images,
        parquet_whole,
        parquet_table,
        tar,
        zip_images,
    )
}


def build(data, name):
    """The workload's folder under `data`, written unless it is there."""
    done, partial = data / name, data / f"{name}.partial"
    if not done.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        WRITERS[name](partial, np.random.default_rng(0))
        partial.rename(done)
    return done
