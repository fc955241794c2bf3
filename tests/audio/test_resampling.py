"""Tests resampling against its NumPy twin and soxr, and that a crop is a slice of the whole."""

import math

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.audio.support import as_16_bits, by_soundfile, crops, put, sound_at, voice, wav

RATES = [(44_100, 16_000), (48_000, 16_000), (8000, 16_000), (22_050, 16_000), (48_000, 44_100), (11_025, 8000)]


def plain_resample(sound, old, new):
    step = old / new
    distances = (np.arange(len(sound)) - np.arange(math.ceil(len(sound) / step))[:, None] * step) / max(step, 1)
    window = np.i0(12.3 * np.sqrt(np.maximum(1 - (distances / 93) ** 2, 0))) / np.i0(12.3) * (abs(distances) < 93)
    return (0.95625 / max(step, 1) * np.sinc(0.95625 * distances) * window) @ sound


@pytest.mark.parametrize(("old", "new"), RATES)
def test_the_kernel_is_its_numpy_twin(tmp_path, old, new):
    noise = as_16_bits(np.random.default_rng(0).uniform(-0.5, 0.5, (901, 1)))
    result = sound_at(put(tmp_path / "a.wav", wav(noise, old)), sample_rate=new)
    np.testing.assert_allclose(result, plain_resample(noise[:, 0], old, new), atol=3e-6)


@pytest.mark.parametrize(("old", "new"), RATES)
def test_speech_is_as_from_soxr(tmp_path, old, new):
    sound = as_16_bits(voice(old // 2, old, 2))
    path = put(tmp_path / "a.wav", wav(sound, old))
    expected = pytest.importorskip("soxr").resample(sound, old, new)
    stereo = sound_at(path, sample_rate=new, channels=2)
    assert len(stereo) == math.ceil(len(sound) * new / old)
    np.testing.assert_allclose(stereo[: len(expected)], expected, atol=1e-4)
    np.testing.assert_allclose(sound_at(path, sample_rate=new), stereo.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize("hertz", [8050, 9000, 12_000, 16_500, 21_000])
@pytest.mark.parametrize("rate", [44_100, 48_000])
def test_a_tone_above_the_new_nyquist_is_lowered_by_120_db(tmp_path, hertz, rate):
    tone = np.sin(2 * np.pi * hertz * np.arange(8000) / rate)
    result = sound_at(put(tmp_path / "a.wav", by_soundfile(tone, rate, "WAV", "FLOAT")), sample_rate=16_000)
    assert result[200:-200].std() / tone.std() < 1e-6


@pytest.mark.parametrize(("old", "new"), RATES)
def test_a_crop_is_exactly_a_slice_of_the_whole(tmp_path, old, new):
    data = bw.open(put(tmp_path / "a.wav", wav(voice(old // 2, old, 2), old)), sample_rate=new)
    whole = data[0]["audio"]
    for start, crop in crops(data, 1001, 333) + crops(data, len(whole) - 1, 1):
        np.testing.assert_array_equal(crop, whole[start : start + len(crop)])
    (clip,) = next(iter(bw.Loader(data, 1, transforms={"audio": [T.CenterClip(500)]}, memory=1024)))["audio"]
    np.testing.assert_array_equal(clip, whole[(len(whole) - 500) // 2 :][:500])


def test_rates_with_no_usable_filter_are_refused(tmp_path):
    with pytest.raises(bw.DataError, match=r"a\.wav.*999,983 Hz cannot be resampled to 16,000"):
        sound_at(put(tmp_path / "a.wav", wav(voice(100), 999_983)), sample_rate=16_000)
