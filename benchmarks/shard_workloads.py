"""The Parquet and tar workloads and their peers. Each peer returns an epoch: a function that yields batch sizes."""

import io
import json
import os
import tarfile
from pathlib import Path

import numpy as np

from benchmarks.peers import pil_pipeline
from benchmarks.timing import BATCH, WORKERS

TABLE_BATCH, _SHARDS = 4096, 8
# These peers would otherwise call their makers' servers.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")


def _jpeg_shards(folder):
    paths = sorted(folder.glob("*/*.JPEG"), key=lambda path: int(path.stem))
    return [[(path, int(path.parent.name[1:])) for path in part] for part in np.array_split(paths, _SHARDS)]


def _write_shard(out, number, table, **options):
    import pyarrow.parquet as pq

    (out / "data").mkdir(exist_ok=True)
    pq.write_table(table, out / f"data/train-{number:05}-of-{_SHARDS:05}.parquet", **options)


def write_parquet_images(out, jpegs, **options):
    """Shards with the features that `datasets` records."""
    import pyarrow as pa

    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": [f"n{n:02}" for n in range(10)]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    for number, items in enumerate(_jpeg_shards(jpegs)):
        rows = [{"image": {"bytes": path.read_bytes(), "path": path.name}, "label": label} for path, label in items]
        _write_shard(out, number, pa.Table.from_pylist(rows, metadata=metadata), **options)


def parquet_table(out, rng):
    """Measurements, rounded amounts, categories and a label, with pyarrow's defaults: one row group in each file."""
    import pyarrow as pa

    count = 2_000_000 // _SHARDS
    for number in range(_SHARDS):
        columns = {f"f{n}": rng.standard_normal(count, "f4") for n in range(20)}
        columns |= {f"a{n}": np.round(rng.exponential(20, count), 1).astype("f4") for n in range(10)}
        columns |= {f"c{n}": (rng.zipf(1.3, count) % 4 ** (n + 1)).astype("i4") for n in range(9)}
        _write_shard(out, number, pa.table(columns | {"label": rng.integers(2, size=count, dtype="i4")}))


def write_tars(out, jpegs):
    """Shards with a PAX header before each member, as WebDataset's writer gives them."""
    for number, items in enumerate(_jpeg_shards(jpegs)):
        with tarfile.open(out / f"train-{number:06}.tar", "w") as archive:
            for path, label in items:
                for extension, content in (("cls", b"%d" % label), ("jpg", path.read_bytes())):
                    member = tarfile.TarInfo(f"{int(path.stem):08}.{extension}")
                    member.size, member.mtime = len(content), 0.5
                    archive.addfile(member, io.BytesIO(content))


def _copy_of(root, peer):
    """The folder of a peer's converted copy."""
    return Path(os.environ.get("BENCHMARK_COPIES", root.parent), f"{root.name}.{peer}")


def _torch_loader(*arguments, **options):
    import torch

    torch.set_num_threads(1)
    return torch.utils.data.DataLoader(*arguments, num_workers=WORKERS, persistent_workers=True, **options)


def _load_dataset(root, **options):
    import datasets

    files, cache = str(root / "data/train-*"), str(_copy_of(root, "datasets"))
    return datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=cache, **options)


def datasets_peer(root, workload):
    """The usual way, which first converts the Parquet to Arrow files. A table is indexed a batch at a time."""
    from torch.utils.data import BatchSampler, RandomSampler

    data, augment = _load_dataset(root), pil_pipeline(workload)
    if workload == "parquet_table":
        rows = BatchSampler(RandomSampler(data), TABLE_BATCH, False)
        loader = _torch_loader(data.with_format("numpy"), None, sampler=rows)
    else:
        data = data.with_transform(
            lambda rows: rows | {"image": [augment(one.convert("RGB")) for one in rows["image"]]}
        )
        loader = _torch_loader(data, BATCH, shuffle=True)
    return lambda: (len(batch["label"]) for batch in loader)


