"""Runs users' own functions as transforms, and tells them apart so that a disk cache is rebuilt when one changes."""

from __future__ import annotations

import functools
import hashlib
import inspect
import io
import pickle
import sys
import types
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from batchwell._native.arrays import Values
from batchwell.dataset.collate import collate, is_nested, map_nested, sample_at, to_numpy
from batchwell.dataset.field import Field, decoded, owned, summary
from batchwell.dataset.transform import Batch, BatchContext, Fields, Op, Transform
from batchwell.errors import unknown
from batchwell.io.context import Encoded
from batchwell.transforms.base import BindSite, FieldOp, FieldTransform
from batchwell.transforms.image import channel_count, with_usual_axes

_INPUTS = ("numpy", "pil", "torch")


class _Custom(FieldTransform):
    """This is the base of PerSample and PerBatch, which apply to one field or, as a stage, to the whole dict."""

    _by_sample = False
    _runs_users_code = True

    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn = fn

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "fn" and not (callable(value) or self._is_fixed):
            raise TypeError(f"{type(self).__name__} takes a function, not {value!r}.")
        if name == "input" and isinstance(self, PerSample) and value not in _INPUTS:
            raise ValueError(unknown("input", value, _INPUTS))
        super().__setattr__(name, value)
        if name == "fn":
            try:
                self.random = "rng" in inspect.signature(getattr(value, "forward", value)).parameters
            except (TypeError, ValueError):
                self.random = False

    def _rechecked(self) -> Self:
        # A copy would part a user's subclass from the state that it keeps.
        return self

    def _is_argument(self, name: str) -> bool:
        # A user's subclass may keep what it likes beside these.
        return name in ("fn", "input")

    def _call(self, argument: object, context: BatchContext, stream: str, index: int) -> object:
        context._seed_globals(stream, index)
        return self.fn(argument, rng=context.generator(stream, index)) if self.random else self.fn(argument)

    def _bind_field(self, site: BindSite) -> FieldOp:
        return _CustomOp(self, site)

    def _as_stage(self) -> Transform:
        return _CustomStage(self)

    def _cache_key(self, has_key: bool) -> str:
        return f"{type(self).__name__} {getattr(self, 'input', '')} {_function_key(self.fn, has_key)}"

    def _as_dict(self, result: object) -> Mapping[Any, Any]:
        if not isinstance(result, Mapping):
            raise TypeError(
                f"As a stage, the function of {type(self).__name__} takes and returns a dict, but it returned "
                f"{type(result).__name__}. For one field, write {{'name': [{type(self).__name__}(fn)]}}."
            )
        return result

    @abstractmethod
    def _on_field(self, values: Values, site: BindSite, context: BatchContext) -> Values: ...

    @abstractmethod
    def _on_dict(self, batch: Batch, fields: Fields, context: BatchContext, stream: str) -> Batch: ...


class _CustomOp(FieldOp):
    """This operation calls a user's function on one field."""

    output = None
    takes_encoded = True

    def __init__(self, transform: _Custom, site: BindSite) -> None:
        self._transform, self._site = transform, site

    def __call__(self, values: Values, context: BatchContext) -> Values:
        return self._transform._on_field(values, self._site, context)


class _CustomStage(Transform):
    """This transform is a PerSample or a PerBatch of the whole dict."""

    _runs_users_code = True

    def __init__(self, transform: _Custom) -> None:
        self.transform = transform

    def bind(self, fields: Fields, stream: str) -> Op:
        return _StageOp(self.transform, fields, stream)

    def _cache_key(self, has_key: bool) -> str:
        return self.transform._cache_key(has_key)


class _StageOp(Op):
    """This operation calls a user's function on the whole dict."""

    _takes_encoded = True

    def __init__(self, transform: _Custom, fields: Fields, stream: str) -> None:
        self._transform, self._fields, self._stream = transform, fields, stream

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        return self._transform._on_dict(batch, self._fields, context, self._stream)


