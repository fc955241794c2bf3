"""Runs stages of transforms over a batch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from batchwell.dataset.field import Field
from batchwell.dataset.values import decoded
from batchwell.errors import DataError, unknown
from batchwell.storage.context import ReadContext
from batchwell.storage.encoded import Encoded
from batchwell.storage.types import Rows, Values
from batchwell.transforms.base import Run, Transform
from batchwell.transforms.chain import Chain
from batchwell.transforms.custom import Custom
from batchwell.transforms.identity import function_key
from batchwell.transforms.image import ImageTransform, image_axes
from batchwell.transforms.inference import infer_field
from batchwell.transforms.resize import Resize
from batchwell.transforms.shapes import PadToLongest
from batchwell.transforms.stages import DictStage, parse_stages


def _refuse_overwriting(name: str, existing: Collection[Any]) -> None:
    if name in existing:
        raise ValueError(f"A transform adds the field {name!r}, but there already is one. Rename it with fields=.")


def _sizes(name: Any, values: Values, field: Field) -> list[tuple[int, ...]]:
    axes = image_axes(field, name)
    height, width = axes.index("h"), axes.index("w")
    return [s.size() if isinstance(s, Encoded) else (s.shape[height], s.shape[width]) for s in values]


class Pipeline:
    """`fields` is None for data that is known only by its values. Raises now for all that can be known now."""

    def __init__(self, transforms: Any, fields: Mapping[str, Field] | None) -> None:
        self._given = transforms
        self._fields = None if fields is None else dict(fields)
        self._steps = parse_stages(transforms)
        # The fields of the result: None if only running tells which there are, or what one is.
        self.output_fields = None if fields is None else self._check(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self._given, self._fields)

    def _check(self, fields: Mapping[str, Field]) -> dict[str, Field | None] | None:
        known: dict[str, Field | None] = dict(fields)
        for step in self._steps:
            if isinstance(step, DictStage):
                return None
            if step.name not in known:
                raise ValueError(unknown("field in transforms:", step.name, known))
            field = known[step.name]
            known[step.name], added = (None, []) if field is None else step.check(field)
            for name, extra in added:
                _refuse_overwriting(name, known)
                known[name] = extra
            if any(isinstance(transform, PadToLongest) for transform in step.transforms):
                known.setdefault(f"{step.name}_shape", None)
        return known

    def _transforms(self) -> list[Transform]:
        return [t for step in self._steps for t in (step.transforms if isinstance(step, Chain) else [step.transform])]

    @property
    def runs_users_code(self) -> bool:
        return any(isinstance(transform, Custom) for transform in self._transforms())

    def inputs_for(self, outputs: Collection[str]) -> list[str]:
        """The fields that must be read to give `outputs`."""
        everything = self.output_fields is None
        padded = {step.name for step in self._steps if isinstance(step, Chain) and f"{step.name}_shape" in outputs}
        return [name for name in self._fields or () if everything or name in outputs or name in padded]

    def _check_aligned(self, chain: Chain, batch: dict[Any, Any], fields: Mapping[Any, Field], run: Run) -> None:
        """Shared draws pick the same pixels only in fields of the same size."""
        names = [name for name in chain.partners if name in batch]
        if len(names) < 2 or chain.name != names[0]:
            return
        first = next((t for t in chain.transforms if isinstance(t, ImageTransform) and not t._changes_values), None)
        if first is None or isinstance(first, Resize):
            return
        sizes = [_sizes(name, batch[name], fields[name]) for name in names]
        for name, other in zip(names[1:], sizes[1:], strict=True):
            if other != sizes[0]:
                at = next(index for index, size in enumerate(other) if size != sizes[0][index])
                raise DataError(
                    f"Row {run.rows[at]}: {names[0]!r} has the size {sizes[0][at]} and {name!r} {other[at]}, so "
                    f"{type(first).__name__} would not keep them aligned. Resize both to one (height, width) first."
                )

    def run(self, batch: dict[Any, Any], run: Run) -> tuple[dict[Any, Any], dict[Any, Field]]:
        """Decode and transform a batch, which may lack fields that are not in use. Also describes the result."""
        declared = self._fields
        fields = {name: declared[name] if declared else infer_field(values, None) for name, values in batch.items()}
        unread = set(declared or ()) - set(batch)
        for step in self._steps:
            if isinstance(step, DictStage):
                batch = step.transform._on_dict(batch, fields, run, step.stream)
                fields = {name: infer_field(values, fields.get(name)) for name, values in batch.items()}
            elif step.name in batch:
                if isinstance(batch[step.name], np.generic) or len(batch[step.name]) != len(run.positions):
                    raise ValueError(
                        f"Transforms need a sample of {step.name!r} for each of the {len(run.positions)} rows, but "
                        "an earlier PerBatch changed their number. Make that the last stage."
                    )
                self._check_aligned(step, batch, fields, run)
                batch[step.name], fields[step.name] = step(batch[step.name], fields[step.name], run)
                while run.added:
                    name, values = run.added.popitem()
                    _refuse_overwriting(name, batch)
                    batch[name], fields[name] = values, infer_field(values, None)
            elif str(step.name).removesuffix("_shape") not in unread and step.name not in unread:
                raise ValueError(unknown("field in transforms:", step.name, batch))
        for name, values in batch.items():
            if isinstance(values, list):
                batch[name] = decoded(values, fields[name], run.context)
        return batch, fields

    def apply(
        self, batch: dict[str, Values], rows: Rows, context: ReadContext
    ) -> tuple[dict[str, Values], dict[str, Field]]:
        return self.run(batch, Run(0, np.ascontiguousarray(rows), rows, context))

    def random_transforms(self) -> list[str]:
        return [type(t).__name__ for t in self._transforms() if t._random or (isinstance(t, Custom) and t._takes_rng)]

    def cache_key(self) -> str:
        def key(transform: Transform) -> str:
            if isinstance(transform, Custom):
                return f"{type(transform).__name__} {getattr(transform, 'input', '')} {function_key(transform.fn)}"
            return repr(transform)

        return repr(
            [
                (step.name, step.partners, list(map(key, step.transforms)))
                if isinstance(step, Chain)
                else key(step.transform)
                for step in self._steps
            ]
        )
