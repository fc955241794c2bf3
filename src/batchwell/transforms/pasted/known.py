"""Finds the transform of ours that does what a step of torchvision's does."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from batchwell.dataset.field import summary
from batchwell.errors import unknown
from batchwell.transforms import augment, boxes, colors, mixing, pixels, resize, ssd, values, warps
from batchwell.transforms import kernels as codes
from batchwell.transforms.arguments import parse_interpolation
from batchwell.transforms.axes import image_axes, with_usual_axes
from batchwell.transforms.base import BindSite, EachField, FieldOp, FieldTransform
from batchwell.transforms.pasted import policies, timm_steps
from batchwell.transforms.pasted.outline import Form, is_timms, is_v2, torchvision_name
from batchwell.transforms.shapes import ChannelsFirst, Transpose
from batchwell.transforms.transform import Fields, Transform

# Each of these takes its arguments from the attributes of the same names.
_ALIKE: dict[str, type[Transform]] = {
    kind.__name__: kind
    for kind in (
        *(pixels.RandomCrop, pixels.Pad, pixels.RandomHorizontalFlip, pixels.RandomVerticalFlip),
        *(resize.Resize, resize.RandomResizedCrop, resize.RandomResize, resize.ScaleJitter, resize.RandomShortestSize),
        *(warps.RandomAffine, warps.RandomRotation, augment.RandAugment, augment.TrivialAugmentWide),
        *(colors.ColorJitter, colors.RandomGrayscale, colors.RandomSolarize, colors.GaussianBlur),
        *(augment.RandomErasing, values.Normalize, values.Grayscale, mixing.MixUp, mixing.CutMix),
        *(ssd.RandomPhotometricDistort, ssd.RandomZoomOut, ssd.RandomIoUCrop),
        *(boxes.SanitizeBoundingBoxes, policies.AutoAugment),
    )
} | {"CenterCrop": pixels.PaddingCenterCrop}
# Each of these is one edit, whose amount is an attribute or a constant.
_EDITS: dict[str, tuple[int, str | float]] = {
    "RandomAdjustSharpness": (codes.SHARPNESS, "sharpness_factor"),
    "RandomAutocontrast": (codes.AUTOCONTRAST, 0.0),
    "RandomEqualize": (codes.EQUALIZE, 0.0),
    "RandomInvert": (codes.SOLARIZE, -np.inf),
    "RandomPosterize": (codes.POSTERIZE, "bits"),
}
_KINDS = {"Mask": "mask", "BoundingBoxes": "boxes", "KeyPoints": "keypoints", "others": "others"}
_CLASSES = {"pil": Image.Image, "array": np.ndarray, "plain": torch.Tensor, "tensor": tv_tensors.Image}


def _by_kind(by_class: Mapping[Any, Any], image_class: type) -> dict[str, Any]:
    """Return an argument that torchvision looks up by an input's exact class, keyed by the kind of field."""
    kinds = {key: "image" if key is image_class else _KINDS.get(getattr(key, "__name__", key)) for key in by_class}
    return {kind: by_class[key] for key, kind in kinds.items() if kind}


def _joined(first: FieldOp | None, second: FieldOp | None) -> FieldOp | None:
    if first is None or second is None:
        return first or second
    if (fused := first.fuse(second)) is None:
        raise ValueError("no kernel makes this change in one pass.")
    return fused


class TensorLayout(FieldTransform):
    """Put the channels of pictures before their height, as tensors have them."""

    def bind_field(self, site: BindSite) -> FieldOp | None:
        field = site.field
        if field.kind not in (None, "image", "mask") or field.dtype.kind not in "biuf" or len(field.shape) < 2:
            return None
        if field.kind == "mask" and field.axes is None and with_usual_axes(field) is None:
            return None
        axes = image_axes(field, site.name)
        if "c" not in axes:
            return ChannelsFirst().bind_field(site) if field.kind != "mask" and axes == "hw" else None
        wanted = "".join(letter for letter in axes if letter not in "chw") + "chw"
        named = dataclasses.replace(site, field=dataclasses.replace(field, axes=axes))
        return None if wanted == axes else Transpose(wanted).bind_field(named)


