"""Looks at who is calling a loader, where a framework or a program gives it no way to ask."""

from __future__ import annotations

import inspect
from typing import Any


def calling_object(package: str, method: str) -> Any:
    """Return `self` of the nearest caller in `package` whose qualified name starts with `method`, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname.startswith(method) and package in frame.f_globals.get("__name__", ""):
            return frame.f_locals.get("self")
    return None


def calling_line() -> int:
    """Return the number of the line outside this package that has led to this call."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("batchwell."):
        frame = frame.f_back
    return frame.f_lineno if frame else 0
