"""Runs stages of transforms over a batch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from batchwell.dataset.field import Field
from batchwell.dataset.values import decoded
from batchwell.errors import unknown
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Rows, Values
from batchwell.transforms.alignment import check_batch, check_fields
from batchwell.transforms.base import Run, Transform
from batchwell.transforms.chain import Chain
from batchwell.transforms.collate import is_nested
from batchwell.transforms.custom import Custom
from batchwell.transforms.identity import function_key
from batchwell.transforms.inference import infer_field
from batchwell.transforms.shapes import PadToLongest
from batchwell.transforms.stages import DictStage, parse_stages


def _refuse_overwriting(name: str, existing: Collection[Any]) -> None:
    if name in existing:
        raise ValueError(f"A transform adds the field {name!r}, but there already is one. Rename it with fields=.")


class Pipeline:
    """`fields` is None for data that is known only by its values. Raises now for all that can be known now."""

    def __init__(self, transforms: Any, fields: Mapping[str, Field] | None) -> None:
        self._given = transforms
        self.input_fields = None if fields is None else dict(fields)
        self._steps = parse_stages(transforms)
        # The fields of the result: None if only running tells which there are, or what one is.
        self.output_fields = None if fields is None else self._check(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self._given, self.input_fields)

    def _check(self, fields: Mapping[str, Field]) -> dict[str, Field | None] | None:
        known: dict[str, Field | None] = dict(fields)
        for step in self._steps:
            if isinstance(step, DictStage):
                return None
            if step.name not in known:
                raise ValueError(unknown("field in transforms:", step.name, known))
            field = known[step.name]
            check_fields(step, known)
            known[step.name], added = (None, []) if field is None else step.check(field)
            for name, extra in added:
                _refuse_overwriting(name, known)
                known[name] = extra
            if any(isinstance(transform, PadToLongest) for transform in step.transforms):
                known.setdefault(f"{step.name}_shape", None)
        return known

    def _transforms(self) -> list[Transform]:
        return [t for step in self._steps for t in (step.transforms if isinstance(step, Chain) else [step.transform])]

    def transforms_of(self, name: Any) -> list[Transform]:
        """Those that apply to one field, in order."""
        return [t for step in self._steps if isinstance(step, Chain) and step.name == name for t in step.transforms]

    @property
    def runs_users_code(self) -> bool:
        return any(isinstance(transform, Custom) for transform in self._transforms())

    def inputs_for(self, outputs: Collection[str]) -> list[str]:
        """The fields that must be read to give `outputs`."""
        everything = self.output_fields is None
        padded = {step.name for step in self._steps if isinstance(step, Chain) and f"{step.name}_shape" in outputs}
        return [name for name in self.input_fields or () if everything or name in outputs or name in padded]

    def run(self, batch: dict[Any, Any], run: Run) -> tuple[dict[Any, Any], dict[Any, Field]]:
        """Decode and transform a batch, which may lack fields that are not in use. Also describes the result."""
        declared = self.input_fields
        fields = {name: declared[name] if declared else infer_field(values, None) for name, values in batch.items()}
        unread = set(declared or ()) - set(batch)
        for step in self._steps:
            if isinstance(step, DictStage):
                batch = step.transform._on_dict(batch, fields, run, step.stream)
                fields = {name: infer_field(values, fields.get(name)) for name, values in batch.items()}
            elif step.name in batch:
                if is_nested(batch[step.name]):
                    raise ValueError(f"To transform {step.name!r}, each sample must be one array, not a list or dict.")
                if isinstance(batch[step.name], np.generic) or len(batch[step.name]) != len(run.positions):
                    raise ValueError(
                        f"Transforms need a sample of {step.name!r} for each of the {len(run.positions)} rows, but "
                        "an earlier PerBatch changed their number. Make that the last stage."
                    )
                check_batch(step, batch, fields, run.rows)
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
