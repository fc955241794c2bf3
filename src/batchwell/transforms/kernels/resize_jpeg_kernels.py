"""Decodes and resizes a batch of JPEGs in one GIL-free call."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import carray

from batchwell._native.arrays import Array, Bytes, Rows
from batchwell._native.jit import kernel
from batchwell._native.vector_kernels import empty, pointer
from batchwell.codecs.decoding import COLUMNS_REVERSED, ROWS_REVERSED
from batchwell.codecs.jpeg_kernels import FACTOR, ORIENTATION, STATE_WORDS, decode_window, upright_size
from batchwell.transforms.kernels import LENGTH, SIZE, START
from batchwell.transforms.kernels.resize_kernels import resample_images


@kernel
def resample_jpegs(
    interface: tuple[int, int],
    files: Rows,
    scratch: Bytes,
    channels: int,
    jobs: Rows,
    cubic: bool,
    antialias: bool,
    clips_between: bool | None,
    outs: Rows,
    done: Array,
) -> None:
    """Resize to the addresses `outs`, setting `done` where a file decodes. `scratch` holds any image."""
    state = empty(STATE_WORDS, np.int64)
    address: Any = np.int64(scratch.ctypes.data)
    for index in range(len(files)):
        factor, job = files[index, FACTOR], jobs[index]
        height, width = upright_size(files[index])
        # The last stored row and column overhang a shrunk image, and turning it may bring them first.
        above = -height % factor if files[index, ORIENTATION] in ROWS_REVERSED else 0
        before = -width % factor if files[index, ORIENTATION] in COLUMNS_REVERSED else 0
        y, x = job[0, START] + above, job[1, START] + before
        top, bottom = y // factor, -(-(y + job[0, LENGTH]) // factor)
        left, right = x // factor, -(-(x + job[1, LENGTH]) // factor)
        done[index] = decode_window(state, interface, files[index], (top, bottom, left, right), channels, address)
        if done[index]:
            height, width = -(-height // factor), -(-width // factor)
            source = carray(pointer(address, np.uint8), (1, 1, height, width * channels))
            out = carray(pointer(outs[index], np.uint8), (1, 1, job[0, SIZE], job[1, SIZE] * channels))
            shrunk, zero = (factor, above, before), np.float32(0)
            resample_images(
                source, channels, shrunk, jobs[index : index + 1], cubic, antialias, clips_between, zero, out
            )
