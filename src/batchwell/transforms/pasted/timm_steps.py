"""Finds the transforms of ours that do what timm's crop, policies and erasing do, without importing timm."""

from __future__ import annotations

import math
from typing import Any

from batchwell.transforms import kernels as codes
from batchwell.transforms.arguments import parse_count, parse_interpolation, parse_number
from batchwell.transforms.augment import RandomColorErasing, RandomErasing
from batchwell.transforms.choice import RandomApply, RandomChoice
from batchwell.transforms.pasted.outline import is_timms
from batchwell.transforms.pasted.policies import INVERT, ListedPolicy, Operation
from batchwell.transforms.resize import RandomResizedCrop
from batchwell.transforms.transform import Transform

# The magnitude of timm's that is an `Operation`'s level 1.
_FULL_MAGNITUDE = 10
_MOST_RECTANGLES = 32
_GREY_LEVEL = 1 / 255
_WARPS = {"bilinear": codes.PILLOW_BILINEAR, "bicubic": codes.PILLOW_BICUBIC}
_FACTORS = {
    "Color": codes.SATURATION,
    "Contrast": codes.CONTRAST,
    "Brightness": codes.BRIGHTNESS,
    "Sharpness": codes.SHARPNESS,
}
_OPERATIONS = {
    "AutoContrast": Operation(codes.AUTOCONTRAST),
    "Equalize": Operation(codes.EQUALIZE),
    "Invert": INVERT,
    "Posterize": Operation(codes.POSTERIZE, 0, 4, step=1, most=8),
    "PosterizeIncreasing": Operation(codes.POSTERIZE, 4, -4, step=1, least=0),
    "PosterizeOriginal": Operation(codes.POSTERIZE, 4, 4, step=1, most=8),
    # Half a level lower, rounding cannot move a threshold past a level.
    "Solarize": Operation(codes.SOLARIZE, -0.5 * _GREY_LEVEL, 256, step=_GREY_LEVEL),
    "SolarizeIncreasing": Operation(codes.SOLARIZE, 255.5 * _GREY_LEVEL, -256, step=_GREY_LEVEL),
    "SolarizeAdd": Operation(codes.SOLARIZE_ADD, 0, 110, step=1, most=128),
    "Desaturate": Operation(codes.SATURATION, 0.5, -0.5, least=0),
    **{name: Operation(code, 0.1, 1.8) for name, code in _FACTORS.items()},
    **{f"{name}Increasing": Operation(code, 1, 0.9, is_signed=True, least=0.1) for name, code in _FACTORS.items()},
    "Rotate": Operation(codes.ROTATE, 0, 30, is_signed=True),
    "ShearX": Operation(codes.SHEAR_X, 0, 0.3, is_signed=True),
    "ShearY": Operation(codes.SHEAR_Y, 0, 0.3, is_signed=True),
    # The slope of a shift is among the operation's own settings.
    "TranslateX": Operation(codes.TRANSLATE_X, is_signed=True),
    "TranslateY": Operation(codes.TRANSLATE_Y, is_signed=True),
    "TranslateXRel": Operation(codes.TRANSLATE_X_RELATIVE, is_signed=True),
    "TranslateYRel": Operation(codes.TRANSLATE_Y_RELATIVE, is_signed=True),
}


def _options(interpolation: Any) -> tuple[Any, ...]:
    """Return the interpolations among which timm draws."""
    return tuple(interpolation) if isinstance(interpolation, list | tuple) else (interpolation,)


def _level(magnitude: float) -> float:
    return parse_number("magnitude", magnitude) / _FULL_MAGNITUDE


def _operation(op: Any) -> Operation:
    """Return the operation for an `AugmentOp`. Raise KeyError if there is none."""
    operation = _OPERATIONS[op.name]
    if op.name.startswith("Translate"):
        shift = op.hparams.get("translate_pct", 0.45) if op.name.endswith("Rel") else op.hparams["translate_const"]
        # Pillow's shift is that of the source.
        operation = operation._replace(slope=-parse_number("the shift", shift))
    is_uniform = op.magnitude_std == math.inf
    return operation._replace(
        p=op.prob,
        level=_level(op.magnitude),
        level_std=_level(0 if is_uniform else max(op.magnitude_std, 0)),
        is_uniform=is_uniform,
        top_level=max(_level(op.magnitude_max or _FULL_MAGNITUDE), 0),
    )


def _policy(sub_policies: list[Any], count: int = 1, weights: Any = None) -> Transform | None:
    ops = [op for listed in sub_policies for op in listed]
    if not all(map(is_timms, ops)) or len({repr(op.kwargs) for op in ops}) != 1:
        return None
    warps = [_WARPS[parse_interpolation(option)] for option in _options(ops[0].kwargs["resample"])]
    operations = [list(map(_operation, listed)) for listed in sub_policies]
    return ListedPolicy(operations, warps, ops[0].kwargs["fillcolor"], count, weights)


def _crop(step: Any) -> Transform:
    names = map(parse_interpolation, _options(step.interpolation))
    exact = ["nearest-pillow" if name == "nearest" else name for name in names]
    crops = [RandomResizedCrop(step.size, step.scale, step.ratio, name) for name in exact]
    return crops[0] if len(crops) == 1 else RandomChoice(crops)


def _erasing(step: Any) -> Transform:
    kind = RandomColorErasing if step.rand_color else RandomErasing
    value = "random" if step.rand_color or step.per_pixel else 0
    ratio = list(map(math.exp, step.log_aspect_ratio))
    if step.min_count == step.max_count == 1:
        return kind(step.probability, (step.min_area, step.max_area), ratio, value)
    # Several rectangles share the area of one.
    min_count = parse_count("min_count", step.min_count, 1)
    max_count = parse_count("max_count", step.max_count, 1, _MOST_RECTANGLES)
    counts = range(min_count, max_count + 1)
    choices = [[kind(1, (step.min_area / count, step.max_area / count), ratio, value)] * count for count in counts]
    return RandomApply([RandomChoice(choices)], step.probability)


def equivalent(step: Any, name: str) -> Transform | None:
    """Return our transform for a step that is like torchvision's of this name, or None if there is none."""
    if name == "RandAugment":
        return _policy([[op] for op in step.ops], step.num_layers, step.choice_weights)
    if name == "AutoAugment":
        return _policy(step.policy)
    return _crop(step) if name == "RandomResizedCrop" else _erasing(step)