class _ToType(FieldTransform):
    """Give each kind of field a type, and with `scale` bring images to 0..1, as ToDtype does."""

    def __init__(self, types: Mapping[str, str | None], scale: bool, keeps_layout: bool) -> None:
        self.types, self.scale, self.keeps_layout = dict(types), scale, keeps_layout

    def _type_of(self, kind: str) -> np.dtype[Any] | None:
        if kind not in self.types and "others" not in self.types:
            raise ValueError(f"it has no type for {kind}.")
        name = self.types.get(kind, self.types.get("others"))
        return None if name is None else np.dtype(name)

    def bind_fields(self, fields: Fields, stream: str) -> EachField:
        for field in fields.values():
            if field.kind in ("boxes", "keypoints") and (self._type_of(field.kind) or field.dtype) != field.dtype:
                raise ValueError(f"no kernel converts {field.kind}.")
        return super().bind_fields(fields, stream)

    def bind_field(self, site: BindSite) -> FieldOp | None:
        field = site.field
        dtype = self._type_of(field.kind or "image")
        if dtype is None or dtype == field.dtype:
            return None
        if not self.scale or field.kind == "mask" or field.dtype.kind == dtype.kind == "f":
            if not (dtype.kind == "f" or np.can_cast(field.dtype, dtype)):
                raise ValueError("torchvision wraps the values that do not fit.")
            return values.Cast(dtype).bind_field(site)
        if dtype != np.float32 or field.dtype.kind not in "iu":
            raise ValueError(f"no kernel scales {summary(field)} to {dtype}.")
        scaling = values.ToFloat(np.iinfo(field.dtype).max).bind_field(site)
        if self.keeps_layout or scaling.output is None or with_usual_axes(field) is None:
            return scaling
        # Changing the layout in the same pass spares one over the floats.
        return _joined(scaling, TensorLayout().bind_field(dataclasses.replace(site, field=scaling.output)))


class _FromPil(FieldTransform):
    """Do as ToTensor does, or without `scales` as PILToTensor. A mask by itself counts as an image."""

    changes_values = True

    def __init__(self, scales: bool, keeps_layout: bool) -> None:
        self.scales, self.keeps_layout = scales, keeps_layout

    def bind_field(self, site: BindSite) -> FieldOp | None:
        field = site.field
        if self.scales and field.dtype != np.uint8 and field.dtype.kind != "f":
            raise ValueError("what it does depends on the image's mode.")
        as_image = dataclasses.replace(site, field=dataclasses.replace(field, kind="image"))
        if self.scales and field.dtype == np.uint8:
            return _ToType({"image": "float32"}, scale=True, keeps_layout=self.keeps_layout).bind_field(as_image)
        return TensorLayout().bind_field(as_image) if field.kind == "mask" and not self.keeps_layout else None


class _Unchanged(FieldTransform):
    """Stand in for a step that changes only the form of an image, provided that the image has `dtype`."""

    changes_values = True

    def __init__(self, dtype: str | None = None) -> None:
        self.dtype = dtype

    def bind_field(self, site: BindSite) -> None:
        if self.dtype not in (None, site.field.dtype.name):
            raise ValueError("it changes the values of this type.")


def _arguments(step: Any, kind: type, image_class: type) -> dict[str, Any]:
    """Return the arguments with which our transform of class `kind` does what a step does."""
    arguments = {name: getattr(step, name) for name in inspect.signature(kind).parameters if hasattr(step, name)}
    if (fill := arguments.get("fill")) is not None:
        # In torchvision, a plain fill is for masks too.
        arguments["fill"] = _by_kind(fill, image_class) if isinstance(fill, Mapping) else {"others": fill}
    if kind is pixels.RandomCrop and is_v2(step) and step.padding:
        left, right, top, bottom = step.padding
        arguments["padding"] = [left, top, right, bottom]
    if kind is augment.RandomErasing and step.value is None:
        arguments["value"] = "random"
    if kind is policies.AutoAugment and is_v2(step):
        arguments["policies"] = step._policies  # noqa: SLF001
    if image_class is Image.Image and "antialias" in arguments:
        # Pillow always antialiases, and has only one rule for the nearest pixel.
        name = parse_interpolation(arguments["interpolation"])
        arguments |= {"antialias": True, "interpolation": "nearest-pillow" if name.startswith("nearest") else name}
    return arguments


