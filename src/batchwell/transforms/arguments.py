"""Checks the arguments that several transforms share."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from batchwell.errors import unknown, whole_number

# An interpolation is given by its name, by Pillow's constant, or as torchvision's InterpolationMode.
Interpolation: TypeAlias = str | int | Enum
# A fill is one value or one for each channel. A mapping gives those by a field's name, by its kind, or for "others".
Fill: TypeAlias = float | Sequence[float] | Mapping[str, float | Sequence[float]]
ParsedFill: TypeAlias = tuple[float, ...] | dict[str, tuple[float, ...]]
# The default fill names no field, so images get 0 and masks are refused.
NO_FILL: Mapping[str, float] = {}

# Kernels have no bounds checks, so every argument that reaches one has a limit. This one is for any number, and for
# the pixels in an image.
LARGEST = 1 << 30
LARGEST_SQUARE_SIDE = math.isqrt(LARGEST)
_WIDEST_PADDING = 1 << 14
_INTERPOLATIONS = ("nearest", "nearest-exact", "nearest-pillow", "bilinear", "bicubic")
_PILLOW_INTERPOLATIONS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def _items(value: object) -> list[object]:
    """Return the items of a sequence, an array or a tensor. Anything else is one item."""
    if hasattr(value, "tolist"):
        value = np.ravel(value.tolist()).tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def check_limit(name: str, value: Any, most: float = LARGEST) -> None:
    """Refuse an argument whose magnitude is above `most`, or which is NaN."""
    if not -most <= value <= most:
        raise ValueError(f"{name} must be finite and at most {most:,}, not {value}.")


def parse_count(name: str, value: object, least: int = 0, most: int = LARGEST) -> int:
    """Return an argument that is a whole number from `least` to `most`."""
    count = whole_number(name, value, least)
    check_limit(name, count, most)
    return count


def parse_numbers(name: str, value: object, most: float = LARGEST) -> tuple[float, ...]:
    """Return an argument that is a number within `most` of 0, or a sequence of them, as a tuple."""
    items = _items(value)
    numbers = [item for item in items if isinstance(item, Real) and not isinstance(item, bool)]
    if not items or len(numbers) < len(items):
        raise TypeError(f"{name} must be a number or a sequence of numbers, not {value!r}.")
    for number in numbers:
        check_limit(name, number, most)
    return tuple(map(float, numbers))


def parse_values(name: str, value: object) -> tuple[float, ...]:
    """Return an argument that stands for values of a field, and so may be any finite numbers."""
    return parse_numbers(name, value, sys.float_info.max)


def parse_positive(name: str, value: object) -> float:
    """Return an argument that is one finite number above 0."""
    numbers = parse_values(name, value)
    if len(numbers) > 1 or numbers[0] <= 0:
        raise ValueError(f"{name} must be one number above 0, not {value!r}.")
    return numbers[0]


def parse_number(name: str, value: object) -> float:
    """Return an argument that is one number."""
    numbers = parse_numbers(name, value)
    if len(numbers) != 1:
        raise ValueError(f"{name} must be one number, not {value!r}.")
    return numbers[0]


def parse_range(name: str, value: object) -> tuple[float, float]:
    """Return an argument that is `(least, most)`."""
    numbers = parse_numbers(name, value)
    if len(numbers) != 2 or numbers[0] > numbers[1]:
        raise ValueError(f"{name} must be (least, most), not {value!r}.")
    return numbers[0], numbers[1]


def parse_size(size: object, name: str = "size", most: int = LARGEST) -> tuple[int, int]:
    """Return `(height, width)`. One number gives a square."""
    items = [parse_count(name, item, 1, most) for item in _items(size)]
    if len(items) not in (1, 2):
        raise ValueError(f"{name} must be one number or (height, width), not {size!r}.")
    check_limit(f"The number of pixels in {name}", items[0] * items[-1])
    return items[0], items[-1]


def parse_padding(padding: object) -> tuple[int, int, int, int]:
    """Return `(left, top, right, bottom)`, from one, two or four numbers."""
    items = [parse_count("padding", item, 0, _WIDEST_PADDING) for item in _items(0 if padding is None else padding)]
    if len(items) not in (1, 2, 4):
        raise ValueError(
            f"padding must be one number, (sides, top and bottom) or (left, top, right, bottom), not {padding!r}."
        )
    left, top, right, bottom = items * (4 // len(items))
    return left, top, right, bottom


def parse_probability(p: object) -> float:
    """Return an argument that is one number from 0 to 1."""
    numbers = parse_numbers("p", p)
    if len(numbers) != 1 or not 0 <= numbers[0] <= 1:
        raise ValueError(f"p must be a number from 0 to 1, not {p!r}.")
    return numbers[0]


def parse_fill(fill: object) -> ParsedFill:
    """Return one value or one for each channel, or a dict of those by field."""
    if not isinstance(fill, Mapping):
        return {} if fill is None else parse_values("fill", fill)
    if not all(isinstance(key, str | int) for key in fill):
        raise TypeError(f"fill must map fields or kinds to values, as in {{'image': 0, 'mask': 255}}, not {fill!r}.")
    return {key: parse_values("fill", 0 if value is None else value) for key, value in fill.items()}


def parse_axes(axes: object, example: str) -> str:
    """Return an argument that is the letters of different axes."""
    if not (isinstance(axes, str) and axes.isalpha() and len(set(axes)) == len(axes)):
        raise ValueError(f"axes must be the letters of different axes, such as {example!r}, not {axes!r}.")
    return axes


def parse_interpolation(interpolation: Interpolation, allowed: Collection[str] = _INTERPOLATIONS) -> str:
    """Return the name of an interpolation, which must be among those `allowed`."""
    value = getattr(interpolation, "value", interpolation)
    name = _PILLOW_INTERPOLATIONS.get(value, value) if isinstance(value, int) else str(value).lower().replace("_", "-")
    if name not in allowed:
        raise ValueError(unknown("interpolation", value, allowed))
    return str(name)


def parse_range_about(name: str, value: object, middle: float = 0.0) -> tuple[float, float]:
    """Return an argument that is a range, or one number for the range that reaches so far from `middle`."""
    numbers = parse_numbers(name, value)
    if len(numbers) > 1:
        return parse_range(name, value)
    if numbers[0] < 0:
        raise ValueError(f"{name} must not be negative when it is one number, but is {value!r}.")
    return (middle - numbers[0], middle + numbers[0]) if middle else (-numbers[0], numbers[0])
