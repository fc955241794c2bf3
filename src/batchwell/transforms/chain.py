"""One field's list of transforms, bound and fused."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.dataset.field import Field
from batchwell.dataset.values import decoded
from batchwell.transforms.base import Op, Run, Target, Transform
from batchwell.transforms.inference import infer_field

# Users' functions may give a new shape with every batch.
_MOST_BINDINGS = 64


class Chain:
    """Binds as far ahead as the fields are known: past a user's function, only its results tell."""

    def __init__(self, name: Any, transforms: Sequence[Transform], stream: str, partners: tuple[Any, ...]) -> None:
        self.name = name
        self.transforms = transforms
        # All the fields under the same key, this one too.
        self.partners = partners
        self._stream = stream
        self._bound: dict[tuple[int, Any], tuple[list[Op], int]] = {}

    def _bind(self, start: int, field: Field) -> tuple[list[Op], int]:
        """The operations from transform `start` on, and where they stop."""
        shared = len(self.partners) > 1
        if shared and field.kind is None and self.name != self.partners[0]:
            raise ValueError(
                f"{self.name!r} shares transforms under the key {self.partners}, so it must be known whether it is an "
                f"image or a mask. Open the data with kinds={{{self.name!r}: 'mask'}} or 'image'."
            )
        follows_image = shared and field.kind == "mask"
        ops: list[Op] = []
        for index, transform in enumerate(self.transforms[start:], start):
            if follows_image and transform._changes_values:
                continue
            try:
                op = transform._bind(Target(self.name, field, f"{self._stream}/{index}", follows_image))
            except ValueError as error:
                raise ValueError(f"{type(transform).__name__} on the field {self.name!r}: {error}") from None
            fused = ops[-1].fuse(op) if ops else None
            ops[len(ops) - bool(fused) :] = [fused or op]
            if op.output is None or op.adds:
                return ops, index + 1
            field = op.output
        return ops, len(self.transforms)

    def _segment(self, start: int, field: Field) -> tuple[list[Op], int]:
        # Hashing a long class list for every batch would be slow.
        key = (start, (field.dtype, field.shape, field.axes, field.kind, len(field.classes or ())))
        segment = self._bound.get(key)
        if segment is None:
            if len(self._bound) >= _MOST_BINDINGS:
                self._bound.clear()
            segment = self._bound[key] = self._bind(start, field)
        return segment

    def check(self, field: Field) -> tuple[Field | None, list[tuple[str, Field]]]:
        """Raise what can be known without data. Returns the resulting field, if known, and the fields added."""
        start, added = 0, list[tuple[str, Field]]()
        while start < len(self.transforms):
            ops, start = self._segment(start, field)
            for op in ops:
                added += op.adds
                if op.output is None:
                    return None, added
                field = op.output
        return field, added

    def __call__(self, values: Any, field: Field, run: Run) -> tuple[Any, Field]:
        start = 0
        while start < len(self.transforms):
            if isinstance(values, np.ndarray) and None in field.shape:
                field = dataclasses.replace(field, shape=values.shape[1:])
            ops, start = self._segment(start, field)
            for op in ops:
                if op.output and isinstance(values, list) and isinstance(values[0], list):
                    raise ValueError(
                        f"Each sample of {self.name!r} is a list of arrays, not one array. Join them in a PerSample."
                    )
                values = op(values if op.takes_encoded else decoded(values, field, run.context), run)
                field = op.output or infer_field(values, field)
        return values, field
