"""Turns a run of torchvision's transforms into ours, each of which is a kernel where it can be.

A step with an equivalent of ours becomes a `_Known`, and the steps between those become an `_Unfused`, which calls
them. After code of the user's nobody knows the image's form, so the later steps become a `_Deferred`, which is
translated once a batch has shown the form.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchvision.transforms import v2

from batchwell._native.arrays import Rows
from batchwell.dataset.collate import is_bfloat16
from batchwell.dataset.field import KINDS, summary
from batchwell.errors import DataError, listing
from batchwell.transforms.base import EachField, changed_fields
from batchwell.transforms.boxes import SanitizeBoundingBoxes
from batchwell.transforms.chain import Chain
from batchwell.transforms.choice import RandomApply, RandomChoice
from batchwell.transforms.function_keys import function_key
from batchwell.transforms.mixing import Mixing
from batchwell.transforms.pasted import outline
from batchwell.transforms.pasted.calling import Caller
from batchwell.transforms.pasted.known import TensorLayout, equivalent, named_labels
from batchwell.transforms.pasted.outline import (
    FORM_MARKERS,
    Form,
    flattened,
    is_opaque,
    is_v2,
    shown_name,
    torchvision_name,
)
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform, with_parts

# What these give has no form as a field, so torchvision runs the steps after them too.
_LAST_FUSED = ("FiveCrop", "TenCrop", "ConvertBoundingBoxFormat", "SetClampingMode")
_FROM_PIL = ("ToTensor", "PILToTensor")


def _chosen_fields(fields: Fields) -> tuple[Any, ...]:
    """Return the fields for a pipeline that was given with no key: the images, and what follows them."""
    marked = [name for kind in KINDS for name, field in fields.items() if field.kind == kind]
    ambiguous = [
        name for name, field in fields.items() if field is ABSENT or (field.kind is None and len(field.shape) > 1)
    ]
    # Unless the images are marked, exactly one field must look like one.
    has_image = any(field.kind == "image" for field in fields.values())
    if len(ambiguous) != (0 if has_image else 1) or any(fields[name] is ABSENT for name in ambiguous):
        raise ValueError(
            "Say which fields torchvision's transforms apply to, as in transforms={'image': ...} or "
            f"{{('image', 'mask'): ...}}. The fields are {listing(fields)}."
        )
    return *ambiguous, *marked


def _applied(step: Any, sample: dict[Any, Any], subjects: Sequence[Any]) -> dict[Any, Any]:
    """Call a step in the way that its kind is called. `subjects` names the fields that geometry would move."""
    if len(subjects) == 1 and (len(sample) == 1 or not is_v2(step) or torchvision_name(step) == "Lambda"):
        return {**sample, subjects[0]: step(sample[subjects[0]])}
    if torchvision_name(step) == "SanitizeBoundingBoxes":
        # The key has the fields that go with the boxes, and they are dropped as its kernel drops them.
        others = [value for value in list(sample.values())[1:] if type(value).__name__ in ("Tensor", "KeyPoints")]
        step = type(step)(step.min_size, step.min_area, lambda _: [value for value in others if value.ndim])
    if is_v2(step):
        return dict(step(sample))
    results = step(*sample.values())
    if not isinstance(results, tuple | list) or len(results) != len(sample):
        raise TypeError(f"{shown_name(step)} gets the fields {listing(sample)}, and must return them in that order.")
    return dict(zip(sample, results, strict=True))


def _refuse_single_image_steps(steps: Sequence[Any], subjects: Sequence[Any]) -> None:
    for step in steps:
        if torchvision_name(step) and not is_v2(step):
            library = "timm" if outline.is_timms(step) else "torchvision's first version"
            raise ValueError(
                f"{shown_name(step)} of {library} takes one image, and cannot keep the fields "
                f"{listing(subjects)} in step. Import it from torchvision.transforms.v2."
            )


class _CallOp(Op):
    """Calls some steps on each sample."""

    takes_encoded = True

    def __init__(self, steps: Sequence[Any], form: Form, keeps_layout: bool, fields: Fields, stream: str) -> None:
        fields = {name: field for name, field in fields.items() if field is not ABSENT}
        self._steps = steps
        self._names = list(map(shown_name, steps))
        self._subjects = [name for place, (name, field) in enumerate(fields.items()) if place == 0 or field.kind]
        lead = next(iter(fields.values()))
        if lead.dtype.kind not in "biufc":
            raise ValueError(f"{listing(self._names)} of torchvision cannot apply to {summary(lead)}.")
        if len(self._subjects) > 1:
            _refuse_single_image_steps(steps, self._subjects)
        if form == "pil" and lead.dtype.kind == "f":
            form = "array" if torchvision_name(steps[0]) in FORM_MARKERS else "tensor"
        if form == "plain" and sum(field.kind == "image" for field in fields.values()) > 1:
            # Torchvision would take only the first plain tensor for an image, and leave the others behind.
            form = "tensor"
        self.caller = Caller(self._call, listing(self._names), fields, stream, form, keeps_layout)

    def _call(self, sample: dict[Any, Any]) -> Mapping[Any, Any]:
        for step in self._steps:
            sample = _applied(step, sample, self._subjects)
        return sample

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        context.unfused_names += self._names
        return self.caller(batch, context)


class _Pasted(Transform):
    """The base of the transforms that stand for some steps of torchvision's, the first of which gets `form`."""

    def __init__(self, steps: Sequence[Any], form: Form) -> None:
        self._steps, self._form = steps, form

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        return super().complete_key(names or _chosen_fields(fields), fields)

    def describe_for_cache(self, has_key: bool) -> str:
        parts = [part.describe_for_cache(has_key) for part in self.inner_transforms()]
        return f"{self._form} {[function_key(step, has_key) for step in self._steps]} {parts}"

    def step_name(self) -> str:
        return ", ".join(map(shown_name, self._steps))

    def __repr__(self) -> str:
        return ", ".join(map(repr, self._steps))