def _pillow_axes(field: Field) -> str | None:
    """Return the field's axes, if Pillow can hold its samples."""
    image = with_usual_axes(field)
    if image is None or image.axes is None:
        return None
    channels = channel_count(image) or 0
    modes = ("uint8", "bool", "uint16", "int32", "float32") if channels == 1 else ("uint8",)
    return image.axes if channels <= 4 and field.dtype.name in modes else None


class PerSample(_Custom):
    """Call `fn` on each sample, given as an array, a PIL image or a tensor. Results of one shape are stacked.

    A `fn` with an `rng` parameter gets a NumPy generator keyed by the sample's position. As a stage, `fn` takes and
    returns a dict, in which `input="pil"` applies to images and masks.
    """

    def __init__(self, fn: Callable[..., object], input: str = "numpy") -> None:
        super().__init__(fn)
        self.input = input

    def _bind_field(self, site: BindSite) -> FieldOp:
        if self.input == "pil" and not _pillow_axes(site.field):
            raise ValueError(
                f"Pillow cannot hold {summary(site.field)}. It takes uint8 images of up to 4 channels: put this "
                "before ToFloat, name the axes with axes=, or use input='numpy'."
            )
        return super()._bind_field(site)

    def _to_input(self, sample: Any, field: Field, pillow_axes: str | None, context: BatchContext) -> object:
        """Return a sample in the form that the function asks for."""
        if isinstance(sample, Encoded):
            # Each is decoded alone, so that full-size images are never batched.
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
    def _from_output(result: object, pillow_axes: str | None) -> object:
        """Return a PIL image to the layout that it came from, and leave any other result as it is."""
        if pillow_axes in ("chw", "hwc") and hasattr(result, "getbands"):
            pixels = np.atleast_3d(np.asarray(result))
            return np.moveaxis(pixels, -1, 0) if pillow_axes == "chw" else pixels
        return result

    def _each(self, convert: Callable[[int], object], context: BatchContext) -> Any:
        """Call `convert` with each sample's index, and collate the results."""
        results = []
        for index in range(len(context.positions)):
            try:
                results.append(convert(index))
            except Exception as error:
                error.add_note(f"Raised in PerSample, at row {context.rows[index]} of the dataset.")
                raise
        return collate(results, context)

    def _on_field(self, values: Values, site: BindSite, context: BatchContext) -> Values:
        axes = _pillow_axes(site.field) if self.input == "pil" else None

        def convert(index: int) -> object:
            result = self._call(self._to_input(values[index], site.field, axes, context), context, site.stream, index)
            return _as_sample(self._from_output(result, axes))

        collated: Values = self._each(convert, context)
        return collated

    def _on_dict(self, batch: Batch, fields: Fields, context: BatchContext, stream: str) -> Batch:
        axes = {
            name: _pillow_axes(field)
            for name, field in fields.items()
            if self.input == "pil" and (field.kind or (field.dtype == np.uint8 and len(field.shape) > 1))
        }

        def convert(index: int) -> object:
            sample = {
                name: self._to_input(sample_at(batch[name], index), fields[name], axes.get(name), context)
                for name in batch
            }
            result = self._as_dict(self._call(sample, context, stream, index))
            return {
                name: value if is_nested(batch.get(name)) else _as_sample(self._from_output(value, axes.get(name)))
                for name, value in result.items()
            }

        collated: Batch = self._each(convert, context)
        return collated


def _as_sample(result: object) -> object:
    """Return a result as one value of a field. Collation would take a list for several fields."""
    if result is None:
        raise TypeError("The function of PerSample returned None. It must return the changed sample.")
    return np.asarray(result) if isinstance(result, list | tuple) else result


