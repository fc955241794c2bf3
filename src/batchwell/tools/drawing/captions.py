"""Labels, tags, text and short vectors, as a line of words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.tools.drawing.views import View, is_tags

_MOST_ITEMS = 16


def _word(value: Any, classes: Sequence[str] | None) -> str:
    if classes and isinstance(value, int | float) and float(value).is_integer():
        return classes[int(value)] if 0 <= value < len(classes) else "(blank)" if value == -1 else str(value)
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)


def _words(sample: Any, classes: Sequence[str] | None) -> str:
    if isinstance(sample, list):
        return "[" + ", ".join(_words(item, classes) for item in sample[:_MOST_ITEMS]) + "]"
    if not isinstance(sample, np.ndarray | np.generic):
        return _word(sample, classes)
    return ", ".join(_word(value, classes) for value in np.ravel(sample)[:_MOST_ITEMS].tolist()) or "(none)"


def captions(view: View) -> list[str]:
    """One for each sample."""
    if not is_tags(view.samples, view.classes):
        return [f"{view.name}: {_words(sample, view.classes)}" for sample in view.samples]
    if view.classes is None and view.samples[0].size <= _MOST_ITEMS:
        return [f"{view.name}: {' '.join(map(str, sample.ravel().astype(int)))}" for sample in view.samples]
    # Smoothed or mixed labels are fractions: show those above the sample's floor.
    tags = [np.flatnonzero((sample.ravel() > sample.min()) | (sample.ravel() == 1)) for sample in view.samples]
    return [f"{view.name}: {_words(numbers, view.classes)}" for numbers in tags]
