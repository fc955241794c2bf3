"""Data for the tools' tests, and the comparison of a packed file with its source."""

import io

import h5py
import numpy as np
from PIL import Image, ImageDraw

import batchwell as bw
from tests.support import DATA

FIXTURES = [
    # overlap.hdf5 has a split that cannot be opened whole, and tests of its own.
    *sorted(path for path in (DATA / "fuel").glob("*.h*5") if path.stem != "overlap"),
    *sorted((DATA / "records").glob("*.h5")),
    *sorted(path.parent for path in (DATA / "tfds").rglob("dataset_info.json")),
    DATA / "deepcorr/data/tordata300.h5",
    DATA / "csv/train.csv",
    DATA / "csv/cifar/image",
    DATA / "csv/cifar/split/train3",
    DATA / "fob/val_batch.expected.npz",
]
_PYTABLES = {"fields": [f"/Data/{name}" for name in ("X", "flag", "flat", "ragged", "table", "y")]}
OPTIONS = {
    "train.csv": {"root": DATA / "csv/img"},
    "train3": {"root": DATA / "csv/cifar/image"},
    "pytables_plain.h5": _PYTABLES,
    "pytables_blosc.h5": _PYTABLES,
    "val_batch.expected.npz": {"fields": ["channel_mean", "label"]},
}


def fixture_id(path):
    return str(path.relative_to(DATA))


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def image_folder(root, splits=("",), count=3):
    for seed, folder in enumerate(root / split / name for split in splits for name in ("cat", "dog")):
        folder.mkdir(parents=True)
        for number in range(count):
            (folder / f"{number}.png").write_bytes(png(noise(10 + number, 12, 3, seed=100 * seed + number)))
    return root


def hdf5_file(path, arrays, **layout):
    """`layout` applies to the arrays that have more than one axis."""
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(layout if np.ndim(values) > 1 else {}))
    return path


def assert_identical(found, expected):
    """The same containers too: a list never passes for an array."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        assert len(found) == len(expected)
        for one, other in zip(found, expected, strict=True):
            assert_identical(one, other)
    elif isinstance(expected, str):
        assert found == expected
    elif expected.dtype.names:
        assert found.dtype.names == expected.dtype.names
        for name in expected.dtype.names:
            assert_identical(found[name], expected[name])
    elif expected.dtype.hasobject:
        assert_identical([np.asarray(item) for item in found.flat], [np.asarray(item) for item in expected.flat])
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def assert_holds(path, splits):
    with bw.open(path) as packed:
        assert packed.splits == tuple(splits)
        for name, expected in splits.items():
            found = packed.split(name)
            assert list(found.fields.items()) == list(expected.fields.items())
            assert_identical(found[:], expected[:])


def splits_of(dataset):
    return {name: dataset.split(name) for name in dataset.splits or ["all"]}


def write_graphs(path):
    """Write paths of 3, 2 and 4 nodes end to end, and return the words of a command that open them."""
    with h5py.File(path, "w") as file:
        file["x"], file["ptr"] = noise(9, 5) / 255, [0, 3, 5, 9]
        file["edge_index"], file["edge_ptr"] = [[0, 1, 0, 0, 1, 2], [1, 2, 1, 1, 2, 3]], [0, 2, 3, 6]
        file["edge_attr"], file["y"] = np.arange(6.0), [0, 1, 0]
    return [path, "--offsets", "x=ptr,edge_index=edge_ptr,edge_attr=edge_ptr", "--axes", "edge_index=cn"]


def drawn_text(monkeypatch):
    """Return a list that gains each line of text that Pillow draws."""
    lines, draw_text = [], ImageDraw.ImageDraw.text

    def record(self, place, text, *arguments):
        lines.append(text)
        draw_text(self, place, text, *arguments)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return lines