class _Unfused(_Pasted):
    """Calls steps that have no kernel."""

    runs_users_code = stacks_results = True

    def __init__(self, steps: Sequence[Any], form: Form, keeps_layout: bool) -> None:
        super().__init__(steps, form)
        self._keeps_layout = keeps_layout
        self.unfused_names = list(map(shown_name, steps))
        self.random = any(map(outline.RANDOM.search, outline.nested_names(steps)))
        self.is_opaque = any(map(is_opaque, steps))
        self.moves_pixels = any(map(outline.GEOMETRY.search, outline.nested_names(steps)))

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        names = super().complete_key(names, fields)
        for step in self._steps:
            if isinstance(step, v2.SanitizeBoundingBoxes):
                names = _Known(step, self._form, True, SanitizeBoundingBoxes()).complete_key(names, fields)
        return names

    def followed_by(self, steps: Sequence[Any], keeps_layout: bool) -> _Unfused:
        """Return the transform that calls its steps and then these."""
        return _Unfused([*self._steps, *steps], self._form, keeps_layout)

    def bind(self, fields: Fields, stream: str) -> _CallOp:
        changed_fields(fields)
        return _CallOp(self._steps, self._form, self._keeps_layout, fields, stream)


class _Deferred(_Pasted):
    """Runs steps whose form only a call tells: that of the steps `before`, or else a trial."""

    def __init__(self, before: _Unfused | None, steps: Sequence[Any], form: Form, keeps_layout: bool) -> None:
        super().__init__(steps, form)
        self.before, self._keeps_layout = before, keeps_layout
        # Whatever the form, the steps have the same traits, so those of one form stand for all.
        self._likely = [before, *self.adapted(form)] if before else self.adapted(form)
        self.random = any(part.random for part in self._likely)

    def adapted(self, form: Form) -> list[Transform]:
        """Return our transforms for the steps, if they get this form."""
        return _adapted(self._steps, form, self._keeps_layout)

    def unfused(self) -> _Unfused:
        """Return the transform that calls all the steps, those `before` too."""
        assert self.before is not None
        return self.before.followed_by(self._steps, self._keeps_layout)

    def in_place(self) -> list[Transform]:
        """Return it with a blank for each further part, since a transform draws by its place in the list."""
        return [self, *(_Blank() for _ in self._likely[1:])]

    def inner_transforms(self) -> Iterable[Transform]:
        return self._likely

    steps_in_order = inner_transforms

    def transforms_making(self, name: object) -> Iterable[Transform]:
        return [maker for part in self._likely for maker in part.transforms_making(name)]

    def bind(self, fields: Fields, stream: str) -> Op:
        first = self.before or _Unfused(outline.tried_steps(self._steps), "tensor", False)
        return _DeferredOp(self, self._form, first.bind(fields, stream).caller, stream)


