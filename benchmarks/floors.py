"""The least that each workload can cost: a copy of its output, or its codec alone, from memory, on each worker."""

import itertools
import multiprocessing
import time

import h5py
import imagecodecs
import numpy as np
import simplejpeg

from benchmarks.peers import image_files
from benchmarks.timing import BATCH, WORKERS, timed

_SECONDS = 1.5


def copy(root, workload):
    """Whole batches, copied out of an array the size of the data."""
    rows, row_bytes, growth = {
        "fuel": (50_000, 3072, 4),
        "records": (20_000, 12288, 1),
        "gzip_auto": (20_000, 9600, 1),
    }[workload]
    batches = np.ones((rows // BATCH, BATCH * row_bytes), np.uint8)
    out = np.ones((growth, BATCH * row_bytes), np.uint8)
    return [(lambda batch=batch: np.copyto(out, batch), BATCH) for batch in batches]


def inflate(root, workload):
    """libdeflate on each chunk."""
    with h5py.File(root / "data.h5") as file:
        array, places = file["data/x"], []
        array.id.chunk_iter(lambda chunk: places.append(chunk.chunk_offset))
        chunks = [array.id.read_direct_chunk(place)[1] for place in places]
        out, rows = bytearray(np.prod(array.chunks) * array.dtype.itemsize), len(array) / len(chunks)
    return [(lambda chunk=chunk: imagecodecs.deflate_decode(chunk, out=out), rows) for chunk in chunks]


def jpeg(root, workload):
    """libjpeg-turbo on each whole file."""
    out, files = bytearray(500 * 500 * 3), [np.fromfile(path, np.uint8) for path in image_files(root, workload)]
    return [(lambda data=data: simplejpeg.decode_jpeg(data, buffer=out), 1) for data in files]


def png(root, workload):
    """libdeflate on each image's stream, without the checksums of its chunks and without undoing its row filters."""
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(min(root.rglob("*-train.array_record*"))))
    streams, out = [], bytearray(64 * (64 * 3 + 1))
    for record in reader.read_all():
        start = record.index(b"IDAT") + 4
        streams.append(record[start : start + int.from_bytes(record[start - 8 : start - 4])])
    reader.close()
    return [(lambda stream=stream: imagecodecs.deflate_decode(stream, out=out), 1) for stream in streams]


def _serve(make, root, workload, connection):
    steps = itertools.cycle(make(root, workload))
    while seconds := connection.recv():
        stop, samples = time.perf_counter() + seconds, 0
        while time.perf_counter() < stop:
            step, count = next(steps)
            step()
            samples += count
        connection.send(samples)


def floor(make, root, workload):
    """A trial of `make`'s steps in a process for each worker, so that no lock is shared."""
    context, connections = multiprocessing.get_context("spawn"), []
    for _ in range(WORKERS):
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(make, root, workload, theirs), daemon=True).start()
        connections.append(ours)

    def run(seconds):
        for connection in connections:
            connection.send(seconds)
        return sum(connection.recv() for connection in connections)

    run(0.1)
    return lambda: timed(lambda: run(_SECONDS))
