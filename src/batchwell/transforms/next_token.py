"""Defines `NextToken`, which makes the inputs and labels of a language model from rows of tokens."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field, summary
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.sequences import POSITION, SEGMENT
from batchwell.errors import RowError
from batchwell.transforms.padding import PadToLongest
from batchwell.transforms.transform import Batch, BatchContext, Fields, Op, Transform

# The label that torch's cross entropy passes over.
IGNORED = -100
_ATTENTION_MASK = "attention_mask"
_ROW_FIELDS = "input_ids", "labels", "position_ids"
_FLAT_FIELDS = {
    "cu_seq_lens_q": Field(np.dtype(np.int32), ()),
    "cu_seq_lens_k": Field(np.dtype(np.int32), ()),
    "max_length_q": Field(np.dtype(np.int64), ()),
    "max_length_k": Field(np.dtype(np.int64), ()),
}


def _flattened(ids: Array, labels: Array, positions: Array) -> Batch:
    """Return one row with all the tokens, and the edges of its pieces as flash attention takes them."""
    edges = np.append(np.flatnonzero(positions.reshape(-1) == 0), positions.size).astype(np.int32)
    longest = int(np.diff(edges).max(initial=0))
    values = [*(array.reshape(1, -1) for array in (ids, labels, positions)), edges, edges.copy(), longest, longest]
    return dict(zip([*_ROW_FIELDS, *_FLAT_FIELDS], values, strict=True))


class _NextTokenOp(Op):
    """Makes the fields of rows of one length, which may be packed or padded, or else of whole documents."""

    def __init__(self, transform: NextToken, outputs: Fields) -> None:
        self._transform, self.outputs = transform, outputs

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        transform = self._transform
        tokens = batch[transform.field]
        targets = batch[transform.labels or transform.field]
        if not isinstance(tokens, np.ndarray):
            return _flattened(*self._of_documents(tokens, targets, context))
        if np.shape(targets[0]) != tokens.shape[1:] or not isinstance(targets, np.ndarray):
            self._refuse_unlike(tokens, targets, context)
        marks = [batch[name] != 0 for name in (SEGMENT, _ATTENTION_MASK) if name in batch]
        is_real = functools.reduce(np.logical_and, marks) if marks else None
        if POSITION in batch:
            positions = batch[POSITION].astype(np.int64, copy=False)
        else:
            counted = np.ones(tokens.shape, bool) if is_real is None else is_real
            positions = np.maximum(np.cumsum(counted, axis=1, dtype=np.int64) - 1, 0)
        inputs, outputs = (slice(-1), slice(1, None)) if transform.shift else (slice(None), slice(None))
        ids, labels = (self._as_int64(array, context) for array in (tokens[:, inputs], targets[:, outputs]))
        is_ignored = positions[:, outputs] == 0
        if is_real is not None:
            is_ignored |= ~is_real[:, outputs]
        is_ignored[len(is_ignored) - context.filler_rows :] = True
        np.copyto(labels, IGNORED, where=is_ignored)
        rows = ids, labels, np.ascontiguousarray(positions[:, inputs])
        if transform.flat:
            return _flattened(*rows)
        results = dict(zip(_ROW_FIELDS, rows, strict=True))
        if _ATTENTION_MASK in batch:
            results[_ATTENTION_MASK] = np.ascontiguousarray(batch[_ATTENTION_MASK][:, inputs])
        return results

    @staticmethod
    def _as_int64(array: Array, context: BatchContext) -> Array:
        out = context.empty(array.shape, np.int64)
        np.copyto(out, array, "unsafe")
        return out

    def _refuse_unlike(self, tokens: Values, targets: Values, context: BatchContext) -> None:
        for row, ids, labels in zip(context.rows.tolist(), tokens, targets, strict=True):
            if len(ids) != len(labels):
                raise RowError(
                    row,
                    f"{self._transform.labels!r} has the length {len(labels):,}, but "
                    f"{self._transform.field!r} has {len(ids):,}. NextToken needs a label for each token.",
                )

    def _of_documents(self, tokens: Values, targets: Values, context: BatchContext) -> tuple[Array, Array, Array]:
        self._refuse_unlike(tokens, targets, context)
        documents = Ragged.of_samples(tokens, context)
        ids = documents.values.astype(np.int64)
        labels = Ragged.of_samples(targets, context).values.astype(np.int64)
        labels[documents.offsets[-1 - context.filler_rows] :] = IGNORED
        positions = rows_of_runs(np.zeros(len(documents), np.int64), documents.lengths)
        if not self._transform.shift:
            return ids, np.where(positions == 0, IGNORED, labels), positions
        followers = np.flatnonzero(positions)
        return ids[followers - 1], labels[followers], positions[followers - 1]


class NextToken(Transform):
    """Give int64 `input_ids`, `labels` and `position_ids` in place of tokens, `position` and `segment`. It is a stage.

    Labels are -100 in padding, in rows of `pad_last`, and at the start of each piece, which nothing before it predicts.
    Rows that do not come from `Dataset.sequences` are one document each, and an `attention_mask` marks their padding.

    Args:
        field: The field of tokens.
        labels: The field that the labels are copied from, if it is another.
        shift: Drops the last input and the first label, for a loss that does not shift as transformers' does.
        flat: Gives a single row, with `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k` for flash
            attention. Padding is a piece of its own. Documents may then vary in length.
    """

    def __init__(
        self, field: str = "tokens", labels: str | None = None, shift: bool = False, flat: bool = False
    ) -> None:
        if not (isinstance(field, str) and isinstance(labels, str | None)):
            raise TypeError(f"NextToken takes the names of fields, not {field!r:.60} and {labels!r:.60}.")
        self.field, self.labels, self.shift, self.flat = field, labels, bool(shift), bool(flat)
        self.works_by_sample, self.joins_samples = not flat, bool(flat)

    def stage_fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.field, self.labels or self.field]))

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        is_packed = POSITION in fields and SEGMENT in fields
        others = [*((POSITION, SEGMENT) if is_packed else [f"{self.field}_shape"]), _ATTENTION_MASK, "labels"]
        return tuple(dict.fromkeys([*names, *filter(fields.__contains__, others)]))

    def check_after(self, earlier: Transform, shares_a_field: bool) -> None:
        super().check_after(earlier, shares_a_field)
        if shares_a_field and isinstance(earlier, PadToLongest):
            masks = earlier.mask.values() if isinstance(earlier.mask, Mapping) else [earlier.mask]
            if earlier.mask is not None and _ATTENTION_MASK not in masks:
                raise ValueError(
                    f"NextToken finds the padding by its name. Pass mask={_ATTENTION_MASK!r} to PadToLongest."
                )

    def output_names(self, names: Sequence[str]) -> Sequence[str]:
        return [*_ROW_FIELDS, *(_FLAT_FIELDS if self.flat else {_ATTENTION_MASK}.intersection(names))]

    def bind(self, fields: Fields, stream: str) -> Op:
        names = self.stage_fields()
        if tuple(fields)[: len(names)] != names:
            raise ValueError("it is a stage of its own, as in transforms=[NextToken('tokens')].")
        for name in names:
            if fields[name].dtype.kind not in "iu" or len(fields[name].shape) != 1:
                raise ValueError(f"it needs a row of whole numbers, but {name!r} is {summary(fields[name])}.")
        if "labels" in fields and "labels" not in names:
            raise ValueError("the data has a field 'labels'. Pass labels='labels' to use it, or leave it out.")
        if f"{self.field}_shape" in fields:
            raise ValueError("it cannot tell the padding from tokens. Pass mask='attention_mask' to PadToLongest.")
        (length,) = fields[self.field].shape
        if self.flat and _ATTENTION_MASK in fields and SEGMENT not in fields:
            raise ValueError("flat=True takes documents as they are. Leave out the padding and its attention_mask.")
        if length is None and not (self.flat or _ATTENTION_MASK in fields):
            raise ValueError(
                f"{self.field!r} varies in length. Pack it with sequences(), pad it with "
                "PadToLongest(mask='attention_mask'), or pass flat=True."
            )
        shape = (None if self.flat or length is None else length - int(self.shift),)
        outputs = {name: Field(np.dtype(np.int64), shape) for name in _ROW_FIELDS}
        if _ATTENTION_MASK in fields and not self.flat:
            outputs[_ATTENTION_MASK] = Field(fields[_ATTENTION_MASK].dtype, shape)
        return _NextTokenOp(self, outputs | _FLAT_FIELDS if self.flat else outputs)
