"""Reads files of `train_0`, `val_0`, ...: JSON, npz or pickle, told apart by content.

A pickle may hold only containers, numbers, and NumPy integers and arrays. NumPy's own constructors never see its
arguments: given an object type, they would take its bytes for pointers.
"""

from __future__ import annotations

import collections
import io
import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.errors import DataError, listing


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
    """Undo the way in which protocol 2 writes bytes."""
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


def _unpickle(data: bytes) -> Any:
    """NumPy scalars come back as Python numbers, and arrays as objects that `numpy.asarray` takes."""
    return _Unpickler(io.BytesIO(data), encoding="latin-1").load()


_KEY = re.compile(r"(?:train|val)_([0-9]{1,6})")


def _parse(data: bytes) -> Any:
    if data.startswith(b"PK"):
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            return dict(archive)
    is_json = data[:4096].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"[")
    return json.loads(data) if is_json else _unpickle(data)


def _rows(path: Path, key: str, content: Mapping[Any, Any]) -> Rows:
    if key not in content:
        raise DataError(f"{path}: {key} is missing. Folds are numbered from 0, each with a train_N and a val_N.")
    value = content[key]
    try:
        rows = np.asarray(sorted(value) if isinstance(value, set | frozenset) else value)
    except (TypeError, ValueError, MemoryError):
        rows = np.empty(())
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise DataError(f"{path}: {key} must be a flat list of row numbers, not {value!r:.60}.")
    return rows.astype(np.int64)


def read_folds(path: Path) -> list[tuple[Rows, Rows]]:
    """Return each fold's `(train, val)`, as rows of the source."""
    try:
        content = _parse(path.read_bytes())
    except Exception as error:
        raise DataError(f"{path}: cannot be read as a JSON, npz or pickle file of folds: {error}") from error
    keys = list(content) if isinstance(content, Mapping) else []
    numbers = [int(match[1]) for key in keys if (match := _KEY.fullmatch(str(key)))]
    if not numbers:
        raise DataError(f"{path}: expected the keys train_0, val_0, ... but found {listing(keys)}.")
    folds = [(_rows(path, f"train_{n}", content), _rows(path, f"val_{n}", content)) for n in range(max(numbers) + 1)]
    for number, (train, val) in enumerate(folds):
        both = np.intersect1d(train, val)
        if len(both):
            raise DataError(
                f"{path}: train_{number} and val_{number} overlap in {len(both):,} rows (first: "
                f"{listing(both.tolist(), 3)}), so validation would see training data. Remove them from one."
            )
    return folds
