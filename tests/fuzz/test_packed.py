"""Mutates what a packed file adds to Fuel's layout: descriptions, nestings and escaped text."""

import contextlib
import json
import os
import random
import shutil

import h5py
import numpy as np

import batchwell as bw
from tests.support import DATA

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", 40))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", 0))
VALUES = [
    None,
    True,
    0,
    -1,
    2**70,
    1.5,
    "",
    "hw",
    "mask",
    "O",
    "float32",
    [],
    [None],
    [2, None],
    [1 << 40] * 2,
    ["a"],
    {},
]


def mutate(file, rng):
    fields = json.loads(file.attrs["batchwell_fields"])
    entry = rng.choice(list(fields.values()))
    match rng.randrange(5):
        case 0:
            numbers = [rng.choice([-2, -1, -1, 0, 1, 2, 2, 1 << 62]) for _ in range(rng.randrange(2, 7))]
            file["pieces"].dims[0]["nesting"][rng.randrange(5)] = np.array(numbers)
        case 1:
            file["notes"][rng.randrange(5)] = "json:" + rng.choice([json.dumps(rng.choice(VALUES)), "[" * 5000, '"'])
        case 2:
            entry.update({key: value for key, value in rng.choice(list(fields.values())).items() if rng.random() < 0.5})
        case _:
            entry = entry["encoded"] if entry["encoded"] and rng.random() < 0.5 else entry
            entry[rng.choice(list(entry))] = rng.choice(VALUES)
    file.attrs["batchwell_fields"] = json.dumps(fields)


def rank(sample):
    return 1 + max(map(rank, sample), default=99) if isinstance(sample, list) else np.ndim(sample)


def test_a_mutated_file_is_refused_or_gives_what_its_fields_say(tmp_path):
    rng = random.Random(SEED)
    for number in range(ROUNDS):
        path = shutil.copy(DATA / "packed" / "version1.h5", tmp_path / f"{number}.h5")
        with h5py.File(path, "r+") as file:
            mutate(file, rng)
        with contextlib.suppress(bw.DataError), bw.open(path, split="train") as data:
            for name, values in data[:].items():
                assert all(rank(sample) in (len(data.fields[name].shape), 100, 101) for sample in values)
        path.unlink()
