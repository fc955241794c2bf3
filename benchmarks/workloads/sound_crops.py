"""Random crops of 2 s, as 16 kHz mono, from three minutes of 44.1 kHz stereo in each file of WAV, FLAC or MP3."""

import functools
import random

import numpy as np

import batchwell as bw
from benchmarks.ours import FILES, Task, from_files
from benchmarks.peers import peer, per_sample
from benchmarks.rows import Data, Row, Target
from benchmarks.voices import voice

STORED_RATE, RATE, FILE_SECONDS, SECONDS, BATCH, CROPS = 44_100, 16_000, 180, 2, 32, 2000


def write(out, rng, suffix):
    import soundfile

    for number in range(2):
        voices = np.stack([voice(rng, FILE_SECONDS * STORED_RATE, STORED_RATE) for _ in range(2)], axis=1)
        with soundfile.SoundFile(out / f"track{number}.{suffix}", "w", STORED_RATE, 2) as file:
            for second in np.array_split(voices @ [[0.7, 0.3], [0.3, 0.7]], FILE_SECONDS):
                file.write(second)


def task(root):
    """In a true permutation and with no cache, so that each crop is decoded by itself as the peers' are."""
    crops = bw.open(root, sample_rate=RATE).windows({"audio": range(SECONDS * RATE)}, stride=RATE // 100)
    return Task(crops, batch_size=BATCH, shuffle="full", output="audio")


def _mono(path, start):
    import soundfile

    with soundfile.SoundFile(path) as file:
        file.seek(round(start * STORED_RATE))
        return file.read(SECONDS * STORED_RATE, dtype="float32") @ np.full(2, 0.5, np.float32)


def soxr_crops():
    import soxr

    return lambda path, start: soxr.resample(_mono(path, start), STORED_RATE, RATE)


def torchaudio_crops():
    """Read by soundfile. The default filter is far shorter than soxr's, and lets more alias through."""
    import torch
    import torchaudio

    resample = torchaudio.transforms.Resample(STORED_RATE, RATE)
    return lambda path, start: resample(torch.from_numpy(_mono(path, start)))


def torchcodec_crops():
    import torch
    from torchcodec.decoders import AudioDecoder

    def crop(path, start):
        samples = AudioDecoder(path, sample_rate=RATE, num_channels=1).get_samples_played_in_range(
            start, start + SECONDS
        )
        return torch.nn.functional.pad(samples.data[0], (0, SECONDS * RATE - samples.data.shape[1]))

    return crop


def cropping_peer(make_crop, root):
    paths, crop = sorted(map(str, root.iterdir())), make_crop()
    latest = (FILE_SECONDS - SECONDS - 1) * 100
    return per_sample(CROPS, lambda row: (crop(paths[row % len(paths)], random.randrange(latest) / 100),), BATCH)


def row(suffix, needs, ratio):
    contenders = {
        FILES: from_files(task, needs),
        "soundfile and soxr": peer(functools.partial(cropping_peer, soxr_crops), "soxr"),
        "torchaudio": peer(functools.partial(cropping_peer, torchaudio_crops), "torchaudio"),
        "torchcodec": peer(functools.partial(cropping_peer, torchcodec_crops), "torchcodec"),
    }
    files = Data(f"long_{suffix}", functools.partial(write, suffix=suffix))
    return Row(files, contenders, (Target(FILES, ratio),), has_baseline=False, by_cpu_time=True)


ROWS = {"crops_wav": row("wav", None, 2), "crops_flac": row("flac", "soundfile", 1.1), "crops_mp3": row("mp3", "av", 2)}
