"""Clips of plain arrays, whose values are their own step numbers."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T


def batch_of(arrays, transforms, **options):
    data = bw.from_arrays(arrays)
    return next(iter(bw.Loader(data, len(data), transforms=transforms, seed=0, **options)))


def test_a_random_clip_starts_evenly_among_the_places_that_fit():
    batch = batch_of({"x": np.tile(np.arange(10), (2000, 1))}, {"x": T.RandomClip(3, stride=3)})
    starts = np.asarray(batch["x"][:, 0])
    np.testing.assert_array_equal(batch["x"], starts[:, None] + [0, 3, 6])
    np.testing.assert_allclose(np.bincount(starts), [500] * 4, rtol=0.15)
    assert np.all(batch["x_valid"])


@pytest.mark.parametrize(
    ("fill", "short"), [(None, [0, 2, 3, 3]), (-1, [0, 2, -1, -1]), ("wrap", [0, 2, 0, 2]), ("reflect", [0, 2, 2, 0])]
)
def test_a_short_row_starts_at_its_beginning_and_is_filled(fill, short):
    batch = batch_of({"x": [np.arange(4), np.arange(11)]}, {"x": T.CenterClip(4, stride=2, fill=fill)})
    np.testing.assert_array_equal(batch["x"], [short, [2, 4, 6, 8]])
    np.testing.assert_array_equal(batch["x_valid"], [[True, True, False, False], [True] * 4])


def test_sampled_frames_come_from_equal_parts():
    arrays = {"x": [np.arange(40), np.arange(2)]}
    np.testing.assert_array_equal(batch_of(arrays, {"x": T.SampleFrames(4)})["x"], [[5, 15, 25, 35], [0, 0, 1, 1]])
    jittered = np.asarray(batch_of({"x": [np.arange(40)] * 300}, {"x": T.SampleFrames(4, jitter=True)})["x"])
    assert (jittered // 10 == np.arange(4)).all()
    assert len(np.unique(jittered)) == 40


def test_the_fields_of_a_key_share_their_steps():
    steps = np.tile(np.arange(50), (8, 1))
    batch = batch_of({"x": steps, "y": steps * 2}, {("x", "y"): T.RandomClip(5)})
    np.testing.assert_array_equal(batch["y"], batch["x"] * 2)
    with pytest.raises(bw.DataError, match="no rate to align"):
        batch_of({"x": steps, "y": steps[:, :30]}, {("x", "y"): T.RandomClip(5)})


@pytest.mark.parametrize(
    "transforms",
    [{"y": T.RandomClip(2)}, {("x", "y"): T.RandomClip(2, fill=0)}, {"y": T.MelSpectrogram(16, 4, 4, sample_rate=100)}],
)
def test_a_bad_row_is_named_with_the_file_of_its_field(tmp_path, transforms):
    for name, lengths in {"x": (40, 30), "y": (40, 0)}.items():
        bw.write(tmp_path / f"{name}.h5", bw.from_arrays({name: [np.ones(length, "f4") for length in lengths]}))
    data = bw.zip(*(bw.open(tmp_path / f"{name}.h5") for name in "xy"))
    with pytest.raises(bw.DataError, match=r"Row 1: .*stored at .*y\.h5"):
        next(iter(bw.Loader(data, 2, transforms=transforms)))


def test_what_cannot_be_clipped_is_refused():
    with pytest.raises(ValueError, match="first axis is time"):
        batch_of({"x": np.arange(4)}, {"x": T.RandomClip(2)})
    with pytest.raises(ValueError, match="cannot hold fill=-1"):
        batch_of({"x": np.zeros((2, 4), np.uint8)}, {"x": T.RandomClip(2, fill=-1)})
    with pytest.raises(bw.DataError, match="Row 1: 'x' has no steps"):
        batch_of({"x": [np.arange(4), np.arange(0)]}, {"x": T.RandomClip(2)})
