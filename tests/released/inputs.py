"""Values for the recorded cases, which depend on no library's random generator."""

from pathlib import Path

import numpy as np

DATA = Path(__file__).resolve().parent.parent / "data"
RELEASED = DATA / "released"


def numbers(*shape, dtype="uint8", start=0):
    """Return values from 0 to 250 that look irregular."""
    index = np.arange(start, start + np.prod(shape), dtype=np.int64)
    return ((index * index * 7 + index * 31 + index // 251 * 17) % 251).reshape(shape).astype(dtype)


def picture(row, height, width):
    """Return an RGB image of slopes and noise, which spans neither all grey levels nor just a few."""
    y, x, channel = np.ogrid[:height, :width, :3]
    slopes = (y * (3 + channel) * 30 // height + x * (5 - channel) * 30 // width + row * 37 + channel * 60) % 180
    return (20 + slopes + numbers(height, width, 3, start=row) // 8).astype(np.uint8)


def words(count):
    return [f"wörd {row}" + "x" * (row % 7) for row in range(count)]
