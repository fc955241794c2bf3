"""`map` transforms rows as they are read."""

import pickle
import time

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, numbered_images, write_hdf5

IMAGES, LABELS = numbered_images(300, (64, 64, 3)), np.arange(300) % 7


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("map") / "images.h5"
    return bw.open(write_hdf5(path, {"image": IMAGES, "label": LABELS}, chunks=(10, 64, 64, 3), compression="gzip"))


def doubled(sample):
    return {"twice": sample["label"] * 2, "range": np.arange(sample["label"]), "name": f"class {sample['label']}"}


@pytest.mark.parametrize(
    "stages",
    [
        {"image": [T.CenterCrop(8), T.ToFloat()]},
        [T.PerSample(doubled)],
        {"label": T.PerBatch(lambda labels: labels + 0.5)},
        [T.Stack(["label"], "vector")],
    ],
)
def test_map_gives_what_cache_gives(data, stages):
    mapped, cached = data.map(stages), data.cache(transforms=stages)
    assert mapped.fields == cached.fields
    assert_same(mapped[[7, 7, 299, 0]], cached[[7, 7, 299, 0]])
    assert_same(*(list(bw.Loader(view, 32, "full", seed=0)) for view in (mapped, cached)))


def test_map_is_lazy_and_leaves_other_fields_alone(data):
    calls = []
    mapped = data.map({"image": T.PerSample(lambda image: calls.append(0) or image[0])})
    tried = len(calls)
    assert tried < 100
    assert_same(mapped.column("label"), LABELS)
    mapped[:5]
    assert len(calls) == tried + 5
    assert_same(pickle.loads(pickle.dumps(data.map(T.PerSample(doubled))))[3]["range"], np.arange(3))


def test_a_mask_follows_its_mapped_image():
    pairs = bw.from_arrays({"image": IMAGES[:4], "mask": IMAGES[:4, :, :, 0]}, kinds={"image": "image"})
    assert_same(pairs.map({"image": T.CenterCrop(8)}).column("mask"), IMAGES[:4, 28:36, 28:36, 0])


def test_a_mapped_function_runs_on_one_thread_at_a_time():
    running = []

    def slow(value):
        running.append(0)
        time.sleep(0.001)
        alone = len(running) == 1
        running.pop()
        return alone

    parts = {name: bw.from_arrays({"x": np.arange(100)}).map({"x": T.PerSample(slow)}) for name in "ab"}
    assert np.concatenate(list(bw.Loader(bw.mix(parts), 2, num_workers=4, output="x"))).all()


def test_map_refuses_draws_and_a_row_unlike_those_that_it_tried(data):
    for step in (T.RandomHorizontalFlip(), T.PerSample(lambda image: image + np.random.rand())):
        with pytest.raises(ValueError, match="would freeze"):
            data.map({"image": step})
    mapped = bw.from_arrays({"x": np.arange(200)}).map({"x": T.PerSample(lambda x: np.zeros(2 + (x == 77)))})
    with pytest.raises(bw.DataError, match=r"row 77: map gives float64 \(3,\)"):
        mapped[70:80]


def test_a_cache_of_a_map_is_rebuilt_when_the_function_changes(data, tmp_path):
    for added, files in ((1, 1), (1, 1), (2, 2)):
        mapped = data.select("label").map({"label": T.PerBatch(lambda labels, added=added: labels + added)})
        assert_same(mapped.cache(tmp_path).column("label"), LABELS + added)
        assert len(list(tmp_path.iterdir())) == files


@pytest.mark.parametrize("method", ["map", "cache"])
def test_a_function_that_keeps_the_length_of_sounds_keeps_their_rate(tmp_path, method):
    soundfile = pytest.importorskip("soundfile")

    def transformed(rate, function):
        (tmp_path / str(rate)).mkdir(exist_ok=True)
        soundfile.write(tmp_path / str(rate) / "a.wav", np.full(rate // 10, 0.25), rate)
        return getattr(bw.open(tmp_path / str(rate)), method)(transforms={"audio": T.PerSample(function)})

    with pytest.raises(bw.DataError, match="same sample_rate=16000"):
        bw.concat([transformed(rate, lambda sound: sound / sound.max()) for rate in (16000, 8000)])
    assert transformed(16000, lambda sound: sound[::2]).fields["audio"].rate is None
