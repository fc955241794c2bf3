"""Gives digests and random keys. Saved states depend on `digest` and `derive_key`, whose output may never change."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

import numpy as np

from batchwell._native.arrays import Array


def digest(*parts: str | int | bytes | Array) -> str:
    """Return a short digest that is equal on every platform."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            little = np.ascontiguousarray(part, part.dtype.newbyteorder("<"))
            data: bytes | memoryview = little.reshape(-1).view(np.uint8).data
        else:
            data = part if isinstance(part, bytes) else str(part).encode("utf-8", "surrogatepass")
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:32]


def derive_key(*parts: int | str) -> int:
    """Return a 63-bit key for a tuple such as `(seed, epoch, "order")`."""
    text = "\0".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


@functools.cache
def code_digest() -> str:
    """Return a digest of all the package's sources, for caches whose content any of them may shape."""
    package = Path(__file__).parent.parent
    paths = sorted(package.rglob("*.py"))
    return digest(*(digest(str(path.relative_to(package)), path.read_bytes()) for path in paths))
