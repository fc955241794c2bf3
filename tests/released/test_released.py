"""What releases promise: stored files load, seeded streams repeat, and saved states resume."""

import contextlib
import pickle
import warnings

import numpy as np
import pytest

import batchwell as bw
from tests.released.cases import CASES
from tests.released.inputs import DATA
from tests.released.pickles import PICKLES, behaviour, pickle_path
from tests.released.recording import recorded, two_epochs, values_path
from tests.released.states import EPOCH, ORDERED, SMALL_FOR_NETCDF, chunked, loaders_of, netcdf, netcdf_windows, rows_of

STREAMS, BEHAVIOURS = recorded("streams"), recorded("pickles")
# The last were saved by `batchwell.ray.Loader(..., actors=3)`, under which each actor has blocks of its own.
STATES = {
    f"v{version}-{key}": run
    for version in (1, 2, 3, 4, "3_of_actors")
    for key, run in recorded(f"states_version{version}").items()
}


@pytest.fixture(autouse=True)
def _in_data_folder():
    with contextlib.chdir(DATA):
        yield


@pytest.mark.parametrize("name", CASES)
def test_a_seeded_stream_repeats(name):
    stream = two_epochs(CASES[name])
    assert stream.digests == STREAMS[name]
    if not stream.exact:
        with np.load(values_path(name)) as file:
            errors = np.abs(np.concatenate(stream.values).astype(np.float64) - file["values"])
        assert errors.max() <= CASES[name].within
        # Another processor may tip a few values to the next level. Another rule for rounding would move many.
        assert np.mean(errors > 1e-5) <= 0.02


def case_and_ranks(key):
    name, _, ranks = key.partition("-")[2].rpartition("-on")
    return name, int(ranks)


def resumed(key, state):
    loaders = loaders_of(*case_and_ranks(key))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* do not fit in memory", UserWarning)
        for loader in loaders:
            loader.load_state_dict(state)
    return loaders


@pytest.mark.parametrize("key", STATES)
def test_a_state_from_mid_epoch_gives_the_rows_not_yet_delivered(key):
    loaders = resumed(key, STATES[key]["middle"])
    rows = rows_of([next(zip(*loaders, strict=True))])
    # The resumed run is saved and resumed in its turn.
    rows += rows_of(zip(*resumed(key, loaders[0].state_dict()), strict=True))
    compared = list if case_and_ranks(key)[0] in ORDERED else sorted
    assert compared(rows) == compared(STATES[key]["remaining"])


@pytest.mark.parametrize("key", STATES)
def test_a_state_from_an_epochs_end_goes_on_with_the_next(key):
    loaders = resumed(key, STATES[key]["end"])
    rows = rows_of(zip(*loaders, strict=True))
    assert loaders[0].state_dict()["epoch"] == EPOCH + 1
    uninterrupted = loaders_of(*case_and_ranks(key))
    for loader in uninterrupted:
        loader.set_epoch(EPOCH + 1)
    assert sorted(rows) == sorted(rows_of(zip(*uninterrupted, strict=True)))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("place", ["middle", "end"])
def test_an_earlier_state_is_checked_by_seed_order_and_length(version, place):
    state = STATES[f"v{version}-full-on1"][place]
    bw.Loader(bw.from_arrays({"other": np.zeros(62)}), 4, shuffle=True, seed=3).load_state_dict(state)
    for data, options, cause in [
        (chunked().subset(slice(61)), {"shuffle": True, "seed": 3}, "other data"),
        (chunked(), {"shuffle": True, "seed": 4}, "seed=3"),
        (chunked(), {"seed": 3}, "another order"),
    ]:
        with pytest.raises(ValueError, match=cause):
            bw.Loader(data, 4, **options).load_state_dict(state)


def test_a_full_shuffle_of_rows_that_no_longer_fit_resumes():
    with pytest.warns(UserWarning, match="mixes only"):
        loader = bw.Loader(netcdf(unpack=True), 4, shuffle=True, seed=3, memory=2 * SMALL_FOR_NETCDF)
    run = STATES["v2-netcdf-no-longer-fitting-on1"]
    loader.load_state_dict(run["middle"])
    assert [row for batch in loader for row in 2 * (batch["t2m"][:, 0, 0] - 270)] == run["remaining"]


@pytest.mark.filterwarnings("ignore:.*mixes only")
def test_pools_of_windows_that_are_now_decoded_resume_between_epochs():
    loader = bw.Loader(netcdf_windows(unpack=True), 4, shuffle=True, seed=3, memory=SMALL_FOR_NETCDF)
    with pytest.raises(ValueError, match="unpack=False"):
        loader.load_state_dict(STATES["v2-pools-of-windows-on1"]["middle"])
    loader.load_state_dict(STATES["v2-pools-of-windows-on1"]["end"])
    assert sorted(rows_of([loader])) == list(range(60))


@pytest.mark.parametrize("name", PICKLES)
def test_a_fuel_pickle_loads_and_goes_on(name):
    assert behaviour(pickle.loads(pickle_path(name).read_bytes())) == BEHAVIOURS[name]
