"""Plans for several readers that share no cache, as Ray's actors are. No cluster is needed to follow them."""

from dataclasses import replace

import numpy as np
import pytest

import batchwell as bw
from batchwell.loader.handover import Handover
from batchwell.loader.iteration import LocalIteration
from batchwell.loader.loader import engine_of
from batchwell.loader.workers import Workers
from batchwell.samplers import Buckets
from tests.support import assert_same, write_hdf5

LENGTH, MEMORY = 4003, 150_000
X = np.arange(LENGTH)[:, None].repeat(32, axis=1)
KINDS = ["rows", "windows", "mix", "buckets"]
pytestmark = pytest.mark.filterwarnings("ignore:.*mixes only")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    arrays = {"x": X, "length": np.arange(LENGTH) % 7 + 1}
    return bw.open(write_hdf5(tmp_path_factory.mktemp("readers") / "d.h5", arrays, chunks=(10, 32), compression="gzip"))


def loader_of(kind, data, batch_size=16, **options):
    options = {"shuffle": True, "seed": 0, "memory": MEMORY, "num_workers": 0, "output": "x", **options}
    if kind == "buckets":
        return bw.Loader(data, batch_sampler=Buckets("length", 4 * batch_size), **options)
    if kind == "mix":
        data = bw.mix({"a": data.subset(range(2000)), "b": data.subset(range(2000, 4000))})
    return bw.Loader(
        data.episodes(ends=[LENGTH]).windows({"x": range(1)}) if kind == "windows" else data, batch_size, **options
    )


def plan_of(loader, readers, start=0, deals=()):
    engine = engine_of(loader)
    assert engine.order.mode == "blocks"
    return engine.plan(0, replace(engine.rank_slice(), readers=readers), start, deals)


def rows_of(plan, steps=None):
    batches = map(plan.batch, range(len(plan))[:steps])
    return [row for batch in batches for row in batch.rows[: batch.real].tolist()]


def all_rows(kind, data, hands):
    """Return an epoch's rows, sorted. Each hand of a mix holds the shares by itself, as each rank does."""
    if kind != "mix":
        return list(range(LENGTH))
    return sorted(
        row for rank in range(hands) for row in rows_of(plan_of(loader_of(kind, data, shard=(rank, hands)), 1))
    )


def follow(loader, plan, readers):
    """Check each reader's batches against the plan, and return the bytes that all of them decoded."""
    decoded = 0
    for reader in range(min(readers, len(plan))):
        workers = Workers(engine_of(loader).config, True, plan.steps.part)
        iteration = LocalIteration(workers, replace(plan, first=reader, stride=readers), Handover(), [])
        for step in range(reader, len(plan), readers):
            result, rows = iteration.next(), plan.batch(step).rows
            assert_same(result.batch.reshape(-1, 32), X[rows])
            decoded += result.costs.bytes_decoded if result.costs else 0
    return decoded


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("ranks", "readers"), [(1, 3), (2, 4)])
def test_each_row_comes_once_and_each_block_is_decoded_about_once(data, kind, ranks, readers):
    loaders = [loader_of(kind, data, shard=(rank, ranks)) for rank in range(ranks)]
    plans = [plan_of(loader, readers) for loader in loaders]
    assert sorted(row for plan in plans for row in rows_of(plan)) == all_rows(kind, data, ranks * readers)
    assert {len(plan) for plan in plans} == {engine_of(loaders[0]).order.step_count(0, plans[0].steps.part)}
    decoded = sum(follow(loader, plan, readers) for loader, plan in zip(loaders, plans, strict=True))
    # A mix cannot be cut at whole batches, so a reader's last ones reach into another's blocks.
    assert X[:4000].nbytes <= decoded < (1.4 if kind == "mix" else 1.1) * X.nbytes


@pytest.mark.parametrize("tail", [{}, {"pad_last": True, "output": ("x", "valid")}, {"drop_last": True}])
@pytest.mark.parametrize(("batch_size", "ranks"), [(1, 1), (16, 2), (500, 2), (2500, 1)])
def test_the_batches_have_the_sizes_of_one_reader(data, batch_size, ranks, tail):
    loader = loader_of("rows", data, batch_size, shard=(ranks - 1, ranks), **tail)
    alone, shared = ([plan.batch(step) for step in range(len(plan))] for plan in (plan_of(loader, n) for n in (1, 5)))
    assert [(len(batch.rows), batch.real) for batch in shared] == [(len(batch.rows), batch.real) for batch in alone]


@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_survives_any_changes_of_ranks_readers_and_batch_size(data, kind):
    rows, start, deals = [], 0, ()
    for ranks, readers, batch_size, steps in [
        (2, 3, 16, 7),
        (2, 3, 16, 9),
        (2, 3, 9, 5),
        (3, 1, 16, 8),
        (1, 4, 5, None),
    ]:
        size = 16 if kind == "buckets" else batch_size
        loaders = [loader_of(kind, data, size, shard=(rank, ranks)) for rank in range(ranks)]
        plans = [plan_of(loader, readers, start, deals) for loader in loaders]
        follow(loaders[-1], plans[-1], readers)
        rows += [row for plan in plans for row in rows_of(plan, steps)]
        start, deals = plans[0].steps.delivered((steps or 1) - 1), plans[0].deals
    assert sorted(rows) == all_rows(kind, data, 6)


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_readers_resume_the_same_batches(data, kind):
    whole = plan_of(loader_of(kind, data, shard=(1, 2)), 3)
    for taken in (7, len(whole) - 1):
        rest = plan_of(loader_of(kind, data, shard=(1, 2)), 3, whole.steps.delivered(taken - 1), whole.deals)
        assert rows_of(whole, taken) + rows_of(rest) == rows_of(whole)
