"""Draws samples in a grid, each with its images, masks and plots side by side and its captions below."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field
from batchwell.tools.depiction import Depiction, Style, depict, is_tags
from batchwell.tools.roles import class_name
from batchwell.tools.slices import slice_places, with_volume_axes
from batchwell.tools.transcripts import chat_lines

_MOST_ITEMS = 16
_HEIGHT = 160
_GREY = (110, 110, 110)
_PALETTE = np.array(
    [
        (230, 25, 75), (0, 130, 200), (60, 180, 75), (245, 130, 48), (145, 30, 180), (0, 190, 190),
        (240, 50, 230), (170, 110, 40), (210, 200, 0), (0, 0, 160), (128, 0, 0), (250, 150, 180),
    ],
    np.uint8,
)  # fmt: skip
# These colours run from low to high, and rise in lightness.
_HEAT = np.array([(30, 10, 70), (60, 80, 140), (30, 145, 140), (95, 200, 100), (250, 230, 40)])
_NOT_FINITE = (255, 0, 255)
_MASK_OPACITY = 0.5
# Grey bytes that all stay below this would show as black.
_DARK = 32
_ROUNDING = 0.02
_RANGE_VALUES = 1 << 16
# Lines are drawn this many times too large, and smoothed by shrinking.
_OVERSAMPLING = 2
_MOST_PANELS = 4
_MOST_CAPTIONS = 5
_LINES_PER_CAPTION = 2
_TEXT_ONLY_WIDTH = 320
# A caption with more characters than this is prose, and gets more lines and a wider cell.
_SHORT_CAPTION, _LINES_OF_PROSE, _PROSE_WIDTH = 100, 8, 560
_MOST_EDGES = 2000
_FONT_SIZE, _LINE_HEIGHT, _GAP = 12, 15, 8
_LONGEST_CAPTION = 1600
_GRID_ASPECT = 1.6
_SYSTEM_FONTS = ("Arial Unicode.ttf", "DejaVuSans.ttf", "arial.ttf")


def _word(value: object, classes: Sequence[str] | None) -> str:
    if classes and isinstance(value, int | float) and float(value).is_integer():
        return class_name(int(value), classes)
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)


def _words(sample: object, classes: Sequence[str] | None) -> str:
    if isinstance(sample, list):
        return "[" + ", ".join(_words(item, classes) for item in sample[:_MOST_ITEMS]) + "]"
    if not isinstance(sample, np.ndarray | np.generic):
        return _word(sample, classes)
    return ", ".join(_word(value, classes) for value in np.ravel(sample)[:_MOST_ITEMS].tolist()) or "(none)"


def _captions(shown: Depiction) -> list[str]:
    """Return a line of words for each sample."""
    if not is_tags(shown.samples, shown.classes):
        return [f"{shown.name}: {_words(sample, shown.classes)}" for sample in shown.samples]
    if shown.classes is None and shown.samples[0].size <= _MOST_ITEMS:
        return [f"{shown.name}: {' '.join(map(str, sample.ravel().astype(int)))}" for sample in shown.samples]
    # Smoothed or mixed labels are fractions: show those above the sample's floor.
    tags = [np.flatnonzero((sample.ravel() > sample.min()) | (sample.ravel() == 1)) for sample in shown.samples]
    return [f"{shown.name}: {_words(numbers, shown.classes)}" for numbers in tags]


def _extent(samples: Sequence[Array], tail: float = 0.0) -> tuple[float, float]:
    """Return the range of the finite values, less `tail` percent at each end."""
    # Percentiles need only some of the values. An odd step does not keep hitting one column.
    thinned = [sample.flat[:: sample.size // _RANGE_VALUES | 1] if tail else sample.ravel() for sample in samples]
    values = np.concatenate(thinned).astype(np.float64)
    values = values[np.isfinite(values)].clip(-1e300, 1e300)
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values, (tail, 100 - tail)).tolist()
    return (low, high) if low < high else (float(values.min()), float(values.max()))


def _image_range(samples: Sequence[Array]) -> tuple[float, float]:
    """Return the values that show as black and white. All samples share them, so brightness can be compared."""
    low, high = _extent(samples, 0.1)
    if samples[0].dtype == np.uint8:
        return 0, high if samples[0].shape[2] == 1 and 0 < high < _DARK else 255
    return (0, 1) if low >= -_ROUNDING and high <= 1 + _ROUNDING and high > 1 / _DARK else (low, high)


def _shares(values: Array, low: float, high: float) -> Array:
    """Scale values to run from 0 at `low` to 1 at `high`."""
    finite = np.nan_to_num(values.astype(np.float64), nan=low).clip(low, high)
    return (finite - low) / (high - low) if high > low else np.full(values.shape, 0.5)


def _pixels(image: Array, low: float, high: float) -> Array:
    if image.dtype != np.uint8 or high != 255:
        bad = ~np.isfinite(image).all(axis=2, keepdims=True)
        image = np.where(bad, _NOT_FINITE, np.rint(255 * _shares(image, low, high))).astype(np.uint8)
    return np.broadcast_to(image, (*image.shape[:2], 3))


def _heat(matrix: Array, low: float, high: float) -> Array:
    shares = _shares(matrix, low, high)
    stops = np.linspace(0, 1, len(_HEAT))
    colours = np.stack([np.interp(shares, stops, channel) for channel in _HEAT.T], axis=2)
    return np.where(np.isfinite(matrix)[..., None], colours, _NOT_FINITE).astype(np.uint8)


def _scaled(pixels: Array, size: tuple[int, int], smooth: bool = True) -> Image.Image:
    """Resize pixels. Enlarged ones stay square, so that the picture shows no detail that the data lacks."""
    image = Image.fromarray(np.ascontiguousarray(pixels))
    smaller = (min(size[0], image.width), min(size[1], image.height))
    return (image.resize(smaller, Image.Resampling.BOX) if smooth else image).resize(size, Image.Resampling.NEAREST)


def _fitted(shape: tuple[int, ...], width: int) -> tuple[int, int]:
    scale = min(width / shape[1], _HEIGHT / shape[0])
    return max(1, round(shape[1] * scale)), max(1, round(shape[0] * scale))


def _with_mask(picture: Image.Image, mask: Array, opacity: float = _MASK_OPACITY) -> Image.Image:
    """Lay a mask over a picture, in a colour for each label. Label 0, or black, lets the picture through."""
    colours = mask if mask.ndim == 3 else _PALETTE[(mask - 1) % len(_PALETTE)]
    covered = np.atleast_3d(mask).any(axis=2)
    alpha = _scaled(np.where(covered, 255 * opacity, 0).astype(np.uint8), picture.size, smooth=False)
    return Image.composite(_scaled(colours, picture.size, smooth=False), picture, alpha)


def _plot(lines: Array, width: int) -> Image.Image:
    """Plot lines one above the other, each on its own scale."""
    size = (width * _OVERSAMPLING, _HEIGHT * _OVERSAMPLING)
    picture = Image.new("RGB", size, (247, 247, 247))
    draw = ImageDraw.Draw(picture)
    low, high = _extent([lines])
    lane, margin = 0.9 * size[1] / len(lines), 3 * _OVERSAMPLING
    starts = np.unique(np.linspace(0, lines.shape[1], size[0], endpoint=False).astype(np.int64))
    xs = np.linspace(0, size[0] - 1, len(starts))
    for number, line in enumerate(lines):
        for x in xs[np.logical_or.reduceat(~np.isfinite(line), starts)].tolist():
            draw.line([x, number * lane, x, (number + 1) * lane], _NOT_FINITE, _OVERSAMPLING)
        # Both extremes of each pixel's stretch are drawn, so that no spike is lost.
        heights = (number + 1) * lane - margin - _shares(line, *_extent([line])) * (lane - 2 * margin)
        ys = np.stack([np.minimum.reduceat(heights, starts), np.maximum.reduceat(heights, starts)], axis=1)
        points = np.stack([np.repeat(xs, 2), ys.ravel()], axis=1)
        draw.line(points.ravel().tolist(), tuple(_PALETTE[(number + 1) % len(_PALETTE)].tolist()), _OVERSAMPLING)
    picture = picture.reduce(_OVERSAMPLING)
    scale = f"{low:.3g} to {high:.3g}, {lines.shape[1]:,} steps"
    ImageDraw.Draw(picture).text((3, _HEIGHT - 14), scale, _GREY, ImageFont.load_default(10))
    return picture


def _graph(edges: Array) -> Image.Image:
    """Draw the nodes that have an edge on a circle, in the order of their numbers, with the edges between them."""
    picture = Image.new("RGB", (_HEIGHT * _OVERSAMPLING,) * 2, (247, 247, 247))
    draw, centre = ImageDraw.Draw(picture), picture.width / 2
    nodes, ends = np.unique(edges[:_MOST_EDGES], return_inverse=True)
    angles = np.linspace(0, 2 * np.pi, len(nodes), endpoint=False)
    points = centre * (0.9 + 0.8 * np.column_stack([np.sin(angles), -np.cos(angles)]))
    for line in points[ends].reshape(-1, 4).tolist():
        draw.line(line, _GREY, _OVERSAMPLING)
    for point in points.tolist():
        draw.circle(point, 3 * _OVERSAMPLING, tuple(_PALETTE[1].tolist()))
    picture = picture.reduce(_OVERSAMPLING)
    ImageDraw.Draw(picture).text((3, _HEIGHT - 14), f"{len(edges):,} edges", _GREY, ImageFont.load_default(10))
    return picture


def _draw_panels(shown: Depiction) -> list[Image.Image]:
    """Return a picture of each sample, at most `_HEIGHT` high."""
    samples = shown.samples
    if shown.style is Style.PLOT:
        return [_plot(lines, 3 * _HEIGHT // 2) for lines in samples]
    if shown.style is Style.GRAPH:
        return list(map(_graph, samples))
    aspect = float(np.median([sample.shape[1] / sample.shape[0] for sample in samples]))
    width = round(_HEIGHT * min(max(aspect, 1), max(1.5, 0.7 * shown.frames)))
    if shown.style is Style.HEAT_MAP:
        extent = _extent(samples, 0.1)
        return [_scaled(_heat(matrix, *extent), (width, _HEIGHT)) for matrix in samples]
    if shown.style is Style.MASK:
        return [_with_mask(Image.new("RGB", _fitted(mask.shape, width)), mask, 1.0) for mask in samples]
    extent = _image_range(samples)
    return [_scaled(_pixels(image, *extent), _fitted(image.shape, width)) for image in samples]


_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def _font(texts: Sequence[str]) -> _Font:
    """Choose a font for `texts`. Pillow's own looks the same everywhere, but has little more than ASCII."""
    if not all(map(str.isascii, texts)):
        for name in _SYSTEM_FONTS:
            with contextlib.suppress(OSError, ImportError):
                return ImageFont.truetype(name, _FONT_SIZE)
    return ImageFont.load_default(_FONT_SIZE)


