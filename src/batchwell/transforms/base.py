"""Defines the base of the transforms that change each field by itself, and the operation that runs them."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.collate import OBJECTS
from batchwell.dataset.field import PICTURE_KINDS, POINT_KINDS, Field, decoded, fits, is_text, owned, summary
from batchwell.errors import DataError, RowError
from batchwell.transforms.arguments import ParsedFill
from batchwell.transforms.axes import sample_sizes
from batchwell.transforms.points import PointMap, check_boxes
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform

_MISDECLARED = "The column or the transform that gave it must declare what it returns."
_UNLIKE = " Its samples are not arrays, or differ in type or number of axes, as grey and colour images do."


@dataclass(frozen=True)
class BindSite:
    """One field at one place in a pipeline."""

    name: str
    field: Field
    # The key of the draws. Fields that share their draws have the same one.
    stream: str
    # Whether this is a mask under the same key as other fields, whose arguments for values are not meant for it.
    follows_image: bool = False
    # Whether it stands in for a step of torchvision's, which pads masks with 0 and clips floats of any range.
    is_pasted: bool = False

    def field_fill(self, fill: ParsedFill | None, argument: str = "fill") -> tuple[float, ...]:
        """Return the values of a fill that are for this field. Only a mask has no default, as 0 may be a class."""
        if isinstance(fill, tuple) and not self.follows_image:
            return fill
        for key in (self.name, self.field.kind or "image", "others"):
            if isinstance(fill, dict) and key in fill:
                return fill[key]
        if self.field.kind == "mask" and not self.is_pasted:
            raise ValueError(
                f"it pads this mask, and has no fill for it. Give the label that the loss ignores, or that of the "
                f"background, as in {argument}={{'image': 0, 'mask': 255}}."
            )
        return (0.0,)


class FieldOp(ABC):
    """A transform that is bound to one field. It has no changing state, as threads share it."""

    # The output field, or None if it is known only after a batch has run.
    output: Field | None
    # Whether it decodes `Encoded` samples itself. Otherwise it never meets one.
    takes_encoded = False
    # The fields that `added` gives.
    adds: Mapping[str, Field] = {}
    # Whether it leaves the arrays that it gets as they are, and returns others.
    leaves_input = False
    # Whether it may change an image's size without `point_maps` saying so.
    hides_size = False

    @abstractmethod
    def __call__(self, values: Values, context: BatchContext) -> Values:
        """Transform a batch that is not empty. It may change `values`, and returns memory that nothing else holds."""

    def added(self, values: Values) -> dict[str, Values]:
        """Return the new fields that describe a batch as it was before this operation."""
        return {}

    def point_maps(self, sizes: Rows, context: BatchContext) -> list[PointMap]:
        """Return where it takes the points of images that have these heights and widths."""
        return []

    def fuse(self, following: FieldOp) -> FieldOp | None:
        """Return one operation with the result of this one and then `following`, if that saves a pass over memory."""
        return None

    def fuse_after(self, preceding: FieldOp) -> FieldOp | None:
        """Do as `preceding.fuse` would, where only this operation knows how."""
        return None


class ArrayOp(FieldOp):
    """An operation that applies a function of a batch array. Where shapes vary, each sample is a batch of its own."""

    def __init__(self, output: Field, function: Callable[[Array], Array]) -> None:
        self.output: Field = output
        self._function = function

    def __call__(self, values: Values, context: BatchContext) -> Values:
        if isinstance(values, np.ndarray):
            # Bad data goes on to the loop, which finds its row.
            with contextlib.suppress(DataError):
                return np.ascontiguousarray(self._function(values))
        samples = []
        for index, row in enumerate(context.rows):
            try:
                samples.append(np.ascontiguousarray(self._function(np.asarray(values[index])[None]))[0, ...])
            except DataError as error:
                raise RowError(row, str(error)) from None
        return samples if None in self.output.shape else np.stack(samples)


def _as_declared(name: str, values: Values, field: Field, rows: Rows) -> Values:
    """Return values that kernels can trust and change. Another package's column or transform may give any."""

    def checked(array: Any, index: int, leading: int) -> Any:
        is_array = isinstance(array, np.ndarray | np.generic)
        if is_array and fits(array.shape[leading:], field):
            if array.dtype == field.dtype and array.flags.carray:
                return array
            if array.dtype.newbyteorder("=") == field.dtype:
                return owned(array)
        actual = f"{array.dtype} {array.shape[leading:]}" if is_array else f"a {type(array).__name__}"
        raise ValueError(
            f"Row {rows[index]} of {name!r} is {actual}, but its field is {summary(field)}. {_MISDECLARED}"
        )

    if len(values) != len(rows):
        raise ValueError(f"A batch of {len(rows)} rows has {len(values)} samples of {name!r}. {_MISDECLARED}")
    if isinstance(values, list):
        return [item if isinstance(item, Encoded) else checked(item, index, 0) for index, item in enumerate(values)]
    batch: Array = checked(values, 0, 1)
    return batch


def changed_fields(fields: Fields) -> dict[Any, Field]:
    """Return the fields of a key to which transforms apply. Labels beside a picture are left, and points follow it."""
    if len(fields) == 1 or all(map(is_text, fields.values())):
        return {name: field for name, field in fields.items() if field is not ABSENT}
    has_picture = any(
        field is ABSENT or (len(field.shape) > 1 and field.kind not in POINT_KINDS) for field in fields.values()
    )
    # Beside a video, a sound is left too.
    changed_kinds = *PICTURE_KINDS, "video" if any(field.kind == "video" for field in fields.values()) else "audio"
    changed = {}
    for place, (name, field) in enumerate(fields.items()):
        if field.kind in changed_kinds or (field.kind is None and not place):
            changed[name] = field
        elif field.kind is None and not (has_picture and len(field.shape) < 2):
            raise ValueError(
                f"{name!r} shares transforms under the key {tuple(fields)}, so it must be known whether it is an "
                f"image or a mask. Open the data with kinds={{{name!r}: 'mask'}} or 'image', or 'boxes' or 'keypoints'."
            )
    return changed


