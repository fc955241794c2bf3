"""Cases about sound."""

import io
import tarfile

import numpy as np
import soundfile
import soxr
import torch

import batchwell as bw
from batchwell import transforms as T
from benchmarks.survey.cases import case, epoch, plain_epoch
from benchmarks.voices import voice

RATE = 16_000


def write_sounds(root, rng, suffix, count, seconds, rate=RATE):
    """Write files in two class folders, and return their paths."""
    paths = [root / f"class{number % 2}" / f"{number}.{suffix}" for number in range(count)]
    sounds = [voice(rng, int(seconds * rate), rate) for _ in range(4)]
    for number, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        soundfile.write(path, sounds[number % len(sounds)], rate)
    return paths


def read(file):
    return soundfile.read(file, dtype="float32")[0]


@case
def short_wav_commands(root, rng):
    paths = write_sounds(root, rng, "wav", 1000, 1)
    ours = epoch(bw.open(root), 64, transforms={"audio": [T.CenterClip(RATE)]}, memory=1)
    return ours, plain_epoch(lambda row: read(paths[row]), len(paths), 64)


@case
def mel_spectrograms_of_wav(root, rng):
    paths, window, filters = write_sounds(root, rng, "wav", 64, 5, 44_100), torch.hann_window(1024), torch.rand(64, 513)

    def log_mel(row):
        power = torch.stft(torch.from_numpy(read(paths[row])), 1024, 512, window=window, return_complex=True).abs() ** 2
        return (filters @ power).clamp(min=1e-5).log()

    steps = {"audio": [T.MelSpectrogram(1024, 512, 64, log=1e-5), T.PadToLongest()]}
    return epoch(bw.open(root), 16, transforms=steps, memory=1), plain_epoch(log_mel, len(paths), 16, torch.stack)


@case
def whole_mp3_clips_to_16_khz(root, rng):
    paths = write_sounds(root, rng, "mp3", 48, 5, 48_000)
    plain = plain_epoch(lambda row: soxr.resample(read(paths[row]), 48_000, RATE), len(paths), 16, list)
    return epoch(bw.open(root, sample_rate=RATE), 16, memory=1), plain


@case
def flac_in_a_tar(root, rng):
    with tarfile.open(root / "shard-000.tar", "w") as tar:
        for path in write_sounds(root, rng, "flac", 96, 4):
            tar.add(path, path.name)
    tar = tarfile.open(root / "shard-000.tar")  # noqa: SIM115 (the timed function reads it)
    members = tar.getmembers()
    plain = plain_epoch(lambda row: read(io.BytesIO(tar.extractfile(members[row]).read())), len(members), 16, list)
    return epoch(bw.open(root / "shard-000.tar"), 16, memory=1), plain


@case
def lengths_for_buckets(root, rng):
    """Opening again, when the index is cached."""
    paths, buckets = write_sounds(root, rng, "flac", 1500, 0.1), bw.samplers.Buckets("audio", max_items=RATE)
    return (
        lambda: len(bw.Loader(bw.open(root), batch_sampler=buckets, num_workers=0)),
        lambda: np.argsort([soundfile.info(path).frames for path in paths]),
    )
