"""Unpickles only containers, numbers, and NumPy integers and arrays.

NumPy's own constructors never see the file's arguments: given an object type, they would take its bytes for pointers.
"""

from __future__ import annotations

import collections
import io
import pickle
import re
from typing import Any

import numpy as np

from batchwell.storage.types import Array


class _DType:
    def __init__(self, code: Any, *flags: Any) -> None:
        if not isinstance(code, str) or not re.fullmatch(r"[iufb][1248]", code):
            raise pickle.UnpicklingError(f"it holds NumPy values of the type {code!r:.20}, which is not allowed.")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


def _from_buffer(data: Any, kind: _DType, shape: Any = (-1,), order: Any = "C") -> Array:
    raw = data.encode("latin-1") if isinstance(data, str) else bytes(memoryview(data))
    return np.frombuffer(raw, np.dtype(kind.dtype.str)).reshape(shape, order=order)


def _scalar(kind: _DType, data: Any) -> Any:
    return _from_buffer(data, kind).item()


class _Array:
    def __init__(self, *arguments: Any) -> None:
        self._values = np.empty(0, np.int64)

    def __setstate__(self, state: Any) -> None:
        *_, shape, kind, fortran, data = state
        self._values = _from_buffer(data, kind, shape, "F" if fortran else "C")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self._values


def _latin1(text: str, encoding: str) -> bytes:
    """How protocol 2 writes bytes."""
    return text.encode("latin-1")


_NUMPY = {"dtype": _DType, "scalar": _scalar, "_frombuffer": _from_buffer, "_reconstruct": _Array, "ndarray": _Array}
_OTHERS: dict[tuple[str, str], Any] = {
    ("_codecs", "encode"): _latin1,
    ("collections", "OrderedDict"): collections.OrderedDict,
    **{(module, "set"): set for module in ("builtins", "__builtin__")},
    **{(module, "frozenset"): frozenset for module in ("builtins", "__builtin__")},
    ("builtins", "range"): range,
    ("__builtin__", "xrange"): range,
    ("__builtin__", "bytes"): lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if re.fullmatch(r"numpy(\._?core\.(multiarray|numeric))?", module) and name in _NUMPY:
            # A function of its own each time, since a pickle can set the attributes of whatever it is given.
            return lambda *arguments: _NUMPY[name](*arguments)  # type: ignore[operator]
        if (module, name) in _OTHERS:
            return lambda *arguments: _OTHERS[module, name](*arguments)
        raise pickle.UnpicklingError(
            f"it refers to {module}.{name}, which is not allowed. Only containers, numbers and NumPy arrays are "
            "loaded; save the folds as JSON or npz."
        )


def load_plain(data: bytes) -> Any:
    """NumPy scalars come back as Python numbers, and arrays as objects that `numpy.asarray` takes."""
    return _Unpickler(io.BytesIO(data), encoding="latin-1").load()