# A step changes the boxes, keypoints or labels of a batch. It gets the sizes of their images, and returns the new ones.
ObjectStep: TypeAlias = Callable[[Batch, Rows | None, BatchContext], Rows | None]


class EachField(Op):
    """An operation that runs a list of `FieldOp`s on each field.

    Its `steps` come first. They need only the images' sizes, so the images can stay encoded and their operations fuse.
    """

    takes_encoded = True

    def __init__(
        self, inputs: Fields, ops: Mapping[str, list[FieldOp]], outputs: Fields | None, steps: Sequence[ObjectStep] = ()
    ) -> None:
        self.inputs, self.ops, self.outputs, self.steps = inputs, ops, outputs, steps
        self.leaves_input = not steps and all(field_ops and field_ops[0].leaves_input for field_ops in ops.values())

    def _run_steps(self, batch: Batch, context: BatchContext) -> None:
        for name in self.ops:
            if self.inputs[name].kind == "boxes":
                check_boxes(name, batch[name], context.rows)
        kinds = {name: self.inputs[name].kind for name in self.ops}
        lead = next(iter(kinds), None)
        pictures = [name for name, kind in kinds.items() if kind in PICTURE_KINDS or (kind is None and name == lead)]
        candidates = (sample_sizes(batch[name], self.inputs[name]) for name in pictures)
        sizes = next((sizes for sizes in candidates if sizes is not None), None)
        for step in self.steps:
            sizes = step(batch, sizes, context)

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        if self.steps:
            self._run_steps(batch, context)
        added: Batch = {}
        for name, ops in self.ops.items():
            values, field = batch.pop(name), self.inputs[name]
            for op in ops:
                if op.output and isinstance(values, list) and isinstance(values[0], list):
                    raise ValueError(
                        f"Each sample of {name!r} is a list of arrays, not one array. Join them in a PerSample."
                    )
                values = values if op.takes_encoded else decoded(values, field, context)
                if op is ops[0] and op.output and not is_text(field):
                    values = _as_declared(name, values, field, context.rows)
                added |= op.added(values)
                try:
                    values = op(values, context)
                    field = op.output or field
                except RowError as error:
                    # An operation need not know its field's name, by which the loader finds the file.
                    raise RowError(error.row, error.args[1], error.field or name) from None
            batch[name] = values
        return batch | added

    def fuse(self, following: Op) -> Op | None:
        """Join the lists of each field, and fuse the operations where they meet."""
        if not isinstance(following, EachField) or self.outputs is None or following.outputs is None:
            return None
        if following.steps and any(op.hides_size for field_ops in self.ops.values() for op in field_ops):
            return None
        ops = {name: list(self.ops.get(name, ())) for name in [*self.ops, *following.ops]}
        for name, field_ops in ops.items():
            for op in following.ops.get(name, ()):
                if field_ops and (fused := field_ops[-1].fuse(op) or op.fuse_after(field_ops[-1])):
                    field_ops[-1] = fused
                else:
                    field_ops.append(op)
        inputs, outputs = {**following.inputs, **self.inputs}, {**self.outputs, **following.outputs}
        return EachField(inputs, ops, outputs, [*self.steps, *following.steps])


class FieldTransform(Transform):
    """A transform that changes each field under its key by itself. The fields draw alike, so they stay aligned."""

    is_fieldwise = works_by_sample = True
    # Whether it changes values rather than places, and so passes over a mask that shares an image's transforms.
    changes_values: ClassVar[bool] = False

    @abstractmethod
    def bind_field(self, site: BindSite) -> FieldOp | None:
        """Return the operation for one field, if it needs one. Raise ValueError, with the fix, if it cannot apply."""

    def bind(self, fields: Fields, stream: str) -> EachField:
        native = {
            name: field if field.dtype.isnative else replace(field, dtype=field.dtype.newbyteorder("="))
            for name, field in fields.items()
        }
        return self.bind_fields(native, stream)

    def bind_fields(self, fields: Fields, stream: str) -> EachField:
        ops: dict[str, list[FieldOp]] = {name: [] for name, field in fields.items() if field is not ABSENT}
        outputs: dict[str, Field | None] = dict(fields)
        for name, field in changed_fields(fields).items():
            follows_image = len(fields) > 1 and field.kind == "mask"
            if follows_image and self.changes_values:
                continue
            try:
                op = self.bind_field(BindSite(name, field, stream, follows_image, self.is_pasted))
            except ValueError as error:
                cause = _UNLIKE if field == OBJECTS else ""
                raise ValueError(f"{type(self).__name__} on the field {name!r}: {error}{cause}") from None
            if op is not None:
                ops[name] = [op]
                outputs |= {name: op.output, **op.adds}
        known = {name: field for name, field in outputs.items() if field}
        return EachField(fields, ops, known if len(known) == len(outputs) else None)


def advice_for_text(field: Field) -> str:
    """Return the sentence that ends an error about a field that holds no numbers, if it holds text."""
    advice = " For class numbers, open the data with classes={name: [...]}; in a table, None stands for all that occur."
    return advice if is_text(field) else ""


def require_numbers(field: Field, kinds: str = "biuf") -> None:
    """Refuse a field whose type is not of one of NumPy's `kinds`."""
    if field.dtype.kind not in kinds:
        raise ValueError(f"it cannot apply to {summary(field)}.{advice_for_text(field)}")
