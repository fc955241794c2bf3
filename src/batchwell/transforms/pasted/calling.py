"""Calls torchvision's code on one sample at a time, with the inputs that it expects and draws of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from batchwell.codecs.encoded import Encoded
from batchwell.dataset.collate import collate, infer_field, is_bfloat16, sample_at, to_numpy
from batchwell.dataset.field import PICTURE_KINDS, POINT_KINDS, Field, decoded, owned
from batchwell.transforms.axes import USUAL_AXES, image_axes
from batchwell.transforms.pasted.outline import Form, form_of
from batchwell.transforms.samples import as_sample, each_sample, in_order, pillow_axes, to_pillow
from batchwell.transforms.transform import Batch, BatchContext, Fields
from batchwell.transforms.trial import as_in_trial

# An array does not record that a PIL image had any other mode, such as HSV or a palette.
_PLAIN_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "I;16")


@dataclasses.dataclass(frozen=True)
class _Passage:
    """A passage takes the samples of one field to torchvision, and brings the results back."""

    field: Field
    # This is the field's kind, or "image" for the picture that leads a key.
    kind: str | None
    # These are the picture's axes, and their order in a tensor. They are empty if they are not known.
    axes: str = ""
    tensor_axes: str = ""

    @classmethod
    def of(cls, name: str, field: Field, leads: bool) -> _Passage:
        kind = field.kind or ("image" if leads and len(field.shape) > 1 and field.dtype.kind in "biuf" else None)
        # A mask with a plane for each object has no fixed number of channels, and is in tensors' order already.
        with contextlib.suppress(*[ValueError] * (kind == "mask")):
            if kind in PICTURE_KINDS:
                axes = image_axes(field, name)
                lead = "".join(letter for letter in axes if letter not in "chw")
                return cls(field, kind, axes, lead + ("chw" if "c" in axes or kind == "image" else "hw"))
        return cls(field, kind)

    def there(self, sample: Any, form: Form, size: tuple[int, ...] | None) -> object:
        if not isinstance(sample, np.ndarray | np.number | np.bool_) or sample.dtype.kind not in "biufc":
            return sample
        sample = np.asarray(sample)
        if self.kind == "image" and form in ("pil", "array") and self.axes in USUAL_AXES:
            if form == "array":
                return np.moveaxis(sample, 0, -1) if self.axes == "chw" else sample
            if pillow_axes(self.field):
                return to_pillow(sample, self.axes)
        tensor = torch.from_numpy(np.require(in_order(sample, self.axes, self.tensor_axes), None, ["C", "W"]))
        if is_bfloat16(sample.dtype):
            tensor = tensor.bfloat16()
        if self.kind == "image" and form == "plain":
            return tensor
        if self.kind in PICTURE_KINDS:
            wrap = (
                tv_tensors.Mask if self.kind == "mask" else tv_tensors.Image if tensor.ndim == 3 else tv_tensors.Video
            )
            return wrap(tensor)
        if self.kind not in POINT_KINDS:
            return tensor
        if size is None:
            raise ValueError(f"torchvision needs the image of the {self.kind}. Put both under one key.")
        if self.kind == "boxes":
            return tv_tensors.BoundingBoxes(tensor, format="XYXY", canvas_size=size)
        return tv_tensors.KeyPoints(tensor[..., :2].clone(), canvas_size=size)

    def back(self, result: object, given: Any, was_tensor: bool, keeps_layout: bool) -> tuple[object, str | None]:
        """Return a result as a sample, and its axes if it is a picture."""
        if self.kind == "keypoints" and given.shape[-1] == 3:
            points = to_numpy(result)
            if points.shape[:-1] != given.shape[:-1]:
                raise ValueError("A step of torchvision's drops keypoints, and not their visibility. Give it (x, y).")
            return np.where(given[..., 2:] == 0, given, np.concatenate([points, given[..., 2:]], axis=-1)), None
        if not self.axes:
            return as_sample(result), None
        if isinstance(result, list | tuple):
            # FiveCrop and TenCrop give these.
            views = [self.back(one, given, was_tensor, keeps_layout) for one in result]
            return np.stack([np.asarray(view) for view, _ in views]), views[0][1] and "v" + views[0][1]
        pixels = to_numpy(as_sample(result))
        is_pil, is_tensor = hasattr(result, "getbands"), isinstance(result, torch.Tensor)
        axes = self.tensor_axes if is_tensor or (was_tensor and not is_pil) else "hwc"[: np.ndim(pixels)]
        if np.ndim(pixels) != len(axes) or len(axes) < 2:
            return pixels, None
        # A step that changes the form of an image has chosen its layout too.
        wanted = self.tensor_axes if is_pil else axes
        if keeps_layout and (is_pil or (is_tensor and was_tensor)):
            wanted = self.axes
        if "c" not in wanted and "c" in axes and pixels.shape[axes.index("c")] > 1:
            wanted += "c"
        return in_order(pixels, axes, wanted), wanted


def size_in(sample: Mapping[Any, Any], passages: Mapping[Any, _Passage]) -> tuple[int, ...] | None:
    """Return the height and width of a sample's first picture, if it has one."""
    for name, passage in passages.items():
        if passage.axes:
            return tuple(np.shape(sample[name])[passage.axes.index(letter)] for letter in "hw")
    return None


