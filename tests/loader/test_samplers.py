"""`sampler=` takes `Balanced`, `Weighted`, a function or one of torch's samplers."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.samplers import Balanced, Weighted


def drawn(data, sampler, **options):
    data = data if isinstance(data, bw.Dataset) else bw.from_arrays({"label": data})
    loader = bw.Loader(data.with_index(), 4096, sampler=sampler, output="index", seed=0, **options)
    batches = list(loader)
    assert len(batches) == len(loader)
    return np.concatenate(batches)


@pytest.mark.parametrize(
    "form", [lambda y: y, lambda y: y[:, None].astype("u1"), lambda y: y * 1.0, lambda y: list(map(str, y))]
)
def test_balanced_draws_every_class_as_often(form):
    labels = np.repeat([0, 1, 5], [9000, 900, 100])
    rows = drawn(form(labels), Balanced("label"))
    assert len(rows) == 10_000
    np.testing.assert_allclose(np.unique(labels[rows], return_counts=True)[1] / 10_000, 1 / 3, atol=0.02)


def test_balanced_passes_over_blank_labels():
    assert set(drawn(np.array([0, -1, 1, -1]), Balanced("label", 200))) == {0, 2}
    assert set(drawn(np.array([1, -1, 1, -1]), Balanced("label", 200))) == {0, 1, 2, 3}


def test_balanced_picks_a_tag_and_then_a_row():
    tags = np.array([[1, 0]] * 97 + [[1, 1], [0, 1], [0, 0]], np.float32)
    shares = np.bincount(drawn(tags, Balanced("label", 30_000)))[-3:] / 30_000
    np.testing.assert_allclose(shares, [(1 / 98 + 1 / 2) / 3, 1 / 6, 1 / 3], atol=0.01)


def test_weighted_follows_the_weights():
    shares = np.bincount(drawn(np.zeros(5), Weighted([0, 1, 0, 3, 0], 20_000)), minlength=5) / 20_000
    np.testing.assert_allclose(shares, [0, 0.25, 0, 0.75, 0], atol=0.01)
    assert not shares[::2].any()


def test_weighted_without_replacement_draws_heavy_rows_first():
    sampler = Weighted([1, 0, 3], replacement=False)
    loader = bw.Loader(bw.from_arrays({"n": [0, 1, 2]}), 3, sampler=sampler, output="n", num_workers=0, seed=0)
    epochs = [next(iter(loader)).tolist() for _ in range(1000)]
    assert epochs.count([2, 0]) + epochs.count([0, 2]) == 1000
    assert abs(epochs.count([2, 0]) - 750) < 50


def test_weighted_reaches_rows_beyond_two_to_the_24():
    weights = np.ones(2**24 + 1, np.float32)
    weights[-1] = 2**24
    rows = drawn(np.broadcast_to(np.uint8(0), len(weights)), Weighted(weights, 4000))
    assert abs((rows == 2**24).mean() - 0.5) < 0.03
    assert len(set(rows)) > 1800


def test_ranks_divide_one_draw():
    sampler = Weighted(np.arange(50), 40)
    halves = [drawn(np.zeros(50), sampler, shard=(rank, 2)) for rank in range(2)]
    assert np.concatenate(halves).tolist() == drawn(np.zeros(50), sampler).tolist()


def test_a_function_gets_the_epoch_and_may_change_the_length():
    loader = bw.Loader(
        bw.from_arrays({"n": np.arange(9)}), 2, sampler=lambda rng, epoch: range(2 * epoch + 1), output="n"
    )
    assert [(len(loader), sum(map(len, loader))) for _ in range(3)] == [(1, 1), (2, 3), (3, 5)]


def test_a_torch_sampler_is_listed_once_an_epoch_after_its_set_epoch():
    torch = pytest.importorskip("torch")
    data = bw.from_arrays({"n": np.arange(20)})
    ours, theirs = (torch.utils.data.DistributedSampler(data, 2, 1) for _ in range(2))
    loader = bw.Loader(data, 4, sampler=ours, shard=False, output="n")
    for epoch in range(2):
        theirs.set_epoch(epoch)
        assert np.concatenate(list(loader)).tolist() == list(theirs)
    with pytest.raises(ValueError, match="shard=False"):
        list(bw.Loader(data, 4, sampler=ours, shard=(1, 2)))
    ours, theirs = (torch.utils.data.RandomSampler(data, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    loader = bw.Loader(data, 4, sampler=ours, output="n")
    for _ in range(2):
        assert len(loader) == 5
        assert np.concatenate(list(loader)).tolist() == list(theirs)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Weighted([1, np.nan, 1]), ValueError, "row 1 is NaN"),
        (lambda: Weighted([1, 1, -2]), ValueError, "row 2 is negative"),
        (lambda: Weighted([0, 0, 0]), ValueError, "All weights are zero"),
        (lambda: Weighted([1, 1]), ValueError, "2 weights.*3 rows"),
        (lambda: Weighted([1, 1, 0], 3, replacement=False), ValueError, "only 2 rows"),
        (lambda: Balanced("labels"), ValueError, "Did you mean 'label'"),
        (lambda: Balanced("label"), ValueError, "needs classes"),
        (lambda: [0, 3], IndexError, "row 3 at position 1"),
        (lambda: [-1], IndexError, "row -1"),
        (lambda: [[0, 1], [2]], TypeError, "batch sampler"),
        (lambda: 5, TypeError, "sampler must be"),
    ],
)
def test_bad_samplers_are_refused_by_name(make, error, message):
    with pytest.raises(error, match=message):
        drawn(np.array([0.5, 1, 2]), make())


def test_an_iterator_cannot_silently_give_an_empty_second_epoch():
    loader = bw.Loader(bw.from_arrays({"n": [0, 1]}), 2, sampler=iter([1, 0]), output="n")
    assert next(iter(loader)).tolist() == [1, 0]
    with pytest.raises(ValueError, match="used it up"):
        list(loader)


ROWS = bw.from_arrays({"row": np.arange(20)})


def test_a_sampler_that_gives_no_rows_is_said():
    with pytest.warns(UserWarning, match="gives no rows"):
        assert list(bw.Loader(ROWS, 32, sampler=[])) == []


def test_an_epoch_that_is_set_on_the_sampler_holds():
    data = pytest.importorskip("torch.utils.data")

    def orders(make, epochs):
        sampler = data.DistributedSampler(range(20), num_replicas=1, rank=0)
        sampler.set_epoch(epochs[0])
        loader, found = make(list(range(20)), 20, sampler=sampler), []
        for epoch in epochs:
            sampler.set_epoch(epoch)
            found += [batch.tolist() for batch in loader]
        return found

    assert orders(bw.Loader, [7, 8, 0, 3]) == orders(data.DataLoader, [7, 8, 0, 3])
    # A sampler that the user leaves alone moves on with the loader, and starts again with a new one.
    sampler = data.DistributedSampler(range(20), num_replicas=1, rank=0)
    first, second = (bw.Loader(list(range(20)), 20, sampler=sampler) for _ in range(2))
    assert [batch.tolist() for batch in [*first, *first, *second]] == orders(data.DataLoader, [0, 1, 0])


def test_ranks_with_samplers_of_their_own_draw_differently(monkeypatch):
    def draws(rank, **options):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "3")
        noise = {"row": [T.PerSample(lambda row, rng: rng.random())]}
        return {
            float(x) for batch in bw.Loader(ROWS, 20, transforms=noise, output="row", seed=0, **options) for x in batch
        }

    own = [draws(rank, sampler=range(20), shard=False) for rank in range(3)]
    assert len(set.union(*own)) == 60
    assert own[0] == draws(1, sampler=range(20), shard=(0, 1)) == draws(2, shard=False)
