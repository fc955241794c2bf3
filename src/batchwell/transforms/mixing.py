"""Defines MixUp and CutMix, which mix each sample of a batch with the one before it."""

from __future__ import annotations

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.field import Field, summary
from batchwell.errors import listing
from batchwell.transforms.arguments import parse_number
from batchwell.transforms.axes import image_axes
from batchwell.transforms.base import ArrayOp, BindSite, EachField, FieldOp
from batchwell.transforms.image import stored_type
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform
from batchwell.transforms.values import OneHot

# Mixes a batch of images, whose axes it is told, and returns it with the share that each kept of itself.
_Mix: TypeAlias = Callable[[Array, str, np.random.Generator], tuple[Array, float]]


def _may_be_label(field: Field) -> bool:
    return field.kind is None and len(field.shape) < 2 and field.dtype.kind in "biuf"


def _encoder(name: str, field: Field, num_classes: int | None) -> list[FieldOp]:
    """Return the operations that turn labels into shares of the classes."""
    if None in field.shape or (field.dtype.kind == "f" and not field.shape):
        raise ValueError(f"{name!r} is {summary(field)}, but it needs a class, or a share for each class.")
    if not field.shape or (field.shape == (1,) and field.dtype.kind in "iu"):
        if not (num_classes or field.classes):
            raise ValueError(f"{name!r} has no class list. Give their number, as in num_classes=10.")
        scalar = dataclasses.replace(field, shape=(), axes=None)
        return [ArrayOp(scalar, np.ravel), OneHot(num_classes).bind_field(BindSite(name, scalar, ""))]
    if num_classes not in (None, field.shape[0]):
        raise ValueError(f"num_classes is {num_classes}, but {name!r} is {summary(field)}.")
    shares = dataclasses.replace(field, dtype=np.dtype(np.float32))
    return [] if field.dtype.kind == "f" else [ArrayOp(shares, lambda batch: batch.astype(np.float32))]


class _Encoding(Transform):
    """Turns the labels under its key into shares of the classes, unless they are that already."""

    def __init__(self, num_classes: int | None) -> None:
        self.num_classes = num_classes

    def bind(self, fields: Fields, stream: str) -> EachField:
        ops: dict[str, list[FieldOp]] = {}
        outputs = dict(fields)
        for name, field in fields.items():
            ops[name] = _encoder(name, field, self.num_classes) if _may_be_label(field) else []
            if ops[name]:
                outputs[name] = ops[name][-1].output or field
        return EachField(fields, ops, outputs)


class _MixOp(Op):
    """Mixes the images and the labels under a key, all by the same draws."""

    def __init__(self, mix: _Mix, axes: dict[str, str], encoding: EachField, stream: str) -> None:
        self._mix, self._axes, self._encoding, self._stream = mix, axes, encoding, stream
        self.outputs = encoding.outputs

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        batch, share = self._encoding(batch, context), 1.0
        for name, axes in self._axes.items():
            images = np.require(batch[name], None, ["C", "A", "W"])
            batch[name], share = self._mix(images, axes, context.generator(self._stream, 0))
        for name in batch.keys() - self._axes.keys():
            batch[name] = batch[name] * share + np.roll(batch[name], 1, 0) * (1 - share)
        return batch


