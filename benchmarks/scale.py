"""Measures what grows with the size of a job: one rank of 512 over a billion rows, and opening 10,000 HDF5 files."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

FILES = 10_000
FIRST_BATCH = """
import sys, time
start = time.perf_counter()
import batchwell as bw
from benchmarks.contender import peak_memory
next(iter(bw.Loader(bw.open(sys.argv[1]), 256, shuffle=True, shard=(7, 512))))
print(f"{time.perf_counter() - start:.2f} s, {peak_memory() / 1e6:.0f} MB at most")
"""
OPENING = """
import sys, time, batchwell as bw
start = time.process_time()
bw.open(sys.argv[1])
print(f"{time.process_time() - start:.1f} CPU s")
"""


def run(code, source, cache):
    env = {**os.environ, "BATCHWELL_CACHE_DIR": str(cache)}
    return subprocess.check_output([sys.executable, "-c", code, str(source)], env=env, text=True).strip()


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The file is sparse, and so takes no room.
        np.lib.format.open_memmap(folder / "billion.npy", "w+", np.uint8, (10**9, 16))
        *_, compiled = (run(FIRST_BATCH, folder / "billion.npy", folder) for _ in range(2))
        print(f"The first batch of a billion rows, imports included: {compiled}   target 2 s and 300 MB", flush=True)
        with h5py.File(folder / "part0.h5", "w") as file:
            file.create_dataset("x", data=np.ones((20, 8), np.float32), chunks=(1, 8), compression="gzip")
            file["y"] = np.arange(20)
        for number in range(1, FILES):
            shutil.copy(folder / "part0.h5", folder / f"part{number}.h5")
        first, again = (run(OPENING, folder / "*.h5", folder) for _ in range(2))
        print(f"Opening {FILES:,} HDF5 files: {first}, and again: {again}   target a tenth")


if __name__ == "__main__":
    main()
