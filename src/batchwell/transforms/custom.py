"""Users' own functions as transforms: of one field, or as a stage, of the whole dict."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchwell._native.arrays import Values
from batchwell.dataset.collate import collate, is_nested, map_nested, sample_at, to_numpy
from batchwell.dataset.field import Field, summary
from batchwell.dataset.transform import Batch, BatchContext, Fields, Op, Transform
from batchwell.dataset.values import decoded, owned
from batchwell.errors import unknown
from batchwell.io.context import Encoded
from batchwell.transforms.base import BindSite, FieldOp, FieldTransform
from batchwell.transforms.identity import function_key
from batchwell.transforms.image import channel_count, with_usual_axes

_INPUTS = ("numpy", "pil", "torch")


class Custom(FieldTransform):
    """What PerSample and PerBatch share."""

    _runs_users_code = True

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"{type(self).__name__} takes a function, not {fn!r}.")
        self.fn = fn
        try:
            self.random = "rng" in inspect.signature(getattr(fn, "forward", fn)).parameters
        except (TypeError, ValueError):
            self.random = False

    def _call(self, argument: Any, context: BatchContext, stream: str, index: int) -> Any:
        context.seed_globals(stream, index)
        return self.fn(argument, rng=context.generator(stream, index)) if self.random else self.fn(argument)

    def _bind_field(self, site: BindSite) -> FieldOp:
        return _CustomOp(self, site)

    def _as_stage(self) -> Transform:
        return _CustomStage(self)

    def _cache_key(self) -> str:
        return f"{type(self).__name__} {getattr(self, 'input', '')} {function_key(self.fn)}"

    def _as_dict(self, result: Any) -> Mapping[Any, Any]:
        if not isinstance(result, Mapping):
            raise TypeError(
                f"As a stage, the function of {type(self).__name__} takes and returns a dict, but it returned "
                f"{type(result).__name__}. For one field, write {{'name': [{type(self).__name__}(fn)]}}."
            )
        return result

    @abstractmethod
    def _on_field(self, values: Values, site: BindSite, context: BatchContext) -> Any: ...

    @abstractmethod
    def _on_dict(
        self, batch: dict[Any, Any], fields: Mapping[Any, Field], context: BatchContext, stream: str
    ) -> dict[Any, Any]: ...


class _CustomOp(FieldOp):
    output = None
    takes_encoded = True

    def __init__(self, transform: Custom, site: BindSite) -> None:
        self._transform, self._target = transform, site

    def __call__(self, values: Values, context: BatchContext) -> Any:
        return self._transform._on_field(values, self._target, context)


class _CustomStage(Transform):
    """This is a PerSample or a PerBatch of the whole dict."""

    _runs_users_code = True

    def __init__(self, transform: Custom) -> None:
        self.transform = transform

    def bind(self, fields: Fields, stream: str) -> Op:
        return _StageOp(self.transform, fields, stream)

    def _cache_key(self) -> str:
        return self.transform._cache_key()


class _StageOp(Op):
    _takes_encoded = True

    def __init__(self, transform: Custom, fields: Fields, stream: str) -> None:
        self._transform, self._fields, self._stream = transform, fields, stream

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        return self._transform._on_dict(batch, self._fields, context, self._stream)


def _pillow_axes(field: Field) -> str | None:
    """The field's axes, if Pillow can hold its samples."""
    image = with_usual_axes(field)
    if image is None or image.axes is None:
        return None
    channels = channel_count(image) or 0
    modes = ("uint8", "bool", "uint16", "int32", "float32") if channels == 1 else ("uint8",)
    return image.axes if channels <= 4 and field.dtype.name in modes else None


