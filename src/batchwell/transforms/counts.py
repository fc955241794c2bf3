"""Defines the transform of counts, such as those of the genes of a cell."""

from __future__ import annotations

import dataclasses

import numpy as np

from batchwell._native.arrays import Array
from batchwell.errors import DataError
from batchwell.transforms.arguments import parse_positive
from batchwell.transforms.base import ArrayOp, BindSite, FieldOp, FieldTransform, require_numbers


class Log1p(FieldTransform):
    """Scale each sample to sum to `total`, if that is given, and take `log(1 + x)` in float32.

    A sample of zeros stays so, and a negative value is an error. `Log1p(1e4)` is scanpy's
    `normalize_total(target_sum=1e4)` and then `log1p`.
    """

    changes_values = True

    def __init__(self, total: float | None = None) -> None:
        self.total = None if total is None else parse_positive("total", total)

    def bind_field(self, site: BindSite) -> FieldOp:
        require_numbers(site.field)
        if self.total is not None and not site.field.shape:
            raise ValueError("a sample is one number, which total would make the same in every row. Leave total out.")

        def logarithm(batch: Array) -> Array:
            # Nothing is changed before this, since a batch that fails is tried again a sample at a time.
            if batch.dtype.kind in "if" and (least := np.fmin.reduce(batch, None, initial=0)) < 0:
                raise DataError(f"Field {site.name!r}: {least} is negative, so it is no count. Leave Log1p out.")
            counts = batch.astype(np.float32, copy=False)
            if self.total is not None:
                sums = counts.sum(axis=tuple(range(1, counts.ndim)), keepdims=True)
                counts *= self.total / np.where(sums == 0, 1, sums)
            return np.log1p(counts, out=counts)

        return ArrayOp(dataclasses.replace(site.field, dtype=np.dtype(np.float32), classes=None), logarithm)
