"""The counter-based generator behind every draw. Saved states depend on it, so its output may never change."""

from __future__ import annotations

import hashlib


def derive_key(*parts: int | str) -> int:
    """A 63-bit key for a tuple such as (seed, epoch, "order")."""
    text = "\0".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1
