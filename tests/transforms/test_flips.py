"""`RandomFlip` along any named axes, against its twin in NumPy."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.ext import Field
from tests.support import assert_same
from tests.transforms.references import GivenDraws, batch_of


@pytest.mark.parametrize("dtype", ["u1", "bool", "f2", "f4", "c16"])
@pytest.mark.parametrize(
    ("axes", "letters"), [("dhw", "dhw"), ("dhwc", "wd"), ("cdhw", "h"), ("tc", "t"), ("thwc", "ctw")]
)
def test_flips_equal_numpy(dtype, axes, letters):
    rng = np.random.default_rng(0)
    draws = rng.random((16, len(letters)))
    for is_list in (False, True):
        shapes = np.broadcast_to(rng.integers(1, 7, (16 if is_list else 1, len(axes))), (16, len(axes)))
        samples = [rng.integers(0, 2 if dtype == "bool" else 99, shape).astype(dtype) for shape in shapes]
        flipped = [
            [axes.index(letter) for letter, draw in zip(letters, row, strict=True) if draw < 0.4] for row in draws
        ]
        expected = list(map(np.flip, samples, flipped))
        field = Field(np.dtype(dtype), (None,) * len(axes) if is_list else samples[0].shape, axes)
        op = T.RandomFlip(letters, 0.4).bind({"x": field}, "stream")
        result = op({"x": list(map(np.copy, samples)) if is_list else np.stack(samples)}, GivenDraws(draws))
        assert_same(list(result["x"]), expected)


@pytest.mark.parametrize("key", ["ct", ("ct", "seg"), ("ct", "pet", "seg")])
def test_masks_other_volumes_and_the_real_steps_follow(key):
    rng = np.random.default_rng(0)
    volumes = rng.integers(1, 99, (40, 3, 4, 5)).astype("f4")
    data = bw.from_arrays({"ct": volumes, "pet": volumes + 1, "seg": volumes.astype("u1")}, kinds={"seg": "mask"})
    patches = data.windows(dict.fromkeys(data.fields, (range(4), range(4), range(5))), pad="fit", fill=0)
    batch = batch_of(patches, [{key: T.RandomFlip("dhw")}, {"ct": T.Clip(None, 50)}])
    assert_same(batch["ct"], batch["seg"].clip(0, 50).astype("f4"))
    assert_same(batch["pet"], np.where(batch["seg"], batch["seg"] + np.float32(1), 0))
    for name in ("ct", "pet", "seg"):
        assert_same(batch[f"{name}_valid"], batch["seg"] > 0)
    assert 5 < batch["ct_valid"][:, 0].all(axis=(1, 2)).sum() < 35
    assert_same(batch_of(patches, {key: T.RandomFlip("dhw")}, output="pet"), batch["pet"])


def test_another_volume_takes_no_step_that_is_meant_for_the_first():
    rng = np.random.default_rng(0)
    volumes = rng.random((9, 5, 6, 7))
    data = bw.from_arrays({"ct": volumes, "pet": volumes, "small": volumes[:, 1:]})
    batch = batch_of(data, {"ct": [T.RandomFlip("dhw"), T.Clip(0, 0.5)]})
    assert_same(batch["pet"].clip(0, 0.5), batch["ct"])
    assert batch["pet"].max() > 0.5
    assert_same(batch["small"], volumes[:, 1:])
    with pytest.raises(ValueError, match="'pet' lies on the grid of 'ct'"):
        batch_of(data, {"ct": T.RandomApply([T.RandomFlip("dhw"), T.Clip(0, 0.5)])})


def test_a_reversed_window_keeps_its_real_steps():
    windows = bw.from_arrays({"x": np.ones((1, 9, 2))}).windows({"x": range(5)}, pad="all", fill=0)
    batch = batch_of(windows, {"x": T.RandomFlip("t", 1)})
    assert_same(batch["x_valid"], batch["x"][..., 0] > 0)
    assert not batch["x_valid"][-1, 0]


@pytest.mark.parametrize(("letter", "twin"), [("w", T.RandomHorizontalFlip(1)), ("h", T.RandomVerticalFlip(1))])
def test_boxes_and_keypoints_follow(letter, twin):
    rng = np.random.default_rng(0)
    arrays = {
        "image": rng.random((2, 9, 8, 3)),
        "boxes": [np.array([[1.0, 2, 4, 7]])] * 2,
        "points": np.ones((2, 1, 2)),
    }
    data = bw.from_arrays(arrays, kinds={"image": "image", "boxes": "boxes", "points": "keypoints"})
    assert_same(batch_of(data, {"image": T.RandomFlip(letter, 1)}), batch_of(data, {"image": twin}))


def test_axes_that_a_field_lacks_are_refused():
    data = bw.from_arrays(
        {"x": np.zeros((1, 5, 5, 5)), "mask": np.zeros((1, 5, 5, 5))}, axes={"mask": "thw"}, kinds={"mask": "mask"}
    )
    for letters, field in [("dhw", "mask"), ("t", "x"), ("w", "x")]:
        with pytest.raises(ValueError, match=f"RandomFlip on the field '{field}'.*axes="):
            batch_of(data, {"x": T.RandomFlip(letters)})
    with pytest.raises(ValueError, match="letters of different axes"):
        T.RandomFlip((0, 1))
