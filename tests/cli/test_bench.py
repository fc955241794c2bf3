"""`batchwell bench` times a loader and names its bottleneck."""

import json

import numpy as np

from tests.support import COMMAND, DATA, run_python

SLOW_TRANSFORM = """
import time
from batchwell import ext

class Slow(ext.Transform):
    def bind(self, fields, stream):
        return Sleep(fields)

class Sleep(ext.Op):
    def __init__(self, fields):
        self.outputs = fields

    def __call__(self, batch, context):
        time.sleep(0.1)
        return batch
"""


def test_a_slow_transform_is_named_as_the_bottleneck(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TRANSFORM)
    (tmp_path / "slow-1.dist-info").mkdir()
    (tmp_path / "slow-1.dist-info/METADATA").write_text("Name: slow\nVersion: 1\n")
    (tmp_path / "slow-1.dist-info/entry_points.txt").write_text("[batchwell.transforms]\nSlow = slow:Slow\n")
    np.save(tmp_path / "x.npy", np.zeros((10, 4), np.uint8))
    (tmp_path / "r.yaml").write_text("data: x.npy\ntrain: {batch_size: 5, num_workers: 0, transforms: {data: [Slow]}}")
    timing = json.loads(run_python(COMMAND, "bench", "r.yaml", "--seconds", 0.25, "--json", cwd=tmp_path))
    assert timing["bottleneck"] == "transform"
    assert "cache" in timing["advice"][0]
    assert timing["samples"] % 5 == 0
    assert timing["samples_per_second"] == timing["samples"] / timing["seconds"] <= 50
    assert timing["first_batch_seconds"] >= 0.1


def test_a_loader_with_no_batches_is_refused(batchwell, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((10, 4), np.uint8))
    (tmp_path / "r.yaml").write_text("data: x.npy\ntrain: {batch_size: 11, drop_last: true}")
    assert "no batches" in batchwell("bench", "r.yaml", status=1).err


def test_bench_reports_its_figures(batchwell):
    source = DATA / "fuel/slices.hdf5"
    text = batchwell("bench", source, "--seconds", 0.05).out
    assert all(words in text for words in ("samples/s", "First batch", "Peak memory", "decode", "Bottleneck"))
    report = batchwell("bench", source, "--seconds", 0.05, "--batch-size", 2, "--num-workers", 0, "--json").json
    assert (report["batch_size"], report["num_workers"], report["shuffle"]) == (2, 0, "full")
    assert min(report["samples_per_second"], report["first_batch_seconds"], len(report["advice"])) > 0
