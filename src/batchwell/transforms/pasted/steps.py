"""Turns a run of torchvision's transforms into ours, each of which is a kernel where it can be."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from batchwell._native.arrays import Rows
from batchwell.dataset.field import KINDS, summary
from batchwell.errors import DataError, listing
from batchwell.transforms.base import EachField, changed_fields
from batchwell.transforms.choice import RandomApply, RandomChoice
from batchwell.transforms.function_keys import function_key
from batchwell.transforms.mixing import Mixing
from batchwell.transforms.pasted.calling import Caller, Form
from batchwell.transforms.pasted.known import TensorLayout, equivalent
from batchwell.transforms.pasted.outline import (
    FORM_MARKERS,
    flattened,
    gives_pil,
    is_v2,
    own_name,
    shown_name,
    starts_with_pil,
)
from batchwell.transforms.transform import ABSENT, Batch, BatchContext, Fields, Op, Transform, with_parts

# What these give has no form as a field, so torchvision runs the steps after them too.
_LAST_FUSED = ("FiveCrop", "TenCrop", "ConvertBoundingBoxFormat", "SetClampingMode")
_FROM_PIL = ("ToTensor", "PILToTensor")


def _chosen_fields(fields: Fields) -> tuple[Any, ...]:
    """Return the fields for a pipeline that was given with no key: the images, and what follows them."""
    marked = [name for kind in KINDS for name, field in fields.items() if field.kind == kind]
    doubtful = [name for name, one in fields.items() if one is ABSENT or (one.kind is None and len(one.shape) > 1)]
    has_image = any(field.kind == "image" for field in fields.values())
    if len(doubtful) + has_image != 1 or any(fields[name] is ABSENT for name in doubtful):
        raise ValueError(
            "Say which fields torchvision's transforms apply to, as in transforms={'image': ...} or "
            f"{{('image', 'mask'): ...}}. The fields are {listing(fields)}."
        )
    return *doubtful, *marked


def _applied(step: Any, sample: dict[Any, Any], subjects: Sequence[Any]) -> dict[Any, Any]:
    """Call a step in the way that its kind is called. `subjects` names the fields that geometry would move."""
    if len(subjects) == 1 and (len(sample) == 1 or not is_v2(step) or own_name(step) == "Lambda"):
        return {**sample, subjects[0]: step(sample[subjects[0]])}
    if is_v2(step):
        return dict(step(sample))
    results = step(*sample.values())
    if not isinstance(results, tuple | list) or len(results) != len(sample):
        raise TypeError(f"{shown_name(step)} gets the fields {listing(sample)}, and must return them in that order.")
    return dict(zip(sample, results, strict=True))


class _CallOp(Op):
    """This operation runs some steps for each sample."""

    _takes_encoded = True

    def __init__(self, steps: Sequence[Any], gets_pil: bool, keeps_layout: bool, fields: Fields, stream: str) -> None:
        fields = {name: field for name, field in fields.items() if field is not ABSENT}
        self._steps, self._names = steps, list(map(shown_name, steps))
        self._subjects = [name for place, (name, field) in enumerate(fields.items()) if field.kind or not place]
        lead = next(iter(fields.values()))
        if lead.dtype.kind not in "biufc":
            raise ValueError(f"{listing(self._names)} of torchvision cannot apply to {summary(lead)}.")
        for step in steps if len(self._subjects) > 1 else ():
            if own_name(step) and not is_v2(step):
                raise ValueError(
                    f"{shown_name(step)} of torchvision's first version takes one image, and cannot keep the fields "
                    f"{listing(self._subjects)} in step. Import it from torchvision.transforms.v2."
                )
        form: Form = "pil" if gets_pil else "tensor"
        if gets_pil and lead.dtype.kind == "f":
            form = "array" if own_name(steps[0]) in FORM_MARKERS else "tensor"
        self._caller = Caller(self._call, listing(self._names), fields, stream, form, keeps_layout)

    def _call(self, sample: dict[Any, Any]) -> Mapping[Any, Any]:
        for step in self._steps:
            sample = _applied(step, sample, self._subjects)
        return sample

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        context._unfused += self._names
        return self._caller(batch, context)


class _Pasted(Transform):
    """This transform stands for some steps of torchvision's."""

    def __init__(self, steps: Sequence[Any], gets_pil: bool) -> None:
        self._steps, self._gets_pil = steps, gets_pil

    def _key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        return super()._key(names or _chosen_fields(fields), fields)

    def _cache_key(self, has_key: bool) -> str:
        return f"{self._gets_pil} {[function_key(step, has_key) for step in self._steps]}"

    def _name(self) -> str:
        return ", ".join(map(shown_name, self._steps))

    def __repr__(self) -> str:
        return ", ".join(map(repr, self._steps))


