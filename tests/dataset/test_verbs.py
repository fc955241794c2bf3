"""Tests `column`, `filter`, `rename`, `map` and `Loader.batch`."""

import pickle
import threading
import time

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, numbered_images, write_hdf5

IMAGES, LABELS = numbered_images(300, (64, 64, 3)), np.arange(300) % 7


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("verbs") / "images.h5"
    return bw.open(write_hdf5(path, {"image": IMAGES, "label": LABELS}, chunks=(10, 64, 64, 3), compression="gzip"))


def test_a_column_has_every_row_in_order(data):
    order = np.random.default_rng(0).permutation(300)
    assert_same(data.subset(order).column("image"), IMAGES[order])
    assert data.subset([]).column("label").shape == (0,)
    assert bw.from_arrays({"text": ["a", "bc"]}).column("text") == ["a", "bc"]
    with pytest.raises(ValueError, match="Did you mean 'label'"):
        data.column("labels")


def test_filter_sees_only_its_fields_on_the_calling_thread(data):
    calls = []

    def is_even(batch):
        calls.append((list(batch), threading.current_thread()))
        return batch["image"][:, 0, 0, 1] % 2 == 0

    tripled = bw.concat([data] * 3).subset(slice(None, None, -1))
    assert_same(tripled.filter(is_even, "image").column("label"), np.tile(LABELS[::2][::-1], 3))
    assert len(calls) > 1
    assert all(call == (["image"], threading.current_thread()) for call in calls)
    texts = bw.from_arrays({"text": ["a", "bcd", "ef"]})
    assert texts.filter(lambda batch: [len(text) > 1 for text in batch["text"]], ["text"]).column("text") == [
        "bcd",
        "ef",
    ]


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        (lambda batch: batch["label"], "one bool for each"),
        (lambda batch: True, "one bool for each"),
        (lambda batch: batch["label"] > 7, "none of the 300 rows"),
    ],
)
def test_filter_refuses(data, test, cause):
    with pytest.raises(ValueError, match=cause):
        data.filter(test, "label")


def test_renamed_fields_keep_their_places_and_can_be_mixed(data):
    swapped = data.rename({"image": "label", "label": "image"})
    assert_same(swapped[3], {"label": IMAGES[3], "image": LABELS[3]})
    own_source = bw.from_arrays({"source": np.arange(3)})
    assert list(bw.mix({"a": own_source.rename({"source": "site"})}).fields) == ["site", "source"]
    assert bw.from_arrays({"y": np.zeros((2, 4, 4))}).rename({"y": "mask"}).fields["mask"].kind == "mask"
    for mapping, cause in (({"image": "label"}, "called 'label'"), ({"x": "image"}, "Unknown field 'x'")):
        with pytest.raises(ValueError, match=cause):
            data.rename(mapping)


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


def test_a_batch_of_chosen_rows_is_made_here_and_moves_nothing(data):
    torch, threads = pytest.importorskip("torch"), set()
    steps = {"image": [T.PerBatch(lambda images: threads.add(threading.current_thread()) or images), T.RandomCrop(8)]}
    loader = bw.Loader(data, 32, True, transforms=steps, output=("image", "label"), to="torch", seed=0)
    before = loader.state_dict()
    images, labels = loader.batch([5, -1])
    assert (images.shape, labels.tolist()) == ((2, 8, 8, 3), [5, 299 % 7])
    assert torch.equal(images, loader.batch([5, -1])[0])
    assert (threads, loader.state_dict(), loader.stats()["batches"]) == ({threading.current_thread()}, before, 0)
    assert bw.Loader([{"x": 1}, {"x": 2}], 1).batch(slice(None))["x"].tolist() == [1, 2]
    with pytest.raises(IndexError, match="300 rows"):
        loader.batch([300])
