"""The JPEGs and the work of imagenet, from Parquet shards with the features that `datasets` records."""

import json
from functools import partial

from benchmarks import peers
from benchmarks.ours import FILES, batchwell, files_and_cache
from benchmarks.rows import Data, Row, Target
from benchmarks.timing import BATCH, WORKERS
from benchmarks.workloads import imagenet
from benchmarks.workloads.imagenet import SHARDS, pil_pipeline, task


def write(out, rng, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": [f"n{n:02}" for n in range(10)]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (out / "data").mkdir()
    for number, jpegs in enumerate(imagenet.shards(out.parent)):
        rows = [{"image": {"bytes": path.read_bytes(), "path": path.name}, "label": label} for path, label in jpegs]
        table = pa.Table.from_pylist(rows, metadata=metadata)
        pq.write_table(table, out / f"data/train-{number:05}-of-{SHARDS:05}.parquet", **options)


data = Data("parquet_images", partial(write, compression="snappy", row_group_size=100))
uncompressed_data = Data("parquet_whole", partial(write, compression="none", use_dictionary=False))


def datasets_peer(root):
    augment = pil_pipeline()
    dataset = peers.hugging_face(root).with_transform(
        lambda rows: rows | {"image": [augment(image.convert("RGB")) for image in rows["image"]]}
    )
    return peers.data_loader(dataset, counted="label", shuffle=True)


def streaming_peer(root):
    from torch.utils.data import default_collate

    stream, augment = peers.shuffled_stream(peers.hugging_face(root, streaming=True), 1000), pil_pipeline()

    def collate(rows):
        return default_collate([row | {"image": augment(row["image"].convert("RGB"))} for row in rows])

    return peers.streaming_loader(stream, BATCH, collate_fn=collate)


def _litdata_rows(path):
    import pyarrow.parquet as pq

    for row in pq.read_table(path).to_pylist():
        yield {"image": row["image"]["bytes"], "label": row["label"]}


def litdata_copy(root):
    """Return the folder of LitData's copy of the Parquet images, which is made if need be."""
    import litdata

    copy = peers.converted_copy(root, "litdata")
    if not (copy / "index.json").exists():
        shards = sorted(map(str, root.glob("data/*")))
        litdata.optimize(_litdata_rows, shards, str(copy), chunk_size=320, num_workers=WORKERS, mode="overwrite")
    return copy


def litdata_epoch(source, **settings):
    """LitData with torchvision's decoder."""
    import litdata
    import torch
    from torchvision.io import decode_jpeg

    torch.set_num_threads(1)
    augment = pil_pipeline()

    def decode(row):
        return augment(decode_jpeg(torch.frombuffer(bytearray(row["image"]), dtype=torch.uint8), "RGB")), row["label"]

    dataset = litdata.StreamingDataset(str(source), shuffle=True, transform=decode, **settings)
    options = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH, **options)
    return lambda: (len(batch[0]) for batch in loader)


def litdata_peer(root):
    """LitData on its own converted copy."""
    return litdata_epoch(litdata_copy(root))


IN_48_MIB = batchwell(task, memory="48MiB")
CONTENDERS = {
    **files_and_cache(task, in_blocks=True),
    "in 48 MiB": IN_48_MIB,
    "whole values in 48 MiB": IN_48_MIB.on(uncompressed_data),
    "datasets": peers.peer(datasets_peer, "datasets"),
    "datasets, streaming": peers.peer(streaming_peer, "datasets"),
    "LitData, converted": peers.peer(litdata_peer, "litdata"),
}
TARGETS = (Target(FILES, 1.5), Target("in 48 MiB", 1.5), Target("whole values in 48 MiB", 1.5))
ROWS = {"parquet_images": Row(data, CONTENDERS, TARGETS)}
