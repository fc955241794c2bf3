"""Joins and describes what users' code returns, as torch's default collation does, but in NumPy."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import sys
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from batchwell._native.arrays import Array, DType
from batchwell.dataset.field import POINT_KINDS, TEXT, Field, owned, shared_shape, stack
from batchwell.io.context import ReadContext

# NumPy has no bfloat16. float32 holds each of its values, and the mark lets a tensor have the type back.
_BFLOAT16 = np.dtype(np.float32, metadata={"stands_for": "bfloat16"})
# Up to this size, the Python for each sample costs more than copying it.
_SMALL_SAMPLE_BYTES = 1 << 14
_NUMBERS, _DTYPE = (int, float, np.number, np.bool_), operator.attrgetter("dtype")


def is_bfloat16(dtype: DType) -> bool:
    """Tell whether this is the float32 that stands for bfloat16."""
    return dtype.metadata == _BFLOAT16.metadata


class Parts(list[Any]):
    """The collated items of samples that are sequences, as opposed to a list of samples."""


def is_nested(values: object) -> bool:
    """Tell whether a collated value holds several batches rather than samples."""
    return isinstance(values, dict | tuple | Parts)


def plain(values: Any) -> Any:
    """Put ordinary lists in place of `Parts`."""
    if isinstance(values, dict):
        return {key: plain(part) for key, part in values.items()}
    if isinstance(values, tuple):
        return type(values)(*map(plain, values)) if hasattr(values, "_fields") else tuple(map(plain, values))
    return list(map(plain, values)) if isinstance(values, Parts) else values


def sample_at(values: Any, index: int) -> Any:
    """Undo `collate` for one sample."""
    if isinstance(values, dict):
        return {key: sample_at(part, index) for key, part in values.items()}
    return [sample_at(part, index) for part in values] if is_nested(values) else values[index]


def map_nested(batch: Any, convert: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Convert all that is not a dict, a list or a tuple, in any nesting of them. `is_leaf` keeps a sequence whole."""
    if isinstance(batch, dict | UserDict):
        # A `collate_fn` may give a class of its own, as those of transformers do.
        mapped = copy.copy(batch)
        for name, values in batch.items():
            mapped[name] = map_nested(values, convert, is_leaf)
        return mapped
    if not isinstance(batch, list | tuple) or (is_leaf and is_leaf(batch)):
        return convert(batch)
    items = [map_nested(values, convert, is_leaf) for values in batch]
    return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)


def to_numpy(value: Any) -> Any:
    """Return an array for a tensor or a PIL image, and anything else as it is."""
    if isinstance(value, np.ndarray):
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.as_subclass(torch.Tensor)
        if tensor.dtype == torch.bfloat16:
            return tensor.float().numpy(force=True).view(_BFLOAT16)
        return tensor.numpy(force=True)
    return np.asarray(value) if hasattr(value, "__array_interface__") or hasattr(value, "__array__") else value


def _in_one_mode(images: Sequence[Any], others_have_colour: Callable[[], bool]) -> Sequence[Any]:
    """Convert PIL images to RGB if their modes differ. Those of one band may be masks, unless others have colour."""
    modes = {image.mode for image in images}
    has_one_band = all(len(image.getbands()) == 1 for image in images)
    # Pillow would clip deeper values to 255.
    if any(mode[0] in "IF" for mode in modes) or not (others_have_colour() if has_one_band else len(modes) > 1):
        return images
    return [image.convert("RGB") for image in images]


def _has_colour_at(place: tuple[Any, ...], samples: Sequence[Any]) -> bool:
    """Tell whether any sample has an RGB image under these keys."""
    for sample in samples:
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            if functools.reduce(operator.getitem, place, sample).mode == "RGB":
                return True
    return False


def _small_batch(samples: Sequence[Any]) -> Array | None:
    """Stack small arrays or tensors that are all alike in one call, or return None."""
    first, torch = samples[0], sys.modules.get("torch")
    if not (type(first) is np.ndarray or (torch and type(first) is torch.Tensor and first.layout is torch.strided)):
        return None
    if first.nbytes > _SMALL_SAMPLE_BYTES or len(set(map(type, samples))) > 1 or len(set(map(_DTYPE, samples))) > 1:
        return None
    # Either call refuses shapes that differ.
    with contextlib.suppress(RuntimeError, ValueError):
        if type(first) is not np.ndarray:
            return cast(Array, to_numpy(sys.modules["torch"].stack(tuple(samples))))
        if first.dtype.kind in "biufc" and first.dtype.isnative and not first.dtype.metadata:
            return np.array(samples, first.dtype, order="C")
    return None


