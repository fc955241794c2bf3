"""Short digests that are equal on every platform and in every release."""

from __future__ import annotations

import hashlib

import numpy as np

from batchwell.storage.types import Array


def digest(*parts: str | int | bytes | Array) -> str:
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
