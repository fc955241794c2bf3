"""How many requests and bytes opening and loading take, as the server counts them."""

import gc
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import batchwell as bw
from batchwell.cli import main
from tests.remote.helpers import noise, size_of, stream, write_rows, write_tars
from tests.support import DATA, ROOT, assert_same, write_hdf5

ROWS, SIZE = 8000, 2000


def _records(root):
    with h5py.File(root / "a.h5", "w") as file:
        for row, value in enumerate(noise(ROWS // 10, SIZE * 10)):
            file[f"{row}/x"], file[f"{row}/y"] = value, row


def _zarr(root):
    group = zarr.open_group(root, mode="w")
    group.create_array("x", data=noise(ROWS, SIZE), chunks=(4, SIZE), shards=(2000, SIZE))
    group.create_array("y", data=np.arange(ROWS), chunks=(ROWS,))


def _parquet(root):
    table = pa.table({"x": [row.tobytes() for row in noise(ROWS, SIZE)], "y": np.arange(ROWS)})
    pq.write_table(table, root / "a.parquet", row_group_size=50, compression=None)


def _arrow(root):
    table = pa.table({"x": [row.tobytes() for row in noise(ROWS, SIZE)], "y": np.arange(ROWS)})
    with pa.ipc.new_file(root / "a.arrow", table.schema) as writer:
        writer.write_table(table, 1000)


WRITERS = {
    "contiguous": lambda root: write_rows(root / "a.h5", ROWS, SIZE),
    "a chunk a row": lambda root: write_rows(root / "a.h5", ROWS, SIZE, chunks=(1, SIZE), compression="gzip"),
    "chunks": lambda root: write_rows(root / "a.h5", ROWS, SIZE, chunks=(10, SIZE), compression="gzip"),
    "records": _records,
    "npz": lambda root: np.savez(root / "a.npz", x=noise(ROWS, SIZE), y=np.arange(ROWS)),
    "tar": lambda root: write_tars(root, 4, 140),
    "zarr": _zarr,
    "parquet": _parquet,
    "arrow": _arrow,
}


def _open(source, kind, **options):
    return bw.open(source, fields={"x": "bin", "y": "cls"} if kind == "tar" else ["x", "y"], **options)


def _cost(server, action):
    before = server.requests, server.bytes
    result = action()
    return result, server.requests - before[0], server.bytes - before[1]


def _assert_rows(batches, local):
    rows = np.concatenate([batch["y"] for batch in batches])
    assert sorted(rows.tolist()) == list(range(len(local)))
    assert_same(
        [sample for batch in batches[:3] for sample in batch["x"]],
        list(local[rows[: sum(len(b["y"]) for b in batches[:3])]]["x"]),
    )


@pytest.mark.parametrize("kind", WRITERS)
def test_small_rows_come_in_runs_and_each_rank_fetches_only_its_own(root, server, kind):
    WRITERS[kind](root)
    data, local, size = _open("s3://b", kind), _open(root, kind), size_of(root)
    loader = bw.Loader(data, 50, shuffle=True, seed=0)
    batches, requests, fetched = _cost(server, lambda: list(loader))
    assert_same(batches, stream(local, shuffle=True))
    assert requests <= (60 if kind != "parquet" else 170)
    assert fetched <= 1.1 * size
    stats = loader.stats()
    assert (
        (stats["requests"], stats["bytes_fetched"])
        == (stats["epoch_requests"], stats["epoch_bytes_fetched"])
        == (requests, fetched)
    )
    assert stats["requests_per_sample"] == requests / len(data)
    assert _cost(server, lambda: list(loader))[1] == loader.stats()["epoch_requests"] == 0

    for options in ({"memory": "8MiB"}, {"shard": 2}, {"shard": 3, "memory": "8MiB"}):
        ranks = options.pop("shard", 1)
        loaders = [bw.Loader(data, 50, shuffle=True, shard=(rank, ranks), seed=0, **options) for rank in range(ranks)]
        batches, _, fetched = _cost(server, lambda: [batch for one in loaders for batch in one])  # noqa: B023
        _assert_rows(batches, local)
        assert loaders[0].stats()["shuffle"] == "blocks"
        assert fetched <= 1.2 * size


@pytest.mark.parametrize("options", [{"shuffle": "full"}, {}, {"sampler": range(0, 4000, 3)}])
def test_ranks_fetch_only_their_own_rows_in_any_order(root, server, options):
    write_rows(root / "a.h5", 4000, 4000)
    data, local = bw.open("s3://b/a.h5", fields=["x"]), bw.open(root / "a.h5", fields=["x"])
    found, _, fetched = _cost(server, lambda: [stream(data, shard=(rank, 2), **options) for rank in range(2)])
    assert_same(found, [stream(local, shard=(rank, 2), **options) for rank in range(2)])
    assert fetched <= 1.2 * 4000 * len(options.get("sampler", local))


def test_runs_are_of_about_a_megabyte(root, server):
    with h5py.File(root / "a.h5", "w") as file:
        file.create_dataset("x", (100_000, 4000), "u1")[-1] = 1
    loader = bw.Loader(bw.open("s3://b/a.h5"), 1000, shuffle=True, memory="256MiB")
    _, requests, fetched = _cost(server, lambda: sum(1 for _ in loader))
    assert fetched == 400_000_000
    assert 2**19 < fetched / requests < 2**21


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": "full"}, {}])
def test_many_requests_are_in_flight_ahead_of_one_worker_within_memory(root, server, options):
    write_rows(root / "a.h5", 400, 100_000)
    data = bw.open("s3://b/a.h5")
    server.delay, before = 0.2, server.bytes
    batches = iter(bw.Loader(data, 2, memory="24MiB", num_workers=0, output="x", **options))
    next(batches)
    time.sleep(0.5)
    assert server.most_in_flight >= (8 if options else 2)
    assert 2 << 20 < server.bytes - before < 24 << 20


def test_a_folder_of_images_is_fully_shuffled_and_fetched_ahead(root, server):
    for number in range(200):
        (root / str(number % 20)).mkdir(exist_ok=True)
        (root / f"{number % 20}/{number}.png").write_bytes((DATA / f"csv/img/train_{number % 5}.png").read_bytes())
    server.delay = 0.03
    data, requests, _ = _cost(server, lambda: bw.open("s3://b"))
    assert requests <= 21 + 8
    assert server.most_in_flight >= 10
    server.most_in_flight = 0
    options = {"shuffle": True, "shard": (0, 2), "num_workers": 0}
    batches, requests, _ = _cost(server, lambda: stream(data, 2, **options))
    assert_same(batches, stream(bw.open(root), 2, **options))
    assert requests == 100
    assert server.most_in_flight >= 10


def test_a_remote_zip_of_images_comes_in_runs(root, server):
    import zipfile

    with zipfile.ZipFile(root / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(500):
            archive.write(DATA / f"csv/img/train_{number % 5}.png", f"{number // 100}/{number}.png")
    data = bw.open("s3://b/a.zip")
    batches, requests, _ = _cost(server, lambda: stream(data, shuffle=True))
    assert_same(batches, stream(bw.open(root / "a.zip"), shuffle=True))
    assert requests < 10


def test_windows_come_in_runs_and_ranks_keep_apart(root, server):
    np.arange(20_000_000, dtype="u4").tofile(root / "a.bin")
    windows = bw.open("s3://b/a.bin", dtype="u4").episodes().windows({"data": range(1000)}, stride=1000)
    for options in ({}, {"memory": "32MiB"}, {"shard": (0, 2)}):
        batches, requests, fetched = _cost(server, lambda: stream(windows, 500, shuffle=True, output="data", **options))  # noqa: B023
        values, share = np.concatenate(batches), 0.5 if "shard" in options else 1
        assert len(np.unique(values[:, 0])) == 20_000 * share
        assert (values == values[:, :1] + np.arange(1000)).all()
        assert fetched <= 1.2 * share * 80_000_000
        assert requests < (1000 if "memory" in options else 200)


@pytest.mark.parametrize("layout", ["flat", "records"])
def test_windows_are_fetched_ahead(root, server, layout):
    steps = noise(2000, 10_000)
    arrays = {"x": steps} if layout == "flat" else {f"{n}/x": steps[n * 50 : n * 50 + 50] for n in range(40)}
    write_hdf5(root / "a.h5", arrays)
    data = bw.open("s3://b/a.h5", fields=["x"])
    windows, before = (
        (data.episodes() if layout == "flat" else data).windows({"x": range(-1, 3)}, pad=(1, 2)),
        server.bytes,
    )
    batches = iter(bw.Loader(windows, 8, num_workers=0, output="x"))
    first = next(batches)
    deadline = time.monotonic() + 20
    while server.bytes - before < 4 << 20 and time.monotonic() < deadline:
        time.sleep(0.02)
    assert server.bytes - before >= 4 << 20
    assert_same(np.concatenate([batch[:, 1] for batch in (first, *batches)]), steps)
    assert server.bytes - before < 1.1 * steps.nbytes


def test_large_members_are_not_fetched_to_index_a_tar(root, server):
    write_tars(root, 1, 60, 700_000)
    data, _, fetched = _cost(server, lambda: bw.open("s3://b/train-000.tar"))
    assert len(data) == 60
    assert fetched < 0.15 * size_of(root)


def test_mixes_buckets_folds_and_processes(root, server):
    write_rows(root / "a.h5", ROWS, SIZE)
    write_tars(root, 2, 100, SIZE)
    data, local, values = bw.open("s3://b/a.h5"), bw.open(root / "a.h5"), noise(ROWS, SIZE)
    for one, options in [
        (bw.mix({"far": data, "near": local}), {"memory": "8MiB"}),
        (bw.concat([data, local]), {"shuffle": True, "memory": "8MiB"}),
        (data.holdout(0.2)[0], {"shuffle": True, "memory": "8MiB"}),
        (data, {"shuffle": True, "memory": "8MiB", "processes": True, "num_workers": 1}),
        (data, {"shuffle": True, "processes": True, "num_workers": 1, "max_errors": 1}),
    ]:
        batches, requests, fetched = _cost(server, lambda: stream(one, **options))  # noqa: B023
        assert sum(len(batch["y"]) for batch in batches) == len(one)
        assert all((batch["x"] == values[batch["y"]]).all() for batch in batches)
        assert requests < ROWS / 8
        assert fetched < 1.2 * ROWS * SIZE
    tars = bw.open("s3://b/*.tar")
    batches = stream(tars, None, batch_sampler=bw.samplers.Buckets("bin", 20 * SIZE), shard=(0, 2))
    assert len({int(row) for batch in batches for row in batch["cls"]}) == 100


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_a_state_from_a_local_copy_resumes_on_the_remote_one(root, server, shuffle):
    write_rows(root / "a.h5", 2000)
    options = {"shuffle": shuffle, "memory": "1MiB", "seed": 5}
    saved = bw.Loader(bw.open(root / "a.h5"), 50, **options)
    batches = iter(saved)
    next(batches)
    loader = bw.Loader(bw.open("s3://b/a.h5"), 50, **options)
    loader.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    assert_same(list(loader), list(batches))


@pytest.mark.parametrize("order", [True, "blocks", "buckets"])
def test_a_state_resumes_on_another_number_of_ranks_at_the_end_of_an_epoch(root, server, order):
    data = (write_rows(root / "a.h5", 2000), bw.open("s3://b/a.h5"))[1]
    options = {"batch_size": 50, "shuffle": order}
    if order == "buckets":
        data = bw.zip(data, bw.from_arrays({"length": np.ones(2000, int)}))
        options = {"batch_sampler": bw.samplers.Buckets("length", 50)}
    for before, after in (((0, 2), None), (None, (0, 2))):
        saved, loader = (bw.Loader(data, shard=shard, **options) for shard in (before, after))
        list(saved)
        loader.load_state_dict(saved.state_dict())
        assert len(list(loader)) == (20 if after else 40)
        assert loader.state_dict()["epoch"] == 1


@pytest.mark.parametrize("libver", ["earliest", "v108"])
def test_opening_hdf5_takes_few_rounds_and_little_of_the_files(root, server, libver):
    for part in range(8):
        with h5py.File(root / f"{part}.h5", "w", libver=(libver, "v108")) as file:
            file.create_dataset("data/x", data=noise(2000, 4000), chunks=(1, 4000))
            file["data/y"] = np.arange(2000)
    server.delay, starts = 0.05, []
    server.fault = lambda request: starts.append(server.in_flight)
    data, requests, fetched = _cost(server, lambda: bw.open("s3://b/*.h5"))
    assert fetched < size_of(root) / 25
    # A request that leaves none in flight ends a round.
    assert starts.count(0) < 30 < requests / 8
    assert _cost(server, lambda: bw.open("s3://b/*.h5"))[1] <= 2
    assert_same(data[::500], bw.open(f"{root}/*.h5")[::500])
    write_rows(root / "7.h5", 10)
    assert len(bw.open("s3://b/*.h5")) == 7 * 2000 + 10


def test_tars_are_indexed_together_and_once(root, server):
    write_tars(root, 8, 100)
    server.delay = 0.02
    _, requests, fetched = _cost(server, lambda: bw.open("s3://b/*.tar"))
    assert requests < 8 * 9
    assert fetched <= size_of(root)
    assert server.most_in_flight >= 4
    assert _cost(server, lambda: bw.open("s3://b/*.tar"))[2] < size_of(root) / 20
    write_tars(root, 1, 50)
    assert len(bw.open("s3://b/*.tar")) == 750


@pytest.mark.parametrize("kind", WRITERS)
def test_a_second_epoch_that_fits_in_the_disk_cache_makes_no_requests(root, server, tmp_path, kind):
    WRITERS[kind](root)
    ranks = [_open("s3://b", kind, cache_dir=tmp_path / "kept") for _ in range(2)]
    loaders = [bw.Loader(one, 50, shuffle=True, memory="8MiB", shard=(rank, 2)) for rank, one in enumerate(ranks)]
    for epoch in range(3):
        batches, requests, _ = _cost(server, lambda: [batch for one in loaders for batch in one])
        _assert_rows(batches, _open(root, kind))
        assert epoch == 0 or requests == 0
    assert _cost(server, lambda: ranks[0][::7])[1] == 0


def test_the_disk_cache_keeps_within_its_size_and_makes_room_for_new_data(root, server, tmp_path):
    kept = tmp_path / "kept"
    for name, size in (("a.h5", 10_000_000), ("b.h5", 10_000_000), ("b.h5", 4_000_000)):
        write_rows(root / name, ROWS, SIZE)
        data = bw.open(f"s3://b/{name}", cache_dir=kept, cache_size=size)
        for _ in range(2):
            batches, _, fetched = _cost(server, lambda: stream(data, shuffle=True, memory="4MiB"))  # noqa: B023
            _assert_rows(batches, bw.open(root / name))
            assert size / 2 < size_of(kept) <= size
        assert fetched < ROWS * SIZE - size / 2


# diskcache leaves its connection to the collector if it cannot open the database.
@pytest.mark.filterwarnings("ignore:unclosed database:ResourceWarning")
@pytest.mark.parametrize("damage", ["data", "header", "cut"])
def test_a_damaged_disk_cache_never_gives_wrong_data(root, server, tmp_path, damage):
    write_rows(root / "a.h5", 2000)
    stream(bw.open("s3://b/a.h5", cache_dir=tmp_path / "kept"))
    # SQLite's log goes with the last connection.
    while any((tmp_path / "kept").rglob("*-wal")):
        time.sleep(0.05)
    path = max((tmp_path / "kept").rglob("*.db"), key=os.path.getsize)
    content = np.fromfile(path, np.uint8)
    content[{"data": slice(50_000, None, 50_001), "header": slice(100), "cut": slice(0)}[damage]] ^= 0x55
    content[: len(content) // (2 if damage == "cut" else 1)].tofile(path)
    data = bw.open("s3://b/a.h5", cache_dir=tmp_path / "kept")
    for _ in range(3):
        batches, requests, _ = _cost(server, lambda: stream(data))
        assert_same(batches, stream(bw.open(root / "a.h5")))
    assert requests == 0
    # Otherwise that connection would warn during a later test.
    gc.collect()


def test_nothing_in_the_disk_cache_is_unpickled(root, server, tmp_path):
    import diskcache

    class Telltale:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    write_rows(root / "a.h5", 2000)
    expected = stream(bw.open("s3://b/a.h5", cache_dir=tmp_path / "kept"))
    for path in (tmp_path / "kept").rglob("*.db"):
        with diskcache.Cache(path.parent) as cache:
            for key in list(cache):
                cache[key] = Telltale()
    # The smaller limit has the times of use read, too.
    for size in ("20MB", "2MB"):
        assert_same(stream(bw.open("s3://b/a.h5", cache_dir=tmp_path / "kept", cache_size=size)), expected)
    assert not (tmp_path / "unpickled").exists()


def test_a_kill_while_the_disk_cache_fills_loses_nothing_else(root, server, tmp_path):
    write_rows(root / "a.h5", ROWS, SIZE)
    code = "import sys, batchwell as bw; list(bw.Loader(bw.open('s3://b/a.h5', cache_dir=sys.argv[1]), 50))"
    server.fault = lambda request: "stall" if server.bytes > 12_000_000 else None
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "kept"]) as process:
        while process.poll() is None and _size_while_written(tmp_path / "kept") < 9_000_000:
            time.sleep(0.001)
        process.kill()
    server.fault = lambda request: None
    batches, _, fetched = _cost(server, lambda: stream(bw.open("s3://b/a.h5", cache_dir=tmp_path / "kept")))
    assert_same(batches, stream(bw.open(root / "a.h5")))
    assert fetched < ROWS * SIZE


def _size_while_written(folder):
    try:
        return size_of(folder)
    except FileNotFoundError:
        return 0


def test_a_disk_cache_that_cannot_be_written_warns_once(root, server, tmp_path):
    write_rows(root / "a.h5", 2000)
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "batchwell-fetched-2").touch()
    with pytest.warns(UserWarning, match="the cache cannot be used") as caught:
        batches = stream(bw.open("s3://b/a.h5", cache_dir=tmp_path / "kept"))
    assert len(caught) == 1
    assert_same(batches, stream(bw.open(root / "a.h5")))


def test_processes_share_the_disk_cache(root, server, tmp_path):
    write_rows(root / "a.h5", ROWS, SIZE)
    code = """
import sys, batchwell as bw
from tests.remote.helpers import noise, stream
data, values = bw.open("s3://b/a.h5", cache_dir=sys.argv[1]), noise(8000, 2000)
for seed in range(3):
    assert all((one["x"] == values[one["y"]]).all() for one in stream(data, shuffle=True, seed=seed, memory="4MiB"))
"""
    command = [sys.executable, "-W", "error", "-c", code, tmp_path / "kept"]
    assert [one.wait() for one in [subprocess.Popen(command, cwd=ROOT) for _ in range(3)]] == [0, 0, 0]
    assert _cost(server, lambda: stream(bw.open("s3://b/a.h5", cache_dir=tmp_path / "kept")))[2] < 10


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"cache_size": "1GB"}, "Pass that too"),
        ({"cache_dir": "s3://b/c"}, "on a local disk"),
        ({"cache_dir": ".", "cache_size": "a lot"}, "cache_size must be a number of bytes"),
        ({"storage_options": "anon"}, "must be a mapping"),
        ({"storage_options": {"retry_config": {"retries": 1}}}, "retry_config has no 'retries'"),
    ],
)
def test_bad_arguments(arguments, match):
    with pytest.raises((TypeError, ValueError), match=match):
        bw.open("s3://b/a.h5", **arguments)


