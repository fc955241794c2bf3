"""What the peers of several workloads share. A peer is a function from the data's folder to an epoch.

Each imports its library when it is called, since the library may be absent, and would add to others' memory.
"""

import functools
import os
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from benchmarks.rows import Contender
from benchmarks.timing import BATCH, WORKERS, steady

# These peers would otherwise call their makers' servers.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")


def peer(make_epoch, needs=None):
    return Contender(lambda root: steady(make_epoch(root)), needs, is_peer=True)


def converted_copy(root, library):
    """Return the folder for a library's own copy of the data."""
    return Path(os.environ.get("BENCHMARK_COPIES", root.parent), f"{root.name}.{library}")


def sorted_batches(rng, length):
    """Return an epoch's shuffled batches of rows, each one sorted."""
    return map(np.sort, np.array_split(rng.permutation(length), length // BATCH))


def data_loader(dataset, batch_size=BATCH, counted=0, workers=WORKERS, **options):
    """DataLoader, with persistent workers. A batch's size is the length of its item `counted`."""
    import torch

    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, num_workers=workers, persistent_workers=workers > 0, **options
    )
    return lambda: (len(batch[counted]) for batch in loader)


def per_sample(length, sample, batch_size=BATCH):
    """A shuffled DataLoader over a Dataset whose items are `sample(row)`."""

    class Samples:
        def __len__(self):
            return length

        def __getitem__(self, row):
            return sample(row)

    return data_loader(Samples(), batch_size, shuffle=True)


def per_image(paths, pipeline):
    return per_sample(len(paths), lambda row: (pipeline(Image.open(paths[row]).convert("RGB")), 0))


def hdf5_objects(root):
    """Return a function that gives an array or a group by name. Each worker opens it at its first use."""
    return functools.cache(lambda name: h5py.File(root / "data.h5")[name])


def sorted_h5py(root, samples="data/x", labels="data/y"):
    """The usual advice for h5py: one sorted read for each batch, with the labels in memory."""
    file, rng = h5py.File(root / "data.h5"), np.random.default_rng(0)
    x, y = file[samples], file[labels][:]
    return lambda: (min(len(x[rows]), len(y[rows])) for rows in sorted_batches(rng, len(y)))


def ffcv(root, read_images, steps, **storage):
    """FFCV on its own converted copy of what `read_images` returns. The conversion is not timed."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    beton = root.with_suffix(".beton")
    if not beton.exists():
        writer = DatasetWriter(str(beton), {"image": RGBImageField(**storage), "label": IntField()}, num_workers=2)
        writer.from_indexed_dataset([(image, 0) for image in read_images()])
    options = {"num_workers": WORKERS, "order": OrderOption.RANDOM, "os_cache": True, "drop_last": False}
    loader = Loader(str(beton), BATCH, pipelines={"image": steps, "label": [IntDecoder()]}, **options)
    for _ in loader:
        pass
    return lambda: (len(batch[0]) for batch in loader)


def ffcv_jpegs(root, paths, steps, quality):
    images = (np.array(Image.open(path)) for path in paths)
    return ffcv(root, lambda: images, steps, write_mode="jpg", jpeg_quality=quality)


def dali(read, decode, batches):
    """DALI on the CPU. `read` and `decode` take its module `fn`; `decode` also takes the JPEGs that `read` gives."""
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    def graph():
        jpegs, labels = read(fn)
        return decode(fn, jpegs), labels

    pipeline = graph()
    pipeline.build()
    return lambda: (len(pipeline.run()[0].as_array()) for _ in range(batches))


def dali_files(paths, decode):
    options = {"files": paths, "labels": [0] * len(paths), "shuffle_after_epoch": True}
    return dali(lambda fn: fn.readers.file(**options), decode, len(paths) // BATCH)


def mlx_buffer(buffer, transform, from_memory=False):
    """mlx-data over a buffer of images. `transform` adds its steps to the stream of decoded ones."""

    def epoch():
        stream = transform(buffer.shuffle().to_stream().load_image("image", from_memory=from_memory))
        return (len(batch["image"]) for batch in stream.batch(BATCH).prefetch(4, WORKERS))

    return epoch


def mlx_files(paths, transform):
    import mlx.data as dx

    return mlx_buffer(dx.buffer_from_vector([{"image": path.encode(), "label": 0} for path in paths]), transform)


def hugging_face(root, **options):
    """Return the Parquet shards as `datasets` loads them. Unless it streams, it first converts them to Arrow files."""
    import datasets

    files, cache = str(root / "data/train-*"), str(converted_copy(root, "datasets"))
    return datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=cache, **options)


def shuffled_stream(stream, buffer_size):
    # By default one buffer would take every shard, and leave a worker idle.
    return stream.shuffle(0, buffer_size=buffer_size, max_buffer_input_shards=4)


def streaming_loader(stream, batch_size, **options):
    """DataLoader over a stream of `datasets`, which must be told of each epoch."""
    batches = data_loader(stream, batch_size, "label", **options)

    def epoch():
        stream.set_epoch(stream.epoch + 1)
        return batches()

    return epoch
