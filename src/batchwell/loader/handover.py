"""Turns a batch's arrays into those of the training framework, and puts them on its device."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from batchwell._native.arrays import Array
from batchwell.dataset.collate import is_bfloat16, map_nested
from batchwell.errors import DataError, unknown
from batchwell.order.steps import Steps

# torch can hold these, but can hardly compute with them.
_WIDER_FOR_TORCH: dict[np.dtype[Any], np.dtype[Any]] = {
    np.dtype(np.uint16): np.dtype(np.int32),
    np.dtype(np.uint32): np.dtype(np.int64),
}


def _map_numbers(batch: Any, convert: Callable[[Array], object]) -> Any:
    return map_nested(
        batch, lambda value: convert(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value
    )


def _framework(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"to={name!r} needs the package {name}. Install it, or Batchwell's {name!r} extra."
        ) from error


class Handover:
    """Gives NumPy arrays as they are. One is made for each iteration, on the thread that takes the batches.

    Only `prepare` runs on a worker. Devices are touched by the consuming thread alone, whose settings they follow.
    """

    # Whether memory may be reused as soon as nothing refers to it.
    pools = True
    # Whether `send` is worth calling on the next batch while the caller works on this one.
    sends_ahead = False

    def check_steps(self, steps: Steps, has_collate_fn: bool) -> None:
        """Raise now if the device would refuse a later batch of the epoch."""

    def prepare(self, batch: Any) -> Any:
        return batch

    def send(self, prepared: Any) -> None:
        """Start copying a batch to the device, unless that has begun."""

    def deliver(self, prepared: Any) -> Any:
        return prepared


class _ToTorch(Handover):
    def __init__(self, device: Any, pin_memory: bool) -> None:
        self._torch = torch = _framework("torch")
        self._device = device
        # A new thread starts on the first GPU, where pinning would make a context for every rank.
        self._pins_on = torch.cuda.current_device() if pin_memory and torch.cuda.is_available() else None

    def _tensor(self, array: Array) -> Any:
        dtype = _WIDER_FOR_TORCH.get(array.dtype, array.dtype)
        if is_bfloat16(array.dtype):
            bits = self._torch.from_numpy(array).bfloat16().view(self._torch.int16).numpy()
            return self._tensor(bits).view(self._torch.bfloat16)
        if self._pins_on is None:
            return self._torch.from_numpy(array.astype(dtype, copy=False))
        kind = self._torch.from_numpy(np.empty(0, dtype)).dtype
        with self._torch.cuda.device(self._pins_on):
            tensor = self._torch.empty(array.shape, dtype=kind, device="cpu", pin_memory=True)
        # Tensor.pin_memory would start a team of OpenMP threads for each worker.
        np.copyto(tensor.numpy(), array)
        return tensor

    def _map_tensors(self, batch: Any, method: str, convert: Callable[[Any], object]) -> Any:
        """Convert the tensors of a batch, and the objects that have a tensor's `method`, as a PackedSequence does.

        A dataclass or another object that holds tensors is copied, with its attributes converted.
        """

        def has_method(value: object) -> bool:
            return callable(getattr(type(value), method, None))

        def visit(value: Any) -> Any:
            if has_method(value):
                return convert(value)
            if dataclasses.is_dataclass(value):
                attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            else:
                attributes = getattr(value, "__dict__", {})
                leaves: list[object] = []
                map_nested(dict(attributes), leaves.append)
                if not any(map(has_method, leaves)):
                    return value
            converted = copy.copy(value)
            for name, attribute in attributes.items():
                object.__setattr__(converted, name, map_nested(attribute, visit, has_method))
            return converted

        return map_nested(batch, visit, has_method)

    def prepare(self, batch: Any) -> Any:
        if self._pins_on is not None:
            # Only a `collate_fn` gives tensors.
            with self._torch.cuda.device(self._pins_on):
                batch = self._map_tensors(
                    batch, "pin_memory", lambda value: value.pin_memory() if getattr(value, "is_cpu", True) else value
                )
        return _map_numbers(batch, self._tensor)

    def deliver(self, prepared: Any) -> Any:
        if self._device is None:
            return prepared
        return self._map_tensors(prepared, "to", lambda value: value.to(self._device))


@dataclasses.dataclass
class _Transfer:
    """A pinned batch, or the batch on the GPU with the event that ends its copy."""

    batch: Any
    copied: Any = None


class _ToCuda(_ToTorch):
    sends_ahead = True

    def __init__(self, device: Any) -> None:
        super().__init__(device, pin_memory=False)
        cuda = self._torch.cuda
        self._pins_on = cuda.current_device() if device.index is None else device.index
        self._device = self._torch.device("cuda", self._pins_on)
        # The allocator keeps memory for each stream, so a stream for each iteration would multiply it.
        self._stream = _copy_streams.get(self._pins_on) or _copy_streams.setdefault(
            self._pins_on, cuda.Stream(self._device)
        )

    def prepare(self, batch: Any) -> _Transfer:
        return _Transfer(super().prepare(batch))

    def send(self, prepared: _Transfer) -> None:
        def start_copy(value: Any) -> Any:
            return value.to(self._device, non_blocking=True) if self._torch.is_tensor(value) else value

        if prepared.copied is None:
            # Leaving a stream selects the former device again, which would make a context on the first GPU.
            with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
                prepared.batch = self._map_tensors(prepared.batch, "to", start_copy)
                prepared.copied = self._stream.record_event()

    def deliver(self, prepared: _Transfer) -> Any:
        self.send(prepared)
        current = self._torch.cuda.current_stream(self._device)
        current.wait_event(prepared.copied)

        def finish_copy(value: Any) -> Any:
            if not self._torch.is_tensor(value):
                # An object's tensors may be out of reach, so it moves itself, on the stream that will use them.
                return value.to(self._device)
            # Otherwise the allocator would reuse the memory for a later copy while this stream still reads it.
            value.record_stream(current)
            return value

        return self._map_tensors(prepared.batch, "to", finish_copy)


_copy_streams: dict[int, Any] = {}


class _ToJax(Handover):
    # JAX may still be copying from an array that it no longer refers to.
    pools = False

    def __init__(self, device: Any) -> None:
        self._jax = _framework("jax")
        try:
            self._device = self._jax.local_devices(backend=device)[0] if isinstance(device, str) else device
        except RuntimeError as error:
            raise ValueError(f"device={device!r} cannot be used: {error}") from error
        # A sharding over several processes makes one array of all their batches.
        self._spans_processes = not getattr(device, "is_fully_addressable", True)

    def check_steps(self, steps: Steps, has_collate_fn: bool) -> None:
        part = steps.part
        ranks = part.world_size if self._spans_processes else 1
        if self._spans_processes and not part.batch_size:
            raise ValueError("One JAX array over several processes needs batches of one size. Pass a batch_size.")
        if part.tail == "keep" and (steps.length - steps.start) % ranks:
            raise ValueError(
                f"The last step cannot give each of {ranks} processes equally many rows, which one "
                "JAX array over all of them needs. Pass drop_last=True or pad_last=True."
            )
        row_axes = next(iter(getattr(self._device, "spec", ())), None)
        # A `collate_fn` may pad or pack its rows.
        if row_axes is None or has_collate_fn:
            return
        axes = row_axes if isinstance(row_axes, tuple) else (row_axes,)
        devices = math.prod(self._device.mesh.shape[axis] for axis in axes)
        # With a batch size, only the last two steps can differ from it.
        checked = range(len(steps))[-3:] if part.batch_size else range(len(steps))
        for step in checked:
            rows = ranks * (part.batch_size if part.tail == "pad" else len(steps.positions(step)))
            if rows % devices:
                raise ValueError(
                    f"A batch of this epoch has {rows} rows, which JAX cannot share among {devices} devices. Pass a "
                    "batch_size that divides among them, with drop_last=True or pad_last=True."
                )

    def _array(self, array: Array) -> Any:
        if is_bfloat16(array.dtype):
            array = array.astype(self._jax.numpy.bfloat16)
        narrow = self._jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind in "iu" and narrow != array.dtype and (array.astype(narrow) != array).any():
            raise DataError(
                f"A batch holds {array.dtype} values from {array.min()} to {array.max()}, which JAX would wrap to "
                f"{narrow}. Call jax.config.update('jax_enable_x64', True), or leave the field out with output=."
            )
        if self._spans_processes:
            return self._jax.make_array_from_process_local_data(self._device, array)
        return self._jax.device_put(array, self._device)

    def deliver(self, prepared: Any) -> Any:
        return _map_numbers(prepared, self._array)


def _torch_device(device: object) -> Any:
    """Check a device without starting CUDA, since the program may not yet have chosen its GPU."""
    torch = _framework("torch")
    try:
        checked = torch.device(device)
        if checked.type != "cuda":
            torch.empty(0, device=checked)
        elif (checked.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"torch finds {torch.cuda.device_count()} CUDA devices.")
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from error
    return checked


def check_target(to: str, device: object) -> None:
    """Raise if batches cannot go to this framework and device."""
    if to not in ("numpy", "torch", "jax"):
        raise ValueError(unknown("value for to=:", to, ("numpy", "torch", "jax")))
    if to == "numpy" and device is not None:
        raise ValueError("device= needs to='torch' or to='jax'.")
    if to == "jax":
        _ToJax(device)
    elif to == "torch":
        _torch_device("cpu" if device is None else device)


def make_handover(to: str, device: object, pin_memory: bool) -> Handover:
    """Return the hand-over for one iteration."""
    if to != "torch":
        return _ToJax(device) if to == "jax" else Handover()
    target = None if device is None else _torch_device(device)
    return _ToCuda(target) if target and target.type == "cuda" else _ToTorch(target, pin_memory)
