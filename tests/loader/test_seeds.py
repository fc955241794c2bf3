"""A loader without a seed repeats with its program, differs from other loaders, and agrees with the other ranks."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchwell as bw
from tests.support import run_python

DATA = bw.from_arrays({"n": np.arange(40)})


def rows_of(loader):
    return [row for batch in loader for row in batch["n"].tolist()]


def test_a_program_repeats_and_its_loaders_differ():
    code = """
        import numpy as np, batchwell as bw
        for name in "aab":
            print(next(iter(bw.Loader(bw.from_arrays({name: np.arange(40)}), 40, shuffle=True)))[name].tolist())
    """
    orders = run_python(code).splitlines()
    assert len(set(orders)) == 3
    assert run_python(code).splitlines() == orders


def test_the_order_follows_the_seed_that_torch_was_given():
    torch = pytest.importorskip("torch")

    def order(before, after=None):
        torch.manual_seed(before)
        loader = bw.Loader(DATA, 8, shuffle=True)
        torch.manual_seed(before if after is None else after)
        return rows_of(loader)

    first, second, third, seeded_late = order(101), order(102), order(101), order(102, 103)
    assert first == third
    assert len({tuple(first), tuple(second), tuple(seeded_late)}) == 3


@pytest.mark.parametrize(
    "order",
    [
        {"batch_size": 4, "shuffle": True},
        {"batch_size": 4, "shuffle": "blocks"},
        {"batch_size": 4, "sampler": bw.samplers.Weighted(np.arange(40))},
        {"batch_size": 4, "sampler": lambda rng, epoch: rng.permutation(40)},
        {"batch_sampler": bw.samplers.Buckets("n", 100)},
    ],
)
def test_a_resume_adopts_the_saved_seed(order):
    first, second = bw.Loader(DATA, **order), bw.Loader(DATA, **order)
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    assert second.state_dict()["fingerprint"]["seed"] != state["fingerprint"]["seed"]
    second.load_state_dict(state)
    assert rows_of(second) + rows_of(second) == rows_of(batches) + rows_of(first)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_ranks_without_a_process_group_agree_although_torch_is_seeded_apart(is_sampled):
    torch = pytest.importorskip("torch")
    order, rows = {"sampler": torch.utils.data.RandomSampler(DATA)} if is_sampled else {"shuffle": True}, []
    for rank in range(5):
        torch.manual_seed(rank)
        rows += rows_of(bw.Loader(DATA, 2, shard=(rank, 5), **order))
    assert sorted(rows) == list(range(40))


RANK = """
    import json, sys, numpy as np, torch, batchwell as bw
    rank = int(sys.argv[1])
    torch.manual_seed(rank)
    data = bw.from_arrays({"n": np.arange(40)})
    early = bw.Loader(data, 5, shuffle=True, shard=True)
    torch.distributed.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
    if rank == 0:
        next(iter(bw.Loader(data.subset(slice(20)), 5, shuffle=True, shard=True)))
        next(iter(early))
    own_generator = torch.utils.data.RandomSampler(data, generator=torch.Generator().manual_seed(rank))
    loaders = {
        "early": early,
        "late": bw.Loader(data, 5, shuffle=True, shard=True),
        "stored": bw.Loader(data, 5, seed=rank, shard=True),
        "seed": bw.Loader(data, 5, shuffle=True, seed=rank, shard=True),
        "data": bw.Loader(data.subset(slice(rank, 30 + rank)), 5, shard=True),
        "data of a split": bw.Loader(torch.utils.data.random_split(range(40), [30, 10])[0], 5, shard=True),
        "batch_size": bw.Loader(data, 5 + rank, shard=True),
        "sampler's rows": bw.Loader(data, 5, sampler=own_generator, shard=True),
    }
    outcomes = {}
    for name, loader in loaders.items():
        try:
            outcomes[name] = [row for batch in loader for row in (batch["n"] if loader.dataset is data else [0])]
            outcomes[name] = list(map(int, outcomes[name]))
        except ValueError as error:
            outcomes[name] = str(error)
    print(json.dumps(outcomes))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


def test_the_ranks_of_a_process_group_agree_or_are_refused(tmp_path):
    pytest.importorskip("torch")
    variables = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with ThreadPoolExecutor(2) as pool:
        printed = pool.map(lambda rank: run_python(RANK, rank, tmp_path / "group", env=variables), range(2))
        first, second = map(json.loads, printed)
    for name in ("early", "late", "stored"):
        assert sorted(first[name] + second[name]) == list(range(40))
    for name in ("seed", "data", "data of a split", "batch_size", "sampler's rows"):
        (message,) = (outcome for outcome in (first[name], second[name]) if isinstance(outcome, str))
        assert f"differ in their loaders' {name.split()[0]}" in message
