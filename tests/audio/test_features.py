"""Tests the spectrograms against NumPy, torchaudio and transformers, and the masks.

`data/audio/torchaudio_mel.npz` has the results of torchaudio 2.11.1. To record them again, run this file with it.
"""

from pathlib import Path

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.audio.support import put, transformed, voice, wav

RECORDED = Path(__file__).parents[1] / "data" / "audio" / "torchaudio_mel.npz"
SETTINGS = {
    "default": {"sample_rate": 16_000, "n_mels": 32},
    "music": {"sample_rate": 22_050, "n_fft": 1024, "hop_length": 256, "n_mels": 40, "f_min": 50, "f_max": 8000},
    "slaney": {
        "sample_rate": 16_000,
        "n_fft": 512,
        "win_length": 401,
        "n_mels": 24,
        "norm": "slaney",
        "mel_scale": "slaney",
    },
    "magnitude": {"sample_rate": 8000, "n_fft": 210, "n_mels": 16, "power": 1.0, "normalized": True, "center": False},
    "padded": {"sample_rate": 8000, "n_fft": 255, "n_mels": 16, "pad": 70, "power": 1.5, "pad_mode": "replicate"},
}
SOUND = voice(3000)[:, 0]


@pytest.mark.parametrize("name", SETTINGS)
def test_mel_spectrograms_are_torchaudios(name):
    with np.load(RECORDED) as recorded:
        expected = recorded[name].T
    (result,) = transformed(SOUND[None], T.MelSpectrogram(**SETTINGS[name]))
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-6 * expected.max())


def plain_mel_spectrogram(sound, size, hop, mels, rate):
    padded = np.pad(sound.astype(float), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop]
    power = np.abs(np.fft.rfft(frames * np.sin(np.pi * np.arange(size) / size) ** 2)) ** 2
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + rate / 2 / 700), mels + 2) / 2595) - 1)
    bins = np.linspace(0, rate / 2, size // 2 + 1)
    return power @ np.array([np.interp(bins, edges[mel : mel + 3], [0, 1, 0]) for mel in range(mels)]).T


@pytest.mark.parametrize(("size", "hop"), [(2, 1), (7, 3), (60, 200), (97, 16), (128, 32), (400, 160), (441, 100)])
def test_the_kernel_is_its_numpy_twin_for_any_size_of_fft(size, hop):
    sounds = [
        np.random.default_rng(length).normal(size=length).astype(np.float32) for length in (450, 2400, 2560, 5001)
    ]
    results = transformed(sounds, T.MelSpectrogram(size, hop, 11, sample_rate=8000))
    for result, sound in zip(results, sounds, strict=True):
        expected = plain_mel_spectrogram(sound, size, hop, 11, 8000)
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5 * expected.max() + 1e-12)


def test_the_logarithm_has_a_floor_and_each_channel_is_its_own():
    stereo = voice(2000, channels=2) * (np.arange(2000) < 900)[:, None]
    data = bw.from_arrays({"audio": stereo[None]}, axes={"audio": "tc"})
    mel = T.MelSpectrogram(n_mels=20, log=1e-5, sample_rate=16_000)
    (result,) = next(iter(bw.Loader(data, 1, transforms={"audio": [mel]})))["audio"]
    expected = np.stack([plain_mel_spectrogram(channel, 400, 200, 20, 16_000) for channel in stereo.T], axis=-1)
    np.testing.assert_allclose(result, np.log(np.maximum(expected, 1e-5)), atol=1e-3)


@pytest.mark.parametrize(("mels", "pad_to"), [(80, None), (128, 16_000)])
def test_whispers_features_are_those_of_transformers(mels, pad_to):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(mels)
    sounds = [voice(length, seed=length)[:, 0] for length in (401, 7999, 20_000)] + [np.zeros(800, np.float32)]
    results = transformed(sounds, T.WhisperLogMel(mels, pad_to, sample_rate=16_000))
    padding = {"padding": "max_length", "max_length": pad_to} if pad_to else {"padding": "longest"}
    for result, sound in zip(results, sounds, strict=True):
        expected = extractor(sound, sampling_rate=16_000, **padding).input_features[0].T
        np.testing.assert_allclose(result, expected, atol=1e-4, strict=True)


