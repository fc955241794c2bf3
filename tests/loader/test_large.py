"""A rank pays for its own rows alone, however many there are, and memory that is made ahead or kept is bounded."""

import itertools
import json
import sys
import threading
import time

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import DATA, assert_same, numbered_images, run_python, write_hdf5

LARGE = 2**24 + 4321


def numbers(count):
    return bw.from_arrays({"x": np.broadcast_to(np.int8(0), count)}).with_index()


def shuffled(count, batch_size, **options):
    return bw.Loader(
        numbers(count), batch_size, **{"seed": 0, "shuffle": True, "output": "index", "num_workers": 0, **options}
    )


def chi_squared_is_plausible(counts):
    """Tell whether counts that should be equal are within five standard deviations, on either side."""
    expected, freedom = counts.mean(), counts.size - 1
    return abs(((counts - expected) ** 2 / expected).sum() - freedom) < 5 * (2 * freedom) ** 0.5


def test_the_computed_shuffle_has_every_row_once_and_no_pattern():
    (rows,) = shuffled(LARGE, LARGE)
    assert (np.bincount(rows) == 1).all()
    high, low = rows * 64 // LARGE, rows % 64
    assert chi_squared_is_plausible(np.bincount(high * 64 + np.arange(LARGE) * 64 // LARGE))
    assert chi_squared_is_plausible(np.bincount(low * 64 + np.arange(LARGE) % 64))
    # The network works on halves of 12 and 13 bits, so positions that differ in one half are the likeliest to be alike.
    for lag, part in itertools.product((1, 2, 4096, 8192), (high, low)):
        assert chi_squared_is_plausible(np.bincount(part[lag:] * 64 + part[:-lag]))


def test_over_many_epochs_a_position_gets_any_row():
    loader = shuffled(LARGE, 2)
    firsts = np.array([next(iter(loader)) for _ in range(4000)]) * 8 // LARGE
    assert chi_squared_is_plausible(np.bincount(firsts[:, 0] * 8 + firsts[:, 1], minlength=64))


def test_ranks_and_a_resume_follow_the_one_computed_order():
    whole = next(iter(shuffled(LARGE, 60)))
    assert_same(np.concatenate([next(iter(shuffled(LARGE, 20, shard=(rank, 3)))) for rank in range(3)]), whole)
    first, second = shuffled(LARGE, 25), shuffled(LARGE, 35)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert_same(next(iter(second)), whole[25:])


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_state_of_a_long_epoch_resumes_its_own_shuffle(version):
    kept = json.loads((DATA / "states/large.jsonl").read_text().splitlines()[version - 1])
    first, second = shuffled(LARGE, 2), shuffled(LARGE, 3)
    first.load_state_dict(kept["state"])
    rows = next(iter(first)).tolist()
    second.load_state_dict(first.state_dict())
    assert (kept["state"]["version"], rows + next(iter(second)).tolist()) == (version, kept["next"])


def test_a_block_shuffle_resumes_with_its_saved_buffer_whatever_is_estimated_now(tmp_path, monkeypatch):
    data = bw.open(write_hdf5(tmp_path / "a.h5", {"x": numbered_images(900)}, chunks=(2, 8, 8, 3), compression="gzip"))
    first = bw.Loader(data, 10, shuffle=True, memory=60_000)
    stream = iter(first)
    next(stream)
    monkeypatch.setattr("batchwell.loader.budget._SCRATCH_CHUNKS", 20)
    second = bw.Loader(data, 10, shuffle=True, memory=60_000)
    assert second.state_dict()["fingerprint"]["order"] != first.state_dict()["fingerprint"]["order"]
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(stream))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_rank_of_many_takes_no_memory_for_the_rows_of_the_others(tmp_path):
    code = """
        import itertools, numpy as np, batchwell as bw
        from tests.support import resident_bytes
        np.lib.format.open_memmap("x.npy", "w+", "uint8", (10**9,))
        data = bw.open("x.npy")
        list(bw.Loader(data.subset(slice(2**25)), 256, shuffle=True, shard=(0, 512), memory=1))
        before = resident_bytes("VmHWM")
        list(itertools.islice(bw.Loader(data, 256, shuffle=True, shard=(3, 512)), 20))
        print(resident_bytes("VmHWM") - before)
    """
    # The first run may have to compile, which takes memory too.
    assert [int(run_python(code, cwd=tmp_path)) for _ in range(2)][1] < 8 << 20


def test_a_weighted_epoch_is_never_listed():
    sampler = bw.samplers.Weighted([1, 0, 3], num_samples=10**12)
    loader = bw.Loader(numbers(3), 4000, sampler=sampler, shard=(3, 512), output="index")
    counts = np.bincount(next(iter(loader)))
    assert counts[1] == 0
    assert 2.6 < counts[2] / counts[0] < 3.4
    state, other = loader.state_dict(), bw.samplers.Weighted([1, 1, 3], num_samples=10**12)
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="another order"):
        bw.Loader(numbers(3), 4000, sampler=other).load_state_dict(state)


def test_by_default_only_about_a_gibibyte_of_batches_is_made_ahead():
    made = []

    class Huge(bw.ext.Transform, bw.ext.Op):
        def bind(self, fields, stream):
            return self

        def __call__(self, batch, context):
            made.append(context.threads)
            return {"x": np.broadcast_to(np.uint8(0), (1, 200 << 20))}

    def made_ahead(**options):
        made.clear()
        stream = iter(bw.Loader(numbers(500), 1, transforms={"x": [Huge()]}, output="x", num_workers=40, **options))
        next(stream), next(stream)
        time.sleep(0.5)
        return len(made) - 2

    assert made_ahead() == 5
    assert made[-1] == 40 // 5
    assert made_ahead(prefetch=20) == 20


