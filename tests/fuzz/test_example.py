import contextlib
import json
import shutil

import numpy as np
import pytest

import batchwell as bw
from tests.formats.tfds import writers
from tests.formats.tfds.mutation import generator, mutated, rounds
from tests.support import DATA, column_behind

FOLDERS = [DATA / "tfds/tfrecord/kinds/1.2.3", DATA / "tfds/tfrecord/hard/1.0.0"]
each_dataset = pytest.mark.parametrize("folder", FOLDERS, ids=["kinds", "hard"])


def assert_fits(sample, dtype, shape):
    if isinstance(sample, list):
        assert shape[0] in (None, len(sample))
        for item in sample:
            assert_fits(item, dtype, shape[1:])
    elif isinstance(sample, str):
        assert (dtype.kind, shape) == ("U", ())
    else:
        assert sample.dtype == dtype
        assert all(size in (None, found) for size, found in zip(shape, sample.shape, strict=True))


def count_sound_fields(data, row):
    sound = 0
    for name, field in data.fields.items():
        with contextlib.suppress(bw.DataError):
            assert_fits(data.select(name)[row][name], field.dtype, field.shape)
            sound += 1
    return sound


@each_dataset
def test_a_mutated_example_fits_its_fields_or_raises(tmp_path, folder):
    rng = generator()
    records = writers.records_of(column_behind(bw.open(folder, split="train"), "id").shards, range(4))
    features = json.loads((folder / "features.json").read_text())["featuresDict"]["features"]
    changed = [mutated(records[number % 4], rng, resize=rng.random() < 0.2) for number in rounds(100)]
    data = bw.open(writers.write(tmp_path, "tfrecord", features, changed))
    assert 0 < sum(count_sound_fields(data, row) for row in range(len(data))) < len(data) * len(data.fields)


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


@each_dataset
@pytest.mark.parametrize("name", ["features.json", "dataset_info.json"])
def test_mutated_metadata_fits_the_records_or_raises(tmp_path, folder, name):
    rng, copy = generator(), shutil.copytree(folder, tmp_path / "copy")
    odd = [
        None,
        "",
        "0",
        "-1",
        "-2",
        "7",
        str(2**70),
        1.5,
        np.inf,
        True,
        [],
        {},
        ["0"],
        "string",
        "zlib",
        "\0",
        "\ud800",
    ]
    sound = 0
    for _ in rounds(50):
        content = json.loads((folder / name).read_text())
        options = list(places(content))
        node, key = options[rng.integers(len(options))]
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = odd[rng.integers(len(odd))]
        (copy / name).write_text(json.dumps(content))
        with contextlib.suppress(bw.DataError):
            data = bw.open(copy, split="all")
            sound += count_sound_fields(data, 0) if len(data) else 0
    assert sound
