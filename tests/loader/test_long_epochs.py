"""An epoch of very many rows is computed and never listed, so a rank pays for its own rows alone."""

import itertools
import json
import sys

import numpy as np
import pytest

import batchwell as bw
from tests.loader.streams import numbers
from tests.support import DATA, assert_same, run_python

LARGE = 2**24 + 4321


def shuffled(count, batch_size, **options):
    return bw.Loader(
        numbers(count), batch_size, **{"seed": 0, "shuffle": True, "output": "index", "num_workers": 0, **options}
    )


def chi_squared_is_plausible(counts):
    """Tell whether counts that should be equal are within five standard deviations, on either side."""
    expected, freedom = counts.mean(), counts.size - 1
    return abs(((counts - expected) ** 2 / expected).sum() - freedom) < 5 * (2 * freedom) ** 0.5


def test_the_computed_shuffle_has_every_row_once_and_no_pattern():
    (rows,) = shuffled(LARGE, LARGE)
    assert (np.bincount(rows) == 1).all()
    high, low = rows * 64 // LARGE, rows % 64
    assert chi_squared_is_plausible(np.bincount(high * 64 + np.arange(LARGE) * 64 // LARGE))
    assert chi_squared_is_plausible(np.bincount(low * 64 + np.arange(LARGE) % 64))
    # The network works on halves of 12 and 13 bits, so positions that differ in one half are the likeliest to be alike.
    for lag, part in itertools.product((1, 2, 4096, 8192), (high, low)):
        assert chi_squared_is_plausible(np.bincount(part[lag:] * 64 + part[:-lag]))


def test_over_many_epochs_a_position_gets_any_row():
    loader = shuffled(LARGE, 2)
    firsts = np.array([next(iter(loader)) for _ in range(4000)]) * 8 // LARGE
    assert chi_squared_is_plausible(np.bincount(firsts[:, 0] * 8 + firsts[:, 1], minlength=64))


def test_ranks_and_a_resume_follow_the_one_computed_order():
    whole = next(iter(shuffled(LARGE, 60)))
    assert_same(np.concatenate([next(iter(shuffled(LARGE, 20, shard=(rank, 3)))) for rank in range(3)]), whole)
    first, second = shuffled(LARGE, 25), shuffled(LARGE, 35)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert_same(next(iter(second)), whole[25:])


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_state_of_a_long_epoch_resumes_its_own_shuffle(version):
    kept = json.loads((DATA / "states/large.jsonl").read_text().splitlines()[version - 1])
    first, second = shuffled(LARGE, 2), shuffled(LARGE, 3)
    first.load_state_dict(kept["state"])
    rows = next(iter(first)).tolist()
    second.load_state_dict(first.state_dict())
    assert (kept["state"]["version"], rows + next(iter(second)).tolist()) == (version, kept["next"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_rank_of_many_takes_no_memory_for_the_rows_of_the_others(tmp_path):
    code = """
        import itertools, numpy as np, batchwell as bw
        from tests.support import resident_bytes
        np.lib.format.open_memmap("x.npy", "w+", "uint8", (10**9,))
        data = bw.open("x.npy")
        list(bw.Loader(data.subset(slice(2**25)), 256, shuffle=True, shard=(0, 512), memory=1))
        before = resident_bytes("VmHWM")
        list(itertools.islice(bw.Loader(data, 256, shuffle=True, shard=(3, 512)), 20))
        print(resident_bytes("VmHWM") - before)
    """
    # The first run may have to compile, which takes memory too.
    assert [int(run_python(code, cwd=tmp_path)) for _ in range(2)][1] < 8 << 20


def test_a_weighted_epoch_is_never_listed():
    sampler = bw.samplers.Weighted([1, 0, 3], num_samples=10**12)
    loader = bw.Loader(numbers(3), 4000, sampler=sampler, shard=(3, 512), output="index", seed=0)
    counts = np.bincount(next(iter(loader)))
    assert counts[1] == 0
    assert 2.6 < counts[2] / counts[0] < 3.4
    state, other = loader.state_dict(), bw.samplers.Weighted([1, 1, 3], num_samples=10**12)
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="another order"):
        bw.Loader(numbers(3), 4000, sampler=other, seed=0).load_state_dict(state)
