"""How a rate is measured.

An epoch is a function that yields the size of each batch. A trial is a function that returns a Measurement.
"""

import contextlib
import itertools
import os
import time
from dataclasses import dataclass

import numpy as np
import psutil

BATCH, WORKERS = 256, 2
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# More than any contender makes ahead, so that a full queue is not counted as speed.
_DISCARDED_BATCHES = 6
# The suffixes of the peers' own copies of the data, which must be as warm as the files that Batchwell reads.
_CONVERTED_FOLDERS = (".annbatch", ".datasets", ".litdata")


@dataclass
class Measurement:
    samples: int
    seconds: float
    cpu_seconds: float
    # These are counted by a server, if there is one.
    requests: int = 0
    bytes: int = 0


def cpu_seconds():
    """Of this process and of all its workers."""
    total = time.process_time() + sum(os.times()[2:4])
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total


def timed(work):
    """Measure a function that returns a number of samples."""
    cpu, start = cpu_seconds(), time.perf_counter()
    samples = work()
    seconds = time.perf_counter() - start
    return Measurement(samples, seconds, cpu_seconds() - cpu)


def steady(epoch, seconds=2.0, wrap=lambda trial: trial):
    """A trial of the steady rate, across the ends of epochs. `wrap` goes around the part that is timed."""
    counts = (count for _ in itertools.count() for count in epoch())

    def window(limit, batches):
        start, seen = time.perf_counter(), 0
        for done, count in enumerate(counts, 1):
            seen += count
            # Two workers deliver in pairs, so a window holds whole pairs.
            if done >= batches and done % WORKERS == 0 and time.perf_counter() - start > limit:
                break
        return seen

    def trial():
        window(0.2, _DISCARDED_BATCHES)
        return wrap(lambda: timed(lambda: window(seconds, 10)))()

    window(0.5, 2)
    return trial


def whole_epochs(epoch, seconds=2.0):
    """A trial that starts and ends between epochs, for a loader whose rate changes within one."""

    def run():
        stop, samples = time.perf_counter() + seconds, 0
        while time.perf_counter() < stop:
            samples += sum(epoch())
        return samples

    sum(epoch())
    return lambda: timed(run)


def cold(epoch, path):
    """A trial of one epoch, with the file dropped from the page cache first."""

    def trial():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(lambda: sum(epoch()))

    next(iter(epoch()))
    return trial


def busy(epoch):
    """The epoch under a consumer that spins in pure Python for 10 ms on each batch."""

    def consumed():
        for count in epoch():
            stop = time.perf_counter() + 0.010
            while time.perf_counter() < stop:
                pass
            yield count

    return consumed


def warm(root):
    """Idle pages can leave the page cache within a minute, so the files are read just before each trial."""
    folders = [root, *map(root.with_suffix, _CONVERTED_FOLDERS)]
    paths = [root.with_suffix(".beton"), *(path for folder in folders for path in folder.rglob("*"))]
    for path in {path.stat().st_ino: path for path in paths if path.is_file()}.values():
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def settle():
    """Wait until the workers have filled their queues, so that they take nothing from the next contender."""
    for _ in range(200):
        before = cpu_seconds()
        time.sleep(0.05)
        if cpu_seconds() - before < 0.015:
            return