class PerSample(Custom):
    """Call `fn` on each sample, given as an array, a PIL image or a tensor. Results of one shape are stacked.

    A `fn` with an `rng` parameter gets a NumPy generator keyed by the sample's position. As a stage, `fn` takes and
    returns a dict, in which `input="pil"` applies to images and masks.
    """

    def __init__(self, fn: Callable[..., Any], input: str = "numpy") -> None:
        super().__init__(fn)
        if input not in _INPUTS:
            raise ValueError(unknown("input", input, _INPUTS))
        self.input = input

    def _bind_field(self, site: BindSite) -> FieldOp:
        if self.input == "pil" and not _pillow_axes(site.field):
            raise ValueError(
                f"Pillow cannot hold {summary(site.field)}. It takes uint8 images of up to 4 channels: put this "
                "before ToFloat, name the axes with axes=, or use input='numpy'."
            )
        return super()._bind_field(site)

    def _given(self, sample: Any, field: Field, pillow_axes: str | None, context: BatchContext) -> Any:
        if isinstance(sample, Encoded):
            # One at a time, so that full-size images are never batched.
            sample = decoded([sample], field, context)[0]
        if self.input == "torch" and isinstance(sample, np.ndarray | np.number | np.bool_):
            import torch

            return torch.from_numpy(np.asarray(sample))
        if pillow_axes is None:
            return sample
        from PIL import Image

        pixels = np.moveaxis(sample, 0, -1) if pillow_axes == "chw" else sample
        return Image.fromarray(pixels[..., 0] if pixels.ndim == 3 and pixels.shape[2] == 1 else pixels)

    @staticmethod
    def _taken(result: Any, pillow_axes: str | None) -> Any:
        """A PIL image goes back to the layout that it came from."""
        if pillow_axes in ("chw", "hwc") and hasattr(result, "getbands"):
            pixels = np.atleast_3d(np.asarray(result))
            return np.moveaxis(pixels, -1, 0) if pillow_axes == "chw" else pixels
        return result

    def _each(self, convert: Callable[[int], Any], context: BatchContext) -> Any:
        results = []
        for index in range(len(context.positions)):
            try:
                results.append(convert(index))
            except Exception as error:
                error.add_note(f"Raised in PerSample, at row {context.rows[index]} of the dataset.")
                raise
        return collate(results, context)

    def _on_field(self, values: Values, site: BindSite, context: BatchContext) -> Any:
        axes = _pillow_axes(site.field) if self.input == "pil" else None

        def convert(index: int) -> Any:
            result = self._call(self._given(values[index], site.field, axes, context), context, site.stream, index)
            return _as_sample(self._taken(result, axes))

        return self._each(convert, context)

    def _on_dict(
        self, batch: dict[Any, Any], fields: Mapping[Any, Field], context: BatchContext, stream: str
    ) -> dict[Any, Any]:
        axes = {
            name: _pillow_axes(field)
            for name, field in fields.items()
            if self.input == "pil" and (field.kind or (field.dtype == np.uint8 and len(field.shape) > 1))
        }

        def convert(index: int) -> Any:
            sample = {
                name: self._given(sample_at(batch[name], index), fields[name], axes.get(name), context)
                for name in batch
            }
            result = self._as_dict(self._call(sample, context, stream, index))
            return {
                name: value if is_nested(batch.get(name)) else _as_sample(self._taken(value, axes.get(name)))
                for name, value in result.items()
            }

        collated: dict[Any, Any] = self._each(convert, context)
        return collated


def _as_sample(result: Any) -> Any:
    """One value of a field. Collation would take a list for several fields."""
    if result is None:
        raise TypeError("The function of PerSample returned None. It must return the changed sample.")
    return np.asarray(result) if isinstance(result, list | tuple) else result


class PerBatch(Custom):
    """Call `fn` on each batch. A `fn` with an `rng` parameter gets a NumPy generator keyed by the batch's position."""

    @staticmethod
    def _kept(result: Any, given: Any) -> Any:
        """The function may hold on to what it returns, and the caller must own each batch."""
        if result is None:
            raise TypeError("The function of PerBatch returned None. It must return the changed batch.")
        if result is given and isinstance(result, np.ndarray):
            return result
        return map_nested(result, lambda value: owned(to_numpy(value)))

    def _on_field(self, values: Values, site: BindSite, context: BatchContext) -> Any:
        values = decoded(values, site.field, context)
        result = self._kept(self._call(values, context, site.stream, 0), values)
        if not hasattr(result, "__len__") or getattr(result, "ndim", 1) == 0 or len(result) != len(values):
            raise ValueError(f"PerBatch on {site.name!r} must return a sample for each of the {len(values)} it gets.")
        return result

    def _on_dict(
        self, batch: dict[Any, Any], fields: Mapping[Any, Field], context: BatchContext, stream: str
    ) -> dict[Any, Any]:
        given = {name: decoded(values, fields[name], context) for name, values in batch.items()}
        result = self._as_dict(self._call(dict(given), context, stream, 0))
        return {name: self._kept(values, given.get(name)) for name, values in result.items()}
