"""Copies of tar's shards in a bucket."""

import json
import os

from benchmarks import remote
from benchmarks.peers import converted_copy
from benchmarks.rows import Row, Target, generated
from benchmarks.workloads import parquet_images, tar


@generated("s3_tar")
def data(out, rng):
    remote.write_links(out, tar.data.build(out.parent).glob("*.tar"), "train-{:06}.tar")


def task(root):
    return tar.task(f"s3://{root.name}")


def webdataset_peer(root, address):
    """Each shard is one unsigned request, by curl."""
    return tar.webdataset_epoch([f"{address}/{root.name}/{path.name}" for path in sorted(root.glob("*.tar"))])


def litdata_peer(root, address):
    """LitData on its own converted copy of the same images, under as many names."""
    import litdata

    copy, links = parquet_images.litdata_copy(parquet_images.data.build(root.parent)), root.with_suffix(".litdata")
    if not (links / "index.json").exists():
        links.mkdir(exist_ok=True)
        index = json.loads((copy / "index.json").read_text())
        chunks = index["chunks"] * remote.COPIES
        index["chunks"] = [{**chunk, "filename": f"chunk-0-{number}.bin"} for number, chunk in enumerate(chunks)]
        for old, new in zip(chunks, index["chunks"], strict=True):
            os.link(copy / old["filename"], links / new["filename"])
        (links / "index.json").write_text(json.dumps(index))
    # It has no option for a server without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # noqa: SLF001
    options = {"max_cache_size": "1GB", "storage_options": {"endpoint_url": address}}
    return parquet_images.litdata_epoch(f"s3://{links.name}", cache_dir=str(converted_copy(root, "fetched")), **options)


CONTENDERS = {
    **remote.both_shuffles(task),
    "webdataset": remote.peer(webdataset_peer, "webdataset"),
    "LitData, converted": remote.peer(litdata_peer, "litdata"),
}
ROWS = {"s3_tar": Row(data, CONTENDERS, (Target("batchwell", 1.5),))}
