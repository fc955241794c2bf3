"""Recognises torchvision's transforms without importing it."""

from __future__ import annotations

from typing import Any


def is_own_class(kind: type) -> bool:
    """Tell whether torchvision itself defines this class of transform."""
    return kind.__module__.startswith("torchvision.transforms")


def is_sequential(step: object) -> bool:
    return (type(step).__module__, type(step).__name__) == ("torch.nn.modules.container", "Sequential")


def is_transform(step: Any) -> bool:
    """Tell whether this is a transform of torchvision's or of a subclass, or an `nn.Sequential` that holds one."""
    return any(map(is_transform, step) if is_sequential(step) else map(is_own_class, type(step).__mro__))
