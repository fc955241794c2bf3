"""Lays a pipeline of torchvision's out flat, and follows the form of the image through torchvision's own steps."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from batchwell.transforms.recognition import is_own_class, is_sequential

# An image is a PIL image, an array, a plain tensor, or a "tensor" of the class `tv_tensors.Image` or `Video`.
Form: TypeAlias = Literal["pil", "array", "plain", "tensor"]

TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage")
_OF_TENSORS = ("ToDtype", "ConvertImageDtype", "Normalize", "RandomErasing", "LinearTransformation", "GaussianNoise")
# Each of these steps shows in which form the images come to it.
FORM_MARKERS = (*TO_TENSOR, *_OF_TENSORS, "ToPILImage")
# The names of the steps that move pixels, and of those that draw, hold these words.
GEOMETRY = re.compile("Crop|Flip|Pad|Resize|Size|Scale|Zoom|Rotation|Affine|Perspective|Elastic|Aug")
RANDOM = re.compile("Random|Aug|Elastic|Jitter")
_TIMM_STEPS = {
    "RandomResizedCropAndInterpolation": "RandomResizedCrop",
    "MaybeToTensor": "ToTensor",
    "MaybePILToTensor": "PILToTensor",
    **{name: name for name in ("RandAugment", "AutoAugment", "RandomErasing")},
}


def is_timms(step: object) -> bool:
    return type(step).__module__.startswith("timm.data.")


def torchvision_name(step: object) -> str | None:
    """Return the name of a step's class if torchvision defines it, or that of its like there if it is one of timm's.

    A subclass may do anything, so it has none.
    """
    if is_timms(step):
        return _TIMM_STEPS.get(type(step).__name__)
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
        if torchvision_name(step) == "Compose" or is_sequential(step):
            yield from flattened(getattr(step, "transforms", step))
        elif torchvision_name(step) == "ImageClassification":
            yield from _of_weights(step)
        else:
            yield step


def nested_names(steps: Iterable[Any]) -> Iterator[str]:
    """Yield the names of torchvision's own steps among these, and within its containers."""
    for step in flattened(steps):
        if name := torchvision_name(step):
            yield name
            yield from nested_names(getattr(step, "transforms", ()))


def is_opaque(step: Any) -> bool:
    """Tell whether only calling a step shows in which form it returns an image."""
    if torchvision_name(step) in (None, "Lambda"):
        return callable(step)
    inner = flattened(getattr(step, "transforms", ()))
    return any(is_opaque(part) or torchvision_name(part) in (*TO_TENSOR, "ToPILImage") for part in inner)


def _through_marker(steps: Sequence[object]) -> Sequence[object]:
    """Return the steps up to the first that shows its form, or that is one of ours."""
    for count, step in enumerate(steps, 1):
        if torchvision_name(step) in FORM_MARKERS or not callable(step):
            return steps[:count]
    return steps


def tried_steps(steps: Sequence[object]) -> Sequence[object]:
    """Return the steps that a trial must call to find the first form: those up to an opaque one before any marker."""
    counts = [count for count, step in enumerate(_through_marker(steps), 1) if is_opaque(step)]
    return steps[: max(counts, default=0)]


def first_form(steps: Sequence[object]) -> Form | None:
    """Return the form for which flat steps were written, or None if only a trial tells."""
    marker = next((name for name in map(torchvision_name, steps) if name in FORM_MARKERS), None)
    if marker in TO_TENSOR or (marker is None and not any(map(is_v2, steps))):
        return "pil"
    return None if tried_steps(steps) else keyed_form(steps)


def keyed_form(steps: Sequence[object]) -> Form:
    """Return the form that the first steps' arguments name, where those are keyed by class, or else "tensor"."""
    arguments = (getattr(step, name, None) for step in _through_marker(steps) for name in ("fill", "dtype"))
    named = {form_of(key) for keyed in arguments if isinstance(keyed, Mapping) for key in keyed if key != "others"}
    forms: tuple[Form, ...] = ("tensor", "plain", "pil")
    return next((form for form in forms if form in named), "tensor")


def form_of(kind: type) -> Form | None:
    """Return the form of the images of a class, or None if it is not one of images."""
    if hasattr(kind, "getbands"):
        return "pil"
    forms: dict[str, Form] = {"Image": "tensor", "Video": "tensor", "Tensor": "plain", "ndarray": "array"}
    return forms.get(kind.__name__)


def form_after(step: object, form: Form) -> Form:
    """Return the form in which a step that is not opaque returns an image."""
    name = torchvision_name(step)
    if name == "ToPILImage":
        return "pil"
    if name == "ToImage":
        return "tensor"
    if form == "tensor":
        return "plain" if name == "ToPureTensor" or (name and not is_v2(step)) else form
    return "plain" if name in FORM_MARKERS else form