def test_the_logarithm_is_numpys_at_every_scale():
    sounds = [SOUND * np.float32(10.0**power) for power in range(-18, 12, 3)] + [SOUND * np.float32("nan")]
    plain, logs = (transformed(sounds, T.MelSpectrogram(n_mels=9, log=log, sample_rate=8000)) for log in (None, 1e-30))
    np.testing.assert_allclose(logs, np.log(np.maximum(plain, 1e-30)), rtol=1e-6, atol=1e-6)


def test_the_rate_comes_from_the_field(tmp_path):
    data = bw.open(put(tmp_path / "a.wav", wav(voice(4000), 8000)))
    (result,) = next(iter(bw.Loader(data, 1, transforms={"audio": [T.MelSpectrogram(n_mels=10)]})))["audio"]
    np.testing.assert_allclose(
        result, plain_mel_spectrogram(data[0]["audio"], 400, 200, 10, 8000), rtol=1e-3, atol=1e-6
    )
    for transform in (T.WhisperLogMel(), T.MelSpectrogram(sample_rate=16_000)):
        with pytest.raises(ValueError, match=r"8,000 samples a second.*sample_rate=16000"):
            bw.Loader(data, 1, transforms={"audio": [transform]})
    with pytest.raises(ValueError, match="Pass that as sample_rate="):
        transformed([SOUND], T.WhisperLogMel())


def test_features_do_not_depend_on_the_batch_and_refuse_padding():
    whisper, sounds = T.WhisperLogMel(sample_rate=16_000), [SOUND[:1000], 3 * SOUND]
    np.testing.assert_array_equal(transformed(sounds, whisper)[0], transformed(sounds[:1], whisper)[0])
    for late in ([T.PadToLongest(), whisper], [whisper, T.PadToLongest(), T.TimeMasking(3)]):
        with pytest.raises(ValueError, match="Put PadToLongest after"):
            transformed(sounds, *late)


def test_a_sound_without_a_frame_is_a_bad_row():
    with pytest.raises(bw.DataError, match=r"Row 1: 'audio' has 100 samples, which is too few"):
        transformed([SOUND, SOUND[:100]], T.WhisperLogMel(sample_rate=16_000))


@pytest.mark.parametrize(
    ("transform", "axis", "longest"),
    [(T.TimeMasking(8), 0, 7), (T.TimeMasking(50, p=0.2), 0, 3), (T.FrequencyMasking(5), 1, 4)],
)
def test_masks_blank_one_run_within_each_sample(transform, axis, longest):
    spectrograms = [np.ones((20 + row % 2, 9), np.float32) for row in range(600)]
    widths, starts = [], set()
    for result in transformed(spectrograms, transform):
        (blank,) = np.nonzero(~result.any(axis=1 - axis))
        assert (np.diff(blank) == 1).all()
        assert result.sum() == (result.shape[axis] - len(blank)) * result.shape[1 - axis]
        widths.append(len(blank))
        starts.update(blank[:1])
    assert np.bincount(widths) / 600 == pytest.approx(np.full(longest + 1, 1 / (longest + 1)), abs=0.06)
    assert min(starts) == 0
    assert max(starts) >= spectrograms[0].shape[axis] - 3
    assert all(spectrogram.all() for spectrogram in spectrograms)


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.MelSpectrogram(n_fft=1),
        lambda: T.MelSpectrogram(win_length=401),
        lambda: T.MelSpectrogram(hop_length=0),
        lambda: T.MelSpectrogram(log=0),
        lambda: T.MelSpectrogram(mel_scale="bark"),
        lambda: T.WhisperLogMel(sample_rate=8000),
        lambda: T.TimeMasking(3, p=2),
        lambda: transformed([np.zeros(900, np.int16)], T.MelSpectrogram(sample_rate=8000)),
        lambda: transformed([SOUND], T.FrequencyMasking(3)),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(ValueError, match=r"\w+ (must|needs|cannot)|[Uu]nknown"):
        make()


if __name__ == "__main__":
    import torch
    import torchaudio

    mels = {name: torchaudio.transforms.MelSpectrogram(**given) for name, given in SETTINGS.items()}
    np.savez_compressed(RECORDED, **{name: mel(torch.from_numpy(SOUND)).numpy() for name, mel in mels.items()})