def collate(
    samples: Sequence[Any],
    context: ReadContext,
    examples: Callable[[], Sequence[Any]] = tuple,
    place: tuple[Any, ...] = (),
) -> Any:
    """Mappings give a dict, named tuples the same kind, and other sequences a list, each collated item by item.

    Numbers and arrays of one shape give an array. Text, arrays whose shapes vary and other objects give a list.
    `examples` gives other samples of the same data, within which these lie under the keys `place`.
    """
    if (stacked := _small_batch(samples)) is not None:
        return stacked
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, Mapping):
        for sample in samples:
            if not isinstance(sample, Mapping) or sample.keys() != first.keys():
                raise ValueError(
                    f"Samples must have the same keys, but one has {list(first)} and another is {sample!r:.80}."
                )
        return {key: collate([sample[key] for sample in samples], context, examples, (*place, key)) for key in first}
    if isinstance(first, list | tuple):
        if len(set(map(len, samples))) > 1:
            raise ValueError(
                "Samples hold sequences of different lengths. Return arrays for values whose length varies."
            )
        items = [
            collate(item, context, examples, (*place, number)) for number, item in enumerate(zip(*samples, strict=True))
        ]
        return type(first)(*items) if hasattr(first, "_fields") else Parts(items)
    if all(issubclass(kind, _NUMBERS) for kind in set(map(type, samples))):
        return np.array(samples)
    if all(hasattr(sample, "getbands") for sample in samples):
        samples = _in_one_mode(samples, lambda: _has_colour_at(place, examples()))
    arrays = [to_numpy(sample) for sample in samples]
    if not all(isinstance(array, np.ndarray) for array in arrays):
        return list(samples)
    if arrays[0].dtype.kind in "USO":
        return [array.tolist() for array in arrays]
    typed = [array for array in arrays if array.size] or arrays
    dtype = np.result_type(*{array.dtype for array in typed}).newbyteorder("=")
    if dtype == np.float32:
        dtype = _BFLOAT16 if all(is_bfloat16(array.dtype) for array in arrays) else np.dtype(np.float32)
    arrays = [array.astype(dtype, copy=False).view(dtype) for array in arrays]
    return stack(arrays, context) if len({array.shape for array in arrays}) == 1 else [owned(array) for array in arrays]


OBJECTS = Field(np.dtype(object), ())


def _kept_axes(before: Field, shape: tuple[int | None, ...]) -> str | None:
    """Return the old axes, unless the new shape suggests that the channels moved."""
    if before.axes is None or len(shape) != len(before.shape):
        return None
    if "c" not in before.axes:
        return before.axes
    channel = before.axes.index("c")
    others_same = all(
        size == old for axis, (size, old) in enumerate(zip(shape, before.shape, strict=True)) if axis != channel
    )
    return before.axes if shape[channel] == before.shape[channel] or (others_same and None not in shape) else None


def infer_field(values: object, before: Field | None) -> Field:
    """Describe a batch's values. The kind carries over from `before`, and so do axes and classes that still fit."""
    if isinstance(values, np.ndarray) and values.ndim:
        dtype, shape = values.dtype, values.shape[1:]
    elif not isinstance(values, list) or not values or is_nested(values):
        return OBJECTS
    elif all(isinstance(sample, np.ndarray) for sample in values):
        if len({(sample.dtype, sample.ndim) for sample in values}) > 1:
            return OBJECTS
        shape = shared_shape(sample.shape for sample in values)
        if shape and before and before.kind in POINT_KINDS:
            shape = (None, *shape[1:])
        dtype = values[0].dtype
    else:
        return Field(TEXT, ()) if all(isinstance(sample, str) for sample in values) else OBJECTS
    if before is None:
        return Field(dtype, shape)
    same = dtype == before.dtype and shape == before.shape
    return Field(dtype, shape, _kept_axes(before, shape), before.kind, before.classes if same else None)
