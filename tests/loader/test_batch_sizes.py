"""Small, large and wide batches each take a path of their own, and hold the same values on it."""

import itertools
import time

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.loader.streams import numbers
from tests.support import assert_same, numbered_images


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
