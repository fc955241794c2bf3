"""Default workers and `shard=True` follow the launcher, the binding to cores, and the control group."""

import os
import sys

import numpy as np
import pytest

import batchwell as bw
from batchwell._native import threads

DATA = bw.from_arrays({"row": np.arange(64)})
SRUN = {"SLURM_PROCID": 11, "SLURM_STEP_NUM_TASKS": 16, "SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_NNODES": 2}
# Each has its variables, the rank and world size, and the workers on 64 cores.
LAUNCHERS = {
    "none": ({}, (0, 1), 64),
    "torchrun": ({"RANK": 11, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 4}, (11, 16), 16),
    "Lightning": ({"LOCAL_RANK": 3, "WORLD_SIZE": 4}, (3, 4), 16),
    "Lightning on two machines": ({"LOCAL_RANK": 3, "NODE_RANK": 1, "WORLD_SIZE": 16}, (11, 16), 8),
    "srun": (SRUN, (11, 16), 8),
    "torchrun under srun": ({**SRUN, "RANK": 1, "WORLD_SIZE": 32, "LOCAL_WORLD_SIZE": 2}, (1, 32), 32),
    "a batch script without srun": ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_NTASKS_PER_NODE": 8}, (0, 1), 64),
    "Open MPI": ({"OMPI_COMM_WORLD_RANK": 5, "OMPI_COMM_WORLD_SIZE": 8, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}, (5, 8), 32),
    "MPICH": ({"PMI_RANK": 5, "PMI_SIZE": 8, "MPI_LOCALNRANKS": 8}, (5, 8), 8),
}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Return a function that launches this process on 64 cores, of which it is bound to some."""

    def launch(variables, bound=64, groups="", files=()):
        for name in list(os.environ):
            if name.startswith(("SLURM_", "OMPI_", "PMI_", "CUDA_")) or name.endswith(("RANK", "WORLD_SIZE")):
                monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64 if pid else bound)), raising=False)
        for name, text in {"own": groups, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
        monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")
        threads.cpu_quota.cache_clear()
        return bw.Loader(DATA, 1, shard=True, output="row")

    yield launch
    threads.cpu_quota.cache_clear()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_launcher_gives_the_rank_and_a_share_of_the_cores(machine, launcher):
    variables, (rank, count), workers = LAUNCHERS[launcher]
    loader = machine(variables)
    assert loader.stats()["workers"] == workers
    assert [int(batch[0]) for batch in loader] == list(range(rank, 64, count))


def test_cores_that_a_launcher_has_divided_are_not_divided_again(machine):
    assert machine(SRUN, bound=8).stats()["workers"] == 8
    assert machine(SRUN, bound=4).stats()["workers"] == 4


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/pods/job\n", {"pods/cpu.max": "1600000 100000", "pods/job/cpu.max": "max 100000"}),
        ("0::/not/mounted/here\n", {"cpu.max": "1600000 100000"}),
        ("4:cpu,cpuacct:/job\n", {"cpu/job/cpu.cfs_quota_us": "1600000", "cpu/job/cpu.cfs_period_us": "100000"}),
    ],
)
def test_the_quota_of_any_control_group_above_is_shared_among_the_ranks(machine, groups, files):
    assert machine(LAUNCHERS["torchrun"][0], groups=groups, files=files).stats()["workers"] == 4


def test_the_tasks_of_srun_must_say_whether_they_share_the_rows(machine):
    machine(SRUN)
    with pytest.raises(ValueError, match=r"rank 11 of 16.*shard=True.*shard=False"):
        next(iter(bw.Loader(DATA, 1)))
    assert len(bw.Loader(DATA, 1, shard=False)) == 64


def test_a_jax_that_is_merely_imported_does_no_harm(machine, monkeypatch):
    old = type(sys)("jax")
    old.process_count, old.distributed = lambda: 1, type(sys)("jax.distributed")
    monkeypatch.setitem(sys.modules, "jax", old)
    assert len(machine({})) == 64
