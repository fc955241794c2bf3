"""Stores JSON as an array of bytes, for the index cache. In an array of strings, each takes the room of the longest."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from batchwell._native.arrays import Array


def pack_json(value: object) -> Array:
    """Return a value as the bytes of its JSON."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def unpack_json(packed: Array) -> Any:
    """Undo `pack_json`."""
    return json.loads(packed.tobytes())
