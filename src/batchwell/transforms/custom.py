"""Runs users' own functions as transforms."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.codecs.encoded import Encoded
from batchwell.dataset.collate import OBJECTS, collate, infer_field, is_nested, map_nested, sample_at, to_numpy
from batchwell.dataset.field import PICTURE_KINDS, Field, decoded, owned, summary
from batchwell.errors import unknown
from batchwell.transforms import recognition
from batchwell.transforms.base import BindSite, FieldOp, FieldTransform
from batchwell.transforms.function_keys import function_key
from batchwell.transforms.pasted import outline
from batchwell.transforms.pasted.outline import TO_TENSOR, Form, first_form, flattened, is_v2, torchvision_name
from batchwell.transforms.samples import as_sample, each_sample, in_order, pillow_axes, to_pillow
from batchwell.transforms.transform import Batch, BatchContext, Fields, Op, Transform
from batchwell.transforms.trial import as_in_trial

_INPUTS = ("numpy", "pil", "torch")


class _Custom(FieldTransform):
    """The base of PerSample and PerBatch, which apply to one field or, as a stage, to the whole dict."""

    works_by_sample = False
    runs_users_code = takes_one_field = True

    def __init__(self, fn: Callable[..., object], *, thread_safe: bool = False) -> None:
        if not callable(fn):
            raise TypeError(f"{type(self).__name__} takes a function, not {fn!r}.")
        self.fn, self.thread_safe = fn, bool(thread_safe)
        try:
            self.random = "rng" in inspect.signature(getattr(fn, "forward", fn)).parameters
        except (TypeError, ValueError):
            self.random = False

    def is_argument(self, name: str) -> bool:
        # A user's subclass may keep what it likes beside these.
        return name in ("fn", "input", "thread_safe")

    def _call(self, argument: object, context: BatchContext, stream: str, index: int) -> object:
        return self.fn(argument, rng=context.generator(stream, index)) if self.random else self.fn(argument)

    def bind_field(self, site: BindSite) -> FieldOp:
        return _CustomOp(self, site)

    def as_stage(self) -> Transform:
        return _CustomStage(self)

    def describe_for_cache(self, has_key: bool) -> str:
        return f"{type(self).__name__} {getattr(self, 'input', '')} {function_key(self.fn, has_key)}"

    def _as_dict(self, result: object) -> Mapping[Any, Any]:
        if not isinstance(result, Mapping):
            raise TypeError(
                f"As a stage, the function of {type(self).__name__} takes and returns a dict, but it returned "
                f"{type(result).__name__}. For one field, write {{'name': [{type(self).__name__}(fn)]}}."
            )
        return result

    @abstractmethod
    def on_field(self, values: Values, site: BindSite, context: BatchContext) -> Values:
        """Call the function on the values of one field."""

    @abstractmethod
    def on_dict(self, batch: Batch, fields: Fields, context: BatchContext, stream: str) -> Batch:
        """Call the function as a stage, on all the fields."""


class _CustomOp(FieldOp):
    """An operation that calls a user's function on one field."""

    output = None
    takes_encoded = True

    def __init__(self, transform: _Custom, site: BindSite) -> None:
        self._transform, self._site = transform, site

    def __call__(self, values: Values, context: BatchContext) -> Values:
        return self._transform.on_field(values, self._site, context)


class _CustomStage(Transform):
    """A PerSample or a PerBatch of the whole dict."""

    runs_users_code = True

    def __init__(self, transform: _Custom) -> None:
        self.transform, self.stacks_results = transform, transform.stacks_results
        self.thread_safe, self.takes_joined = transform.thread_safe, transform.takes_joined

    def bind(self, fields: Fields, stream: str) -> Op:
        return _StageOp(self.transform, fields, stream)

    def describe_for_cache(self, has_key: bool) -> str:
        return self.transform.describe_for_cache(has_key)


class _StageOp(Op):
    """An operation that calls a user's function on the whole dict."""

    takes_encoded = True

    def __init__(self, transform: _Custom, fields: Fields, stream: str) -> None:
        self._transform, self._fields, self._stream = transform, fields, stream

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        return self._transform.on_dict(batch, self._fields, context, self._stream)


