"""`max_errors` replaces a bad row with another row of the same order."""

import logging
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.loader.streams import ORDERS, joined
from tests.support import assert_same, numbered_images

X = numbered_images(203)


@pytest.fixture
def damaged(chunked_file, tmp_path):
    """The chunked file, with rows 30 to 32 unreadable."""
    path = shutil.copy(chunked_file, tmp_path / "damaged.h5")
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info_by_coord((30, 0, 0, 0)).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset + 20)
        file.write(b"\xff" * 20)
    return bw.open(path)


@pytest.mark.parametrize("order", ORDERS)
def test_max_errors_replaces_whole_rows_by_position(damaged, chunked, order, caplog):
    with pytest.raises(bw.DataError, match=r"damaged\.h5"):
        list(bw.Loader(damaged, 16, seed=0, **ORDERS[order]))
    with pytest.raises(bw.DataError, match=r"damaged\.h5.*max_errors=2"):
        list(bw.Loader(damaged, 16, max_errors=2, seed=0, **ORDERS[order]))
    caplog.clear()
    loader = bw.Loader(damaged, 16, max_errors=3, seed=0, **ORDERS[order])
    found, intact = joined(loader), joined(bw.Loader(chunked, 16, seed=0, **ORDERS[order]))
    assert sorted(intact["row"][~found["valid"]]) == sorted(loader.stats()["skipped_rows"]) == [30, 31, 32]
    assert_same(found["row"][found["valid"]], intact["row"][found["valid"]])
    assert_same(found["x"], X[found["row"]])
    assert ["damaged.h5" in record.message for record in caplog.records] == [True] * 3
    assert_same(joined(bw.Loader(damaged, 5, max_errors=3, num_workers=0, seed=0, **ORDERS[order])), found)
    assert len(joined(loader)["row"]) == 203


def test_padding_does_not_count_a_bad_row_twice(damaged):
    (batch,) = bw.Loader(damaged.subset([30, 1, 2]), 16, max_errors=1, pad_last=True)
    assert batch["valid"].tolist() == [False, True, True] + [False] * 13


def test_max_errors_covers_only_data_errors_and_needs_a_good_row(damaged, chunked):
    with pytest.raises(ZeroDivisionError):
        list(bw.Loader(chunked, 4, max_errors=9, transforms={"row": [T.PerSample(lambda row: 1 // int(row))]}))
    with pytest.raises(bw.DataError, match="No other row"):
        list(bw.Loader(damaged.subset([30, 31]), 2, max_errors=9))


def _fails_every_tenth(sample):
    if sample["index"] % 10 == 3:
        raise bw.DataError("a damaged row.")
    return sample


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("order", ["list", "weights", "batches", "mix"])
def test_a_substitute_is_a_row_that_the_order_gives(order, processes):
    data = bw.from_arrays({"x": np.zeros(400)}).with_index()
    data, options = {
        "list": (data, {"batch_size": 10, "sampler": range(100)}),
        "weights": (data, {"batch_size": 10, "sampler": bw.samplers.Weighted(np.arange(400) < 100)}),
        "batches": (data, {"batch_sampler": [[row] for row in range(100)]}),
        "mix": (bw.mix({"a": data.subset(slice(100)), "b": data.subset(slice(100, None))}, [1, 0]), {"batch_size": 10}),
    }[order]
    stage = T.PerSample(_fails_every_tenth)
    batches = list(
        bw.Loader(data, transforms=stage, max_errors=99, num_workers=1, processes=processes, seed=0, **options)
    )
    substitutes = np.concatenate([batch["index"][~batch["valid"]] for batch in batches])
    assert len(set(substitutes.tolist())) > 5
    assert substitutes.max() < 100


def test_a_lone_sound_row_is_found():
    data, rows = bw.from_arrays({"x": np.zeros(1000)}).with_index(), [*range(3, 1000, 10), 4]
    (batch,) = bw.Loader(data, 101, sampler=rows, transforms=T.PerSample(_fails_every_tenth), max_errors=100)
    assert batch["index"].tolist() == [4] * 101


def test_substitutes_keep_the_bound_of_buckets():
    # Every row of the length 8 is bad, so its batches have no sound row of their own.
    lengths = np.where(np.arange(600) % 10 == 3, 8, np.where(np.arange(600) % 2, 4, 200))
    data = bw.from_arrays({"tokens": [np.ones(length) for length in lengths]}).with_index()
    stages = [T.PerSample(_fails_every_tenth), {"tokens": [T.PadToLongest()]}]
    loader = bw.Loader(data, batch_sampler=bw.samplers.Buckets("tokens", 200), transforms=stages, max_errors=60, seed=0)
    assert max(batch["tokens"].size for batch in loader) <= 200
    assert len(loader.stats()["skipped_rows"]) == 60


def test_a_skipped_row_is_logged_without_control_codes(tmp_path, caplog):
    Image.new("RGB", (4, 4)).save(tmp_path / "good.png")
    (tmp_path / "bad\x1b[2J.png").write_text("x")
    with caplog.at_level(logging.WARNING, "batchwell"):
        list(bw.Loader(bw.open(tmp_path), 2, max_errors=1))
    assert "bad\\x1b[2J.png" in caplog.records[0].getMessage()
