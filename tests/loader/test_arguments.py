"""A loader's arguments and attributes: what they do, and which are refused."""

import copy
import pickle
import threading

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.loader.streams import AUGMENT, augmented, joined
from tests.support import assert_same, numbered_images

ROWS = bw.from_arrays({"row": np.arange(20)})


def test_output_arranges_fields_and_only_those_are_read(chunked):
    row, (again, x) = next(iter(bw.Loader(chunked, 4, output=("row", ("row", "x")))))
    assert_same([row, again, x], [np.arange(4), np.arange(4), numbered_images(203)[:4]])
    loader = bw.Loader(chunked, 50, output="row", transforms=AUGMENT)
    list(loader)
    assert loader.stats()["bytes_read"] == 203 * 8


@pytest.mark.parametrize(
    ("options", "sizes"), [({}, [3, 3, 1]), ({"drop_last": True}, [3, 3]), ({"pad_last": True}, [3, 3, 3])]
)
def test_the_last_batch_is_kept_dropped_or_padded(options, sizes):
    loader = bw.Loader(bw.from_arrays({"n": np.arange(7), "text": list("abcdefg")}), 3, **options)
    batches = list(loader)
    assert [len(batch["text"]) for batch in batches] == sizes
    assert len(loader) == len(sizes)
    if "pad_last" in options:
        assert joined(batches)["valid"].tolist() == [True] * 7 + [False] * 2


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_an_empty_dataset_gives_no_batches(chunked, shuffle):
    loader = bw.Loader(chunked.subset([]), 4, shuffle=shuffle)
    assert len(loader) == 0
    assert list(loader) == []


def test_a_loader_can_be_copied_after_use(chunked):
    loader = augmented(chunked, 50, "full", num_workers=2)
    list(loader)
    copies = [pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)]
    assert_same([list(one) for one in copies], [list(loader)] * 2)


def test_stats_count_what_was_done(chunked):
    loader = augmented(chunked, 50, "full", num_workers=2)
    list(loader)
    stats = loader.stats()
    assert (stats["shuffle"], stats["batches"], stats["samples"], stats["skipped_rows"]) == ("full", 5, 203, [])
    assert stats["bytes_delivered"] == 203 * (192 * 4 + 8)
    assert stats["read_amplification"] == stats["bytes_read"] / stats["bytes_delivered"] > 0.2
    assert all(stats[f"{stage}_seconds"] > 0 for stage in ("read", "decode", "transform", "wait"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, TypeError, "whole number"),
        ({"shuffle": "yes"}, ValueError, "'full' or 'blocks'"),
        ({"shuffle": True, "sampler": [0]}, ValueError, "either shuffle or sampler"),
        ({"drop_last": True, "pad_last": True}, ValueError, "one of drop_last and pad_last"),
        ({"output": ("x", "rows")}, ValueError, "Did you mean 'row'"),
        ({"shard": (2, 2)}, ValueError, "out of range"),
        ({"memory": "lots"}, ValueError, "512MiB"),
        ({"to": "tensorflow"}, ValueError, "'numpy', 'torch', 'jax'"),
        ({"device": "cpu"}, ValueError, "to='torch'"),
        ({"data": "d.h5"}, TypeError, "batchwell.open"),
        ({"data": bw.from_arrays({"valid": [1]}), "pad_last": True}, ValueError, "'valid'"),
    ],
)
def test_bad_arguments_are_refused(chunked, options, error, message):
    with pytest.raises(error, match=message):
        bw.Loader(**{"data": chunked, "batch_size": 2, **options})


def test_an_epoch_that_drop_last_would_empty_is_refused():
    loader = bw.Loader(ROWS, 32, drop_last=True)
    for use in (len, lambda loader: next(iter(loader))):
        with pytest.raises(ValueError, match="20 rows do not fill one step of 32"):
            use(loader)


def test_padding_that_nothing_would_mark_is_refused():
    with pytest.raises(ValueError, match="'valid'"):
        bw.Loader(ROWS, 8, pad_last=True, output="row")
    assert [int(valid.sum()) for _, valid in bw.Loader(ROWS, 8, pad_last=True, output=("row", "valid"))] == [8, 8, 4]


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 1, "processes": True}])
def test_new_transforms_apply_from_the_next_pass_as_in_a_new_loader(options):
    data = bw.from_arrays({"x": numbered_images(40)})
    small, large = ({"x": [T.RandomResizedCrop(size)]} for size in (4, 12))
    with bw.Loader(data, 4, shuffle=True, transforms=small, seed=0, **options) as loader:
        stream = iter(loader)
        first = [next(stream)]
        loader.transforms = large
        assert_same(first + list(stream), list(bw.Loader(data, 4, shuffle=True, transforms=small, seed=0)))
        fresh = bw.Loader(data, 4, shuffle=True, transforms=large, seed=0)
        fresh.set_epoch(1)
        assert_same(list(loader), list(fresh))


def test_other_assignments_are_refused():
    transforms = [T.RandomResizedCrop(4), T.Resize(4), T.RandomCrop(4), T.Normalize([0.5], [0.5]), T.PerSample(abs)]
    loader = bw.Loader(bw.from_arrays({"x": np.zeros((4, 8, 8), "f4")}), 2, transforms={"x": transforms})
    for transform in transforms:
        with pytest.raises(AttributeError, match=r"loader\.transforms ="):
            setattr(transform, next(iter(vars(transform))), (96, 96))
    for name in ("batch_size", "shuffle", "seed", "num_workers", "sampler"):
        with pytest.raises(AttributeError, match="new Loader"):
            setattr(loader, name, 1)
    assert next(iter(loader))["x"].shape == (2, 4, 4)


def test_a_subclass_keeps_its_own_attributes():
    class Own(bw.Loader):
        def __init__(self, data, transforms):
            self.transforms = transforms
            super().__init__(data, 2, transforms=transforms)
            self.data, self.seed = data, 2

    assert next(iter(Own(bw.from_arrays({"x": np.ones((2, 1), "u1")}), {"x": [T.ToFloat()]})))["x"].dtype == "f4"


def test_a_batch_of_chosen_rows_is_made_here_and_moves_nothing(chunked):
    torch, threads = pytest.importorskip("torch"), set()
    steps = {"x": [T.PerBatch(lambda images: threads.add(threading.current_thread()) or images), T.RandomCrop(4)]}
    loader = bw.Loader(chunked, 32, True, transforms=steps, output=("x", "row"), to="torch", seed=0)
    before = loader.state_dict()
    images, rows = loader.batch([5, -1])
    assert (images.shape, rows.tolist()) == ((2, 4, 4, 3), [5, 202])
    assert torch.equal(images, loader.batch([5, -1])[0])
    assert (threads, loader.state_dict(), loader.stats()["batches"]) == ({threading.current_thread()}, before, 0)
    assert bw.Loader([{"x": 1}, {"x": 2}], 1).batch(slice(None))["x"].tolist() == [1, 2]
    with pytest.raises(IndexError, match="203 rows"):
        loader.batch([203])
