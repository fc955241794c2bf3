"""Finds C functions for kernels to call. Each may be missing, and every caller has a path without it."""

from __future__ import annotations

import ctypes
import importlib
import os
from typing import Any

# Set to take the paths of a platform that lacks these functions: "1" for all, or names joined by commas.
DISABLE_VARIABLE = "BATCHWELL_NO_NATIVE"


def disabled(name: str) -> bool:
    """Tell whether the environment turns off the C function of this name."""
    setting = os.environ.get(DISABLE_VARIABLE, "")
    return setting == "1" or name in setting.split(",")


def address_of(name: str, module: str | None = None) -> int | None:
    """Look `name` up in the C library, or in the libraries that the extension `module` links to."""
    if disabled(name):
        return None
    try:
        library = ctypes.CDLL(importlib.import_module(module).__file__ if module else None)
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    except (AttributeError, ImportError, OSError, TypeError):
        return None


def link(name: str, signature: str, address: int | None) -> Any:
    """Declare the function at `address` for cached kernels, which find it by `name`. Pointers are passed as `intp`.

    The result's `found` says whether a kernel may call it. A function with no address still links, so that a cached
    kernel loads the same either way.
    """
    from llvmlite import binding
    from numba import types
    from numba.core import sigutils

    symbol = f"batchwell_{name}"
    binding.add_symbol(symbol, address or ctypes.cast(ctypes.pythonapi.Py_FatalError, ctypes.c_void_p).value)
    arguments, result = sigutils.normalize_signature(signature)
    function = types.ExternalFunction(symbol, result(*arguments))
    function.found = address is not None
    return function


def external(name: str, signature: str, module: str | None = None) -> Any:
    """Look up a C function and `link` it, such as `external("pread", "intp(int32, intp, intp, int64)")`."""
    return link(name, signature, address_of(name, module))
