"""Turns a batch's arrays into those of the training framework, on the worker's thread."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.collate import map_nested
from batchwell.errors import DataError, unknown

# torch can hold these, but can hardly compute with them.
_WIDER_FOR_TORCH = {np.dtype(np.uint16): np.int32, np.dtype(np.uint32): np.int64}


def _map_leaves(batch: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    return map_nested(batch, lambda value: convert(value) if isinstance(value, kind) else value)


def _framework(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"to={name!r} needs the package {name}. Install it, or Batchwell's {name!r} extra."
        ) from error


class Handover:
    """This gives NumPy arrays. `prepare` runs on a worker, and `deliver` on the thread that takes the batch."""

    # Whether memory may be reused as soon as nothing refers to it.
    pools = True

    def prepare(self, batch: Any) -> Any:
        return batch

    def deliver(self, prepared: Any) -> Any:
        return prepared


class _ToTorch(Handover):
    def __init__(self, device: Any, pin_memory: bool) -> None:
        self._torch = torch = _framework("torch")
        try:
            self._device = None if device is None else torch.empty(0, device=device).device
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"device={device!r} cannot be used: {error}") from error
        on_cuda = self._device is not None and self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if on_cuda else None
        # A new thread starts on the first GPU, where pinning would make a context for every rank.
        self._pins_on = None
        if on_cuda or (pin_memory and torch.cuda.is_available()):
            self._pins_on = self._device if on_cuda else torch.cuda.current_device()

    def _tensor(self, array: Array) -> Any:
        if array.dtype.kind not in "biufc":
            return array
        wider = _WIDER_FOR_TORCH.get(array.dtype)
        tensor = self._torch.from_numpy(array if wider is None else array.astype(wider))
        if self._pins_on is not None:
            tensor = tensor.pin_memory()
        return tensor if self._device is None else tensor.to(self._device, non_blocking=self._stream is not None)

    def prepare(self, batch: Any) -> Any:
        if self._pins_on is None:
            return _map_leaves(batch, np.ndarray, self._tensor), None
        with self._torch.cuda.device(self._pins_on), self._torch.cuda.stream(self._stream):
            return _map_leaves(batch, np.ndarray, self._tensor), self._stream and self._stream.record_event()

    def deliver(self, prepared: Any) -> Any:
        batch, copied = prepared
        if copied is not None:
            current = self._torch.cuda.current_stream(self._device)
            current.wait_event(copied)
            # Otherwise the allocator would reuse the memory for the next copy while this stream still reads it.
            _map_leaves(batch, self._torch.Tensor, lambda tensor: tensor.record_stream(current))
        return batch


class _ToJax(Handover):
    # JAX may still be copying from an array that it no longer refers to.
    pools = False

    def __init__(self, device: Any) -> None:
        self._jax = _framework("jax")
        try:
            self._device = self._jax.local_devices(backend=device)[0] if isinstance(device, str) else device
        except RuntimeError as error:
            raise ValueError(f"device={device!r} cannot be used: {error}") from error

    def _array(self, array: Array) -> Any:
        if array.dtype.kind not in "biufc":
            return array
        narrow = self._jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind in "iu" and narrow != array.dtype and (array.astype(narrow) != array).any():
            raise DataError(
                f"A batch holds {array.dtype} values from {array.min()} to {array.max()}, which JAX would wrap to "
                f"{narrow}. Call jax.config.update('jax_enable_x64', True), or leave the field out with output=."
            )
        return self._jax.device_put(array, self._device)

    def prepare(self, batch: Any) -> Any:
        return _map_leaves(batch, np.ndarray, self._array)


def check_target(to: str, device: Any) -> None:
    if to not in ("numpy", "torch", "jax"):
        raise ValueError(unknown("value for to=:", to, ("numpy", "torch", "jax")))
    if to != "numpy":
        _framework(to)
    elif device is not None:
        raise ValueError("device= needs to='torch' or to='jax'.")


def make_handover(to: str, device: Any, pin_memory: bool) -> Handover:
    if to == "torch":
        return _ToTorch(device, pin_memory)
    return _ToJax(device) if to == "jax" else Handover()
