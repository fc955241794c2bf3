"""Lays a pipeline of torchvision's out flat, and tells which of its steps expect PIL images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from batchwell.transforms.recognition import is_own_class, is_sequential

TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage")
_OF_TENSORS = ("ToDtype", "ConvertImageDtype", "Normalize", "RandomErasing", "LinearTransformation", "GaussianNoise")
# Each of these steps shows in which form the images come to it.
FORM_MARKERS = (*TO_TENSOR, *_OF_TENSORS, "ToPILImage")


def own_name(step: object) -> str | None:
    """Return the name of a step's class if torchvision defines it. A subclass may do anything."""
    return type(step).__name__ if is_own_class(type(step)) else None


def shown_name(step: object) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def is_v2(step: object) -> bool:
    return any(kind.__module__.startswith("torchvision.transforms.v2") for kind in type(step).__mro__)


def _of_weights(preset: Any) -> list[object]:
    """Return the steps of what `weights.transforms()` gives for a classifier."""
    import torch
    from torchvision import transforms

    return [
        transforms.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias),
        transforms.CenterCrop(preset.crop_size),
        transforms.PILToTensor(),
        transforms.ConvertImageDtype(torch.float32),
        transforms.Normalize(preset.mean, preset.std),
    ]


def flattened(steps: Iterable[Any]) -> Iterator[Any]:
    """Yield the steps, with those of each Compose in its place."""
    for step in steps:
        if own_name(step) == "Compose" or is_sequential(step):
            yield from flattened(getattr(step, "transforms", step))
        elif own_name(step) == "ImageClassification":
            yield from _of_weights(step)
        else:
            yield step


def starts_with_pil(steps: Sequence[object]) -> bool:
    """Tell whether flat steps were written for PIL images. Where none shows it, v1's were, and v2's were not."""
    marker = next((name for name in map(own_name, steps) if name in FORM_MARKERS), None)
    return not any(map(is_v2, steps)) if marker is None else marker in TO_TENSOR


def gives_pil(step: object, gets_pil: bool) -> bool:
    return own_name(step) == "ToPILImage" or (gets_pil and own_name(step) not in FORM_MARKERS)
