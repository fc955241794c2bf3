"""What the tests of URLs share."""

import contextvars
import io
import random
import tarfile
import time

import numpy as np

import batchwell as bw
from benchmarks.object_server import refusal
from tests.support import assert_same, write_hdf5

FAULTS = [refusal(503, "SlowDown"), refusal(429), refusal(500), "drop", "short", "stall"]


def impatient(tries=3, **options):
    """Options under which a request soon fails for good."""
    backoff = {"init_backoff": 0.001, "max_backoff": 0.01}
    retries = {"max_retries": tries - 1, "backoff": backoff}
    return {"retry_config": retries, "client_options": {"read_timeout": "400ms"}, **options}


def skipped_pauses(monkeypatch):
    """A list that takes the place of this test's sleeps. The abandoned requests of earlier tests go on sleeping."""
    pauses, sleep = [], contextvars.ContextVar("sleep", default=time.sleep)
    sleep.set(pauses.append)
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep.get()(seconds))
    return pauses


def a_tenth_failing(faults=FAULTS[:-1]):
    draws = random.Random(0)
    return lambda request: draws.choice(faults) if draws.random() < 0.1 else None


def noise(rows, size):
    return np.random.default_rng(0).integers(0, 256, (rows, size), np.uint8)


def write_rows(path, rows=4000, size=2000, **options):
    """An HDF5 file of noise `x`, in which `y` numbers the rows."""
    return write_hdf5(path, {"x": noise(rows, size), "y": np.arange(rows)}, **options)


def write_tars(folder, shards=4, rows=100, size=30_000):
    for shard, values in enumerate(noise(shards * rows, size).reshape(shards, rows, size)):
        with tarfile.open(folder / f"train-{shard:03}.tar", "w") as archive:
            for row, value in enumerate(values, shard * rows):
                for extension, content in (("cls", b"%d" % row), ("bin", value.tobytes())):
                    member = tarfile.TarInfo(f"{row:06}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def stream(data, batch_size=50, seed=0, **options):
    with bw.Loader(data, batch_size, seed=seed, **options) as loader:
        return list(loader)


def assert_same_data(remote, local):
    """Every split has the same fields and rows, by index and as a shuffled stream, and takes the other's state."""
    assert remote.splits == local.splits
    for found, expected in [(remote.split(name), local.split(name)) for name in local.splits] or [(remote, local)]:
        assert dict(found.fields) == dict(expected.fields)
        assert_same(found[:], expected[:])
        assert_same(stream(found, 3, shuffle=True), stream(expected, 3, shuffle=True))
        assert bw.Loader(found, 3, seed=0).state_dict() == bw.Loader(expected, 3, seed=0).state_dict()