def _wrapped(text: str, font: _Font, width: int, most: int) -> list[str]:
    """Break text into at most `most` lines, with dots if that is not all of it."""
    rest = "".join(letter if letter.isprintable() else " " for letter in text[:_LONGEST_CAPTION])
    lines: list[str] = []
    while rest and len(lines) < most:
        dots = "..." if len(lines) == most - 1 and font.getlength(rest) > width else ""
        end = bisect.bisect(range(len(rest)), float(width), 1, key=lambda last: font.getlength(rest[: last + 1] + dots))
        if end < len(rest) and not dots and " " in rest[end // 2 : end + 1]:
            end = rest.rindex(" ", 0, end + 1)
        lines.append(rest[:end] + dots)
        rest = rest[end:].lstrip()
    return lines


def _caption_lines(caption: str, sample: object, font: _Font, width: int) -> list[str]:
    """Wrap the caption of one sample. Each message of a chat starts a line."""
    messages = chat_lines(sample)
    if messages is None:
        return _wrapped(caption, font, width, _LINES_OF_PROSE if _is_prose(caption, sample) else _LINES_PER_CAPTION)
    most = max(_LINES_PER_CAPTION, _LINES_OF_PROSE // len(messages))
    lines = [line for message in messages[:_LINES_OF_PROSE] for line in _wrapped(message, font, width, most)]
    if len(lines) > _LINES_OF_PROSE or len(messages) > _LINES_OF_PROSE:
        lines[_LINES_OF_PROSE:] = [f"... ({len(messages):,} messages)"]
    return lines


def _is_prose(caption: str, sample: object) -> bool:
    return isinstance(sample, str | list | dict) and len(caption) > _SHORT_CAPTION


def _draw_boxes(draw: ImageDraw.ImageDraw, boxes: Array, names: Sequence[str], colours: dict[str, int]) -> None:
    """Outline boxes, and write their names at their top left corners. `colours` numbers the names that were met."""
    font = _font(names)
    for box, name in zip(boxes.tolist(), names, strict=True):
        colour = tuple(_PALETTE[colours.setdefault(name, len(colours)) % len(_PALETTE)].tolist())
        draw.rectangle([*np.minimum(box[:2], box[2:]), *np.maximum(box[:2], box[2:])], outline=colour, width=2)
        for text in _wrapped(name, font, _HEIGHT, 1):
            draw.rectangle(draw.textbbox((box[0] + 2, box[1]), text, font), colour)
            draw.text((box[0] + 2, box[1]), text, "white", font)


def _labels_of(boxes: Depiction, depictions: Sequence[Depiction]) -> Depiction | None:
    """Return the field that has a label for each box: one with classes, or else one that is named for labels."""
    per_box = [shown for shown in depictions if all(map(_has_a_value_per_box, shown.samples, boxes.samples))]
    named = (shown for shown in per_box if "label" in shown.name.lower())
    return next((shown for shown in per_box if shown.classes), next(named, None))


def _has_a_value_per_box(sample: object, boxes: Array) -> bool:
    return isinstance(sample, list) and len(sample) == len(boxes) and all(map(np.isscalar, sample))


def _draw_objects(pictures: Sequence[Image.Image], image: Depiction, depictions: Sequence[Depiction]) -> None:
    """Draw boxes with their labels, and keypoints, on the pictures of an image field."""
    for shown in depictions:
        if shown.style not in (Style.BOXES, Style.KEYPOINTS):
            continue
        labels, colours = _labels_of(shown, depictions), dict[str, int]()
        for place, (picture, sample) in enumerate(zip(pictures, shown.samples, strict=True)):
            draw = ImageDraw.Draw(picture)
            scale = np.divide(picture.size, image.samples[place].shape[1::-1])
            points = np.nan_to_num(sample.reshape(-1, 2) * scale).clip(-_GAP, max(picture.size) + _GAP)
            if shown.style is Style.KEYPOINTS:
                for point in points.tolist():
                    draw.circle(point, 2, "yellow", "black")
                continue
            names = [""] * len(sample)
            if labels:
                names = [_word(label, labels.classes) for label in np.asarray(labels.samples[place]).tolist()]
            _draw_boxes(draw, points.reshape(-1, 4), names, colours)


def _same_size(mask: Depiction, image: Depiction) -> bool:
    return [sample.shape[:2] for sample in mask.samples] == [sample.shape[:2] for sample in image.samples]


def _panels(depictions: Sequence[Depiction]) -> dict[str, list[Image.Image]]:
    """Return the pictures by title. A mask lies over the first image of its size, or else stands alone.

    Boxes and keypoints lie over the first image.
    """
    panels = {}
    unmasked = images = [shown for shown in depictions if shown.style is Style.IMAGE]

    def pictures_of(shown: Depiction) -> list[Image.Image]:
        pictures = _draw_panels(shown)
        if images and shown is images[0]:
            _draw_objects(pictures, shown, depictions)
        return pictures

    for mask in (shown for shown in depictions if shown.style is Style.MASK):
        image = next((shown for shown in images if _same_size(mask, shown)), None)
        if image is None:
            panels[mask.name] = _draw_panels(mask)
        else:
            panels[f"{image.name} + {mask.name}"] = list(map(_with_mask, pictures_of(image), mask.samples))
            unmasked = [shown for shown in unmasked if shown is not image]
    signals = [shown for shown in depictions if shown.style in (Style.GRAPH, Style.PLOT, Style.HEAT_MAP)]
    return panels | {
        shown.name: pictures_of(shown) for shown in [*unmasked, *signals][: max(0, _MOST_PANELS - len(panels))]
    }


def _columns(count: int, width: int, height: int) -> int:
    """Return a number of columns that is near the grid's aspect, and fills the last line if possible."""
    ideal = math.sqrt(_GRID_ASPECT * count * height / width)
    return min(range(1, count + 1), key=lambda columns: abs(math.log(columns / ideal)) + -count % columns / columns)


def _depictions(batch: Mapping[Hashable, Values], fields: Mapping[Hashable, Field]) -> list[Depiction]:
    box_counts = [[(len(boxes),) for boxes in batch[name]] for name in batch if fields[name].kind == "boxes"]
    fields = with_volume_axes(batch, fields)
    depictions, places = [], slice_places(batch, fields)
    for name, values in batch.items():
        # A value for each box is written out, and is neither a signal nor a row of tags.
        is_per_box = [getattr(sample, "shape", None) for sample in values] in box_counts
        samples = [sample.tolist() if is_per_box else sample for sample in values]
        depictions.append(depict(str(name), fields[name], samples, places.get(name)))
    return depictions


def _captioned(depictions: Sequence[Depiction]) -> list[Depiction]:
    """Return the fields that are written out. Labels come before paths and other text."""
    styles = [Style.CAPTION]
    if not any(shown.style is Style.IMAGE for shown in depictions):
        styles += [Style.BOXES, Style.KEYPOINTS]
    written = [shown for shown in depictions if shown.style in styles]
    written.sort(key=lambda shown: (shown.classes is None, isinstance(shown.samples[0], str)))
    return written[:_MOST_CAPTIONS]


def draw_grid(rows: Sequence[int], batch: Mapping[Hashable, Values], fields: Mapping[Hashable, Field]) -> Image.Image:
    """Return one picture of the samples in `batch`, which are titled by their `rows`."""
    depictions = _depictions(batch, fields)
    panels = _panels(depictions)
    # Each field's caption for each sample, with that sample.
    captions = [list(zip(_captions(shown), shown.samples, strict=True)) for shown in _captioned(depictions)]
    all_captions = list(itertools.chain(*captions))
    widths = [max(_HEIGHT, *(picture.width for picture in pictures)) for pictures in panels.values()]
    width = sum(widths) + _GAP // 2 * (len(widths) - 1) if panels else _TEXT_ONLY_WIDTH
    if any(itertools.starmap(_is_prose, all_captions)):
        width = max(width, _TEXT_ONLY_WIDTH if panels else _PROSE_WIDTH)
    font = _font([*panels, *(caption for caption, _ in all_captions)])
    lines = [
        [line for of_field in captions for line in _caption_lines(*of_field[place], font, width)]
        for place in range(len(rows))
    ]
    tallest = max((picture.height for pictures in panels.values() for picture in pictures), default=0)
    height = tallest + _LINE_HEIGHT * (1 + max(map(len, lines))) + _GAP // 2
    columns = _columns(len(rows), width, height)
    size = (columns * (width + _GAP) + _GAP, math.ceil(len(rows) / columns) * (height + _GAP) + _GAP)
    grid = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(grid)
    for place, row in enumerate(rows):
        left, top = _GAP + place % columns * (width + _GAP), _GAP + place // columns * (height + _GAP)
        title = f"row {row}" + (f": {' | '.join(panels)}" if len(panels) > 1 else "")
        draw.text((left, top), _wrapped(title, font, width, 1)[0], _GREY, font)
        top, x = top + _LINE_HEIGHT + 1, left
        for pictures, room in zip(panels.values(), widths, strict=True):
            grid.paste(pictures[place], (x, top + (tallest - pictures[place].height) // 2))
            x += room + _GAP // 2
        for number, line in enumerate(lines[place]):
            draw.text((left, top + tallest + 2 + number * _LINE_HEIGHT), line, "black", font)
    return grid
