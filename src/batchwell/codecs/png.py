"""Plain PNGs (8 bits, not interlaced), a batch in one GIL-free call."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Array, Bytes

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER = struct.Struct(">16sIIBBxxB")
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}


def plain_shape(data: Bytes) -> tuple[int, int, int] | None:
    """The height, width and stored channels of a plain PNG. None for anything else."""
    if len(data) < _HEADER.size:
        return None
    start, width, height, depth, colour, interlaced = _HEADER.unpack_from(data.data)
    if start != _START or depth != 8 or interlaced or colour not in _CHANNELS or not height * width:
        return None
    return height, width, _CHANNELS[colour]


def decode_into(files: Sequence[Bytes], outs: Array | Sequence[Array], indices: bool) -> list[int]:
    """Fill each of `outs`, C-contiguous uint8, from its file. Returns the places left undone, for Pillow to judge.

    Those are the files that are not sound, plain PNGs of their output's shape. With `indices`, a palette image counts
    as one of a single channel.
    """
    from batchwell.codecs import png_kernels as k

    if not k.CAN_DECODE:
        return list(range(len(files)))
    jobs = np.empty((k.FIGURES, len(files)), np.int64)
    jobs[k.FILE] = [data.ctypes.data for data in files]
    jobs[k.FILE_SIZE] = sizes = [len(data) for data in files]
    if isinstance(outs, np.ndarray):
        jobs[k.OUT] = np.arange(len(outs)) * outs[0].nbytes + outs.ctypes.data
        shapes = [(*outs.shape[1:], 1)[:3]]
    else:
        jobs[k.OUT] = [out.ctypes.data for out in outs]
        shapes = [(*out.shape, 1)[:3] for out in outs]
    jobs[k.HEIGHT], jobs[k.WIDTH], jobs[k.CHANNELS] = zip(*shapes, strict=True)
    room = max((height + 1) * (width * channels + 1) for height, width, channels in shapes) + 2 * k.MARGIN
    done = np.zeros(len(files), np.bool_)
    k.decode(jobs, indices, np.empty(max(sizes), np.uint8), np.empty(room, np.uint8), done)
    return [place for place, finished in enumerate(done.tolist()) if not finished]
