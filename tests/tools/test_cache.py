import os
import pickle
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import DATA, assert_same, numbered_images, run_python, write_hdf5

X = numbered_images(30)
CROP = {"x": [T.CenterCrop(4), T.ChannelsFirst()]}


@pytest.fixture
def path(tmp_path):
    return write_hdf5(tmp_path / "d.h5", {"x": X, "y": np.arange(30)}, chunks=(7, 8, 8, 1), compression="gzip")


@pytest.fixture(params=["memory", "disk"])
def folder(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


def test_a_cache_holds_the_transformed_rows_without_the_source(path, folder):
    rows = [29, 3, 8, 3, 14]
    cached = bw.open(path).subset(rows).cache(folder, transforms=CROP)
    path.unlink()
    assert cached.fields["x"] == bw.Field(np.dtype("uint8"), (3, 4, 4), "chw")
    expected = {"x": X[rows, 2:6, 2:6].transpose(0, 3, 1, 2), "y": np.array(rows)}
    assert_same(cached[:], expected)
    assert_same(pickle.loads(pickle.dumps(cached))[:], expected)


def test_a_cache_is_a_packed_file_that_is_reused_whatever_its_times(path, tmp_path):
    cached = bw.open(path).cache(tmp_path / "cache", transforms=CROP)[:]
    (file,) = (tmp_path / "cache").iterdir()
    assert_same(bw.open(file)[:], cached)
    os.utime(file, (1, 1))
    bw.open(path).cache(tmp_path / "cache", transforms=CROP)
    assert file.stat().st_mtime == 1


def test_opaque_elements_keep_their_type(tmp_path):
    stage = {"x": [T.PerSample(lambda x: np.full(x, b"abc", "V3"))]}
    cached = bw.from_arrays({"x": [1, 2]}).cache(tmp_path, transforms=stage)
    assert [sample.tolist() for sample in cached[:]["x"]] == [[b"abc"], [b"abc"] * 2]


def test_text_and_varying_shapes_survive(folder):
    data = bw.from_arrays({"t": ["é", "", "\udcff"], "r": [np.ones((n, 2), "f2") for n in (2, 0, 5)], "b": [True] * 3})
    cached = data.cache(folder)
    assert cached.fields == data.fields
    assert_same(cached[[2, 1, 0]], data[[2, 1, 0]])
    assert len(data.subset([]).cache(folder)) == 0


def test_nested_sequences_and_images_survive(folder):
    data = bw.open(DATA / "tfds" / "array_record" / "hard")
    assert_same(data.cache(folder)[:], data[:])
    with pytest.raises(ValueError, match="list of arrays"):
        data.cache(folder, transforms={"ragged": [T.PadToLongest()]})


def test_shapes_that_differ_only_between_runs_become_a_list(folder):
    data = bw.from_arrays({"x": np.repeat(np.arange(1, 4, dtype=np.uint8)[:, None], 5 << 20, axis=1)})
    cached = data.cache(folder, transforms={"x": [T.PerSample(lambda x: x[: x[0]])]})
    assert [sample.tolist() for sample in cached[:]["x"]] == [[1], [2, 2], [3, 3, 3]]


@pytest.mark.parametrize(
    "transform", [T.RandomCrop(4), T.PerSample(lambda x, rng: x), T.PerSample(lambda x: x * random.random())]
)
def test_random_transforms_are_refused(path, transform):
    with pytest.raises(ValueError, match="random transforms"):
        bw.open(path).cache(transforms={"x": [transform]})


def test_a_disk_cache_is_reused_only_for_the_same_source_rows_and_transforms(path, tmp_path):
    def files(data, transforms=None):
        data.cache(tmp_path / "cache", transforms=transforms)
        return {entry.inode() for entry in os.scandir(tmp_path / "cache")}

    def adding(amount):
        return {"y": [T.PerSample(lambda y: y + amount)]}

    assert files(bw.open(path)) == files(bw.open(path))
    assert len(files(bw.open(path), CROP)) == 2
    assert len(files(bw.open(path).subset(slice(None, None, -1)))) == 3
    assert files(bw.open(path), adding(1)) == files(bw.open(path), adding(1))
    assert len(files(bw.open(path), adding(2))) == 5
    assert len(files(bw.open(path), {"y": [T.PerSample(lambda y: y - 2)]})) == 6
    write_hdf5(path, {"x": X[::-1], "y": np.arange(30)})
    assert_same(bw.open(path).cache(tmp_path / "cache")[:]["x"], X[::-1])


@pytest.mark.parametrize(
    "damage", [lambda b: b[:100], lambda b: b"", lambda b: b"\xff" * 50 + b[50:], lambda b: b[:-1]]
)
def test_a_damaged_cache_is_rebuilt(path, tmp_path, damage):
    bw.open(path).cache(tmp_path / "cache")
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert_same(bw.open(path).cache(tmp_path / "cache")[:]["x"], X)


@pytest.mark.parametrize("missing", ["", "O_TMPFILE"])
def test_a_full_folder_is_a_clear_error_and_keeps_nothing(path, tmp_path, missing):
    code = """
        import resource, batchwell as bw
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            bw.open("d.h5").cache("cache")
        except OSError as error:
            print(error)
    """
    assert "cache: cannot write the cache" in run_python(code, cwd=tmp_path, env={"BATCHWELL_NO_NATIVE": missing})
    assert not list((tmp_path / "cache").iterdir())


def test_a_folder_that_cannot_be_made_is_a_clear_error(path):
    with pytest.raises(OSError, match="cannot write the cache"):
        bw.open(path).cache(path / "cache")


def test_two_processes_can_build_one_cache(path, tmp_path):
    code = """
import os, sys, time, batchwell as bw
def meet(y):
    # Both are in mid-write before either finishes.
    if len(y) == 30:
        open(f"here{os.getpid()}", "w").close()
        while sum(name.startswith("here") for name in os.listdir()) < 2:
            time.sleep(0.01)
    return y
cached = bw.open("d.h5").cache("cache", transforms={"y": [bw.transforms.PerBatch(meet)]})
time.sleep(0.3)
cached.close()
print(cached[:]["y"].sum())
"""
    both = [subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(2)]
    assert [process.communicate(timeout=120)[0] for process in both] == [b"435\n"] * 2
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_a_change_to_a_callable_class_rebuilds_the_cache(tmp_path):
    def cached(offsets, sign):
        class Shift:
            OFFSETS = offsets

            @staticmethod
            def turned(y):
                return sign * y

            def __call__(self, y):
                return self.turned(y) + self.OFFSETS[0]

        return bw.from_arrays({"y": [5]}).cache(tmp_path, transforms={"y": [T.PerSample(Shift())]})[0]["y"]

    assert [cached([1], 1), cached([100], 1), cached([100], -1), cached([1], 1)] == [6, 105, 95, 6]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("changed", [slice(None), slice(0, 1), slice(500, 600), slice(-1, None)])
def test_a_change_to_a_file_that_a_function_reads_rebuilds_the_cache(tmp_path, changed):
    data, means = bw.from_arrays({"x": np.arange(1000)}), np.zeros(1000)
    centred = {"x": [T.PerBatch(lambda x: x - np.load(tmp_path / "means.npy")[x])]}
    for mean in (1.0, 5.0, 5.0):
        means[changed] = mean
        np.save(tmp_path / "means.npy", means)
        assert_same(data.cache(tmp_path / "cache", transforms=centred)[:]["x"], np.arange(1000) - means)
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_a_changed_function_rebuilds_the_cache_even_if_the_probed_rows_agree(tmp_path):
    data = bw.from_arrays({"x": np.arange(1000)})
    first = data.cache(tmp_path, transforms={"x": [T.PerBatch(lambda x: np.where(x == 1, -1, x))]})
    second = data.cache(tmp_path, transforms={"x": [T.PerBatch(lambda x: np.where(x == 1, -2, x))]})
    assert (first[1]["x"], second[1]["x"]) == (-1, -2)


def test_results_that_depend_on_their_batch_are_reused(tmp_path):
    data, centred = bw.from_arrays({"x": np.arange(1000.0) ** 2}), {"x": [T.PerBatch(lambda x: x - x.mean())]}
    files = []
    for _ in range(2):
        data.cache(tmp_path, transforms=centred)
        files.append([(entry.name, entry.inode()) for entry in os.scandir(tmp_path)])
    assert files[0] == files[1]


def test_a_key_stands_for_what_a_disk_cache_cannot_see(tmp_path):
    data, lock = bw.from_arrays({"x": np.arange(1000)}), threading.Lock()
    stage = {"x": [T.PerBatch(lambda x: lock and np.where(x == 1, int((tmp_path / "value").read_text()), x))]}
    (tmp_path / "value").write_text("1")
    with pytest.raises(ValueError, match="key='v1'"):
        data.cache(tmp_path, transforms=stage)
    for value, key, expected in [("2", "v1", 2), ("3", "v1", 2), ("3", "v2", 3)]:
        (tmp_path / "value").write_text(value)
        assert data.cache(tmp_path, transforms=stage, key=key)[1]["x"] == expected


def test_objects_from_a_function_are_refused(folder):
    with pytest.raises(bw.DataError, match="Python objects"):
        bw.from_arrays({"x": [1, 2]}).cache(folder, transforms={"x": [T.PerSample(lambda x: object())]})


def test_structured_text_and_dates_survive(folder):
    data = bw.from_arrays({"x": np.array([("é", "2020-01-02")], [("name", "U3"), ("day", "M8[D]")])})
    assert data.cache(folder)[:]["x"].tolist() == data[:]["x"].tolist()


def test_fields_of_any_type_can_be_probed(tmp_path):
    days = np.array(["2020-01-02", "NaT"], "M8[D]")
    mixed = bw.from_arrays({"text": ["é", "\udcff"], "day": days, "r": [np.ones((n, 2), "f2") for n in (2, 0)]})
    for data in (mixed, bw.open(DATA / "tfds" / "array_record" / "hard")):
        assert_same(data.cache(tmp_path, transforms={})[:], data[:])


def test_only_its_owner_can_read_a_cache_or_an_index(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    path = write_hdf5(tmp_path / "records.h5", {f"{number}/label": number % 3 for number in range(300)})
    bw.open(path).cache(tmp_path / "cache")
    modes = {file.suffix: file.stat().st_mode & 0o777 for file in (tmp_path / "cache").rglob("*.*")}
    assert modes == {".batchwell-cache": 0o600, ".index": 0o600}


def test_a_disk_cache_follows_the_settings_in_the_users_other_modules(tmp_path):
    code = """
        import numpy as np, batchwell as bw, config
        from config import Settings, scaled
        for fn in (lambda x: x * config.SCALE, lambda x: x * Settings.scale, lambda x: scaled(x)):
            stage = {"x": [bw.transforms.PerBatch(fn)]}
            print(bw.from_arrays({"x": np.ones(2, int)}).cache("cache", transforms=stage)[0]["x"], end=" ")
    """
    for scale in (2, 100, 2):
        text = f"SCALE = {scale}\nclass Settings:\n    scale = {scale}\ndef scaled(x):\n    return x * {scale}\n"
        (tmp_path / "config.py").write_text(text)
        assert run_python(code, cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"}) == f"{scale} " * 3
    assert len(list((tmp_path / "cache").iterdir())) == 6


def test_an_empty_result_does_not_make_floats_of_ids():
    data = bw.from_arrays({"text": ["a b", "", "c"]})
    assert (
        data.cache(transforms={"text": T.PerSample(lambda text: list(text.encode()))}).fields["text"].dtype == "int64"
    )
