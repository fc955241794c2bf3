"""Streams, saved states and pickles are those of the release. A failure here is mended in the code, not the data."""

import pickle
import shutil

import numpy as np
import pytest

import batchwell as bw
from tests.released.cases import CASES, SOURCES
from tests.released.inputs import DATA
from tests.released.pickles import PICKLES, behaviour, pickle_path
from tests.released.recording import orders, recorded, resume, run, values_path

STREAMS, ORDERS, BEHAVIOURS = recorded("streams"), recorded("orders"), recorded("pickles")


@pytest.fixture(scope="module")
def copied_data(tmp_path_factory):
    """Nothing that is recorded may depend on where the files lie, or on when they were written."""
    return shutil.copytree(DATA, tmp_path_factory.mktemp("released") / "data", copy_function=shutil.copyfile)


@pytest.fixture(autouse=True)
def _in_copied_data(copied_data, monkeypatch):
    monkeypatch.chdir(copied_data)


def assert_ends_as_recorded(name, values):
    if CASES[name].within is None:
        return
    found = np.concatenate(values).astype(np.float64)
    with np.load(values_path(name)) as file:
        errors = np.abs(found - file["values"][-len(found) :])
    assert errors.max() <= CASES[name].within
    # Another processor may tip a few values to the next level. Another rule for rounding would move many.
    assert np.mean(errors > 1e-5) <= 0.02


def as_version_1(state, recorded, case):
    """Version 2 adds the window's sizes, and holds a digest of a sampler's weights where 1 had one of its draws."""
    assert state["version"] == 2
    fingerprint = {key: value for key, value in state["fingerprint"].items() if key != "window"}
    if isinstance(case.options.get("sampler"), bw.samplers.Balanced | bw.samplers.Weighted):
        fingerprint["rows"] = fingerprint["rows"] and recorded["fingerprint"]["rows"]
    return {**state, "version": 1, "fingerprint": fingerprint}


def test_every_case_is_recorded_and_every_recording_has_its_case():
    assert (set(STREAMS), set(ORDERS), set(BEHAVIOURS)) == (set(CASES), set(SOURCES), set(PICKLES))


@pytest.mark.parametrize("name", CASES)
def test_the_stream_and_its_states(name):
    entry, values = run(CASES[name])
    assert list(entry["digests"].items()) == list(STREAMS[name]["digests"].items())
    assert_ends_as_recorded(name, values)
    states = {key: as_version_1(entry[key], STREAMS[name][key], CASES[name]) for key in entry if key.endswith("state")}
    assert entry | states == STREAMS[name]


@pytest.mark.parametrize("name", CASES)
def test_the_recorded_state_resumes(name):
    entry = STREAMS[name]
    stream = resume(CASES[name], entry["state"])
    assert stream.digests == {field: digests[entry["step"] :] for field, digests in entry["digests"].items()}
    assert_ends_as_recorded(name, stream.values)


@pytest.mark.parametrize("name", SOURCES)
def test_the_order_at_each_memory_limit(name):
    assert orders(SOURCES[name]) == ORDERS[name]


@pytest.mark.parametrize("name", PICKLES)
def test_a_fuel_pickle_loads_and_goes_on(name):
    assert behaviour(pickle.loads(pickle_path(name).read_bytes())) == BEHAVIOURS[name]
