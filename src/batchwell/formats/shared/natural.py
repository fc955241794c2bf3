"""Natural order, in which 2 comes before 10."""

from __future__ import annotations

import re

_DIGITS = re.compile(r"([0-9]{1,100})")


def natural_key(name: str) -> tuple[list[str | int], str]:
    parts: list[str | int] = list(_DIGITS.split(name))
    parts[1::2] = map(int, parts[1::2])
    return parts, name