def test_nothing_piles_up_over_epochs(root, server):
    write_rows(root / "a.h5", 1000, 8000)
    loader, sizes = bw.Loader(bw.open("s3://b/a.h5"), 100, shuffle=True, memory="6MiB"), []
    list(loader)
    tracemalloc.start()
    try:
        for _ in range(8):
            assert sum(1 for _ in loader) == 10
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert min(sizes[-3:]) < max(sizes[2:5]) + 200_000


def _command(monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", ["batchwell", *map(str, words)])
    with pytest.raises(SystemExit) as exit:
        main()
    assert not exit.value.code
    return capsys.readouterr().out


@pytest.mark.parametrize("kind", ["a chunk a row", "tar"])
def test_info_and_bench_report_requests_and_bytes(root, server, monkeypatch, capsys, kind):
    WRITERS[kind](root)
    words = ["s3://b", "--storage-options", f"endpoint={server.address},skip_signature=true"]
    report = json.loads(_command(monkeypatch, capsys, "info", *words, "--memory", "8MiB", "--json"))
    assert 0 < report["opening"]["requests"] <= server.requests
    data = bw.open("s3://b")
    _, requests, fetched = _cost(server, lambda: stream(data, shuffle=True, memory="8MiB"))
    (traffic,) = (split["traffic"] for split in report["splits"].values())
    assert traffic["requests_per_epoch"] == pytest.approx(requests, rel=0.5)
    assert traffic["bytes_per_epoch"] == pytest.approx(fetched, rel=0.1)
    words += ["--memory", "8MiB", "--seconds", "0.5"]
    assert "Each epoch" in _command(monkeypatch, capsys, "bench", *words)
    timed = json.loads(_command(monkeypatch, capsys, "bench", *words, "--json"))["traffic"]
    assert timed["bytes_per_sample"] >= 0.9 * fetched / len(data)


def test_recipes_take_urls(root, server, tmp_path):
    write_rows(root / "a.h5", 200)
    server.has_index_pages = False
    (root / "img").symlink_to(DATA / "csv/img")
    (tmp_path / "r.yaml").write_text(
        f"""
        data:
          source: s3://b/*.h5
          storage_options: {{endpoint: "{server.address}", skip_signature: true, retry_config: {{max_retries: 2}}}}
          cache_dir: kept
          cache_size: 10MB
        train: {{batch_size: 50, shuffle: false}}
        test: {{batch_size: 5, data: {{source: {DATA}/csv/train.csv, root: "s3://b/img"}}}}
        """
    )
    recipe = bw.Recipe.load(tmp_path / "r.yaml")
    assert_same(list(recipe.loader("train")), stream(bw.open(root / "a.h5")))
    assert len(next(iter(recipe.loader("test")))["image"]) == 5
    assert size_of(tmp_path / "kept") > 400_000


_JOB = """
import hashlib, json, os, sys, time, torch, batchwell as bw
# An optimizer imports this, and it would then hold on to the process group, whose threads could not be ended.
import torch._dynamo
torch.distributed.init_process_group("gloo")
rank, folder, stop = torch.distributed.get_rank(), sys.argv[1], int(sys.argv[2])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2000, 1))
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
loader = bw.Loader(bw.open("s3://b/a.h5"), 100, shuffle=True, shard=True, seed=0, to="torch", num_workers=1)
if os.path.exists(f"{folder}/state.json"):
    loader.load_state_dict(json.load(open(f"{folder}/state.json")))
for step, batch in enumerate(batch for _ in range(2) for batch in loader):
    optimizer.zero_grad()
    model(batch["x"].float()).mean().backward()
    optimizer.step()
    with open(f"{folder}/{rank}.log", "a") as log:
        print(json.dumps([batch["y"].tolist(), hashlib.sha256(batch["x"].numpy()).hexdigest()]), file=log)
    if step + 1 == stop:
        state = loader.state_dict()
        torch.distributed.barrier()
        if rank == 0:
            json.dump(state, open(f"{folder}/new.json", "w"))
            os.replace(f"{folder}/new.json", f"{folder}/state.json")
        time.sleep(600)
# Gloo's threads abort a process that exits while they still hold its tensors.
del model, optimizer
torch.distributed.destroy_process_group()
"""


def test_a_torchrun_job_is_killed_and_resumes_the_same_stream(root, server, tmp_path, free_port):
    write_rows(root / "a.h5", ROWS, SIZE, chunks=(1, SIZE), compression="gzip")
    (tmp_path / "job.py").write_text(_JOB)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port}", tmp_path / "job.py", tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with subprocess.Popen([*command, "47"], env=environment) as job:
        while job.poll() is None and not (tmp_path / "state.json").exists():
            time.sleep(0.1)
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.send_signal(signal.SIGKILL)
    subprocess.run([*command, "0"], env=environment, check=True, timeout=200)
    data = bw.open("s3://b/a.h5")
    for rank in range(2):
        loader = bw.Loader(data, 100, shuffle=True, shard=(rank, 2), seed=0)
        expected = [batch for _ in range(3) for batch in loader]
        found = list(map(json.loads, (tmp_path / f"{rank}.log").read_text().splitlines()))
        assert found == [[one["y"].tolist(), hashlib.sha256(one["x"]).hexdigest()] for one in expected]
        assert loader.stats()["epoch_bytes_fetched"] <= 0.6 * size_of(root)
