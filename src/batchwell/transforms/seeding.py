"""Random generators for users' code."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np

from batchwell.storage.random import derive_key
from batchwell.transforms.base import Run


def generator(run: Run, stream: str, index: int) -> np.random.Generator:
    """The generator of the batch's sample at `index`."""
    return np.random.Generator(np.random.PCG64(derive_key(run.key, stream, int(run.positions[index]))))


def seed_globals(run: Run, stream: str, index: int) -> None:
    """Key the global generators of Python, NumPy and torch by a sample's position, where nothing else uses them."""
    if run.own_globals:
        key = derive_key(run.key, stream, int(run.positions[index]), "globals")
        random.seed(key)
        np.random.seed(key >> 31)
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.manual_seed(key)


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    """Let the block seed the global generators without disturbing the training program's draws."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.default_generator.set_state(states[2])
