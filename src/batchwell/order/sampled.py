"""The order that a sampler gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from batchwell.dataset.digest import digest
from batchwell.dataset.table import Table
from batchwell.order.orders import Order, Plan
from batchwell.order.samplers import Balanced, Weighted
from batchwell.order.steps import Steps
from batchwell.storage.random import derive_key
from batchwell.storage.types import Rows


class Sampled(Order):
    """Lists the sampler once for each epoch. `table` is None for data that is not a Dataset."""

    mode = "sampler"

    def __init__(self, sampler: Any, table: Table | None, row_count: int, seed: int) -> None:
        super().__init__(row_count, seed)
        if isinstance(sampler, Balanced):
            if table is None:
                raise TypeError("Balanced reads the labels of a Batchwell Dataset. For other data, use Weighted.")
            sampler = sampler._weighted(table)
        if isinstance(sampler, Weighted):
            if len(sampler._weights) != row_count:
                raise ValueError(f"There are {len(sampler._weights):,} weights, but the data has {row_count:,} rows.")
        elif isinstance(sampler, str | type) or not (isinstance(sampler, Iterable) or callable(sampler)):
            raise TypeError(
                "sampler must be a Balanced, a Weighted, a function (rng, epoch) -> rows, or an iterable of rows "
                f"such as a torch Sampler, not {sampler!r:.60}."
            )
        self._sampler = sampler
        self._listed: tuple[int, Rows] | None = None
        self._digest: str | None = None

    def _list(self, epoch: int) -> Any:
        sampler, key = self._sampler, derive_key(self.seed, epoch, "order")
        if isinstance(sampler, Weighted):
            return sampler._draw(key)
        if not isinstance(sampler, Iterable):
            return sampler(np.random.Generator(np.random.PCG64(key)), epoch)
        if isinstance(sampler, Iterator) and self._listed is not None:
            raise ValueError("The sampler is an iterator, and one epoch used it up. Pass a list or a function instead.")
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        return sampler

    def _rows(self, epoch: int) -> Rows:
        if self._listed is None or self._listed[0] != epoch:
            listed = self._list(epoch)
            problem = "The sampler must give one integer for each row; a batch sampler will not do."
            try:
                rows = np.asarray(listed if hasattr(listed, "__array__") else list(listed))
            except (TypeError, ValueError) as error:
                raise TypeError(problem) from error
            if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
                raise TypeError(f"{problem} It gave {rows.dtype} of shape {rows.shape}.")
            outside = np.flatnonzero((rows < 0) | (rows >= self.row_count))
            if len(outside):
                raise IndexError(
                    f"The sampler gave row {rows[outside[0]]} at position {outside[0]} of epoch {epoch}, which is out "
                    f"of range: the data has {self.row_count:,} rows."
                )
            self._listed, self._digest = (epoch, rows.astype(np.int64)), None
        return self._listed[1]

    def length(self, epoch: int) -> int:
        # Listing early would use up random numbers, and miss a `set_epoch` still to come.
        if isinstance(self._sampler, Sized) and (self._listed is None or self._listed[0] != epoch):
            return len(self._sampler)
        return len(self._rows(epoch))

    def begin(self, epoch: int) -> int:
        return len(self._rows(epoch))

    def plan(self, epoch: int, steps: Steps) -> Plan:
        if steps.sharding.world_size > 1 and getattr(self._sampler, "num_replicas", 1) > 1:
            raise ValueError(
                f"The {type(self._sampler).__name__} already gives one rank's rows, and sharding them again would lose "
                "some. Pass shard=False, or use shuffle=True in place of the sampler."
            )
        return Plan(self._rows(epoch))

    def listing_digest(self, epoch: int) -> str:
        rows = self._rows(epoch)
        self._digest = self._digest or digest(rows)
        return self._digest