class PerBatch(_Custom):
    """Call `fn` on each batch. A `fn` with an `rng` parameter gets a NumPy generator keyed by the batch's position."""

    @staticmethod
    def _owned_result(result: object, given: object) -> Any:
        """Return a result that the caller owns, since the function may hold on to what it returns."""
        if result is None:
            raise TypeError("The function of PerBatch returned None. It must return the changed batch.")
        if result is given and isinstance(result, np.ndarray):
            return result
        return map_nested(result, lambda value: owned(to_numpy(value)))

    def _on_field(self, values: Values, site: BindSite, context: BatchContext) -> Values:
        values = decoded(values, site.field, context)
        result: Values = self._owned_result(self._call(values, context, site.stream, 0), values)
        if not hasattr(result, "__len__") or getattr(result, "ndim", 1) == 0 or len(result) != len(values):
            raise ValueError(f"PerBatch on {site.name!r} must return a sample for each of the {len(values)} it gets.")
        return result

    def _on_dict(self, batch: Batch, fields: Fields, context: BatchContext, stream: str) -> Batch:
        given = {name: decoded(values, fields[name], context) for name, values in batch.items()}
        result = self._as_dict(self._call(dict(given), context, stream, 0))
        return {name: self._owned_result(values, given.get(name)) for name, values in result.items()}


# The members that Python adds to a class begin with these.
_MACHINERY = ("__", "_abc_")
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"batchwell"}


def _names(code: types.CodeType) -> list[str]:
    """Return the global names and attributes that `code` and the functions within it use."""
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _is_users(module: object) -> bool:
    """Tell whether this is a module of the user's own, rather than of Python or of an installed package."""
    if not isinstance(module, types.ModuleType) or module.__name__.partition(".")[0] in _LIBRARIES:
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(Path(getattr(module, "__file__", None) or "").parts)


def _members_of(values: list[object], names: list[str], seen: set[int]) -> list[object]:
    """Return what `names` may stand for in the user's modules among `values`, as in `config.SCALE`."""
    modules = [value for value in values if _is_users(value) and id(value) not in seen]
    members = [vars(module)[name] for module in modules for name in names if name in vars(module)]
    return members and members + _members_of(members, names, seen | set(map(id, modules)))


class _ByContent(pickle.Pickler):
    """This pickler describes functions and classes by what they do, not by name. Its pickles are never loaded."""

    def __init__(self, file: io.BytesIO, module: str | None) -> None:
        super().__init__(file, 4)
        self._module = module
        self._seen: set[int] = set()

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, types.ModuleType):
            return f"{value.__name__} {getattr(value, '__version__', '')}"
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, property | functools.cached_property):
            return (value.fget if isinstance(value, property) else value.func,)
        if isinstance(value, types.MemberDescriptorType):
            return value.__name__
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        # Torch's tensors pickle with their address.
        if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
            return (value.numpy(force=True),)
        if not isinstance(value, types.FunctionType | type):
            return None
        name = f"{value.__module__}.{value.__qualname__}"
        # Libraries' code is known by name; the user's own is followed.
        is_own = value.__module__ == self._module or _is_users(sys.modules.get(value.__module__))
        if id(value) in self._seen or not (is_own or "<" in name):
            return name
        self._seen.add(id(value))
        if isinstance(value, type):
            own = {
                key: item for key, item in vars(value).items() if key == "__call__" or not key.startswith(_MACHINERY)
            }
            return name, value.__bases__, own
        used = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        settings = _members_of([*used, *cells], _names(value.__code__), set())
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, settings


def _function_key(fn: object, has_key: bool) -> str:
    """Return a digest of a callable's code and of the values that it refers to, unless a key must stand in."""
    inner = fn.func if isinstance(fn, functools.partial) else fn
    file = io.BytesIO()
    try:
        _ByContent(file, getattr(inner, "__module__", None)).dump(fn)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        if has_key:
            return str(getattr(inner, "__qualname__", type(inner).__qualname__))
        raise ValueError(
            f"A disk cache cannot tell when {fn!r:.80} changes, as it refers to something that cannot be pickled "
            f"({error}). Pass key='v1', and change that whenever the results would; or cache in memory."
        ) from error
    return hashlib.sha256(file.getvalue()).hexdigest()
