"""Makes small sounds in every container, and decodes them with the reference libraries."""

import io
import wave

import numpy as np
import pytest

import batchwell as bw


def voice(length, rate=16_000, channels=1, seed=0):
    """Float32 of (length, channels): harmonics of a gliding pitch that swell and fade, over faint noise."""
    rng, times = np.random.default_rng(seed), np.arange(length)[:, None] / rate
    phase = 2 * np.pi * rng.uniform(90, 200, channels) * (times + 0.02 * np.sin(9 * times))
    tones = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))
    return (0.2 * tones * np.sin(7 * times) ** 2 + rng.normal(0, 0.002, (length, channels))).astype(np.float32)


def as_16_bits(sound):
    return (np.round(sound * 32768) / 32768).astype(np.float32)


def wav(sound, rate=16_000):
    """A 16-bit file from Python's own writer."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((sound.shape[1], 2, rate, 0, "NONE", ""))
        writer.writeframes(np.round(sound * 32768).astype("<i2").tobytes())
    return file.getvalue()


def by_soundfile(sound, rate=16_000, format="FLAC", subtype=None, **options):
    pytest.importorskip("soundfile").write(file := io.BytesIO(), sound, rate, subtype, format=format, **options)
    return file.getvalue()


def soundfile_reads(data):
    return pytest.importorskip("soundfile").read(io.BytesIO(data), dtype="float32", always_2d=True)[0]


def by_pyav(path, sound, rate, codec, options=None, container_options=None, with_picture=False):
    av, layout = pytest.importorskip("av"), "mono" if sound.shape[1] == 1 else "stereo"
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options or {}) as file:
        track = file.add_stream(codec, rate, options or {}, layout=layout)
        if with_picture:
            picture = file.add_stream("mpeg4", 10, width=32, height=32)
            for shade in range(len(sound) * 10 // rate):
                file.mux(picture.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), shade, np.uint8), "rgb24")))
            file.mux(picture.encode())
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.T), "fltp", layout)
        frame.rate, frame.pts = rate, 0
        file.mux(track.encode(frame) + track.encode())
    return path


def pyav_reads(path):
    with pytest.importorskip("av").open(str(path)) as file:
        return np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], axis=1).T


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def sound_at(path, **options):
    return bw.open(path, **options)[0]["audio"]


def crops(data, length, stride, **options):
    """The start and the samples of each window of a dataset's sounds, read with nothing cached."""
    windows = data.windows({"audio": range(length)}, stride=stride)
    batches = list(bw.Loader(windows, 16, **{"memory": 1024, "num_workers": 0, **options}))
    return [pair for batch in batches for pair in zip(batch["step"].tolist(), batch["audio"], strict=True)]


def transformed(sounds, *transforms, **options):
    """One batch of some arrays after the transforms."""
    data = bw.from_arrays({"audio": sounds})
    return next(iter(bw.Loader(data, len(sounds), transforms={"audio": list(transforms)}, seed=0, **options)))["audio"]
