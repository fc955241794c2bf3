"""Makes permutations and uniform draws from a key. Saved states depend on these, so their results may never change."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.hashing import derive_key


def permutation(key: int, length: int) -> Rows:
    """Return a shuffle of `range(length)`."""
    from batchwell._native.random_kernels import shuffle

    items = np.arange(length, dtype=np.int64)
    shuffle(key, items)
    return items


def shuffled_at(key: int, length: int, positions: Rows) -> Rows:
    """Return the items at some positions of a shuffle of `range(length)`, without making the rest of it."""
    from batchwell._native import random_kernels

    items = np.empty(len(positions), np.int64)
    random_kernels.shuffled_at(key, length, positions, items)
    return items


def spread_permutation(key: int, length: int, at_once: float) -> Rows:
    """Return a shuffle in which each run of about `at_once` items has one from every part of `range(length)`.

    That keeps the blocks in memory a fair sample of a file, even if it is sorted.
    """
    parts = max(1, min(int(at_once), length // 2))
    shuffled = permutation(derive_key(key, "within"), length)
    by_part = shuffled[np.argsort(shuffled * parts // length, kind="stable")]
    part = by_part * parts // length
    round_number = np.arange(length) - np.searchsorted(part, part)
    return by_part[np.lexsort((permutation(derive_key(key, "between"), length), round_number))]


def uniform_at(key: int, positions: Rows) -> Array:
    """Return a draw from 0 up to 1 for each position, which depends only on it and on `key`."""
    from batchwell._native.random_kernels import fill_uniform

    draws = np.empty((len(positions), 1))
    fill_uniform(key, positions, draws)
    return draws[:, 0]