class Mixing(Transform):
    """The base of MixUp and CutMix."""

    random = moves_pixels = True

    def __init__(self, alpha: float = 1.0, num_classes: int | None = None) -> None:
        self.alpha = parse_number("alpha", alpha)
        self.num_classes = OneHot(num_classes).num_classes
        if self.alpha <= 0:
            raise ValueError(f"alpha must be above 0, not {alpha!r}.")

    def label_encoding(self) -> Transform:
        """Return the transform that gives labels the form that mixing does."""
        return _Encoding(self.num_classes)

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        if any(fields[name] is ABSENT or _may_be_label(fields[name]) for name in names[1:]):
            return names
        others = [name for name, field in fields.items() if name not in names and _may_be_label(field)]
        likely = [name for name in others if str(name).lower() in ("label", "labels")] or others
        if len(likely) != 1:
            raise ValueError(
                f"{type(self).__name__} mixes an image and its label, so give it the key ('image', 'label'). "
                f"The fields that may be labels are: {listing(likely)}."
            )
        return *names, likely[0]

    def _check_images(self, name: str, field: Field) -> None:
        if field.kind not in (None, "image"):
            raise ValueError(
                f"it cannot mix {name!r}, whose kind is {field.kind!r}. Keep it out of the key, and pass an output= "
                "without it, such as output=('image', 'label')."
            )
        if None in field.shape:
            raise ValueError(f"the images of {name!r} vary in size. Resize or crop them before it.")

    def bind(self, fields: Fields, stream: str) -> Op:
        images = {name: field for name, field in fields.items() if not _may_be_label(field)}
        if not 0 < len(images) < len(fields):
            raise ValueError("it needs a key of an image and its label, such as ('image', 'label').")
        for name, field in images.items():
            self._check_images(name, field)
        axes = {name: self._axes(name, field) for name, field in images.items()}
        return _MixOp(self._mix, axes, _Encoding(self.num_classes).bind(fields, stream), stream)

    @abstractmethod
    def _axes(self, name: str, field: Field) -> str:
        """Return the axes that `_mix` is told. Raise ValueError if it cannot mix such images."""

    @abstractmethod
    def _mix(self, images: Array, axes: str, generator: np.random.Generator) -> tuple[Array, float]:
        """Return the mixed images, and the share that each has kept of itself."""


class MixUp(Mixing):
    """Blend each image and its label with those before it in the batch (Zhang and others, 2018).

    The key is `(image, label)`, and the images are floats. Each batch draws one share from Beta(`alpha`, `alpha`).
    Labels become float32 shares of `num_classes`, which is by default the number of the field's classes.
    """

    def _axes(self, name: str, field: Field) -> str:
        if field.dtype.kind != "f":
            raise ValueError(f"it needs floats, but {name!r} is {summary(field)}. Put ToFloat() before it.")
        return ""

    def _mix(self, images: Array, axes: str, generator: np.random.Generator) -> tuple[Array, float]:
        from batchwell.transforms.kernels.image_kernels import blend_with_previous

        share = generator.beta(self.alpha, self.alpha)
        flat = images.astype(stored_type(images.dtype), copy=False).reshape(len(images), -1)
        blend_with_previous(flat, flat.dtype.type(share), flat.dtype.type(1 - share))
        return flat.reshape(images.shape).astype(images.dtype, copy=False), share


class CutMix(Mixing):
    """Paste into each image a rectangle of the one before it, and mix labels by area (Yun and others, 2019).

    The key and the arguments are as for MixUp, but the images may have any type. Each batch draws one rectangle.
    """

    def _axes(self, name: str, field: Field) -> str:
        return image_axes(field, name)

    def _mix(self, images: Array, axes: str, generator: np.random.Generator) -> tuple[Array, float]:
        half = 0.5 * math.sqrt(1 - generator.beta(self.alpha, self.alpha))
        box, pasted = [slice(None)] * images.ndim, 1.0
        for axis in (1 + axes.index("h"), 1 + axes.index("w")):
            size = images.shape[axis]
            middle, reach = int(generator.integers(size)), int(half * size)
            box[axis] = slice(max(middle - reach, 0), min(middle + reach, size))
            pasted *= (box[axis].stop - box[axis].start) / size
        rectangles = images[tuple(box)]
        # Sample by sample, NumPy needs no copy of all the rectangles.
        last = rectangles[-1].copy()
        for index in range(len(images) - 1, 0, -1):
            rectangles[index] = rectangles[index - 1]
        rectangles[0] = last
        return images, 1 - pasted
