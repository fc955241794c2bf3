"""One seed, one stream, and batches that the caller owns."""

import copy
import pickle
import weakref

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell._native import buffers
from tests.loader.streams import AUGMENT, ORDERS, augmented, joined
from tests.support import assert_same, numbered_images, write_hdf5


@pytest.mark.parametrize("order", ORDERS)
def test_batches_do_not_depend_on_workers_or_batch_size(chunked, order):
    def two_epochs(batch_size, **options):
        loader = augmented(chunked, batch_size, order, **options)
        return joined([*loader, *loader])

    expected = two_epochs(16)
    for options in ({"num_workers": 1, "prefetch": 1}, {"num_workers": 4}):
        assert_same(two_epochs(16, **options), expected)
    assert_same(two_epochs(7, num_workers=2), expected)


@pytest.mark.parametrize("order", ORDERS)
def test_every_row_comes_once_with_its_own_values(chunked, order):
    found = joined(bw.Loader(chunked, 16, **ORDERS[order]))
    assert sorted(found["row"]) == list(range(203))
    assert (found["row"].tolist() == list(range(203))) == order.startswith("stored")
    assert_same(found["x"], numbered_images(203)[found["row"]])


def test_each_pass_is_the_next_epoch_unless_told_otherwise(chunked):
    loader = bw.Loader(chunked, 50, shuffle=True, output="row")
    first, second, third = (np.concatenate(list(loader)).tolist() for _ in range(3))
    assert first != second != third
    loader.set_epoch(0)
    iter(loader)
    assert next(iter(loader)).tolist() == first[:50]
    assert np.concatenate(list(loader)).tolist() == second
    assert next(iter(bw.Loader(chunked, 50, shuffle=True, seed=1, output="row"))).tolist() != first[:50]


def test_every_permutation_is_as_likely():
    loader = bw.Loader(bw.from_arrays({"n": np.arange(4)}), 4, shuffle=True, output="n", num_workers=0)
    counts = np.unique([next(iter(loader)) for _ in range(2400)], axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 100) ** 2 / 100).sum() < 50


def test_draws_differ_by_epoch_rank_and_position():
    same = bw.from_arrays({"x": numbered_images(1, (40, 40, 3))})
    crops = set()
    for rank in range(2):
        loader = bw.Loader(same, 4, sampler=[0] * 8, shard=(rank, 2), transforms={"x": [T.RandomCrop(4)]}, output="x")
        crops |= {crop.tobytes() for _ in range(2) for batch in loader for crop in batch}
    assert len(crops) == 16


def test_an_augmenting_loader_leaves_validation_alone(chunked):
    train, val = chunked.holdout(0.2)
    before = list(bw.Loader(val, 16))
    list(bw.Loader(train, 16, transforms=AUGMENT))
    assert_same(list(bw.Loader(val, 16)), before)


@pytest.mark.parametrize("keep", ["batch", "view", "memoryview", "tensor"])
def test_what_the_caller_keeps_never_changes(tmp_path, keep):
    x = numbered_images(600, (64, 64, 3))
    part = {"batch": lambda b: b, "view": lambda b: b.reshape(10, -1).T, "memoryview": memoryview}.get(keep)
    part = part or (lambda b: pytest.importorskip("torch").from_numpy(b)[1:])
    loader = bw.Loader(bw.open(write_hdf5(tmp_path / "d.h5", {"x": x})), 10, output="x")
    kept = [part(batch) for step, batch in enumerate(loader) if step % 3 == 0]
    for batch in loader:
        batch[:] = 0
    assert_same(kept, [part(x[start : start + 10]) for start in range(0, 600, 30)])
    assert_same(np.concatenate(list(loader)), x)


def test_buffers_that_nothing_refers_to_are_reused():
    loader = bw.Loader(
        bw.from_arrays({"x": numbered_images(600, (64, 64, 3))}), 10, output="x", num_workers=0, prefetch=1
    )
    # Weak references, since a freed buffer's id and address would be used again without any pool.
    buffers = [weakref.ref(batch.base) for batch in loader]
    assert all(buffer() is not None for buffer in buffers)
    assert len({id(buffer()) for buffer in buffers}) <= 3


def test_a_batch_of_many_fields_does_not_search_the_pool_for_each(monkeypatch):
    x, tried = np.zeros((256 * 4, 65), np.float32), []
    loader = bw.Loader(bw.from_arrays({f"f{number}": x for number in range(1000)}), 256, num_workers=0)
    for _ in loader:
        pass
    count = buffers.reference_count
    monkeypatch.setattr(buffers, "reference_count", lambda *buffer: tried.append(1) or count(*buffer))
    for _ in loader:
        pass
    assert 4 * 1000 <= len(tried) <= 3 * 4 * 1000


def test_changing_a_batch_does_not_change_what_the_loader_keeps(chunked):
    loader = bw.Loader(chunked, 50)
    for _ in range(2):
        for batch in loader:
            batch["x"][:], batch["row"][:] = 0, 0
    assert_same(joined(loader), chunked[:])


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
