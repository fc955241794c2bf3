"""`batch_sampler=` gives the batches that torch's DataLoader does."""

import json

import numpy as np
import pytest

import batchwell as bw
from batchwell.samplers import Buckets
from tests.loader.streams import lists

torch = pytest.importorskip("torch")
NUMBERS = bw.from_arrays({"n": np.arange(103)})


@pytest.mark.parametrize("drop_last", [False, True])
def test_torch_s_batch_sampler_gives_what_its_loader_gives(drop_last):
    def sampler():
        inner = torch.utils.data.DistributedSampler(range(103), num_replicas=2, rank=1, seed=4)
        return torch.utils.data.BatchSampler(inner, 10, drop_last)

    ours = bw.Loader(NUMBERS, batch_sampler=sampler(), output="n")
    theirs = torch.utils.data.DataLoader(range(103), batch_sampler=sampler())
    assert (len(ours), ours.batch_size) == (len(theirs), None)
    for epoch in (0, 1, 5):
        theirs.batch_sampler.sampler.set_epoch(epoch)
        if epoch == 5:
            ours.batch_sampler.sampler.set_epoch(epoch)
        assert lists(ours) == lists(theirs)
    with pytest.raises(ValueError, match="already gives one rank's rows"):
        list(bw.Loader(NUMBERS, batch_sampler=sampler(), shard=(0, 2)))


@pytest.mark.parametrize("seed", range(20))
def test_ranks_take_equal_steps_and_resume_anywhere(seed):
    rng = np.random.default_rng(seed)
    batches = np.split(rng.permutation(103), np.unique(rng.integers(1, 103, rng.integers(1, 40))))
    ranks, drop_last = int(rng.integers(1, 6)), seed % 4 == 0 and len(batches) > 5

    def loaders(count):
        options = {"batch_sampler": batches, "output": "n", "drop_last": drop_last, "num_workers": 0}
        return [bw.Loader(NUMBERS, shard=(rank, count), **options) for rank in range(count)]

    steps = list(zip(*map(lists, loaders(ranks)), strict=True))
    assert len(steps) == len(loaders(ranks)[0])
    given = [batch for step in steps for batch in step]
    kept = batches[: len(batches) - len(batches) % ranks] if drop_last else batches
    assert [row for batch in given for row in batch] == np.concatenate(kept).tolist()
    assert all(batch and any(set(batch) <= set(whole) for whole in batches) for batch in given)
    first = loaders(ranks)[0]
    for done, _ in enumerate(first, 1):
        for count in (ranks, 1) if done < len(steps) and not drop_last else ():
            for loader in (resumed := loaders(count)):
                loader.load_state_dict(json.loads(json.dumps(first.state_dict())))
            rest = list(zip(*map(lists, resumed), strict=True))
            assert rest == steps[done:] or count != ranks
            assert [row for step in rest for batch in step for row in batch] == [
                row for step in steps[done:] for batch in step for row in batch
            ]


def test_foreign_data_takes_a_batch_sampler():
    assert lists(bw.Loader(range(9), batch_sampler=[[3, 1], (8,)])) == [[3, 1], [8]]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({}, TypeError, "needs a batch_size"),
        ({"batch_sampler": [[0]], "batch_size": 2}, ValueError, "Leave batch_size out"),
        ({"batch_sampler": [[0]], "shuffle": True}, ValueError, "Leave shuffle out"),
        ({"batch_sampler": [[0]], "pad_last": True}, ValueError, "Leave pad_last out"),
        ({"batch_sampler": [0, 1]}, TypeError, "pass sampler="),
        ({"batch_sampler": [[0], []]}, TypeError, "batch 1 of epoch 0"),
        ({"batch_sampler": [[0, 103]]}, IndexError, "row 103"),
        ({"batch_sampler": [[0]], "shard": (0, 2)}, ValueError, "drop_last=True"),
        ({"batch_sampler": Buckets("n", 100)}, ValueError, "row 101: 'n' has the length 101.*max_items to 102"),
        ({"batch_sampler": Buckets("m", 100)}, ValueError, "Unknown field for Buckets"),
    ],
)
def test_what_cannot_be_planned_is_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        list(bw.Loader(NUMBERS, **options))
