"""Tests a mix that changes its weights, its sources, its length and its number of ranks, without repeating a row."""

import itertools
import json

import numpy as np
import pytest

import batchwell as bw
from tests.support import assert_same, write_hdf5

pytestmark = pytest.mark.filterwarnings("ignore:.*mixes only")

SIZES = {"web": 601, "books": 403, "code": 302, "few": 7}
MEMORIES = pytest.mark.parametrize("memory", ["1GiB", "90KB"])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Rows that hold their source's number times 10,000, plus their own. All but the last source are compressed."""
    folder, opened = tmp_path_factory.mktemp("phases"), {}
    for number, (name, size) in enumerate(SIZES.items()):
        rows = np.repeat(np.arange(size) + 10_000 * number, 64).reshape(-1, 64)
        write_hdf5(folder / f"{name}.h5", {"x": rows}, chunks=(5, 64), compression="gzip")
        opened[name] = bw.from_arrays({"x": rows}) if name == "few" else bw.open(folder / f"{name}.h5")
    return opened


def run(mixed, ranks, steps, state=None, memory="1GiB", batch_size=6):
    """Return the rows of some steps in the order of their positions, going on through epochs, and the state then."""
    options = {"seed": 1, "memory": memory, "num_workers": 0, "output": "x"}
    loaders = [bw.Loader(mixed, batch_size, shard=(rank, ranks), **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    epochs = (itertools.chain.from_iterable(itertools.repeat(loader)) for loader in loaders)
    rows = []
    for step in itertools.islice(zip(*epochs, strict=True), steps):
        takes_turns = loaders[0].stats()["shuffle"] == "blocks"
        turns = np.concatenate([np.arange(len(batch)) for batch in step]) * takes_turns
        rows += np.concatenate(step)[np.argsort(turns, kind="stable"), 0].tolist()
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return rows, loaders[0].state_dict()


def assert_no_early_repeats(rows):
    for number, size in enumerate(SIZES.values()):
        drawn = [row for row in rows if row // 10_000 == number]
        for start in range(0, len(drawn), size):
            assert len(set(drawn[start : start + size])) == len(drawn[start : start + size])


def shares(rows):
    return np.bincount(np.array(rows) // 10_000, minlength=4) / len(rows)


@MEMORIES
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_shares_change_at_their_positions(sources, memory, ranks):
    mixed = bw.mix(sources, [3, 1, 0, 0], 700, then={1001: [0, 1, 2, 1], 1900: [1, 0, 0, 0]})
    rows, _ = run(mixed, ranks, 450 // ranks, memory=memory)
    for part, expected in ((rows[:1001], [3, 1, 0, 0]), (rows[1001:1900], [0, 1, 2, 1]), (rows[1900:], [1, 0, 0, 0])):
        np.testing.assert_allclose(shares(part), np.divide(expected, sum(expected)), atol=0.01)
        assert (shares(part) > 0).tolist() == [weight > 0 for weight in expected]
    assert_no_early_repeats(rows)


@MEMORIES
@pytest.mark.parametrize("seed", range(8))
def test_any_history_of_ranks_and_phases_repeats_no_row(sources, memory, seed):
    rng = np.random.default_rng(seed)
    length, then, rows, state = [10**12, 720, 1001][seed % 3], {}, [], None
    first = {"few": 1, "web": 3} if seed % 2 else {"few": 1}
    known = list(first)
    for _ in range(5):
        mixed = bw.mix({name: sources[name] for name in known}, first, length, then)
        more, state = run(mixed, int(rng.integers(1, 5)), int(rng.choice([1, 30, 40, 60])), state, memory)
        rows += more
        known += [name for name in sources if name not in known][:1]
        then[len(rows) + int(rng.integers(50))] = {name: int(rng.integers(1, 4)) for name in known}
    assert_no_early_repeats(rows)
    assert len(set(np.array(rows) // 10_000)) > 2


def test_other_ranks_after_an_epochs_end_repeat_no_row(sources):
    mixed = bw.mix(sources, [3, 2, 1, 0], 360)
    rows, state = run(mixed, 2, 30, memory="90KB")
    assert state["position"] == 360
    rows += run(mixed, 4, 60, state, "90KB")[0]
    assert_no_early_repeats(rows)


@MEMORIES
def test_a_phase_that_is_added_later_gives_the_run_that_had_it_from_the_start(sources, memory):
    phase = {500: [1, 1, 2, 0]}
    whole, _ = run(bw.mix(sources, [1, 1, 0, 0], 2000, phase), 2, 100, memory=memory)
    begun, state = run(bw.mix(sources, [1, 1, 0, 0], 2000, {900: [1, 1, 2, 0]}), 2, 40, memory=memory)
    assert_same(begun + run(bw.mix(sources, [1, 1, 0, 0], 2000, phase), 2, 60, state, memory)[0], whole)


@MEMORIES
def test_a_run_that_has_ended_can_be_made_longer(sources, memory):
    rows, state = run(bw.mix(sources, length=120), 2, 10, memory=memory)
    more, state = run(bw.mix(sources, length=10**6), 2, 20, state, memory)
    assert (state["epoch"], state["position"]) == (0, 360)
    assert rows + more == run(bw.mix(sources, length=10**6), 2, 30, memory=memory)[0]


def test_each_block_is_decoded_about_once_on_the_new_ranks(sources):
    mixed = bw.mix({"web": sources["web"]}, length=10**12, then={300: [1]})
    _, state = run(mixed, 2, 5, memory="40KB")
    decoded = 0
    for rank in range(3):
        loader = bw.Loader(mixed, 6, shard=(rank, 3), memory="40KB", num_workers=0)
        loader.load_state_dict(state)
        list(itertools.islice(loader, 130))
        decoded += loader.stats()["bytes_decoded"]
    assert decoded < 1.5 * 3 * 130 * 6 * 512


def test_a_state_of_another_past_is_refused(sources):
    _, state = run(bw.mix(sources, [1, 1, 0, 0], 100), 1, 25)
    other_code, other_web = ({**sources, name: sources[name].subset(slice(1, None))} for name in ("code", "web"))
    run(bw.mix(other_code, [1, 1, 0, 0], 100), 1, 1, state)
    for mixed, cause in [
        (bw.mix(sources, [1, 1, 0, 0], 100, {140: [1, 2, 0, 0]}), "shares"),
        (bw.mix(dict(reversed(sources.items())), [0, 0, 1, 1], 100), "shares"),
        (bw.mix(sources, [1, 1, 0, 0], 200), "length=100"),
        (bw.mix(other_web, [1, 1, 0, 0], 100), "source 'web'"),
        (sources["web"], "other data"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(mixed, 1, 1, state)


def test_buckets_take_phases_between_epochs():
    parts = {name: bw.from_arrays({"n": np.arange(1, 21)}) for name in "ab"}
    options = {"batch_sampler": bw.samplers.Buckets("n", 40), "output": "source"}
    loader = bw.Loader(bw.mix(parts, [1, 0], 20, {20: [0, 1]}), **options)
    assert [set(np.concatenate(list(loader))) for _ in range(2)] == [{0}, {1}]
    with pytest.raises(ValueError, match="multiple of the mix's length"):
        bw.Loader(bw.mix(parts, [1, 0], 20, {10: [0, 1]}), **options)


def test_bad_phases(sources):
    for then, cause in (({0: [1] * 4}, "at least 1"), ({5: [1]}, "a number for each"), ({5: {"web": 1}}, "a weight")):
        with pytest.raises(ValueError, match=cause):
            bw.mix(sources, then=then)
    with pytest.raises(ValueError, match="outermost"):
        bw.mix({"inner": bw.mix(sources, then={5: [1] * 4})})
