"""Lays the samples out in a grid, each with its panels side by side and its captions below."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from batchwell._native.arrays import Values
from batchwell.dataset.field import Field
from batchwell.tools.drawing.captions import captions
from batchwell.tools.drawing.panels import GREY, HEIGHT, draw_panels, with_mask
from batchwell.tools.drawing.views import Style, View, view_of

_MOST_PANELS = 4
_MOST_CAPTIONS = 5
_LINES_PER_CAPTION = 2
_TEXT_ONLY_WIDTH = 320
_FONT_SIZE, _LINE_HEIGHT, _GAP = 12, 15, 8
_LONGEST_CAPTION = 200
_SHEET_ASPECT = 1.6
_SYSTEM_FONTS = ("Arial Unicode.ttf", "DejaVuSans.ttf", "arial.ttf")

_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def _font(texts: Sequence[str]) -> _Font:
    """Pillow's own font looks the same everywhere, but has little more than ASCII."""
    for name in () if all(map(str.isascii, texts)) else _SYSTEM_FONTS:
        with contextlib.suppress(OSError, ImportError):
            return ImageFont.truetype(name, _FONT_SIZE)
    return ImageFont.load_default(_FONT_SIZE)


def _wrapped(text: str, font: _Font, width: int, most: int) -> list[str]:
    """At most `most` lines, with dots if that is not all."""
    rest = "".join(letter if letter.isprintable() else " " for letter in text[:_LONGEST_CAPTION])
    lines: list[str] = []
    while rest and len(lines) < most:
        dots = "..." if len(lines) == most - 1 and font.getlength(rest) > width else ""
        end = next((end for end in range(1, len(rest)) if font.getlength(rest[: end + 1] + dots) > width), len(rest))
        if end < len(rest) and not dots and " " in rest[end // 2 : end + 1]:
            end = rest.rindex(" ", 0, end + 1)
        lines.append(rest[:end] + dots)
        rest = rest[end:].lstrip()
    return lines


def _same_size(mask: View, image: View) -> bool:
    return all(one.shape[:2] == other.shape[:2] for one, other in zip(mask.samples, image.samples, strict=True))


def _panels(views: Sequence[View]) -> dict[str, list[Image.Image]]:
    """By title. A mask lies over the first image of its size; one that fits none stands alone."""
    panels = {}
    unmasked = [view for view in views if view.style is Style.IMAGE]
    for mask in (view for view in views if view.style is Style.MASK):
        image = next((view for view in views if view.style is Style.IMAGE and _same_size(mask, view)), None)
        if image is None:
            panels[mask.name] = draw_panels(mask)
        else:
            panels[f"{image.name} + {mask.name}"] = list(map(with_mask, draw_panels(image), mask.samples))
            unmasked = [view for view in unmasked if view is not image]
    signals = [view for view in views if view.style in (Style.PLOT, Style.HEAT_MAP)]
    return panels | {
        view.name: draw_panels(view) for view in [*unmasked, *signals][: max(0, _MOST_PANELS - len(panels))]
    }


def _columns(count: int, width: int, height: int) -> int:
    """Near the sheet's aspect, and with a full last line if that is possible."""
    ideal = math.sqrt(_SHEET_ASPECT * count * height / width)
    return min(range(1, count + 1), key=lambda columns: abs(math.log(columns / ideal)) + -count % columns / columns)


def draw_sheet(rows: Sequence[int], batch: Mapping[Any, Values], fields: Mapping[Any, Field]) -> Image.Image:
    views = [view_of(str(name), fields[name], list(values)) for name, values in batch.items()]
    panels = _panels(views)
    widths = [max(HEIGHT, *(picture.width for picture in pictures)) for pictures in panels.values()]
    width = sum(widths) + _GAP // 2 * (len(widths) - 1) if panels else _TEXT_ONLY_WIDTH
    # Labels come before paths and other text.
    written = [view for view in views if view.style is Style.CAPTION]
    written.sort(key=lambda view: (view.classes is None, isinstance(view.samples[0], str)))
    texts = [captions(view) for view in written[:_MOST_CAPTIONS]]
    font = _font([*panels, *(caption for text in texts for caption in text)])
    lines = [
        [line for text in texts for line in _wrapped(text[place], font, width, _LINES_PER_CAPTION)]
        for place in range(len(rows))
    ]
    tallest = max((picture.height for pictures in panels.values() for picture in pictures), default=0)
    height = tallest + _LINE_HEIGHT * (1 + max(map(len, lines))) + _GAP // 2
    columns = _columns(len(rows), width, height)
    size = (columns * (width + _GAP) + _GAP, math.ceil(len(rows) / columns) * (height + _GAP) + _GAP)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for place, row in enumerate(rows):
        left, top = _GAP + place % columns * (width + _GAP), _GAP + place // columns * (height + _GAP)
        title = f"row {row}" + (f": {' | '.join(panels)}" if len(panels) > 1 else "")
        draw.text((left, top), _wrapped(title, font, width, 1)[0], GREY, font)
        top, x = top + _LINE_HEIGHT + 1, left
        for pictures, room in zip(panels.values(), widths, strict=True):
            sheet.paste(pictures[place], (x, top + (tallest - pictures[place].height) // 2))
            x += room + _GAP // 2
        for number, line in enumerate(lines[place]):
            draw.text((left, top + tallest + 2 + number * _LINE_HEIGHT), line, "black", font)
    return sheet
