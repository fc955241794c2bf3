"""Defines `Concatenate`, which joins samples that vary in length end to end, as graph networks take them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from batchwell._native.arrays import Array, Values, part_at
from batchwell.dataset.field import Field, summary
from batchwell.dataset.ragged import Ragged
from batchwell.errors import RowError
from batchwell.transforms.transform import Batch, BatchContext, Fields, Op, Transform

_NUMBER = Field(np.dtype(np.int64), ())


def _lies_along_last_axis(name: str, field: Field) -> bool:
    """Tell whether a field of indices has its items along the last of two axes, as PyG's 2 x E edges do."""
    if len(field.shape) != 2:
        return False
    if field.axes and "t" in field.axes:
        return field.axes[1] == "t"
    if field.shape == (2, 2):
        raise ValueError(
            f"{name!r} is 2 x 2, which may have an edge in each row or in each column. Open it with "
            f"axes={{{name!r}: 'tc'}} for rows, or 'ct' for columns."
        )
    return field.shape[0] == 2 or (field.shape[0] is not None and field.shape[1] is None)


def _joined(name: str, values: Values | Ragged, context: BatchContext) -> Ragged:
    """Return a field's samples in one buffer. Those of rows that only fill a last batch are empty."""
    if isinstance(values, list):
        for row, sample in zip(context.rows.tolist(), values, strict=True):
            if sample.shape[1:] != values[0].shape[1:]:
                raise RowError(
                    row,
                    f"{name!r} has the shape {sample.shape}, but {values[0].shape} in row "
                    f"{context.rows[0]}. Concatenate needs samples that differ on their first axis alone.",
                    name,
                )
    ragged = values if isinstance(values, Ragged) else Ragged.of_samples(values, context)
    if context.filler_rows:
        end = ragged.offsets[-1 - context.filler_rows]
        return Ragged(ragged.values[:end], np.minimum(ragged.offsets, end))
    return ragged


def _shifted(name: str, indices: Ragged, target_name: str, target: Ragged, context: BatchContext) -> Array:
    """Return indices into each row's own target as indices into the joined one."""
    from batchwell.transforms.kernels.index_kernels import shift_indices

    out = context.empty(indices.values.shape, np.int64)
    np.copyto(out, indices.values, "unsafe")
    width = int(np.prod(out.shape[1:]))
    if (wrong := shift_indices(out.reshape(-1), indices.offsets * width, target.offsets)) >= 0:
        place = int(part_at(indices.offsets * width, wrong))
        raise RowError(
            context.rows[place],
            f"{name!r} holds {indices.values.flat[wrong]}, but {target_name!r} has "
            f"{target.lengths[place]:,} items in that row. Indices must count from 0 within their own row.",
            name,
        )
    return out


class _ConcatenateOp(Op):
    def __init__(
        self, names: Sequence[str], indices: Mapping[str, str], transposed: Sequence[str], outputs: Fields
    ) -> None:
        self._names, self._indices, self._transposed, self.outputs = names, indices, transposed, outputs

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        for name in self._transposed:
            samples = batch[name].samples() if isinstance(batch[name], Ragged) else batch[name]
            batch[name] = [sample.T for sample in samples]
        joined = {name: _joined(name, values, context) for name, values in batch.items()}
        first_name, *others = self._names
        first = joined[first_name]
        lengths = first.lengths
        for name in others:
            if (differs := joined[name].lengths != lengths).any():
                place = differs.argmax()
                raise RowError(
                    context.rows[place],
                    f"{name!r} has the length {joined[name].lengths[place]:,}, but "
                    f"{first_name!r} has {lengths[place]:,}. Give fields whose lengths differ a Concatenate each.",
                )
        results = {name: joined[name].values for name in self._names}
        results[f"{first_name}_ptr"] = first.offsets
        results[f"{first_name}_batch"] = np.arange(len(first), dtype=np.int64).repeat(lengths)
        for name, target in self._indices.items():
            results[name] = _shifted(name, joined[name], target, joined[target], context)
            results[f"{name}_ptr"] = joined[name].offsets
        return results


class Concatenate(Transform):
    """Join the samples of each field along their first axis. It is a stage. Only PerBatch and Concatenate may follow.

    For the first name it adds `NAME_ptr`, at which each sample starts and the last one ends, and `NAME_batch`, each
    item's place in the batch. `Concatenate(["x"], indices={"edge_index": "x"})` gives PyG's batch of graphs, but
    with an edge in each row.

    Args:
        names: Fields whose lengths agree in each row.
        indices: Maps each field of indices to the one among `names` that they point into. It is joined too, gains a
            `NAME_ptr`, and becomes int64 indices into the joined target. Samples of 2 x E are transposed first.
    """

    joins_samples = takes_joined = takes_ragged = True

    def __init__(self, names: Sequence[str], indices: Mapping[str, str] | None = None) -> None:
        if not isinstance(indices, Mapping | None):
            raise TypeError(
                f"indices must map a field to its target, as in {{'edge_index': 'x'}}, not {indices!r:.60}."
            )
        self.names = (names,) if isinstance(names, str) else tuple(names)
        self.indices = dict(indices or {})
        if not self.names or len(set(self.stage_fields())) < len(self.stage_fields()):
            raise ValueError(f"Concatenate takes different fields, not {names!r:.60} and indices={indices!r:.60}.")
        for name, target in self.indices.items():
            if target not in self.names:
                raise ValueError(f"{name!r} points into {target!r}, which must be among the names {self.names}.")

    def stage_fields(self) -> tuple[str, ...]:
        return (*self.names, *self.indices)

    def output_names(self, names: Sequence[str]) -> Sequence[str]:
        return [*names, f"{self.names[0]}_batch", *(f"{name}_ptr" for name in [self.names[0], *self.indices])]

    def bind(self, fields: Fields, stream: str) -> Op:
        if set(fields) != set(self.stage_fields()):
            raise ValueError("it is a stage of its own, as in transforms=[Concatenate(names)].")
        outputs = dict.fromkeys(self.output_names(list(fields)), _NUMBER)
        transposed = [name for name in self.indices if _lies_along_last_axis(name, fields[name])]
        for name, field in fields.items():
            is_index = name in self.indices
            if name in transposed:
                field = dataclasses.replace(field, shape=field.shape[::-1], axes=field.axes and field.axes[::-1])
            if not field.shape or field.dtype.kind not in ("iu" if is_index else "biufcmM"):
                wanted = "whole numbers" if is_index else "numbers"
                raise ValueError(f"it needs {wanted} along a first axis, but {name!r} is {summary(field)}.")
            dtype = _NUMBER.dtype if is_index else field.dtype
            axes = field.axes and (field.axes[1:] or None)
            outputs[name] = dataclasses.replace(field, dtype=dtype, shape=field.shape[1:], axes=axes, kind=None)
        return _ConcatenateOp(self.names, self.indices, transposed, outputs)
