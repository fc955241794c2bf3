"""The product of source, view, order, memory, ranks, resume, workers and `max_errors`, against a NumPy model.

A seed fixes a case. To look further, set BATCHWELL_SEEDS to a range such as 1000:2000.
"""

import itertools
import json
import math
import os
import tracemalloc
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import batchwell as bw
from batchwell import transforms as T
from benchmarks.object_server import Server
from tests.loader.product_model import Sources, damage_chunk, lengths_of, pick
from tests.support import write_hdf5

ORDERS = (
    *("stored", "shuffled", "full", "blocks", "Weighted", "Balanced", "listed", "batch sampler"),
    *("Buckets", "Buckets of a sampler", "mix", "mix of mixes", "Buckets of a mix"),
)
MAX_ITEMS = 120
AMPLE = 2**30
# What comes on top of `memory`: batches that are made ahead, and the order.
BATCHES_BYTES = 5 << 20
# This stands for a sample that is a substitute or padding.
SKIPPED = (-1, -1, False)
FIRST_SEED, _, LAST_SEED = os.environ.get("BATCHWELL_SEEDS", "").partition(":")


def _seeds(count):
    return range(int(FIRST_SEED or 0), int(LAST_SEED or count))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("obstore")
    with Server(tmp_path_factory.getbasetemp()) as running:
        yield running


