"""What the cases share.

A case takes an empty folder and a random generator, writes its data, and returns two functions to be timed: Batchwell's
way, and the plain way.
"""

import numpy as np

import batchwell as bw

CASES = {}


def case(function):
    """Register a case under its function's name."""
    CASES[function.__name__] = function
    return function


def epoch(data, batch_size, **options):
    """One more shuffled epoch of a loader that exists already."""
    loader = bw.Loader(data, batch_size, shuffle=True, num_workers=0, **options)
    return lambda: sum(1 for _ in loader)


def first_epoch(source, batch_size, opening=None, **options):
    """Opening a source, making a loader, and its first shuffled epoch."""
    return lambda: epoch(bw.open(source, **(opening or {})), batch_size, **options)()


def shuffled_batches(count, batch_size):
    order = np.random.default_rng(0).permutation(count)
    return [order[start : start + batch_size] for start in range(0, count, batch_size)]


def plain_epoch(sample, count, batch_size, collate=np.stack):
    """A shuffled epoch as a Python loop, which calls `sample` with each row."""
    batches = [rows.tolist() for rows in shuffled_batches(count, batch_size)]
    return lambda: [len(collate([sample(row) for row in rows])) for rows in batches]


def smooth(rng, *shape):
    """Floats that compress as measurements do."""
    return rng.normal(0, 1, shape).cumsum(-1).round(1).astype("f4")
