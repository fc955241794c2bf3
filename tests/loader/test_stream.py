"""One seed gives one stream of batches, whatever the workers."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.loader.streams import AUGMENT, ORDERS, augmented, joined
from tests.support import assert_same, numbered_images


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
    loader = bw.Loader(chunked, 50, shuffle=True, output="row", seed=0)
    first, second, third = (np.concatenate(list(loader)).tolist() for _ in range(3))
    assert first != second != third
    loader.set_epoch(0)
    iter(loader)
    assert next(iter(loader)).tolist() == first[:50]
    assert np.concatenate(list(loader)).tolist() == second
    assert next(iter(bw.Loader(chunked, 50, shuffle=True, seed=1, output="row"))).tolist() != first[:50]


def test_every_permutation_is_as_likely():
    loader = bw.Loader(bw.from_arrays({"n": np.arange(4)}), 4, shuffle=True, output="n", num_workers=0, seed=0)
    counts = np.unique([next(iter(loader)) for _ in range(2400)], axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 100) ** 2 / 100).sum() < 50


def test_draws_differ_by_epoch_rank_and_position():
    same = bw.from_arrays({"x": numbered_images(1, (40, 40, 3))})
    crops = set()
    for rank in range(2):
        loader = bw.Loader(
            same, 4, sampler=[0] * 8, shard=(rank, 2), transforms={"x": [T.RandomCrop(4)]}, output="x", seed=0
        )
        crops |= {crop.tobytes() for _ in range(2) for batch in loader for crop in batch}
    assert len(crops) == 16


def test_an_augmenting_loader_leaves_validation_alone(chunked):
    train, val = chunked.holdout(0.2)
    before = list(bw.Loader(val, 16))
    list(bw.Loader(train, 16, transforms=AUGMENT))
    assert_same(list(bw.Loader(val, 16)), before)
