"""The least that a workload can cost: a copy of its output, or its codec alone, from memory, on each worker.

A floor is made of steps. Each is a function to call, with the number of samples that the call stands for.
"""

import itertools
import multiprocessing
import time

import numpy as np

from benchmarks.rows import Contender
from benchmarks.timing import BATCH, WORKERS, timed

_SECONDS = 1.5


def copying(rows, row_bytes, growth=1):
    """Whole batches, copied `growth` times over out of an array the size of the data."""
    batches = np.ones((rows // BATCH, BATCH * row_bytes), np.uint8)
    out = np.ones((growth, BATCH * row_bytes), np.uint8)
    return [(lambda batch=batch: np.copyto(out, batch), BATCH) for batch in batches]


def inflating(streams, size, samples):
    """libdeflate on each stream, which has at most `size` bytes when inflated."""
    import imagecodecs

    out = bytearray(size)
    return [(lambda stream=stream: imagecodecs.deflate_decode(stream, out=out), samples) for stream in streams]


def decoding_jpegs(paths):
    """libjpeg-turbo on each whole file."""
    import simplejpeg

    out, files = bytearray(500 * 500 * 3), [np.fromfile(path, np.uint8) for path in paths]
    return [(lambda data=data: simplejpeg.decode_jpeg(data, buffer=out), 1) for data in files]


def _serve(make_steps, root, connection):
    steps = itertools.cycle(make_steps(root))
    while seconds := connection.recv():
        stop, samples = time.perf_counter() + seconds, 0
        while time.perf_counter() < stop:
            step, count = next(steps)
            step()
            samples += count
        connection.send(samples)


def floor(make_steps):
    """The steps of `make_steps(root)`, in a process for each worker, so that no lock is shared."""

    def prepare(root):
        context, connections = multiprocessing.get_context("spawn"), []
        for _ in range(WORKERS):
            parent_end, child_end = context.Pipe()
            context.Process(target=_serve, args=(make_steps, root, child_end), daemon=True).start()
            connections.append(parent_end)

        def run(seconds):
            for connection in connections:
                connection.send(seconds)
            return sum(connection.recv() for connection in connections)

        run(0.1)
        return lambda: timed(lambda: run(_SECONDS))

    return Contender(prepare)