class _DeferredOp(Op):
    """Finds the form of a batch's images, and runs the chain that is made for that form."""

    takes_encoded = True

    def __init__(self, transform: _Deferred, form: Form, caller: Caller, stream: str) -> None:
        self._transform = transform
        self._form = form
        self._caller = caller
        self._stream = stream
        self._takes_pil: bool | None = None
        self._chains: dict[Form, Chain] = {}

    def _chain(self, form: Form) -> Chain:
        if form not in self._chains:
            transforms = self._transform.adapted(form)
            # Each part draws as it would in its own place in the list, which `in_place` has kept free for it.
            prefix, _, place = self._stream.rpartition("/")
            first_place = int(place) + 1 if self._transform.before else int(place)
            streams = [f"{prefix}/{first_place + offset}" for offset in range(len(transforms))]
            self._chains[form] = Chain(tuple(self._caller.fields), transforms, streams)
        return self._chains[form]

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        fields = dict(self._caller.fields)
        if self._transform.before:
            context.unfused_names += self._transform.before.unfused_names
            results = self._caller.call_each(batch, context)
            if results.form is None:
                # No field can hold what the steps returned, so torchvision takes it through the later steps too.
                return self._transform.unfused().bind(fields, self._stream)(batch, context)
            batch, form = self._caller.collated(results, context), results.form
            fields = {name: context.described.pop(name) for name in batch}
        else:
            if self._takes_pil is None:
                self._takes_pil = self._caller.takes_pil(batch, context)
            form = self._form if self._takes_pil is False else "pil"
        self._chain(form).run(batch, fields, context)
        context.described |= fields
        return batch


class _Blank(Transform):
    """Changes nothing."""

    is_fieldwise = works_by_sample = True

    def bind(self, fields: Fields, stream: str) -> Op:
        return EachField(fields, {name: [] for name, field in fields.items() if field is not ABSENT}, fields)


class _Known(_Pasted):
    """Runs our transform in a step's place. Where ours cannot apply to the fields, it calls the step."""

    works_by_sample = True

    def __init__(self, step: Any, form: Form, keeps_layout: bool, ours: Transform) -> None:
        super().__init__([step], form)
        self._keeps_layout = keeps_layout
        self._ours = ours
        self.random = ours.random
        self.is_fieldwise = ours.is_fieldwise
        ours.is_pasted = True

    def inner_transforms(self) -> Iterable[Transform]:
        return [self._ours]

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        labels = named_labels(self._steps[0], fields)
        if labels is None:
            return super().complete_key(names, fields)
        return tuple(dict.fromkeys([*(names or _chosen_fields(fields)), *labels]))

    def transforms_making(self, name: object) -> Iterable[Transform]:
        return self._ours.transforms_making(name)

    def check_aligned(self, batch: Batch, fields: Fields, rows: Rows) -> bool:
        return self._ours.check_aligned(batch, fields, rows)

    def bind(self, fields: Fields, stream: str) -> Op:
        changed = changed_fields(fields)
        is_of_images = (
            getattr(self._ours, "changes_values", False) and torchvision_name(self._steps[0]) not in _FROM_PIL
        )
        if is_of_images and is_v2(self._steps[0]) and all(field.kind == "mask" for field in changed.values()):
            return _Blank().bind(fields, stream)
        ours = self._ours
        if any(len(field.shape) > 3 and field.kind != "mask" for field in changed.values()):
            ours = equivalent(self._steps[0], self._form, self._keeps_layout, is_video=True) or ours
            ours.is_pasted = True
        mixes = any(isinstance(part, Mixing) for part in with_parts([ours]))
        try:
            # No kernel rounds as bfloat16 does.
            if mixes or not any(is_bfloat16(field.dtype) for field in changed.values()):
                return ours.bind(fields, stream)
        except ValueError as error:
            # Torchvision can neither align sizes that differ, nor mix one sample at a time.
            if isinstance(error, DataError) or mixes:
                raise
        return _CallOp(self._steps, self._form, True, fields, stream)


