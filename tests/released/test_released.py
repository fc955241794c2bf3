"""What releases promise: stored files load, seeded streams repeat, and saved states resume."""

import contextlib
import pickle
import warnings

import numpy as np
import pytest

from tests.released.cases import CASES
from tests.released.inputs import DATA
from tests.released.pickles import PICKLES, behaviour, pickle_path
from tests.released.recording import recorded, two_epochs, values_path
from tests.released.states import EPOCH, ORDERED, loaders_of, rows_of

STREAMS, BEHAVIOURS = recorded("streams"), recorded("pickles")
STATES = {f"v{version}-{key}": run for version in (1, 2) for key, run in recorded(f"states_version{version}").items()}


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


@pytest.mark.parametrize("name", PICKLES)
def test_a_fuel_pickle_loads_and_goes_on(name):
    assert behaviour(pickle.loads(pickle_path(name).read_bytes())) == BEHAVIOURS[name]
