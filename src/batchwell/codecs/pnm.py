"""Reads the samples of PBM, PGM and PPM files."""

from __future__ import annotations

import math
import re

import numpy as np
from PIL import Image

from batchwell._native.arrays import Array, Bytes, ceil_div
from batchwell.codecs.decoding import PNM_GAP, Contents

# The groups are the kind, the width, the height and, unless it is a bitmap, the largest value.
_HEADER = re.compile(
    rb"P(?=([1-6]))(?:[14]|([2356]))%b([0-9]{1,10})%b([0-9]{1,10})(?(2)%b([0-9]{1,5}))(?:#[^\r\n]*+)?\s"
    % ((PNM_GAP,) * 3)
)
_COMMENT = re.compile(rb"#[^\r\n]*")


def contents(head: Bytes) -> Contents | None:
    """Say what a PNM holds, if it has more than 8 bits."""
    header = _HEADER.match(head.data)
    if header is None or int(header[5] or 1) <= 255:
        return None
    return Contents("uint16", 3 if header[1] in b"36" else 1)


def read_samples(data: Bytes) -> tuple[Array, int, bytes]:
    """Return a PNM's samples as they are stored, the largest that it allows, and whatever follows them.

    Pillow scales the samples one by one in Python, and keeps only 8 bits of colour. A bitmap is True for white.
    """
    header = _HEADER.match(data.data)
    if header is None or not 0 < (largest := int(header[5] or 1)) < 1 << 16:
        raise ValueError("its header is not valid")
    kind = int(header[1])
    width = int(header[3])
    height = int(header[4])
    body = data[header.end() :]
    shape = (height, width, 3) if kind in (3, 6) else (height, ceil_div(width, 8) if kind == 4 else width)
    count = math.prod(shape)
    dtype = np.dtype(">u2" if largest > 255 else "u1")
    if kind >= 4:
        samples = np.frombuffer(body.data, dtype, count)
        rest = body[count * dtype.itemsize :].tobytes()
    else:
        text = _COMMENT.sub(b"", body.tobytes()).rstrip(b"\0")
        words = re.findall(rb"\S", text) if kind == 1 else text.split()
        samples = np.fromiter(map(int, words), np.uint16, min(count, len(words)))
        rest = b"".join(words[count:])
        if samples.max(initial=0) > largest:
            raise ValueError(f"it has values over {largest}")
    samples = samples.reshape(shape).astype(dtype.name)
    if kind == 4:
        samples = np.unpackbits(samples, axis=1, count=width)
    return samples == 0 if kind in (1, 4) else samples, largest, rest


def scaled(samples: Array, largest: int) -> Image.Image:
    """Stretch a PNM's samples as Pillow does: deep grey to 16 bits, and all else to 8."""
    dtype = np.uint16 if largest > 255 and samples.ndim == 2 else np.uint8
    full = np.iinfo(dtype).max
    return Image.fromarray(
        samples if largest == full else np.rint(samples / largest * full).clip(0, full).astype(dtype)
    )
