"""`NAME_valid` through the transforms that follow a clip or a window."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T

LENGTHS = np.array([801, 1600, 4000])
WHISPER = T.WhisperLogMel(sample_rate=16_000)


def first_batch(data, transforms, **options):
    batch = next(iter(bw.Loader(data, len(data), transforms=transforms, seed=0, **options)))
    return {name: np.asarray(values) for name, values in batch.items()}


@pytest.fixture(scope="module")
def sounds():
    """Noise without a zero in it."""
    return bw.from_arrays({"x": [np.random.default_rng(0).uniform(0.1, 1, length).astype("f4") for length in LENGTHS]})


@pytest.mark.parametrize(
    ("features", "centres"),
    [
        (WHISPER, np.arange(20) * 160),
        (T.WhisperLogMel(pad_to=4800, sample_rate=16_000), np.arange(30) * 160),
        (T.MelSpectrogram(n_mels=8, sample_rate=16_000), np.minimum(np.arange(17) * 200, 3199)),
        (T.MelSpectrogram(n_mels=8, center=False, sample_rate=16_000), np.arange(1, 16) * 200),
    ],
)
def test_a_frame_is_real_if_its_centre_is(sounds, features, centres):
    clip, expected = T.RandomClip(3200), centres < np.minimum(LENGTHS, 3200)[:, None]
    for stages in ({"x": [clip, features]}, [{"x": clip}, {"x": features}], T.Views("x", {"x": [clip, features]})):
        batch = first_batch(sounds, stages)
        assert batch["x"].shape[:2] == expected.shape
        np.testing.assert_array_equal(batch["x_valid"], expected, strict=True)


@pytest.mark.parametrize("second", [T.SampleFrames(7), T.RandomClip(500, 3), T.CenterClip(4000, fill=0)])
@pytest.mark.parametrize("between", [[], [T.PerSample(np.abs)]])
def test_marks_follow_a_second_clip(sounds, between, second):
    batch = first_batch(sounds, {"x": [T.CenterClip(3200, fill=0), *between, second]})
    assert not batch["x_valid"].all()
    np.testing.assert_array_equal(batch["x_valid"], batch["x"] != 0, strict=True)


def test_the_marks_of_windows_follow_too(sounds, tmp_path):
    windows = sounds.windows({"x": range(-400, 1200)}, stride=800, pad="all", fill=0)
    batch = first_batch(windows, {"x": T.RandomClip(300, 4)})
    np.testing.assert_array_equal(batch["x_valid"], batch["x"] != 0, strict=True)
    bw.write(tmp_path / "windows.h5", windows)
    for data in (windows, bw.open(tmp_path / "windows.h5")):
        marks = first_batch(data, {"x": WHISPER})["x_valid"]
        np.testing.assert_array_equal(marks, windows[:]["x_valid"][:, ::160], strict=True)


def test_time_masking_stays_within_the_real_steps(sounds):
    steps, repeated = [T.RandomClip(32_000), WHISPER, T.TimeMasking(5)], sounds.subset([1] * 32)
    batch = first_batch(repeated, {"x": steps})
    is_masked = (batch["x"] == 0).all(axis=2)
    assert is_masked.any(axis=1).sum() > 16
    assert not (is_masked & ~batch["x_valid"]).any()
    (alone,) = bw.Loader(repeated, 32, transforms={"x": steps}, seed=0, output="x")
    np.testing.assert_array_equal(alone, batch["x"])