def with_kinds(sample: dict[Any, Any], fields: Fields) -> dict[Any, Any]:
    """Mark the tensors of a sample as torchvision's images, masks and boxes, where their layout is torchvision's."""
    passages = {}
    for name, field in fields.items():
        with contextlib.suppress(ValueError):
            passages[name] = _Passage.of(name, field, False)
    size, marked = size_in(sample, passages), dict(sample)
    for name, passage in passages.items():
        is_picture = passage.kind in PICTURE_KINDS and passage.axes == passage.tensor_axes
        has_points = passage.kind == "boxes" or (passage.kind == "keypoints" and passage.field.shape[-1] == 2)
        if isinstance(sample[name], torch.Tensor) and (is_picture or (has_points and size)):
            marked[name] = passage.there(to_numpy(sample[name]), "tensor", size)
    return marked


class Results(NamedTuple):
    """The samples that a caller made, what changed in their fields, and the form that their images share, if any."""

    samples: Sequence[Batch]
    changes: dict[Any, dict[str, Any]]
    form: Form | None


@dataclasses.dataclass(frozen=True)
class Caller:
    """A caller gives `call` each sample of a batch as a dict, and collates the dicts that it returns."""

    call: Callable[[dict[Any, Any]], Mapping[Any, Any]]
    # This is what to call it in an error's note.
    name: str
    fields: Fields
    stream: str
    # Without a form, a trial finds it.
    form: Form | None
    # Whether pictures come back in the layout that they had, or else in that of tensors.
    keeps_layout: bool

    @functools.cached_property
    def _passages(self) -> dict[Any, _Passage]:
        has_image = any(field.kind == "image" for field in self.fields.values())
        lead = next((name for name, one in self.fields.items() if one.kind is None and len(one.shape) > 1), None)
        return {name: _Passage.of(name, one, name == lead and not has_image) for name, one in self.fields.items()}

    def _called(self, batch: Batch, context: BatchContext, form: Form, index: int) -> tuple[Batch, Batch, Batch]:
        """Return a sample as it was given, as `call` got it, and as that returned it."""
        given = {name: sample_at(values, index) for name, values in batch.items()}
        for name, sample in given.items():
            if isinstance(sample, Encoded):
                given[name] = decoded([sample], self.fields[name], context)[0]
        size = size_in(given, self._passages)
        inputs = {name: self._passages[name].there(sample, form, size) for name, sample in given.items()}
        # The draws of torchvision's steps are keyed by each sample, as those of ours are.
        torch.default_generator.manual_seed(context.global_seed(self.stream, index))
        return given, inputs, dict(self.call(inputs))

    @functools.cached_property
    def _image(self) -> Any:
        """The name of the first image, or None if there is none."""
        return next((name for name, passage in self._passages.items() if passage.kind == "image"), None)

    def takes_pil(self, batch: Batch, context: BatchContext) -> bool | None:
        """Try the first sample, and tell whether `call` converts PIL images or fails on tensors. None if both fail."""
        if (
            self._image is None
            or self.fields[self._image].dtype.kind == "f"
            or not pillow_axes(self.fields[self._image])
        ):
            return False
        returned: dict[Form, Form | None] = {}
        form: Form
        for form in ("pil", "tensor"):
            first = {name: [owned(sample_at(values, 0))] for name, values in batch.items()}
            # A true error is met again when the batch is made.
            with contextlib.suppress(Exception):
                called = context.call_users_code(self.stream, functools.partial(self._called, first, context, form, 0))
                returned[form] = form_of(type(called[2][self._image]))
            if returned.get("pil", "pil") != "pil":
                return True
        return "tensor" not in returned if returned else None

    def _form_in(self, inputs: Batch, results: Batch, given_form: Form) -> Form | None:
        """Return the form of a sample's image, or None if its array could not be given that form again."""
        if self._image is None:
            return given_form
        image = results.get(self._image)
        form = form_of(type(image))
        if form == "pil":
            return form if getattr(image, "mode", None) in _PLAIN_MODES else None
        # An array that was made from a tensor may have its channels at either end.
        return None if form == "array" and torch.is_tensor(inputs[self._image]) else form

    def _sample(
        self, batch: Batch, context: BatchContext, form: Form, changes: dict[Any, dict[str, Any]], index: int
    ) -> tuple[Batch, Form | None]:
        """Return a sample's results and the form of its image, and note the `changes` to its fields."""
        given, inputs, results = self._called(batch, context, form, index)
        returned = self._form_in(inputs, results, form)
        for name, result in results.items():
            passage = self._passages.get(name)
            if result is inputs.get(name) and passage and passage.kind is None:
                results[name] = given[name]
            elif passage:
                was_tensor = isinstance(inputs[name], torch.Tensor)
                results[name], axes = passage.back(result, given[name], was_tensor, self.keeps_layout)
                changes[name] = {"axes": axes} if passage.axes else {}
                if isinstance(result, tv_tensors.BoundingBoxes) and result.format.name != "XYXY":
                    changes[name] = {"kind": None}
        return results, returned

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        return self.collated(self.call_each(batch, context), context)

    def call_each(self, batch: Batch, context: BatchContext) -> Results:
        """Call `call` on each sample."""
        form = self.form or ("tensor" if self.takes_pil(batch, context) is False else "pil")
        changes: dict[Any, dict[str, Any]] = {}
        convert = functools.partial(self._sample, batch, context, form, changes)
        called = context.call_users_code(self.stream, lambda: each_sample(convert, self.name, context))
        samples, forms = zip(*called, strict=True)
        if len(set(forms)) == 1:
            return Results(samples, changes, forms[0])
        # Arithmetic unwraps a `tv_tensor`, so a step that does it by chance returns both kinds of tensor.
        return Results(samples, changes, "tensor" if set(forms) == {"plain", "tensor"} else None)

    def collated(self, called: Results, context: BatchContext) -> Batch:
        """Join the samples into a batch, and describe its fields to `context`."""
        samples, changes, _ = called
        results = {}
        for name in samples[0]:
            before, column = self.fields.get(name), [sample[name] for sample in samples]
            # A list of words for each object is one sample, and not several fields.
            values = column if before and before.dtype.kind == "U" else collate(column, context)
            field = infer_field(values, before)
            if before and before.kind is None and before.shape == (None,) and len(field.shape) == 1:
                values, field = list(values), dataclasses.replace(before, dtype=field.dtype)
            if field.shape:
                field = dataclasses.replace(field, **changes.get(name, {}))
            if before and before.kind in POINT_KINDS and field.shape:
                values, field = list(values), dataclasses.replace(field, shape=(None, *field.shape[1:]))
            results[name] = as_in_trial(name, values, field, self.stream, context)
        return results