class _Unfused(_Pasted):
    """This transform calls steps that have no kernel."""

    _runs_users_code = _stacks_results = True

    def __init__(self, steps: Sequence[Any], gets_pil: bool, keeps_layout: bool) -> None:
        super().__init__(steps, gets_pil)
        self._keeps_layout, self._unfused = keeps_layout, list(map(shown_name, steps))
        self.random = any(name and ("Random" in name or "Aug" in name) for name in map(own_name, steps))

    def bind(self, fields: Fields, stream: str) -> Op:
        changed_fields(fields)
        return _CallOp(self._steps, self._gets_pil, self._keeps_layout, fields, stream)


class _Known(_Pasted):
    """This transform runs ours in a step's place. Where ours cannot apply to the fields, it calls the step."""

    _by_sample = True

    def __init__(self, step: Any, gets_pil: bool, ours: Transform) -> None:
        super().__init__([step], gets_pil)
        self._ours, self.random, self._fieldwise = ours, ours.random, ours._fieldwise

    def _parts(self) -> Iterable[Transform]:
        return [self._ours]

    def _making(self, name: object) -> Iterable[Transform]:
        return self._ours._making(name)

    def _check_aligned(self, batch: Batch, fields: Fields, rows: Rows) -> bool:
        return self._ours._check_aligned(batch, fields, rows)

    def bind(self, fields: Fields, stream: str) -> Op:
        changed = changed_fields(fields)
        is_of_images = getattr(self._ours, "_changes_values", False) and own_name(self._steps[0]) not in _FROM_PIL
        if is_of_images and is_v2(self._steps[0]) and all(field.kind == "mask" for field in changed.values()):
            return EachField(fields, {name: [] for name, field in fields.items() if field is not ABSENT}, fields)
        try:
            return self._ours.bind(fields, stream)
        except ValueError as error:
            # Torchvision can neither align sizes that differ, nor mix one sample at a time.
            if isinstance(error, DataError) or any(isinstance(one, Mixing) for one in with_parts([self._ours])):
                raise
        return _CallOp(self._steps, self._gets_pil, True, fields, stream)


def _choice(step: Any, gets_pil: bool) -> Transform | None:
    """Return our transform for RandomApply or RandomChoice, unless the form of the images changes within it."""
    choices = [list(flattened([one])) for one in step.transforms]
    inner = itertools.chain(*choices)
    if any(own_name(one) in FORM_MARKERS and (gets_pil or own_name(one) == "ToPILImage") for one in inner):
        return None
    adapted = [_adapted(choice, gets_pil, True) for choice in choices]
    if own_name(step) == "RandomApply":
        return RandomApply(list(itertools.chain(*adapted)), step.p)
    return RandomChoice(adapted, step.p)


def _adapted(steps: Sequence[Any], gets_pil: bool, keeps_layout: bool) -> list[Transform]:
    found: list[Transform] = []
    # These are the steps since the last known one, and the form in which the first of them gets its images.
    waiting: list[Any] = []
    waiting_pil = gets_pil
    for step in steps:
        ours = step if isinstance(step, Transform) else None
        if ours is None and not any(own_name(one) in _LAST_FUSED for one in waiting):
            is_choice = own_name(step) in ("RandomApply", "RandomChoice")
            known = _choice(step, gets_pil) if is_choice else equivalent(step, gets_pil, keeps_layout)
            ours = known and _Known(step, gets_pil, known)
        if ours is None:
            waiting_pil = waiting_pil if waiting else gets_pil
            waiting.append(step)
        else:
            found += [_Unfused(waiting, waiting_pil, True), ours] if waiting else [ours]
            waiting = []
        gets_pil = gives_pil(step, gets_pil)
    ends_as_pil = gets_pil and "ToPILImage" in map(own_name, steps)
    if waiting:
        return [*found, _Unfused(waiting, waiting_pil, keeps_layout or ends_as_pil)]
    return found if keeps_layout or ends_as_pil else [*found, TensorLayout()]


def adapt(steps: list[object], keeps_layout: bool) -> list[Transform]:
    """Return our transforms for a run of torchvision's. Their images have tensors' layout, unless it is to be kept."""
    flat = list(flattened(steps))
    return _adapted(flat, starts_with_pil(flat), keeps_layout)
