"""Patches of volumes are padded to fit, and are read alone from plain files."""

import numpy as np
import pytest

import batchwell as bw
from batchwell.dataset import box_reads
from batchwell.ext import FileSet, Location, ReadContext
from tests.support import assert_same
from tests.windows.twin import stored


@pytest.mark.parametrize("store", ["memory", "groups", "groups gzip", "npy patterns", "packed"])
@pytest.mark.parametrize("fill", ["edge", "reflect", 7])
def test_fit_pads_only_the_short_axes_equally_at_both_ends(tmp_path, store, fill):
    rng = np.random.default_rng(0)
    volumes = [rng.integers(99, size=shape, dtype="i2") for shape in [(6, 5, 5), (2, 7, 5), (5, 1, 4)]]
    data = stored(store, [{"a": volume} for volume in volumes], tmp_path, rng)
    patches = data.windows({"a": (range(-2, 3),) * 3}, pad="fit", fill=fill)

    def slid(volume, **how):
        missing = np.maximum(5 - np.array(volume.shape), 0)
        padded = np.pad(volume, np.column_stack([missing // 2, missing - missing // 2]), **how)
        return np.lib.stride_tricks.sliding_window_view(padded, (5, 5, 5)).reshape(-1, 5, 5, 5)

    how = {"mode": fill} if isinstance(fill, str) else {"constant_values": fill}
    batch = patches[:]
    assert_same(batch["a"], np.concatenate([slid(volume, **how) for volume in volumes]))
    assert_same(batch["a_valid"], np.concatenate([slid(volume >= 0) for volume in volumes]))
    loader = bw.Loader(patches, 6, shuffle=True, memory=1 << 20, output=("episode", "step"))
    assert (
        len({(episode, *step) for episodes, steps in loader for episode, step in zip(episodes, steps, strict=True)})
        == 6
    )


def test_fit_is_for_both_ends():
    with pytest.raises(ValueError, match='or "fit"'):
        bw.from_arrays({"a": np.zeros((1, 9))}).windows({"a": range(4)}, pad=("fit", 0))


@pytest.mark.parametrize(("gap", "scratch"), [(0, 1 << 22), (30, 1), (2048, 300), (2048, 1 << 22)])
def test_boxes_of_plain_files_equal_slices(tmp_path, monkeypatch, gap, scratch):
    monkeypatch.setattr(box_reads, "_WIDEST_GAP", gap)
    monkeypatch.setattr(box_reads, "_SCRATCH_BYTES", scratch)
    rng = np.random.default_rng(gap)
    for case in range(60):
        rank, dtype = rng.integers(1, 5), np.dtype(rng.choice(["u1", ">i2", "f8"]))
        box = rng.integers(1, 4, rng.integers(1, rank + 1))
        shapes = rng.integers(3, 6, (1 if case % 2 else 5, rank))
        samples = [rng.integers(99, size=shape).astype(dtype) for shape in np.broadcast_to(shapes, (5, rank))]
        corners = rng.integers(shapes[:, : len(box)] - box + 1, size=(5, len(box)))
        (path := tmp_path / str(case)).write_bytes(b"".join(sample.tobytes() for sample in samples))
        starts = np.cumsum([0, *(sample.nbytes for sample in samples[:-1])])
        files = FileSet([Location(path).file()])
        boxes = box_reads.read_boxes_of_samples(
            files, None, starts, shapes, corners, tuple(box.tolist()), dtype, ReadContext()
        )
        for values, sample, corner in zip(boxes, samples, corners, strict=True):
            assert_same(values, sample[tuple(map(slice, corner, corner + box))].astype(dtype.newbyteorder("=")))


def test_a_mask_does_not_repeat_its_edge_beside_an_image_that_is_filled():
    cases = bw.from_arrays({name: np.ones((1, 4, 4, 4), "u1") for name in ("image", "mask")})
    with pytest.raises(ValueError, match="mask 'mask' needs a fill"):
        cases.windows(dict.fromkeys(cases.fields, (range(8),) * 3), pad="fit", fill={"image": 0})
