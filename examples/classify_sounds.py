"""Train a small network to tell rising, falling and steady whistles apart, from WAV files of several rates."""

import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
from torch import nn

import batchwell as bw
from batchwell import transforms as T

RATE, MELS = 8000, 32
# How many octaves the pitch of each class moves in a second.
SWEEPS = {"falling": -1.2, "rising": 1.2, "steady": 0.0}


def write_whistle(path: Path, sweep: float, rng: np.random.Generator) -> None:
    rate = int(rng.choice([16_000, 22_050, 44_100]))
    times = np.arange(rng.uniform(0.6, 1.0) * rate) / rate
    pitch = rng.uniform(700, 1400) * 2 ** (sweep * times)
    sound = 0.3 * np.sin(2 * np.pi * pitch.cumsum() / rate) + rng.normal(0, 0.02, len(times))
    path.parent.mkdir(exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((sound * 32767).astype("<i2").tobytes())


def train_and_score(sounds: bw.Dataset) -> float:
    train, val = sounds.holdout(0.25)
    features = [T.MelSpectrogram(256, 128, MELS, log=1e-3), T.Normalize(0.0, 3.0)]
    augmented = [T.RandomClip(RATE // 2), *features, T.TimeMasking(4), T.FrequencyMasking(3)]
    options = {"output": ("audio", "label"), "to": "torch"}
    train_batches = bw.Loader(train, 16, shuffle=True, transforms={"audio": augmented}, **options)
    val_batches = bw.Loader(val, 64, transforms={"audio": [T.CenterClip(RATE // 2), *features]}, **options)

    model = nn.Sequential(
        nn.Unflatten(1, (1, -1)),
        *(nn.Conv2d(1, 8, 5, stride=(2, 1)), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, (9, 5)), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, len(SWEEPS))),
    )
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for epoch in range(8):
        for spectrograms, labels in train_batches:
            loss = nn.functional.cross_entropy(model(spectrograms), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    model.eval()
    with torch.no_grad():
        correct = sum((model(spectrograms).argmax(1) == labels).sum().item() for spectrograms, labels in val_batches)
    return correct / len(val)


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for name, sweep in SWEEPS.items():
            for number in range(50):
                write_whistle(Path(folder, name, f"{number}.wav"), sweep, rng)
        with bw.open(folder, sample_rate=RATE) as sounds:
            print(f"accuracy: {train_and_score(sounds):.2f}")


if __name__ == "__main__":
    main()