class PerSample(_Custom):
    """Call `fn` on each sample, given as an array, a PIL image or a tensor. Results of one shape are stacked.

    A `fn` with an `rng` parameter gets a NumPy generator keyed by the sample's position. As a stage, `fn` takes and
    returns a dict, in which `input="pil"` applies to images and masks. A transform of torchvision's gets what it
    expects, whatever `input` is. Unless it is `thread_safe`, `fn` is never called on two threads at once.
    """

    stacks_results = True

    def __init__(self, fn: Callable[..., object], input: str = "numpy", *, thread_safe: bool = False) -> None:
        super().__init__(fn, thread_safe=thread_safe)
        if input not in _INPUTS:
            raise ValueError(unknown("input", input, _INPUTS))
        self.input, self._is_torchvisions = input, recognition.is_transform(fn)
        self.moves_pixels = self.is_opaque = any(map(outline.GEOMETRY.search, outline.nested_names([fn])))

    def steps_in_order(self) -> Iterable[Transform]:
        if not self.moves_pixels:
            return [self]
        from batchwell.transforms.pasted.steps import adapt

        return [part for transform in adapt([self.fn], keeps_layout=True) for part in transform.steps_in_order()]

    def bind_field(self, site: BindSite) -> FieldOp:
        if self.input == "pil" and not pillow_axes(site.field):
            raise ValueError(
                f"Pillow cannot hold {summary(site.field)}. It takes uint8 images of up to 4 channels: put this "
                "before ToFloat, name the axes with axes=, or use input='numpy'."
            )
        return super().bind_field(site)

    def _to_input(self, sample: Any, field: Field, axes: str | None, context: BatchContext) -> object:
        """Return a sample in the form that the function asks for. It has `axes` if that is a PIL image."""
        if isinstance(sample, Encoded):
            # Each is decoded alone, so that full-size images are never batched.
            sample = decoded([sample], field, context)[0]
        if self.input == "torch" and isinstance(sample, np.ndarray | np.number | np.bool_):
            import torch

            return torch.from_numpy(np.asarray(sample))
        return sample if axes is None else to_pillow(sample, axes)

    @staticmethod
    def _from_output(result: object, axes: str | None) -> object:
        """Return a result as a sample. A PIL image goes back to the layout that it came from."""
        if axes in ("chw", "hwc") and hasattr(result, "getbands"):
            return in_order(np.atleast_3d(np.asarray(result)), "hwc", axes)
        return as_sample(result)

    def _of_torchvision(
        self, fields: Fields, stream: str, is_stage: bool
    ) -> Callable[[Batch, BatchContext], Batch] | None:
        """Return what calls the function with the inputs that it expects, if it is torchvision's."""
        steps = list(flattened([self.fn])) if self._is_torchvisions else []
        if not steps or (torchvision_name(steps[0]) in (None, "Lambda") and not outline.is_timms(steps[0])):
            return None
        from batchwell.transforms.pasted.calling import Caller

        name = next(iter(fields))
        converts = not set(TO_TENSOR).isdisjoint(map(torchvision_name, steps))
        if not is_stage and fields[name].kind == "mask" and (converts or not all(map(is_v2, steps))):
            # Such steps were written for a mask that is a plain image.
            fields = {name: dataclasses.replace(fields[name], kind="image")}
        form: Form | None
        if self.input != "numpy":
            form = "pil" if self.input == "pil" else "tensor"
        elif torchvision_name(steps[0]) in ("ToTensor", "ToImage", "ToPILImage"):
            form = "array"
        else:
            form = first_form(steps)

        def call(sample: dict[Any, Any]) -> Mapping[Any, Any]:
            return self._as_dict(self.fn(sample)) if is_stage else {name: self.fn(sample[name])}

        keeps_layout = not converts or torchvision_name(steps[-1]) == "ToPILImage"
        return Caller(call, "PerSample", fields, stream, form, keeps_layout=keeps_layout)

    def _each_sample(
        self, convert: Callable[[Any], Any], stream: str, context: BatchContext, samples: Values | None = None
    ) -> list[Any]:
        work = functools.partial(each_sample, convert, "PerSample", context, samples)
        return context.call_users_code(stream, work, self.thread_safe)

    def on_field(self, values: Values, site: BindSite, context: BatchContext) -> Values:
        if caller := self._of_torchvision({site.name: site.field}, site.stream, False):
            results: Values = caller({site.name: values}, context)[site.name]
            context.described[site.name] = dataclasses.replace(context.described[site.name], kind=site.field.kind)
            return results
        axes = pillow_axes(site.field) if self.input == "pil" else None

        def convert(index: int) -> object:
            return self._call(self._to_input(values[index], site.field, axes, context), context, site.stream, index)

        # Where the function needs nothing but the sample, no Python of ours runs between its calls.
        if self.input == "numpy" and not self.random and isinstance(values, np.ndarray):
            samples = self._each_sample(self.fn, site.stream, context, values)
        else:
            samples = self._each_sample(convert, site.stream, context)
        if set(map(type, samples)) != {np.ndarray}:
            samples = each_sample(functools.partial(self._from_output, axes=axes), "PerSample", context, samples)
        results = collate(samples, context)
        settled: Values = as_in_trial(site.name, results, infer_field(results, site.field), site.stream, context)
        return settled

    def on_dict(self, batch: Batch, fields: Fields, context: BatchContext, stream: str) -> Batch:
        if caller := self._of_torchvision(fields, stream, True):
            return caller(batch, context)
        axes = {
            name: pillow_axes(field)
            for name, field in fields.items()
            if self.input == "pil"
            and (field.kind in PICTURE_KINDS or (not field.kind and field.dtype == np.uint8 and len(field.shape) > 1))
        }

        unconverted = {name for name in batch if is_nested(batch[name]) or fields[name] == OBJECTS}

        def convert(index: int) -> dict[Any, Any]:
            sample = {
                name: self._to_input(sample_at(batch[name], index), fields[name], axes.get(name), context)
                for name in batch
            }
            # The function may pass the sample on to torchvision, which knows masks and boxes only by their classes.
            if self.input == "torch" and "torchvision.transforms.v2" in sys.modules:
                from batchwell.transforms.pasted.calling import with_kinds

                sample = with_kinds(sample, fields)
            result = self._as_dict(self._call(sample, context, stream, index))
            return {
                name: value if name in unconverted else self._from_output(value, axes.get(name))
                for name, value in result.items()
            }

        samples = self._each_sample(convert, stream, context)
        # Parsed JSON, such as a chat, is one value. Collation would take it apart.
        whole = {
            name: [sample[name] for sample in samples]
            for name in unconverted
            if not is_nested(batch[name])
            and all(isinstance(sample.get(name, 0), list | dict | None) for sample in samples)
        }
        results: Batch = collate([sample | dict.fromkeys(whole) for sample in samples] if whole else samples, context)
        results |= whole
        return {
            name: as_in_trial(name, values, infer_field(values, fields.get(name)), stream, context)
            for name, values in results.items()
        }


