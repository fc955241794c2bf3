"""Checks of the arguments that several transforms share. Each gives plain numbers, text and tuples."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

import numpy as np

from batchwell.errors import unknown, whole_number

INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear", "bicubic")
_PILLOW_INTERPOLATIONS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def _items(value: Any) -> list[Any]:
    if hasattr(value, "tolist"):
        value = np.ravel(value.tolist()).tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def parse_numbers(name: str, value: Any) -> tuple[float, ...]:
    """A finite number, or a sequence of them."""
    items = _items(value)
    if not items or any(isinstance(item, bool) or not isinstance(item, Real) for item in items):
        raise TypeError(f"{name} must be a number or a sequence of numbers, not {value!r}.")
    if not all(map(math.isfinite, items)):
        raise ValueError(f"{name} must be finite, not {value!r}.")
    return tuple(map(float, items))


def parse_range(name: str, value: Any) -> tuple[float, float]:
    numbers = parse_numbers(name, value)
    if len(numbers) != 2 or numbers[0] > numbers[1]:
        raise ValueError(f"{name} must be (least, most), not {value!r}.")
    return numbers[0], numbers[1]


def parse_size(size: Any) -> tuple[int, int]:
    """`(height, width)`; one number gives a square."""
    items = [whole_number("size", item, 1) for item in _items(size)]
    if len(items) not in (1, 2):
        raise ValueError(f"size must be one number or (height, width), not {size!r}.")
    return items[0], items[-1]


def parse_padding(padding: Any) -> tuple[int, int, int, int]:
    """`(left, top, right, bottom)`, from one, two or four numbers."""
    items = [whole_number("padding", item) for item in _items(0 if padding is None else padding)]
    if len(items) not in (1, 2, 4):
        raise ValueError(
            f"padding must be one number, (sides, top and bottom) or (left, top, right, bottom), not {padding!r}."
        )
    left, top, right, bottom = items * (4 // len(items))
    return left, top, right, bottom


def parse_probability(p: Any) -> float:
    numbers = parse_numbers("p", p)
    if len(numbers) != 1 or not 0 <= numbers[0] <= 1:
        raise ValueError(f"p must be a number from 0 to 1, not {p!r}.")
    return numbers[0]


def parse_fill(fill: Any) -> tuple[float, ...]:
    """One value, or one for each channel. None is 0."""
    return parse_numbers("fill", 0 if fill is None else fill)


def parse_interpolation(interpolation: Any, allowed: Collection[str] = INTERPOLATIONS) -> str:
    """A name, torchvision's InterpolationMode, or Pillow's constant."""
    value = getattr(interpolation, "value", interpolation)
    name = _PILLOW_INTERPOLATIONS.get(value, value) if isinstance(value, int) else str(value).lower().replace("_", "-")
    if name not in allowed:
        raise ValueError(unknown("interpolation", value, allowed))
    return str(name)