def streaming_peer(root, workload):
    """`datasets` with a shuffle buffer. By default one buffer would take every shard, and leave a worker idle."""
    from torch.utils.data import default_collate

    data, augment = _load_dataset(root, streaming=True), pil_pipeline(workload)
    if workload == "parquet_table":
        data = data.with_format("numpy").shuffle(0, buffer_size=100_000, max_buffer_input_shards=4).batch(TABLE_BATCH)
        loader = _torch_loader(data, None)
    else:

        def collate(rows):
            return default_collate([row | {"image": augment(row["image"].convert("RGB"))} for row in rows])

        data = data.shuffle(0, buffer_size=1000, max_buffer_input_shards=4)
        loader = _torch_loader(data, BATCH, collate_fn=collate)

    def epoch():
        data.set_epoch(data.epoch + 1)
        return (len(batch["label"]) for batch in loader)

    return epoch


def scan_peer(root, workload):
    """Not shuffled: pyarrow reading the files in order, on two threads, to NumPy columns."""
    import pyarrow as pa
    import pyarrow.dataset

    pa.set_cpu_count(WORKERS)
    data = pa.dataset.dataset(root / "data")
    return lambda: (
        min(len(column.to_numpy()) for column in batch.columns) for batch in data.to_batches(batch_size=TABLE_BATCH)
    )


def _litdata_rows(path):
    import pyarrow.parquet as pq

    for row in pq.read_table(path).to_pylist():
        yield {"image": row["image"]["bytes"], "label": row["label"]}


def litdata_copy(root):
    """The folder of LitData's copy of the Parquet images, which is made if need be."""
    import litdata

    copy = _copy_of(root, "litdata")
    if not (copy / "index.json").exists():
        shards = sorted(map(str, root.glob("data/*")))
        litdata.optimize(_litdata_rows, shards, str(copy), chunk_size=320, num_workers=WORKERS, mode="overwrite")
    return copy


def litdata_epoch(source, workload, **settings):
    """LitData with torchvision's decoder."""
    import litdata
    import torch
    from torchvision.io import decode_jpeg

    torch.set_num_threads(1)
    augment = pil_pipeline(workload)

    def decode(row):
        return augment(decode_jpeg(torch.frombuffer(bytearray(row["image"]), dtype=torch.uint8), "RGB")), row["label"]

    data = litdata.StreamingDataset(str(source), shuffle=True, transform=decode, **settings)
    options = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = litdata.StreamingDataLoader(data, batch_size=BATCH, **options)
    return lambda: (len(batch[0]) for batch in loader)


def litdata_peer(root, workload):
    """LitData on its own converted copy."""
    return litdata_epoch(litdata_copy(root), workload)


def _tars(root):
    return sorted(map(str, root.glob("*.tar")))


def webdataset_peer(root, workload):
    """The shards in a random order, and then a buffer of 1,000."""
    import webdataset

    data = webdataset.WebDataset(_tars(root), shardshuffle=1000).shuffle(1000).decode("pil").to_tuple("jpg", "cls")
    loader = _torch_loader(data.map_tuple(pil_pipeline(workload), int).batched(BATCH), None)
    return lambda: (len(batch[0]) for batch in loader)


def dali_peer(root, workload):
    """DALI on the CPU. Its shuffle is a buffer of 1,024."""
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    def pipeline():
        data, label = fn.readers.webdataset(paths=_tars(root), ext=["jpg", "cls"], random_shuffle=True)
        image = fn.decoders.image_random_crop(data, device="cpu", random_area=[0.08, 1.0])
        return fn.flip(fn.resize(image, size=[224, 224]), horizontal=fn.random.coin_flip()), label

    built = pipeline()
    built.build()
    return lambda: (len(built.run()[0].as_array()) for _ in range(10))


def mlx_peer(root, workload):
    """A true shuffle, through an index of each tar. It leaves the labels unread."""
    import mlx.data as dx

    members = [(path, bytes(member["file"])) for path in _tars(root) for member in dx.files_from_tar(path)]
    rows = dx.buffer_from_vector(
        [{"tar": path.encode(), "file": name} for path, name in members if name.endswith(b".jpg")]
    )
    rows = rows.read_from_tar("tar", "file", "image", from_key=True)

    def epoch():
        stream = rows.shuffle().to_stream().load_image("image", from_memory=True)
        stream = stream.image_random_area_crop("image", (0.08, 1.0), (0.75, 4 / 3)).image_resize("image", 224, 224)
        return (
            len(batch["image"]) for batch in stream.image_random_h_flip("image", 0.5).batch(BATCH).prefetch(4, WORKERS)
        )

    return epoch
