"""Makes sounds that compress about as speech does."""

import numpy as np


def voice(rng, count, rate):
    """Return a buzz of changing pitch through a new resonance for each syllable, over the noise of a room."""
    from scipy.signal import lfilter

    times = np.arange(count) / rate
    pitch = rng.uniform(90, 220) * (1 + 0.15 * np.sin(times * rng.uniform(2, 5)))
    source = np.diff(np.floor(np.cumsum(pitch) / rate), prepend=0) + rng.normal(0, 0.02, count)
    for syllable in np.array_split(source, max(1, 5 * count // rate)):
        poles = np.exp((-400 + 2j * np.pi * rng.uniform((300, 900, 2200), (800, 2000, 3200))) / rate)
        sound = lfilter([1], np.poly([*poles, *poles.conj()]).real, syllable) * np.hanning(len(syllable))
        syllable[:] = sound / np.abs(sound).max() * rng.uniform(0.02, 0.5)
    return source + rng.normal(0, 0.002, count)