def _rows_of_numbers(samples: list[Any]) -> list[Array]:
    """Return an array for each of some lists of numbers, all of one type. Other samples give none."""
    if not all(type(sample) is list and (not sample or isinstance(sample[0], Number)) for sample in samples):
        return []
    rows = list(map(np.array, samples))
    # An empty list has no type of its own.
    dtype = np.result_type(*{row.dtype for row in rows if row.size} or [np.int64])
    return [row.astype(dtype, copy=False) for row in rows] if dtype.kind in "biufc" else []


class PerBatch(_Custom):
    """Call `fn` on each batch.

    Results that are lists of numbers become arrays, which are stacked if they have one length. A `fn` with an `rng`
    parameter gets a NumPy generator keyed by the batch's position. Unless it is `thread_safe`, `fn` is never called on
    two threads at once.
    """

    takes_joined = True

    @staticmethod
    def _owned_result(result: object, argument: object, context: BatchContext) -> Any:
        """Return a result that the caller owns, since the function may hold on to what it returns."""
        if result is None:
            raise TypeError("The function of PerBatch returned None. It must return the changed batch.")
        if result is argument and isinstance(result, np.ndarray):
            return result
        # A tokenizer gives its ids so.
        if isinstance(result, list) and (rows := _rows_of_numbers(result)):
            return collate(rows, context)
        return map_nested(result, lambda value: owned(to_numpy(value)))

    def on_field(self, values: Values, site: BindSite, context: BatchContext) -> Values:
        values = decoded(values, site.field, context)

        def convert() -> Any:
            return self._owned_result(self._call(values, context, site.stream, 0), values, context)

        result: Values = context.call_users_code(site.stream, convert, self.thread_safe)
        if not hasattr(result, "__len__") or getattr(result, "ndim", 1) == 0 or len(result) != len(values):
            raise ValueError(f"PerBatch on {site.name!r} must return a sample for each of the {len(values)} it gets.")
        return result

    def on_dict(self, batch: Batch, fields: Fields, context: BatchContext, stream: str) -> Batch:
        inputs = {name: decoded(values, fields[name], context) for name, values in batch.items()}

        def convert() -> Batch:
            result = self._as_dict(self._call(dict(inputs), context, stream, 0))
            return {name: self._owned_result(values, inputs.get(name), context) for name, values in result.items()}

        return context.call_users_code(stream, convert, self.thread_safe)
