"""Tells users' functions apart, so that a disk cache is rebuilt when one changes."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import types
from typing import Any

# Members that Python adds to a class.
_MACHINERY = ("__", "_abc_")


def _names(code: types.CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


class _ByContent(pickle.Pickler):
    """Pickles functions, and the methods of callable objects, by what they do rather than by name. Never loaded."""

    def __init__(self, file: io.BytesIO, module: str | None) -> None:
        super().__init__(file, 4)
        self._modules = {module, "__main__"}
        self._seen: set[int] = set()

    def persistent_id(self, value: Any) -> Any:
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
        # Libraries' code is known by name; the user's own module is followed.
        if id(value) in self._seen or (value.__module__ not in self._modules and "<" not in name):
            return name
        self._seen.add(id(value))
        if isinstance(value, type):
            own = {
                key: item for key, item in vars(value).items() if key == "__call__" or not key.startswith(_MACHINERY)
            }
            return name, value.__bases__, own
        used = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def function_key(fn: Any) -> str:
    """A digest of a callable's code and of the values that it refers to."""
    inner = fn.func if isinstance(fn, functools.partial) else fn
    file = io.BytesIO()
    try:
        _ByContent(file, getattr(inner, "__module__", None)).dump(fn)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(
            f"A disk cache cannot tell when {fn!r:.80} changes, as it refers to something that cannot be pickled "
            f"({error}). Cache in memory, or apply it in the Loader instead."
        ) from error
    return hashlib.sha256(file.getvalue()).hexdigest()
