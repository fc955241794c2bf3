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
class _Converter:
    """Converts the samples of one field to torchvision's inputs, and its results back to samples."""

    field: Field
    # The field's kind, or "image" for the picture that leads a key.
    kind: str | None
    # A picture's axes, and their order in a tensor. They are empty if they are not known.
    axes: str = ""
    tensor_axes: str = ""

    @classmethod
    def of(cls, name: str, field: Field, leads: bool) -> _Converter:
        """Return the converter for a field. An array of numbers that `leads` its key is an image, even if unmarked."""
        kind = field.kind
        if kind is None and leads and len(field.shape) > 1 and field.dtype.kind in "biuf":
            kind = "image"
        if kind not in PICTURE_KINDS:
            return cls(field, kind)
        try:
            axes = image_axes(field, name)
        except ValueError:
            if kind != "mask":
                raise
            # A mask with a plane for each object has no fixed number of channels, and is in tensors' order already.
            return cls(field, kind)
        outer_axes = "".join(letter for letter in axes if letter not in "chw")
        return cls(field, kind, axes, outer_axes + ("chw" if "c" in axes or kind == "image" else "hw"))

    def to_input(self, sample: Any, form: Form, size: tuple[int, ...] | None) -> object:
        """Return a sample as torchvision takes it. `size` is that of the picture on which boxes or keypoints lie."""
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
        if self.kind == "mask":
            return tv_tensors.Mask(tensor)
        if self.kind in PICTURE_KINDS:
            return tv_tensors.Image(tensor) if tensor.ndim == 3 else tv_tensors.Video(tensor)
        if self.kind not in POINT_KINDS:
            return tensor
        if size is None:
            raise ValueError(f"torchvision needs the image of the {self.kind}. Put both under one key.")
        if self.kind == "boxes":
            return tv_tensors.BoundingBoxes(tensor, format="XYXY", canvas_size=size)
        return tv_tensors.KeyPoints(tensor[..., :2].clone(), canvas_size=size)

    def to_sample(
        self, result: object, original: Any, was_tensor: bool, keeps_layout: bool
    ) -> tuple[object, str | None]:
        """Return the result for the `original` sample as a sample again, and its axes if it is a picture."""
        if self.kind == "keypoints" and original.shape[-1] == 3:
            points, visibility = to_numpy(result), original[..., 2:]
            if points.shape[:-1] != original.shape[:-1]:
                raise ValueError("A step of torchvision's drops keypoints, and not their visibility. Give it (x, y).")
            return np.where(visibility == 0, original, np.concatenate([points, visibility], axis=-1)), None
        if not self.axes:
            return as_sample(result), None
        if isinstance(result, list | tuple):
            # FiveCrop and TenCrop give these.
            views = [self.to_sample(view, original, was_tensor, keeps_layout) for view in result]
            view_axes = views[0][1]
            return np.stack([np.asarray(view) for view, _ in views]), f"v{view_axes}" if view_axes else None
        pixels = to_numpy(as_sample(result))
        is_pil = hasattr(result, "getbands")
        is_tensor = isinstance(result, torch.Tensor)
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


def _picture_size(sample: Mapping[Any, Any], converters: Mapping[Any, _Converter]) -> tuple[int, ...] | None:
    """Return the height and width of a sample's first picture, if it has one."""
    for name, converter in converters.items():
        if converter.axes:
            return tuple(np.shape(sample[name])[converter.axes.index(letter)] for letter in "hw")
    return None


def with_kinds(sample: dict[Any, Any], fields: Fields) -> dict[Any, Any]:
    """Mark the tensors of a sample as torchvision's images, masks and boxes, where their layout is torchvision's."""
    converters = {}
    for name, field in fields.items():
        with contextlib.suppress(ValueError):
            converters[name] = _Converter.of(name, field, leads=False)
    size = _picture_size(sample, converters)
    marked = dict(sample)
    for name, converter in converters.items():
        is_picture = converter.kind in PICTURE_KINDS and converter.axes == converter.tensor_axes
        has_points = converter.kind == "boxes" or (converter.kind == "keypoints" and converter.field.shape[-1] == 2)
        if isinstance(sample[name], torch.Tensor) and (is_picture or (has_points and size)):
            marked[name] = converter.to_input(to_numpy(sample[name]), "tensor", size)
    return marked


class Results(NamedTuple):
    """The samples that a caller made, what changed in their fields, and the form that their images share, if any."""

    samples: Sequence[Batch]
    changes: dict[Any, dict[str, Any]]
    form: Form | None


