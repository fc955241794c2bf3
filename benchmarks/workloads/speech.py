"""Whisper's 80 features of FLAC files of about 12 s in LibriSpeech's layout, in padded batches of like length."""

import functools

import numpy as np

import batchwell as bw
from batchwell import transforms as T
from benchmarks.ours import CACHE, FILES, Task, from_cache, from_files
from benchmarks.peers import data_loader, peer
from benchmarks.rows import Row, Target, generated
from benchmarks.voices import voice

RATE, BATCH_SECONDS = 16_000, 200
WORDS = ["THE", "OLD", "MILL", "STOOD", "BY", "A", "RIVER"]


@generated("speech")
def data(out, rng):
    import soundfile

    for speaker in range(100, 108):
        folder, lines = out / f"train-clean-100/{speaker}/{speaker + 1000}", []
        folder.mkdir(parents=True)
        for number in range(32):
            name = f"{speaker}-{speaker + 1000}-{number:04}"
            seconds = rng.uniform(12, 16.5) if rng.random() < 0.72 else rng.uniform(1.5, 12)
            soundfile.write(folder / f"{name}.flac", voice(rng, int(seconds * RATE), RATE), RATE)
            lines.append(f"{name} {' '.join(rng.choice(WORDS, int(seconds * 3)))}\n")
        (folder / f"{speaker}-{speaker + 1000}.trans.txt").write_text("".join(lines))


def task(root):
    buckets = bw.samplers.Buckets("audio", max_items=BATCH_SECONDS * RATE)
    steps = {"audio": [T.WhisperLogMel(), T.PadToLongest()]}
    speech = bw.open(root, split="train-clean-100", fields=["audio"])
    return Task(speech, batch_size=None, shuffle=False, batch_sampler=buckets, transforms=steps)


def torch_features():
    import torch
    from transformers.audio_utils import mel_filter_bank

    bank = mel_filter_bank(201, 80, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
    window, bank = torch.hann_window(400), torch.from_numpy(bank.T).float()

    def log_mel(sound):
        power = torch.stft(torch.from_numpy(sound), 400, 160, window=window, return_complex=True)[:, :-1].abs() ** 2
        logs = (bank @ power).clamp(min=1e-10).log10()
        return (torch.maximum(logs, logs.max() - 8).T + 4) / 4

    return log_mel


def transformers_features():
    """Without the usual padding to 30 s, which favours it."""
    from transformers import WhisperFeatureExtractor

    extract = functools.partial(WhisperFeatureExtractor(), sampling_rate=RATE, padding="longest", return_tensors="pt")
    return lambda sound: extract(sound).input_features[0].T


def soundfile_peer(make_features, root):
    """Its batches are made beforehand, from rows that are sorted by length."""
    import soundfile
    import torch

    paths, features = sorted(root.rglob("*.flac")), make_features()
    seconds, batches = [soundfile.info(path).duration for path in paths], [[]]
    for row in np.argsort(seconds).tolist():
        if (len(batches[-1]) + 1) * seconds[row] > BATCH_SECONDS:
            batches.append([])
        batches[-1].append(row)

    class Utterances:
        def __getitem__(self, row):
            return features(soundfile.read(paths[row], dtype="float32")[0])

    def padded(samples):
        return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True), torch.tensor(list(map(len, samples)))

    np.random.default_rng(0).shuffle(batches)
    return data_loader(Utterances(), 1, batch_sampler=batches, collate_fn=padded)


TORCH = "soundfile and torch"
CONTENDERS = {
    FILES: from_files(task, "soundfile"),
    CACHE: from_cache(task, "soundfile"),
    TORCH: peer(functools.partial(soundfile_peer, torch_features), "transformers"),
    "transformers": peer(functools.partial(soundfile_peer, transformers_features), "transformers"),
}
ROWS = {"speech": Row(data, CONTENDERS, (Target(FILES, 2, TORCH),), has_baseline=False, by_cpu_time=True)}
