"""Tells users' functions apart by what they do, so that a disk cache is rebuilt when one changes."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import sys
import types
from pathlib import Path
from typing import Any

# The members that Python adds to a class begin with these.
_MACHINERY = ("__", "_abc_")
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"batchwell"}


def _names(code: types.CodeType) -> list[str]:
    """Return the global names and attributes that `code` and the functions within it use."""
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _is_users(module: object) -> bool:
    """Tell whether this is a module of the user's, rather than of Python or of an installed package."""
    if not isinstance(module, types.ModuleType) or module.__name__.partition(".")[0] in _LIBRARIES:
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(Path(getattr(module, "__file__", None) or "").parts)


def _members_of(values: list[object], names: list[str], seen: set[int]) -> list[object]:
    """Return what `names` may stand for in the user's modules among `values`, as in `config.SCALE`."""
    modules = [value for value in values if _is_users(value) and id(value) not in seen]
    members = [vars(module)[name] for module in modules for name in names if name in vars(module)]
    if not members:
        return []
    return members + _members_of(members, names, seen | set(map(id, modules)))


class _ByContent(pickle.Pickler):
    """A pickler that describes functions and classes by what they do, not by name. Its pickles are never loaded."""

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
        is_users = value.__module__ == self._module or _is_users(sys.modules.get(value.__module__))
        if id(value) in self._seen or not (is_users or "<" in name):
            return name
        self._seen.add(id(value))
        if isinstance(value, type):
            members = {
                key: item for key, item in vars(value).items() if key == "__call__" or not key.startswith(_MACHINERY)
            }
            return name, value.__bases__, members
        used = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        settings = _members_of([*used, *cells], _names(value.__code__), set())
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, settings


def function_key(fn: object, has_key: bool) -> str:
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