@pytest.mark.parametrize("shard", [(0, 1), (1, 3)])
@pytest.mark.parametrize("output", [None, ("x", ("text", "x"))])
def test_small_batches_that_are_made_together_are_the_same_and_the_callers_own(shard, output):
    data = bw.from_arrays({"x": numbered_images(3001), "text": list(map(str, range(3001)))})
    transforms = {"x": [T.RandomCrop(8, 2), T.RandomHorizontalFlip(), T.ToFloat()]}
    one, several = (
        bw.Loader(data, 5, shuffle=True, transforms=transforms, shard=shard, output=output, num_workers=workers, seed=0)
        for workers in (0, 2)
    )
    expected, found = [*one, *one], [*several, *several]
    assert_same(found, expected)
    counted = ("batches", "samples", "bytes_delivered")
    assert [several.stats()[name] for name in counted] == [one.stats()[name] for name in counted]
    images = [batch[0 if output else "x"] for batch in found]
    assert len({id(image.base) for image in images if image.base is not None}) < len(images) / 2
    assert not any(np.shares_memory(first, second) for first, second in itertools.pairwise(images))


def test_an_error_among_batches_that_are_made_together_is_raised_at_its_own():
    labels = np.zeros(4000, np.int64)
    labels[3002] = 7
    seen = []
    with pytest.raises(bw.DataError, match="3002"):
        seen.extend(bw.Loader(bw.from_arrays({"y": labels}), 4, transforms={"y": [T.OneHot(3)]}, num_workers=2))
    assert len(seen) == 750


@pytest.mark.parametrize(
    ("storage", "options", "kept"),
    [
        ({}, {}, True),
        ({}, {"memory": 300 * 192}, False),
        ({}, {"memory": 300 * 400, "shard": (0, 4)}, True),
        ({"chunks": (1, 8, 8, 3), "compression": "gzip"}, {}, True),
    ],
)
def test_small_rows_are_read_once_if_they_fit(tmp_path, storage, options, kept):
    data = bw.open(write_hdf5(tmp_path / "d.h5", {"x": numbered_images(300)}, **storage)).with_index()
    loader, read = bw.Loader(data, 25, **options), []
    for _ in range(2):
        for batch in loader:
            assert_same(batch["x"], numbered_images(300)[batch["index"]])
            batch["x"][:] = 0
        read.append(loader.stats()["bytes_read"])
    assert read[1] == read[0] * (1 if kept else 2) > 0
    assert threading.active_count() < 10


@pytest.mark.parametrize("shape", [(), (3,), (65,), (1031,), (64, 48)])
def test_batches_larger_than_the_processors_cache_hold_the_right_rows(shape):
    x = np.random.default_rng(0).random((50, *shape), np.float32)
    rows = np.random.default_rng(1).integers(50, size=(8 << 20) // x[0].nbytes)
    assert_same(bw.from_arrays({"x": x})[rows]["x"], x[rows])


@pytest.mark.parametrize("layout", [[], [T.ChannelsFirst()]])
def test_a_large_batch_is_transformed_as_its_parts_are(layout):
    data = bw.from_arrays({"x": numbered_images(1200, (27, 25, 3))})
    steps = [T.RandomCrop(23, padding=2), T.RandomHorizontalFlip(), T.ToFloat(), T.Normalize(0.5, 0.2), *layout]
    whole, parts = (
        list(bw.Loader(data, size, transforms={"x": steps}, output="x", prefetch=1, seed=0)) for size in (1200, 50)
    )
    assert_same(whole[0], np.concatenate(parts))


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"processes": True}])
@pytest.mark.parametrize("place", ["memory", "file", "chunks"])
def test_the_columns_of_a_wide_table_keep_their_values(tmp_path, place, options):
    rng, kinds = np.random.default_rng(0), ["f4", ">f4", "i8", "u1"]
    arrays = {f"c{n}": rng.integers(200, size=(300, *[2] * (n % 3 == 0))).astype(kinds[n % 4]) for n in range(60)}
    if place == "memory":
        data = bw.from_arrays(arrays)
    else:
        with h5py.File(tmp_path / "wide.h5", "w") as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values, compression="gzip" if place == "chunks" else None)
        data = bw.open(tmp_path / "wide.h5", fields=list(arrays))
    with bw.Loader(data.with_index().subset(np.arange(299, 0, -2)), 32, shuffle=True, **options) as loader:
        for batch in itertools.chain(loader, loader):
            rows = batch.pop("index")
            assert {name: values.tolist() for name, values in batch.items()} == {
                name: values[rows].tolist() for name, values in arrays.items()
            }


def test_many_small_fields_take_one_call(monkeypatch):
    from batchwell._native import memory_kernels

    calls = []
    for name in ("gather_rows", "copy_few_rows"):
        real = getattr(memory_kernels, name)
        monkeypatch.setattr(memory_kernels, name, lambda *given, real=real: calls.append(1) or real(*given))
    data = bw.from_arrays({f"c{n}": np.full(8, n) for n in range(40)})
    (batch,) = bw.Loader(data, 8, num_workers=0)
    assert (len(calls), batch["c39"].tolist()) == (1, [39] * 8)