def _choice(step: Any, form: Form) -> Transform | None:
    """Return our transform for RandomApply or RandomChoice, unless the form of the images may change within it."""
    choices = [list(flattened([choice])) for choice in step.transforms]
    markers = set(map(torchvision_name, itertools.chain(*choices))).intersection(FORM_MARKERS)
    if "ToPILImage" in markers or (markers and form in ("pil", "array")):
        return None
    if torchvision_name(step) == "RandomApply":
        return RandomApply(_adapted(list(itertools.chain(*choices)), form, True), step.p)
    if all(any(map(is_opaque, choice)) for choice in choices):
        return None
    return RandomChoice([_adapted(choice, form, True) for choice in choices], step.p)


def _fused(step: Any, form: Form, keeps_layout: bool) -> Transform | None:
    """Return the transform that runs a step as a kernel, if there is one."""
    if isinstance(step, Transform):
        return step
    is_choice = torchvision_name(step) in ("RandomApply", "RandomChoice")
    ours = _choice(step, form) if is_choice else equivalent(step, form, keeps_layout)
    return None if ours is None else _Known(step, form, keeps_layout, ours)


def _adapted(steps: Sequence[Any], form: Form, keeps_layout: bool) -> list[Transform]:
    """Return our transforms for flat steps, the first of which gets `form`."""
    markers = [name for name in map(torchvision_name, steps) if name in FORM_MARKERS]
    ends_in_stored_layout = keeps_layout or markers[-1:] == ["ToPILImage"]
    transforms: list[Transform] = []
    # The steps since the last known one, and the form in which the first of them gets its images.
    unknown_steps: list[Any] = []
    unknown_form = form
    for place, step in enumerate(steps):
        may_fuse = isinstance(step, Transform) or set(map(torchvision_name, unknown_steps)).isdisjoint(_LAST_FUSED)
        ours = _fused(step, form, keeps_layout) if may_fuse else None
        if ours is None:
            if not unknown_steps:
                unknown_form = form
            unknown_steps.append(step)
        else:
            if unknown_steps:
                unfused = _Unfused(unknown_steps, unknown_form, keeps_layout=True)
                if unfused.is_opaque:
                    return transforms + _Deferred(unfused, steps[place:], form, ends_in_stored_layout).in_place()
                transforms.append(unfused)
                unknown_steps = []
            transforms.append(ours)
        form = outline.form_after(step, form)
    if unknown_steps:
        transforms.append(_Unfused(unknown_steps, unknown_form, ends_in_stored_layout))
    elif not ends_in_stored_layout:
        transforms.append(TensorLayout())
    return transforms


def adapt(steps: list[object], keeps_layout: bool) -> list[Transform]:
    """Return our transforms for a run of torchvision's. Their images have tensors' layout, unless it is to be kept."""
    flat = list(flattened(steps))
    if form := outline.first_form(flat):
        return _adapted(flat, form, keeps_layout)
    return _Deferred(None, flat, outline.keyed_form(flat), keeps_layout).in_place()
