"""Finds the leading transforms of a field whose results are the same in every epoch, and so can be cached."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from batchwell._native.arrays import Rows, Values
from batchwell.dataset.field import Field, marks_name, sample_bytes
from batchwell.io.context import ReadContext
from batchwell.transforms.base import EachField
from batchwell.transforms.chain import Chain
from batchwell.transforms.pipeline import Pipeline, is_built_in
from batchwell.transforms.transform import BatchContext, Transform, with_parts


@dataclass(frozen=True, repr=False)
class Prefix:
    """Some leading transforms of the field `name`, which turn `field` into `output`. There may be none."""

    name: str
    field: Field
    output: Field
    transforms: Sequence[Transform] = ()
    # Whether the operation that follows only reads its samples, so that it can be given the cache's own.
    is_left_unchanged: bool = False

    def __repr__(self) -> str:
        steps = [transform.describe_for_cache(True) for transform in self.transforms]
        return f"{steps} to {self.output!r}"

    def __reduce__(self) -> tuple[object, ...]:
        return Prefix, (self.name, self.field, self.output, self.transforms, self.is_left_unchanged)

    @property
    def length(self) -> int:
        """How many transforms it has."""
        return len(self.transforms)

    @functools.cached_property
    def _chain(self) -> Chain:
        return Chain.within((self.name,), self.transforms, "prefix")

    def apply(self, values: Values, rows: Rows, context: ReadContext) -> Values:
        """Transform the samples of some rows."""
        if not self.transforms:
            return values
        batch = {self.name: values}
        batch_context = BatchContext(0, rows, rows, context.pool, context.threads)
        self._chain.run(batch, {self.name: self.field}, batch_context)
        context.add_counts(batch_context)
        return batch[self.name]


def _repeats(transform: Transform) -> bool:
    """Tell whether a transform is ours, and gives a sample the same result whenever it meets it."""
    return transform.is_fieldwise and all(
        part.works_by_sample and not part.random and is_built_in(part) for part in with_parts([transform])
    )


def _outputs(transforms: Sequence[Transform], name: str, field: Field) -> list[Field]:
    """Return the field before the transforms, and after each of those that repeat from the first on."""
    fields = [field]
    # An example may be too small for a crop, which its own batch will say.
    with contextlib.suppress(ValueError):
        for transform in transforms:
            op = transform.bind({name: fields[-1]}, "prefix") if _repeats(transform) else None
            if not (isinstance(op, EachField) and op.outputs and list(op.outputs) == [name]):
                break
            fields.append(op.outputs[name])
    return fields


def smallest_prefix(pipeline: Pipeline, inputs: Collection[str], name: str, example: Field) -> tuple[Prefix, Field]:
    """Return the shortest prefix after which a field is smallest, and what it makes of an `example` of the field.

    It has every costly transform that it can. A field that others follow has none, since they need its original size.
    """
    field = (pipeline.input_fields or {})[name]
    chain = pipeline.exclusive_chain(inputs, name)
    if chain is None or marks_name(name) in inputs:
        return Prefix(name, field, field), example
    steps = list(zip(_outputs(chain.transforms, name, field), _outputs(chain.transforms, name, example), strict=False))
    least = max((count for count in range(1, len(steps)) if chain.transforms[count - 1].is_costly), default=0)
    length = min(range(least, len(steps)), key=lambda count: sample_bytes(steps[count][1]) or math.inf)
    prefix = Prefix(name, field, steps[length][0], chain.transforms[:length])
    rest = Chain.within((name,), chain.transforms[length:], "rest")
    return replace(prefix, is_left_unchanged=rest.leaves_input({name: prefix.output})), steps[length][1]
