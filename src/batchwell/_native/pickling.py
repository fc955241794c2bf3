"""Helps an object to pickle without what it caches or holds open."""

from __future__ import annotations


def attributes_except(instance: object, *names: str) -> dict[str, object]:
    """Return the state of `instance` for `__getstate__`, without some attributes."""
    return {name: value for name, value in vars(instance).items() if name not in names}
