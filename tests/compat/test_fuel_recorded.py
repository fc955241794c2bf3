"""Every case that was recorded from Fuel gives Fuel's result, except where that was a fault."""

import hashlib
import json

import h5py
import numpy as np
import pytest

from batchwell.compat.fuel import H5PYDataset, PytablesDataset
from tests.support import DATA

FUEL = DATA / "fuel"
H5PY_FILES = ["slices", "overlap", "offsets", "refs", "vlen", "ilsvrc"]
PYTABLES_FILES = ["pytables_plain", "pytables_blosc"]

# By file and arguments: the right rows of features and of targets, or the right error.
CORRECTED = {
    ("offsets", "train", "test"): ([*range(7)], [3, 4, 5, 6, 0, 1, 2]),
    ("offsets", "test", "train"): ([*range(7)], [3, 4, 5, 6, 0, 1, 2]),
    ("refs", "per_source"): ([1, 5, 8], [9, 4, 0]),
    ("overlap", "empty_at_end"): ([], []),
    ("overlap", "train", "empty"): ([*range(10)], [*range(10)]),
    ("overlap", "only_x", "only_y", "train"): ValueError,
    ("slices",): ValueError,
    ("slices", "test", "[]"): ([], []),
    ("slices", "test", "{'ndarray': [4, 0]}"): ([16, 20], [16, 20]),
    ("slices", "test", "{'slice': [0, 6, 2]}"): ([16, 18, 20], [16, 18, 20]),
}


def recorded(name):
    return json.loads((FUEL / f"{name}.expected.json").read_text())


def cases(names):
    pairs = [(name, index, case) for name in names for index, case in enumerate(recorded(name)["cases"])]
    return pytest.mark.parametrize(("name", "case"), [pytest.param(n, c, id=f"{n}-{i}") for n, i, c in pairs])


def revived(value):
    if not isinstance(value, dict):
        return value
    ((kind, items),) = value.items()
    return {"slice": lambda parts: slice(*parts), "ndarray": np.array, "tuple": tuple}[kind](items)


def assert_recorded(actual, expected):
    if "items" in expected or "pylist" in expected:
        assert isinstance(actual, list) if "pylist" in expected else (actual.dtype, actual.ndim) == (object, 1)
        for item, expected_item in zip(actual, expected.get("items") or expected["pylist"], strict=True):
            assert_recorded(item, expected_item)
        return
    assert (str(actual.dtype), list(actual.shape)) == (expected["dtype"], expected["shape"])
    if "sha256" in expected:
        assert hashlib.sha256(actual.tobytes()).hexdigest() == expected["sha256"]
    else:
        assert json.loads(json.dumps(actual.tolist(), default=bytes.decode)) == expected["data"]


def assert_result(dataset, result, expected):
    for source, values in zip(dataset.sources, result, strict=True):
        assert_recorded(values, expected[source])


def assert_same_as_one_by_one(dataset, request):
    rows = range(len(dataset))[request] if isinstance(request, slice) else np.atleast_1d(request).tolist()
    batch = dataset.get_data(None, request)
    for place, row in enumerate(rows):
        for values, alone in zip(batch, dataset.get_data(None, slice(row, row + 1)), strict=True):
            np.testing.assert_array_equal(values if isinstance(request, int) else values[place], alone[0], strict=True)


def assert_rows(dataset, name, rows):
    assert {
        s: subset.get_list_representation() for s, subset in zip(dataset.sources, dataset.subsets, strict=True)
    } == rows
    with h5py.File(FUEL / f"{name}.hdf5") as file:
        for source, values in zip(dataset.sources, dataset.get_data(None, slice(None)), strict=True):
            assert [sample.tobytes() for sample in values] == [file[source][row].tobytes() for row in rows[source]]


@cases(H5PY_FILES)
def test_h5py_dataset(name, case):
    recorded = case["kwargs"]
    arguments = {key: revived(value) for key, value in recorded.items()}
    subset = [str(recorded["subset"])] if "subset" in recorded else []
    corrected = CORRECTED.get((name, *recorded["which_sets"], *subset))
    if corrected is ValueError or (corrected is None and "error" in case):
        with pytest.raises(ValueError, match=r"\w") as caught:
            H5PYDataset(FUEL / f"{name}.hdf5", **arguments)
        assert caught.type is ValueError
        return
    dataset = H5PYDataset(FUEL / f"{name}.hdf5", **arguments)
    if corrected:
        assert_rows(dataset, name, dict(zip(dataset.sources, corrected, strict=True)))
        return
    assert_rows(dataset, name, case["file_rows"])
    for attribute in ("num_examples", "sources", "provides_sources", "vlen_sources", "axis_labels"):
        assert json.loads(json.dumps(getattr(dataset, attribute))) == case[attribute]
    for item in case.get("requests", ()):
        request = revived(item["request"])
        repeats = isinstance(request, list) and len(set(request)) < len(request)
        if "result" in item:
            result = dataset.get_data(dataset.open(), request)
            assert isinstance(result, tuple)
            assert_result(dataset, result, item["result"])
        elif repeats or isinstance(request, tuple | np.ndarray):
            assert_same_as_one_by_one(dataset, request)
        else:
            with pytest.raises({"ValueError": ValueError, "TypeError": TypeError}[item["error"]["type"]]):
                dataset.get_data(None, request)


@cases(PYTABLES_FILES)
def test_pytables_dataset(name, case):
    if "blosc" in name:
        pytest.importorskip("hdf5plugin")
    if "error" in case:
        with pytest.raises(LookupError, match="/Data/nope") as caught:
            PytablesDataset(FUEL / f"{name}.h5", **case["kwargs"])
        assert caught.type.__name__ == case["error"]["type"]
        return
    dataset = PytablesDataset(FUEL / f"{name}.h5", **case["kwargs"])
    for attribute in ("num_examples", "sources", "provides_sources", "axis_labels"):
        assert json.loads(json.dumps(getattr(dataset, attribute))) == case[attribute]
    for item in case["requests"]:
        request = revived(item["request"])
        if item["request"] in ([], [99], [15], [-1], {"slice": [8, 14, None]}):
            with pytest.raises(IndexError):
                dataset.get_data(None, request)
        elif "result" in item:
            result = dataset.get_data(None, request)
            assert isinstance(result, list)
            assert_result(dataset, result, item["result"])
        else:
            assert_same_as_one_by_one(dataset, request)


@pytest.mark.parametrize("name", H5PY_FILES)
def test_create_split_array_makes_the_recorded_table(name):
    with h5py.File(FUEL / f"{name}.hdf5") as file:
        stored = file.attrs["split"]
        splits = {}
        for row in stored[stored["available"]]:
            entry = row["start"], row["stop"], row["indices"] or None, row["comment"].decode()
            splits.setdefault(row["split"].decode(), {})[row["source"].decode()] = entry
        made = H5PYDataset.create_split_array(splits)
        assert made.dtype == stored.dtype
        for column in set(stored.dtype.names) - {"indices"}:
            assert made[column].tolist() == stored[column].tolist()
        assert [r and file[r] for r in made["indices"] if r] == [file[r] for r in stored["indices"] if r]
