"""A real Trainer and a real Accelerator on two ranks. An epoch has five steps, and a run resumes after the seventh."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import batchwell as bw
from tests.support import ROOT

accelerate = pytest.importorskip("accelerate")
pytest.importorskip("transformers")

DATA = bw.from_arrays({"row": np.arange(20)})


def test_two_ranks_train_evaluate_and_resume_exactly(tmp_path, free_port):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port}", ROOT / "tests/frameworks/trainer_job.py", tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(results["stream"]) == 15
        for whole, resumed in (results["Trainer"], results["accelerate"]):
            assert whole["seen"] == results["stream"]
            assert resumed["seen"] == results["stream"][7:]
            assert resumed["weights"] == whole["weights"]
            assert whole["gathered"] == [list(range(43)), list(range(9))]
        assert max(results["Trainer"][0]["error"], *results["loss errors"]) < 1e-5
        assert results["unseeded"][1]["seen"] == results["unseeded"][0]["seen"][7:]
        assert results["parallel rows"] == json.loads((tmp_path / "0.json").read_text())["parallel rows"]
        assert len(set(results["parallel rows"])) == 40


def test_skipping_starts_within_the_epoch_that_was_set():
    from batchwell.accelerate import prepare

    whole, loader = (prepare(bw.Loader(DATA, 4, shuffle=True, to="torch", output="row", seed=0)) for _ in range(2))
    expected = [batch.tolist() for _ in range(3) for batch in whole]
    loader.set_epoch(1)
    assert [batch.tolist() for batch in [*accelerate.skip_first_batches(loader, 2), *loader]] == expected[7:]


def test_a_loader_that_was_not_prepared_is_told_so():
    with pytest.raises(TypeError, match=r"batchwell\.accelerate"):
        accelerate.skip_first_batches(bw.Loader(DATA, 4), 2)
