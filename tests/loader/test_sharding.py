"""Ranks divide each epoch among them, in equal steps."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

import batchwell as bw
from batchwell.order.steps import FixedSteps, RankSlice
from tests.loader.streams import ORDERS, SMALL, augmented, joined
from tests.support import assert_same, numbered_images, run_python


@pytest.mark.parametrize("interleaved", [False, True])
def test_steps_cover_every_position_once_with_no_rank_left_short(interleaved):
    for length, size, ranks in itertools.product(range(45), range(1, 7), range(1, 5)):
        if length % ranks and (length < ranks or size == 1):
            with pytest.raises(ValueError, match=r"pad_last.*drop_last"):
                FixedSteps(RankSlice(size, 0, ranks), length)
            continue
        plans = [FixedSteps(RankSlice(size, rank, ranks, "keep"), length, 0, interleaved) for rank in range(ranks)]
        (count,) = {len(plan) for plan in plans}
        delivered = []
        for step in range(count):
            batches = [plan.positions(step) for plan in plans]
            least = 2 if ranks > 1 and size >= 4 and length >= 2 * ranks else 1
            assert all(least <= len(batch) <= size for batch in batches)
            delivered += itertools.chain(*batches)
            assert sorted(delivered) == list(range(plans[0].delivered(step)))
        assert len(delivered) == length


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.filterwarnings("ignore:.*mixes only", "ignore:This epoch has no batches")
def test_ranks_deliver_each_row_once_in_equal_steps(chunked, seed):
    rng = np.random.default_rng(seed)
    ranks, size = int(rng.integers(1, 6)), int(rng.integers(2, 20))
    rows = rng.permutation(203)[: rng.integers(ranks, 204)]
    rows = np.sort(rows) if seed % 5 else rows
    order = [{}, {"shuffle": True}, {"shuffle": "blocks"}, {"sampler": lambda rng, epoch: rng.permutation(len(rows))}][
        seed % 4
    ]
    tail = [{}, {"drop_last": True}, {"pad_last": True}][seed % 3]
    memory = "1MiB" if "sampler" in order else int(rng.choice([1000, 5000, SMALL, 10**6]))
    options = {"seed": seed, "memory": memory, "num_workers": seed % 7 // 3, **order, **tail}
    loaders = [bw.Loader(chunked.subset(rows), size, shard=(rank, ranks), **options) for rank in range(ranks)]
    expected = len(rows) // (size * ranks) * size * ranks if "drop_last" in tail else len(rows)
    if not expected:
        with pytest.raises(ValueError, match="no batches"):
            next(iter(loaders[-1]))
        return
    streams = [list(loader) for loader in loaders]
    assert len({*map(len, streams), *map(len, loaders)}) == 1
    found = joined(itertools.chain(*streams))
    assert_same(found["x"], numbered_images(203)[found["row"]])
    real = found["row"][found.get("valid", ...)].tolist()
    assert len(real) == len(set(real) & set(rows)) == expected
    assert not tail or {len(batch["x"]) for stream in streams for batch in stream} == {size}


@pytest.mark.parametrize("order", [order for order in ORDERS if order != "blocks"])
def test_ranks_divide_the_single_process_stream(chunked, order):
    steps = zip(*(augmented(chunked, 10, order, shard=(rank, 3)) for rank in range(3)), strict=True)
    assert_same(joined(itertools.chain(*steps)), joined(augmented(chunked, 30, order)))


@pytest.mark.parametrize("order", ["stored", "stored in blocks", "blocks"])
@pytest.mark.filterwarnings("ignore:.*mixes only")
def test_fewer_rows_than_ranks_need_padding(chunked, order):
    def rank(index, **options):
        return augmented(chunked.subset([5, 6, 7]), 2, order, shard=(index, 4), **options)

    with pytest.raises(ValueError, match=r"pad_last.*drop_last"):
        len(rank(0))
    found = joined(batch for index in range(4) for batch in rank(index, pad_last=True, memory=400))
    assert sorted(found["row"][found["valid"]]) == [5, 6, 7]
    assert len(found["x"]) == 8


def test_the_rank_is_looked_up_at_first_use_and_may_not_be_ignored(monkeypatch):
    data = bw.from_arrays({"n": np.arange(8)})
    silent, sharded, whole = (bw.Loader(data, 4, shard=shard, output="n") for shard in (None, True, False))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [batch.tolist() for batch in sharded] == [[4, 5, 6, 7]]
    assert len(whole) == 2
    with pytest.raises(ValueError, match=r"rank 1 of 2.*shard=True"):
        next(iter(silent))


DDP_JOB = """
import json, torch, batchwell as bw
from sklearn.datasets import load_digits
from batchwell import transforms as T

x, y = load_digits(return_X_y=True)
data = bw.from_arrays({"x": x.astype("uint8").reshape(-1, 8, 8), "y": y}).with_index()
train, val = data.subset(slice(1300)), data.subset(slice(1300, None))
flat = [T.ToFloat(16), T.Reshape(-1)]
options = dict(output=("x", "y", "index"), to="torch", num_workers=1)
loader = bw.Loader(train, 32, shuffle=True, shard=True, transforms={"x": [T.RandomCrop(8), *flat]}, **options)
import torch._dynamo  # if an optimizer imported it later, Gloo's threads would outlive the process group
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 10).double())
optimizer = torch.optim.Adam(model.parameters(), 0.05)
for epoch in range(3):
    for x, y, _ in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.double()), y).backward()
        optimizer.step()

def score(shard):
    totals = torch.zeros(3, dtype=torch.int64)
    for x, y, index in bw.Loader(val, 31, shard=shard, transforms={"x": flat}, **options):
        step = torch.stack([(model.module(x.double()).argmax(1) == y).sum(), torch.tensor(len(y)), index.sum()])
        if shard:
            torch.distributed.all_reduce(step)
        totals += step
    return totals.tolist()

scores = [score(True), score(False)]
if torch.distributed.get_rank() == 0:
    print(json.dumps(scores))
torch.distributed.barrier()
del model, optimizer
torch.distributed.destroy_process_group()
"""


def test_a_torchrun_job_validates_exactly_as_one_process_does(tmp_path, free_port, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    (tmp_path / "job.py").write_text(DDP_JOB)
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port}", "job.py"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    sharded, single = json.loads(done.stdout.splitlines()[-1])
    assert sharded == single
    assert single[1:] == [497, sum(range(1300, 1797))]
    assert single[0] > 0.8 * 497


def test_jax_processes_take_their_own_shards(free_port):
    pytest.importorskip("jax")
    code = (
        "import sys, jax, batchwell as bw\n"
        "loader = bw.Loader(bw.from_arrays({'n': list(range(8))}), 4, shard=True, output='n')\n"
        "address = f'127.0.0.1:{sys.argv[1]}'\n"
        "jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)\n"
        "print([batch.tolist() for batch in loader])"
    )
    both = [
        subprocess.Popen([sys.executable, "-c", code, str(free_port), rank], stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    assert [process.communicate(timeout=120)[0].splitlines()[-1] for process in both] == [
        "[[0, 1, 2, 3]]",
        "[[4, 5, 6, 7]]",
    ]


def test_looking_up_the_rank_imports_no_framework():
    code = """
        import sys, batchwell as bw
        print(len(bw.Loader([1, 2], 1, shard=True)), {"torch", "jax", "numba"} & set(sys.modules))
    """
    assert run_python(code) == "2 set()\n"
