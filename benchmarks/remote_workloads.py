"""The workloads that come from a server, and their peers. Each peer returns an epoch, as the others do."""

import json
import os
import tempfile

from benchmarks import object_server
from benchmarks.peers import pil_pipeline
from benchmarks.shard_workloads import _copy_of, _torch_loader, litdata_copy, litdata_epoch
from benchmarks.timing import BATCH, steady, timed

COPIES, DELAY = 32, 0.03
_servers = []


def write_links(out, paths, name):
    """Many names for a few files, so that a short run does not meet the same bytes twice, and they take no room."""
    for number, path in enumerate(sorted(paths) * COPIES):
        os.link(path, out / name.format(number))


def served(root):
    """Start a server for the folder that holds `root`, which is then a bucket, and return its address."""
    object_server.confine_clients()
    address, process = object_server.in_own_process(root.parent, DELAY)
    _servers.append(process)
    os.environ["AWS_ENDPOINT_URL"] = address
    return address


def with_traffic(trial):
    """The trial, with the requests and bytes that the server counted."""

    def counted():
        before, measured = object_server.counts(os.environ["AWS_ENDPOINT_URL"]), trial()
        after = object_server.counts(os.environ["AWS_ENDPOINT_URL"])
        measured.requests, measured.bytes = after[0] - before[0], after[1] - before[1]
        return measured

    return counted


def whole_epochs(root, workload, **options):
    """Batchwell's trial is an epoch from start to end, so that the wait for its window to fill counts."""
    from benchmarks import ours

    served(root)
    epoch = ours.loader(root, workload, **options)
    next(iter(epoch()))
    return with_traffic(lambda: timed(lambda: sum(epoch())))


def row_by_row(root, workload):
    from benchmarks import ours

    served(root)
    return steady(ours.loader(root, workload, shuffle="full"), 6, with_traffic)


def peer(make):
    return lambda root, workload: steady(make(root, workload, served(root)), 12, with_traffic)


def opening(is_cold):
    """A trial that opens the workload, with no index in the cache or with all of them."""

    def prepare(root, workload):
        import batchwell as bw

        served(root)
        bw.open(f"s3://{root.name}")

        def trial():
            with tempfile.TemporaryDirectory() as empty:
                os.environ.update({"BATCHWELL_CACHE_DIR": empty} if is_cold else {})
                return timed(lambda: bool(bw.open(f"s3://{root.name}")))

        return with_traffic(trial)

    return prepare


def webdataset_peer(root, workload, address):
    """Each shard is one unsigned request, by curl."""
    import webdataset

    urls = [f"{address}/{root.name}/{path.name}" for path in sorted(root.glob("*.tar"))]
    data = webdataset.WebDataset(urls, shardshuffle=1000).shuffle(1000).decode("pil").to_tuple("jpg", "cls")
    loader = _torch_loader(data.map_tuple(pil_pipeline(workload), int).batched(BATCH), None)
    return lambda: (len(batch[0]) for batch in loader)


def litdata_peer(root, workload, address):
    """LitData on its own converted copy of the same images, under as many names."""
    import litdata

    from benchmarks.workloads import build

    copy, links = litdata_copy(build(root.parent, "parquet_images")), root.with_suffix(".litdata")
    if not (links / "index.json").exists():
        links.mkdir(exist_ok=True)
        index = json.loads((copy / "index.json").read_text())
        chunks = index["chunks"] * COPIES
        index["chunks"] = [{**chunk, "filename": f"chunk-0-{number}.bin"} for number, chunk in enumerate(chunks)]
        for old, new in zip(chunks, index["chunks"], strict=True):
            os.link(copy / old["filename"], links / new["filename"])
        (links / "index.json").write_text(json.dumps(index))
    # It has no option for a server without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # noqa: SLF001
    options = {"max_cache_size": "1GB", "storage_options": {"endpoint_url": address}}
    return litdata_epoch(f"s3://{links.name}", workload, cache_dir=str(_copy_of(root, "fetched")), **options)


class _RowsOverS3fs:
    """The files are held open, and the labels are in memory."""

    def __init__(self, root, address):
        import h5py

        self.names, self.address, self.parts = (
            [f"{root.name}/{one.name}" for one in sorted(root.glob("*.h5"))],
            address,
            [],
        )
        with h5py.File(next(root.glob("*.h5"))) as file:
            self.rows = len(file["data/y"])

    def __len__(self):
        return self.rows * len(self.names)

    def __getitem__(self, row):
        import h5py
        import s3fs

        if not self.parts:
            store = s3fs.S3FileSystem(endpoint_url=self.address)
            files = [h5py.File(store.open(name, cache_type="blockcache", block_size=1 << 18)) for name in self.names]
            self.parts = [(file["data/x"], file["data/y"][:]) for file in files]
        return tuple(array[row % self.rows] for array in self.parts[row // self.rows])


def s3fs_peer(root, workload, address):
    """A batch of 256 would take seconds, so this has batches of 8."""
    loader = _torch_loader(_RowsOverS3fs(root, address), 8, shuffle=True)
    return lambda: (len(batch[0]) for batch in loader)
