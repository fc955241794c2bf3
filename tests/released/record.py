"""Records the cases that have no recording yet. It never changes one that exists.

Run it from the repository's root, against a copy of the release whose results are to be kept:

    PYTHONPATH=RELEASE/src python -m tests.released.record
"""

import contextlib
import json
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import batchwell as bw
from tests.released.cases import CASES
from tests.released.inputs import DATA, RELEASED
from tests.released.pickles import PICKLES, behaviour, pickle_path
from tests.released.recording import recorded, two_epochs, values_path
from tests.released.states import RANKS, STATE_CASES, record_states


def create(path):
    path.parent.mkdir(exist_ok=True)
    return path.open("xb")


def record_stream(name):
    stream = two_epochs(CASES[name])
    if stream.values:
        with create(values_path(name)) as file:
            np.savez_compressed(file, values=np.concatenate(stream.values))
    return stream.digests


def record_pickle(name):
    # A dataset pickles its absolute path. Keeping that relative lets the pickle load in any checkout.
    with mock.patch("os.path.abspath", os.fspath):
        value = PICKLES[name]()
    content = pickle.dumps(value, 4)
    assert os.fsencode(DATA) not in content
    entry = behaviour(value)
    with create(pickle_path(name)) as file:
        file.write(content)
    return entry


def add_missing(kind, names, record):
    entries = recorded(kind)
    missing = [name for name in names if name not in entries]
    try:
        for name in missing:
            entries[name] = record(name)
    finally:
        lines = [f"{json.dumps(name)}: {json.dumps(entry, separators=(',', ':'))}" for name, entry in entries.items()]
        (RELEASED / f"{kind}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{kind}: {len(missing)} added, {len(entries) - len(missing)} left as they were")


def main():
    package = Path(bw.__file__).resolve().parent
    if package.is_relative_to(DATA.parent.parent):
        sys.exit(f"{package} is the code under test. Put the src folder of a release on PYTHONPATH.")
    print(f"Recording Batchwell {bw.__version__} from {package}")
    with contextlib.chdir(DATA):
        add_missing("streams", CASES, record_stream)
        add_missing("pickles", PICKLES, record_pickle)
        version = bw.Loader([0], 1).state_dict()["version"]
        runs = {f"{name}-on{ranks}": (name, ranks) for name in STATE_CASES for ranks in RANKS}
        add_missing(f"states_version{version}", runs, lambda key: record_states(*runs[key]))


if __name__ == "__main__":
    main()