class Case:
    """Random data under one of the orders, and the checks of its loaders."""

    def __init__(self, seed, folder, server, *, is_large):
        self.rng = rng = np.random.default_rng([seed, is_large])
        self.order = ORDERS[seed % len(ORDERS)]
        self.sources = Sources(rng, folder, f"{server.address}/{folder.name}", is_large=is_large)
        self.is_mix = "mix" in self.order
        parts = 3 if self.order == "mix of mixes" else 2 if self.is_mix else 1
        self.views = [
            self.sources.view(6000 // parts if is_large else int(rng.integers(60, 500))) for _ in range(parts)
        ]
        self.damaged = [self.sources.is_damaged(view) for view in self.views]
        if all(damaged.all() for damaged in self.damaged):
            pytest.skip("No row is intact.")
        self.data = self._mix() if self.is_mix else self.views[0].data
        self.listed = self.allowed = self.bucket_field = None
        self.options = {"seed": seed, "num_workers": 0, **self._order_options()}
        if "batch_sampler" not in self.options:
            self.options |= {"batch_size": 16 if is_large else pick(rng, 5, 16, 33), "pad_last": rng.random() < 0.2}
        if self.sources.damaged_rows:
            self.options["max_errors"] = 10**6
        if rng.random() < 0.3 and not self.sources.offsets:
            self.options["transforms"] = {"x": [T.RandomHorizontalFlip()]}
        shares = (6, 6, 6, None) if is_large else (2, 5, 20, None)
        self.options["memory"] = self.sources.stored_bytes // share if (share := pick(rng, *shares)) else AMPLE
        self.ranks = pick(rng, 1, 1, 2, 3)
        # pytest shows this for a case that fails.
        print(self.order, self.ranks, self.sources.notes, {k: v for k, v in self.options.items() if np.isscalar(v)})

    def _mix(self):
        weights = self.rng.integers(1, 5, 4)
        named = {f"part{number}": view.data for number, view in enumerate(self.views)}
        self.shares = weights[:2] / weights[:2].sum()
        if self.order == "mix of mixes":
            last = named.pop("part2")
            named = {"inner": bw.mix(named, weights[2:].tolist()), "part2": last}
            self.shares = [*(self.shares[0] * weights[2:] / weights[2:].sum()), self.shares[1]]
        return bw.mix(named, weights[:2].tolist(), length=pick(self.rng, None, len(self.views[0])))

    def _order_options(self):
        """The arguments of the order. Sets `allowed`, the rows it may give, and `listed` if it must give those."""
        rng, count, options = self.rng, len(self.data), {}
        if "Buckets" in self.order:
            self.bucket_field = pick(
                rng, "length", *(name for name in self.sources.varying if name in self.data.fields)
            )
            options["batch_sampler"] = bw.samplers.Buckets(self.bucket_field, MAX_ITEMS)
        if self.is_mix:
            return options or {"shuffle": pick(rng, True, True, False)}
        self.allowed = np.flatnonzero(rng.random(count) < 0.7)
        if self.order == "Weighted":
            weights = np.isin(np.arange(count), self.allowed) * (1 + rng.random(count))
            self.listed = pick(rng, None, self.allowed)
            return {"sampler": bw.samplers.Weighted(weights, len(self.allowed), replacement=self.listed is None)}
        if self.order == "Balanced":
            self.allowed = np.arange(count)
            return {"sampler": bw.samplers.Balanced("label")}
        if self.order in ("listed", "batch sampler", "Buckets of a sampler"):
            self.listed = self.allowed = listed = rng.choice(self.allowed, count)
            if self.order == "batch sampler":
                return {"batch_sampler": [batch.tolist() for batch in np.array_split(listed, count // 7 + 1)]}
            return options | {"sampler": pick(rng, listed.tolist(), lambda rng, epoch: rng.permutation(listed))}
        self.listed = self.allowed = np.arange(count)
        return options or {"shuffle": {"stored": False, "shuffled": True}.get(self.order, self.order)}

    def loaders(self, ranks, state=None, **options):
        loaders = [bw.Loader(self.data, shard=(rank, ranks), **self.options | options) for rank in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loaders

    def samples(self, batch):
        """Check a batch's values, and return the source and the row of each sample, and whether it was flipped."""
        rows = batch["index"]
        sources = batch["source"] if self.is_mix else np.zeros_like(rows)
        flipped = np.zeros(len(rows), bool)
        if "transforms" in self.options:
            flipped = batch["x"][:, 0, 0] > batch["x"][:, 0, -1]
            batch["x"][flipped] = batch["x"][flipped, :, ::-1]
        for source, view in enumerate(self.views):
            (at,) = np.nonzero(sources == source)
            assert not self.damaged[source][rows[at]].any(), "a damaged row is given"
            for name, stored_rows in view.rows.items():
                expected = self.sources.values(name, stored_rows[rows[at]])
                if isinstance(expected, list):
                    assert [list(batch[name][place]) for place in at] == [list(value) for value in expected], name
                else:
                    assert np.array_equal(batch[name][at], expected), name
        assert self.is_mix or np.isin(rows, self.allowed).all(), "a row is not one of the order's"
        if self.bucket_field:
            longest = lengths_of(batch["row"]).max() + (self.bucket_field == "length")
            assert len(rows) * longest <= MAX_ITEMS
        samples = zip(sources.tolist(), rows.tolist(), flipped.tolist(), strict=True)
        is_valid = batch.get("valid", np.ones(len(rows), bool))
        return [sample if valid else SKIPPED for sample, valid in zip(samples, is_valid, strict=True)]

    def run(self, loaders, steps=None):
        """For each rank, the checked samples of each step."""
        ranks = [[self.samples(batch) for batch in itertools.islice(loader, steps)] for loader in loaders]
        assert len({len(batches) for batches in ranks}) == 1, "the ranks differ in their steps"
        return ranks

    def check_epoch(self, ranks, skipped):
        """Check that an epoch gave each of its positions once, but for the `skipped` ones."""
        given = _count(ranks)
        rows = Counter(row for _, row, _ in given.elements())
        if self.listed is not None:
            is_damaged = self.damaged[0][self.listed]
            assert rows == Counter(self.listed[~is_damaged].tolist())
            assert skipped == is_damaged.sum()
        assert rows.total() + skipped == len(self.allowed if self.order == "Weighted" else self.data)
        if self.order == "stored" and self.ranks == 1:
            assert list(rows) == sorted(rows)
        for source, view in enumerate(self.views) if self.is_mix else ():
            times = np.bincount([row for of, row, _ in given.elements() if of == source], minlength=len(view))
            share = self.shares[source] * len(self.data)
            assert share - 3 * self.ranks - skipped <= times.sum() <= share + 3 * self.ranks
            # An epoch may start in one round of a source, and end in another.
            sound = times[~self.damaged[source]]
            assert sound.max(initial=0) <= math.ceil(share / len(view)) + 1
            assert sound.min(initial=AMPLE) >= share // len(view) - 1

    def check_resume(self, epoch, expected):
        """Stop twice within an epoch, each time going on with other ranks and workers."""
        rng, steps = self.rng, len(expected[0])
        if steps < 2:
            return
        stop = int(rng.integers(1, steps))
        loaders = self.loaders(self.ranks, num_workers=2)
        for loader in loaders:
            loader.set_epoch(epoch)
        assert self.run(loaders, stop) == [batches[:stop] for batches in expected], "workers change the batches"
        state = _shared_state(loaders)
        rest = [batches[stop:] for batches in expected]
        assert self.run(self.loaders(self.ranks, state, num_workers=pick(rng, 0, 2))) == rest

        # Under other ranks, such a mix may end the epoch with other rows. test_any_order.py checks which.
        may_differ = self.is_mix and loaders[0].stats()["shuffle"] == "blocks"
        given = Counter()
        for steps in (max(1, len(rest[0]) // 8), None):
            ranks = pick(rng, *{1, 2, 3, 4} - {len(loaders)})
            memory = pick(rng, self.options["memory"], self.options["memory"], self.options["memory"] * 2)
            try:
                loaders = self.loaders(ranks, state, num_workers=pick(rng, 0, 2), memory=memory)
                batches = self.run(loaders, steps)
            except ValueError as error:
                # No design could give each rank a row in each step.
                if "equally many steps" in str(error) and (_count(rest) - given).total() < 2 * ranks:
                    return
                raise
            given += _count(batches)
            state = _shared_state(loaders)
            if state["position"] == state["fingerprint"]["length"]:
                break
        if not may_differ:
            assert given == _count(rest), "a resume on other ranks changes the rows or their draws"
        elif not self.sources.damaged_rows:
            assert given.total() == _count(rest).total()


def _count(ranks):
    return Counter(sample for batches in ranks for batch in batches for sample in batch if sample != SKIPPED)


def _shared_state(loaders):
    states = [loader.state_dict() for loader in loaders]
    assert all(state == states[0] for state in states)
    return states[0]


def _total(loaders, key):
    return sum(loader.stats()[key] for loader in loaders)


def _first_loaders(case):
    """The loaders of a case. If its sorted rows would barely mix, it takes the way out that the refusal offers."""
    try:
        return case.loaders(case.ranks)
    except ValueError as error:
        if not (case.sources.is_sorted and case.options["memory"] < AMPLE and "shuffle='blocks'" in str(error)):
            raise
    case.options["shuffle"] = "blocks"
    return case.loaders(case.ranks)


def _run_epoch(case, loaders):
    ranks = case.run(loaders)
    case.check_epoch(ranks, sum(len(loader.stats()["skipped_rows"]) for loader in loaders))
    return ranks


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", _seeds(5 * len(ORDERS)))
def test_every_row_comes_once_with_its_values(seed, tmp_path, server):
    case = Case(seed, tmp_path, server, is_large=False)
    loaders = _first_loaders(case)
    epochs = [_run_epoch(case, loaders) for _ in range(case.rng.integers(1, 3))]
    case.check_resume(len(epochs) - 1, epochs[-1])


def _most_decoded_bytes(case, loaders, has_warned):
    """What the manual allows one epoch to decode, on all the ranks."""
    stored, memory = case.sources.stored_bytes, case.options["memory"]
    if memory == AMPLE:
        return 1.05 * case.ranks * stored
    if loaders[0].stats()["shuffle"] == "blocks":
        shares = zip(case.shares if case.is_mix else [1], case.views, strict=True)
        return 1.5 * stored * math.ceil(max(share * len(case.data) / len(view) for share, view in shares))
    # Rows are decoded once for each stretch that fits. Windows have no such bound, but say if they cost much.
    delivered = _total(loaders, "bytes_delivered")
    most = math.inf if case.sources.offsets else stored * (case.ranks + 1.5 * delivered / memory)
    return most if has_warned else min(most, case.ranks * stored + 5 * delivered)


def _peak_bytes(loader):
    """The most that Python, NumPy and Arrow hold during a pass."""
    arrow_before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        arrow_peak = max(pa.total_allocated_bytes() for _ in loader) - arrow_before
        return tracemalloc.get_traced_memory()[1] + arrow_peak
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", _seeds(len(ORDERS)))
def test_decoding_and_memory_are_bounded(seed, tmp_path, server):
    case = Case(seed, tmp_path, server, is_large=True)
    case.options |= {"num_workers": 2 * (seed % 2), "prefetch": 2}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaders = _first_loaders(case)
        _run_epoch(case, loaders)
    costs = [warning for warning in caught if "for each that" in str(warning.message)]
    assert len(costs) <= case.ranks * len(case.views), "a cost is told more than once"
    # A substitute is decoded by itself, and a window of it may lie in two chunks.
    substitutes = sum(len(loader.stats()["skipped_rows"]) for loader in loaders) * 2 * case.sources.chunk_bytes
    assert _total(loaders, "bytes_decoded") <= _most_decoded_bytes(case, loaders, bool(costs)) + substitutes

    # The epoch above has compiled the kernels, which takes more memory than the data has.
    if case.options["memory"] < AMPLE:
        most = 1.25 * case.options["memory"] + BATCHES_BYTES
        assert most < case.sources.stored_bytes / 2
        assert _peak_bytes(case.loaders(case.ranks)[0]) < most


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("share", [None, 3])
@pytest.mark.parametrize("offsets", [0, range(2)])
def test_a_damaged_chunk_does_not_make_the_rows_around_it_costly(tmp_path, offsets, share):
    x = np.repeat(np.arange(8000, dtype="i4"), 256).reshape(-1, 256)
    path = write_hdf5(tmp_path / "a.h5", {"x": x}, chunks=(20, 256), compression="gzip")
    damage_chunk(path, "x", 77)
    data = bw.open(path).episodes().windows({"x": offsets}) if offsets else bw.open(path)
    memory = x.nbytes // share if share else AMPLE
    loader = bw.Loader(data, 128, shuffle=True, seed=0, memory=memory, max_errors=21, num_workers=2, prefetch=2)
    given = np.concatenate([batch["x"][batch["valid"]].reshape(batch["valid"].sum(), -1)[:, 0] for batch in loader])
    assert sorted(given) == [row for row in range(len(data)) if not 1540 - bool(offsets) <= row < 1560]
    assert loader.stats()["bytes_decoded"] < 1.5 * x.nbytes
    assert _peak_bytes(loader) < (memory if share else 0) * 1.25 + BATCHES_BYTES
