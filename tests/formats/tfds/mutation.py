"""What the fuzzers of TFDS folders share."""

import os

import numpy as np


def rounds(default):
    return range(int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", default)))


def generator():
    return np.random.default_rng(int(os.environ.get("BATCHWELL_FUZZ_SEED", 0)))


def mutated(data, rng, *, resize=True):
    """A few flipped bits, extreme bytes or runs of them, and perhaps a cut or an insertion."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, how, size = int(rng.integers(len(data) or 1)), rng.integers(6 if resize else 3), int(rng.integers(1, 11))
        if how == 0 and data:
            data[at] ^= 1 << int(rng.integers(8))
        elif how == 1 and data:
            data[at] = int(rng.choice([0, 1, 0x7F, 0x80, 0xFF]))
        elif how == 2:
            data[at : at + size] = b"\xff" * len(data[at : at + size])
        elif how == 3:
            del data[at : at + size]
        elif how == 4:
            data[at:at] = rng.bytes(size)
        elif how == 5:
            del data[at:]
    return bytes(data)
