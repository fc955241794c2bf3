"""The shape of what a loader yields: a dict, one field, or nested tuples of fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchwell.errors import unknown
from batchwell.transforms.collate import Parts


def output_names(output: Any) -> list[Any]:
    if isinstance(output, tuple | list) and output:
        return [name for part in output for name in output_names(part)]
    if not isinstance(output, str | int):
        raise TypeError(f"output must be a field's name or a tuple of names, not {output!r}.")
    return [output]


def arrange(batch: Mapping[Any, Any], output: Any) -> Any:
    if isinstance(output, tuple | list):
        return tuple(arrange(batch, part) for part in output)
    if output not in batch:
        raise ValueError(unknown("field in output:", output, batch))
    return batch[output]


def as_fields(collated: Any) -> dict[Any, Any]:
    """Name the parts of a batch: by key, or by position."""
    if isinstance(collated, dict):
        return collated
    return dict(enumerate(collated)) if isinstance(collated, Parts | tuple) else {0: collated}


def restore(batch: dict[Any, Any], collated: Any) -> Any:
    """Give the fields the form of `collated` again."""
    if isinstance(collated, dict):
        return batch
    if not isinstance(collated, Parts | tuple) and len(batch) == 1:
        return next(iter(batch.values()))
    named = hasattr(collated, "_fields") and len(collated) == len(batch)
    return type(collated)(*batch.values()) if named else list(batch.values())