def _numpy_name(dtype: torch.dtype) -> str:
    return np.dtype(str(dtype).removeprefix("torch.")).name


def _conversion(step: Any, name: str | None, image_class: type, keeps_layout: bool) -> Transform | None:
    """Return our transform for a step that changes only a type or a form, or None for any other step."""
    if name in ("ToDtype", "ConvertImageDtype"):
        dtypes = {"image": step.dtype, "others": None}
        if isinstance(step.dtype, Mapping):
            dtypes = _by_kind(step.dtype, image_class)
        types = {kind: None if dtype is None else _numpy_name(dtype) for kind, dtype in dtypes.items()}
        return _ToType(types, getattr(step, "scale", True), keeps_layout)
    if name in ("ToTensor", "PILToTensor"):
        return _FromPil(name == "ToTensor" and not issubclass(image_class, torch.Tensor), keeps_layout)
    if name == "ToPILImage" and step.mode is None:
        return _Unchanged("uint8")
    is_plain_format = name == "ConvertBoundingBoxFormat" and getattr(step.format, "name", step.format) == "XYXY"
    return _Unchanged() if is_plain_format or name in ("ToImage", "ToPureTensor", "Identity") else None


def equivalent(step: Any, form: Form, keeps_layout: bool, is_video: bool = False) -> Transform | None:
    """Return our transform for a step, or None if there is none for its class or for its arguments."""
    name = torchvision_name(step)
    image_class = tv_tensors.Video if is_video and form == "tensor" else _CLASSES[form]
    try:
        if name in _ALIKE and is_timms(step):
            # Only its erasing is for tensors: on those its policies fail, and its crop clips differently.
            suits_form = form != "pil" if name == "RandomErasing" else form == "pil"
            return timm_steps.equivalent(step, name) if suits_form else None
        if name in _ALIKE:
            ours = _ALIKE[name](**_arguments(step, _ALIKE[name], image_class))
            if isinstance(ours, resize.Resize | resize.RandomResizedCrop) and form != "pil" and not is_v2(step):
                ours.clip_only_at_the_end()
            return ours
        if name in _EDITS:
            code, amount = _EDITS[name]
            return colors.RandomEdit(code, getattr(step, amount) if isinstance(amount, str) else amount, step.p)
        if name == "ClampBoundingBoxes" and getattr(step, "clamping_mode", "auto") is not None:
            return boxes.ClampBoundingBoxes()
        return _conversion(step, name, image_class, keeps_layout)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


class _StandIns(dict[Any, Any]):
    """A sample that shows which fields a `labels_getter` takes. It passes for any nesting, as in `sample[1]["a"]`."""

    last_missing: object = None

    def __missing__(self, key: object) -> _StandIns:
        self.last_missing = key
        return self


def named_labels(step: Any, fields: Fields) -> list[Any] | None:
    """Return the fields that a step's `labels_getter` names, or None if they are to be found by their usual names."""
    getter = getattr(step, "_labels_getter", None)
    if getter is None or getattr(getter, "__name__", None) == "_find_labels_default_heuristic":
        return None
    sample = _StandIns({name: torch.empty(0) for name in fields})
    if (labels := getter(sample)) is None:
        return []
    labels = labels if isinstance(labels, list | tuple) else [labels]
    if isinstance(sample.last_missing, str) and any(label is sample for label in labels):
        raise ValueError(unknown("field in labels_getter:", sample.last_missing, fields))
    return [name for name, stand_in in sample.items() if any(label is stand_in for label in labels)] or None