@dataclasses.dataclass(frozen=True)
class Caller:
    """Gives `call` each sample of a batch as a dict, and collates the dicts that it returns."""

    call: Callable[[dict[Any, Any]], Mapping[Any, Any]]
    # What an error's note calls it.
    name: str
    fields: Fields
    stream: str
    # Without a form, a trial finds it.
    form: Form | None
    # Whether pictures come back in the layout that they had, or else in that of tensors.
    keeps_layout: bool

    @functools.cached_property
    def _converters(self) -> dict[Any, _Converter]:
        has_image = any(field.kind == "image" for field in self.fields.values())
        unmarked = [name for name, field in self.fields.items() if field.kind is None and len(field.shape) > 1]
        leading = [] if has_image else unmarked[:1]
        return {name: _Converter.of(name, field, leads=name in leading) for name, field in self.fields.items()}

    def _call_one(self, batch: Batch, context: BatchContext, form: Form, index: int) -> tuple[Batch, Batch, Batch]:
        """Return a sample as the batch has it, as `call` got it, and as that returned it."""
        sample = {name: sample_at(values, index) for name, values in batch.items()}
        for name, value in sample.items():
            if isinstance(value, Encoded):
                sample[name] = decoded([value], self.fields[name], context)[0]
        size = _picture_size(sample, self._converters)
        inputs = {name: self._converters[name].to_input(value, form, size) for name, value in sample.items()}
        # The draws of torchvision's steps are keyed by each sample, as those of ours are.
        torch.default_generator.manual_seed(context.global_seed(self.stream, index))
        return sample, inputs, dict(self.call(inputs))

    @functools.cached_property
    def _image(self) -> Any:
        """The name of the first image, or None if there is none."""
        return next((name for name, converter in self._converters.items() if converter.kind == "image"), None)

    def takes_pil(self, batch: Batch, context: BatchContext) -> bool | None:
        """Try the first sample, and tell whether `call` converts PIL images or fails on tensors. None if both fail."""
        if self._image is None:
            return False
        field = self.fields[self._image]
        if field.dtype.kind == "f" or not pillow_axes(field):
            return False
        # The form of the result, for each form of input that works.
        returned: dict[Form, Form | None] = {}
        form: Form
        for form in ("pil", "tensor"):
            first = {name: [owned(sample_at(values, 0))] for name, values in batch.items()}
            trial = functools.partial(self._call_one, first, context, form, 0)
            # A true error is met again when the batch is made.
            with contextlib.suppress(Exception):
                _, _, results = context.call_users_code(self.stream, trial)
                returned[form] = form_of(type(results[self._image]))
            if "pil" in returned and returned["pil"] != "pil":
                return True
        if not returned:
            return None
        return "tensor" not in returned

    def _result_form(self, inputs: Batch, results: Batch, input_form: Form) -> Form | None:
        """Return the form of a sample's image, or None if its array could not be given that form again."""
        if self._image is None:
            return input_form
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
        sample, inputs, results = self._call_one(batch, context, form, index)
        result_form = self._result_form(inputs, results, form)
        for name, result in results.items():
            converter = self._converters.get(name)
            if converter is None:
                continue
            if result is inputs.get(name) and converter.kind is None:
                results[name] = sample[name]
                continue
            was_tensor = isinstance(inputs[name], torch.Tensor)
            results[name], axes = converter.to_sample(result, sample[name], was_tensor, self.keeps_layout)
            changes[name] = {"axes": axes} if converter.axes else {}
            if isinstance(result, tv_tensors.BoundingBoxes) and result.format.name != "XYXY":
                changes[name] = {"kind": None}
        return results, result_form

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        return self.collated(self.call_each(batch, context), context)

    def call_each(self, batch: Batch, context: BatchContext) -> Results:
        """Call `call` on each sample."""
        form = self.form
        if form is None:
            form = "tensor" if self.takes_pil(batch, context) is False else "pil"
        changes: dict[Any, dict[str, Any]] = {}
        convert = functools.partial(self._sample, batch, context, form, changes)
        called = context.call_users_code(self.stream, lambda: each_sample(convert, self.name, context))
        samples, forms = zip(*called, strict=True)
        if len(set(forms)) == 1:
            return Results(samples, changes, forms[0])
        # Arithmetic unwraps a `tv_tensor`, so a step that does it by chance returns both kinds of tensor.
        return Results(samples, changes, "tensor" if set(forms) == {"plain", "tensor"} else None)

    def collated(self, results: Results, context: BatchContext) -> Batch:
        """Join the samples into a batch, and describe its fields to `context`."""
        batch = {}
        for name in results.samples[0]:
            old_field = self.fields.get(name)
            column = [sample[name] for sample in results.samples]
            # A list of words for each object is one sample, and not several fields.
            values = column if old_field and old_field.dtype.kind == "U" else collate(column, context)
            field = infer_field(values, old_field)
            # What varied in length stays a list, even where the samples of this batch happen to agree.
            if old_field and old_field.kind is None and old_field.shape == (None,) and len(field.shape) == 1:
                values = list(values)
                field = dataclasses.replace(old_field, dtype=field.dtype)
            if field.shape:
                field = dataclasses.replace(field, **results.changes.get(name, {}))
            if old_field and old_field.kind in POINT_KINDS and field.shape:
                values = list(values)
                field = dataclasses.replace(field, shape=(None, *field.shape[1:]))
            batch[name] = as_in_trial(name, values, field, self.stream, context)
        return batch
