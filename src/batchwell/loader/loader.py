"""The Loader: its arguments, and which epoch and position each pass starts from."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Literal, Self

import numpy as np

from batchwell.dataset.dataset import Dataset, table_of
from batchwell.dataset.table import Table
from batchwell.errors import unknown, whole_number
from batchwell.loader import state as states
from batchwell.loader.assembly import VALID, Assembler, Result, too_many_errors
from batchwell.loader.budget import choose_order, divide_memory, overflow, parse_memory
from batchwell.loader.engine import Engine, Setup
from batchwell.loader.handover import check_target
from batchwell.loader.output import output_names
from batchwell.loader.passes import HURRIED_SECONDS, Pass
from batchwell.loader.prefetch import Stopped
from batchwell.loader.ranks import find_rank, parse_shard
from batchwell.loader.readers import ColumnReader, ObjectReader, data_fingerprint
from batchwell.loader.state import Place
from batchwell.loader.stats import Costs
from batchwell.order.orders import Order
from batchwell.order.sampled import Sampled
from batchwell.order.steps import Sharding, Steps, Tail
from batchwell.storage.machine import core_share
from batchwell.storage.random import derive_key
from batchwell.storage.types import Rows
from batchwell.transforms.pipeline import Pipeline

_log = logging.getLogger("batchwell")


def _assembler(data: Any, table: Table | None, transforms: Any, output: Any, pad_last: bool, errors: int) -> Assembler:
    names = None if output is None else output_names(output)
    if table is None:
        return Assembler(ObjectReader(data), Pipeline(transforms, None), output, pad_last, errors)
    pipeline = Pipeline(transforms, data.fields)
    if pipeline.output_fields is not None:
        offered = list(pipeline.output_fields)
        if pad_last or errors:
            if VALID in offered:
                raise ValueError(
                    f"pad_last and max_errors add the field {VALID!r}, but the data has one. Rename it with fields=."
                )
            offered.append(VALID)
        for name in names or ():
            if name not in offered:
                raise ValueError(unknown("field in output:", name, offered))
    used = list(table.columns) if names is None else pipeline.inputs_for(names)
    return Assembler(
        ColumnReader({name: table.columns[name] for name in used}, len(table)), pipeline, output, pad_last, errors
    )


class Loader:
    """Batches of `data`, made ahead on worker threads. Each pass is the next epoch.

    A batch depends only on the seed, the epoch and its positions in that epoch, and belongs to the caller.

    Args:
        data: A Dataset, or any object with `__len__` and `__getitem__`.
        batch_size: Rows in a batch, for each rank.
        shuffle: True picks "full" or "blocks" by what a row costs to read; either word pins it.
        seed: Keys the order and every random transform. It must be the same on all ranks.
        sampler: Gives the order instead: a Balanced, a Weighted, a function `(rng, epoch) -> rows`, or an iterable.
        transforms: A stage `{field: [transform, ...]}`, or a list of stages.
        output: A field's name, or nested tuples of names, to yield instead of the dict.
        drop_last: Leave out a short last step.
        pad_last: Fill a short last batch, and add the bool field `valid` to every batch.
        shard: True for this process's rank in torch.distributed or JAX, False for all rows, or `(index, count)`.
        num_workers: By default this process's share of the cores; 0 works inline.
        processes: Work in processes, for Python code that holds the GIL.
        prefetch: How many batches are made ahead. By default two more than the workers.
        memory: Bounds the decoded chunks and the shuffle window.
        to: "numpy", "torch" or "jax".
        device: Where torch or JAX arrays go.
        pin_memory: Give pinned tensors, where torch has a CUDA device.
        max_errors: How many rows that raise DataError a rank may replace in an epoch. Adds the field `valid`.
    """

    # Lightning reads this beside `sampler`.
    batch_sampler = None

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        shuffle: bool | Literal["full", "blocks"] = False,
        seed: int = 0,
        sampler: Any = None,
        transforms: Any = None,
        output: Any = None,
        drop_last: bool = False,
        pad_last: bool = False,
        shard: bool | tuple[int, int] | None = None,
        num_workers: int | None = None,
        processes: bool = False,
        prefetch: int | None = None,
        memory: int | str = "2GiB",
        to: Literal["numpy", "torch", "jax"] = "numpy",
        device: Any = None,
        pin_memory: bool = False,
        max_errors: int = 0,
    ) -> None:
        if shuffle not in (True, False, None, "full", "blocks"):
            raise ValueError(f"shuffle must be True, False, 'full' or 'blocks', not {shuffle!r}.")
        if shuffle and sampler is not None:
            raise ValueError("A sampler gives the order itself. Pass either shuffle or sampler.")
        if drop_last and pad_last:
            raise ValueError("A short last batch is either dropped or padded. Pass one of drop_last and pad_last.")
        if processes and os.name != "posix":
            raise ValueError("processes=True needs Linux or macOS. Leave it out to work on threads.")
        check_target(to, device)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._tail: Tail = "drop" if drop_last else "pad" if pad_last else "keep"
        self._shard = parse_shard(shard)
        self._table = table_of(data) if isinstance(data, Dataset) else None
        seed = whole_number("seed", seed)
        workers = core_share() if num_workers is None else whole_number("num_workers", num_workers)
        ahead = workers + 2 if prefetch is None else whole_number("prefetch", prefetch, 1)
        assembler = _assembler(data, self._table, transforms, output, pad_last, whole_number("max_errors", max_errors))
        columns, length = assembler.reader.columns, assembler.reader.length
        budget = divide_memory(columns, parse_memory(memory), blocks_wanted=shuffle == "blocks")
        if sampler is None:
            self._order: Order = choose_order(shuffle, seed, length, budget, columns)
        elif budget.windowed:
            raise ValueError(
                "{}, so a sampler would decode a chunk for each row. {}".format(*overflow(budget, columns))
            )
        else:
            self._order = Sampled(sampler, self._table, length, seed)
        self._setup = Setup(assembler, budget, workers, processes, ahead, to, device, pin_memory)
        self._place = Place()
        self._asked_epoch: int | None = None
        self._costs = Costs()
        self._skipped: list[tuple[int, str]] = []
        self._engine: Engine | None = None
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        if device is not None:
            self._engine = Engine(self._setup)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_engine": None, "_passes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _passes=weakref.WeakSet())

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def sampler(self) -> Any:
        """Where Lightning, and code written for torch's DataLoader, look for `set_epoch`."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded state's position applies only if it is of the same epoch."""
        self._asked_epoch = whole_number("epoch", epoch)

    def _sharding(self) -> Sharding:
        return Sharding(self._batch_size, *find_rank(self._shard), self._tail, self._order.interleaved)

    def __len__(self) -> int:
        """This rank's steps in a whole epoch, even after a resume."""
        running = any(one.running for one in self._passes)
        place = self._place if running else self._place.following(self._asked_epoch)
        return len(Steps(self._sharding(), self._order.length(place.epoch)))

    def _begin(self, sharding: Sharding) -> tuple[Place, Steps]:
        """Settle the next pass."""
        place = self._place.following(self._asked_epoch)
        if place.under_way and self._order.interleaved:
            states.require_same("world_size", place.world_size, sharding.world_size)
        length = place.length if place.finished and place.length else self._order.begin(place.epoch)
        steps = Steps(sharding, length, place.position)
        world_size = sharding.world_size if self._order.interleaved else None
        self._place = dataclasses.replace(place, length=length, resumes=False, rows=None, world_size=world_size)
        self._asked_epoch = None
        self._skipped = []
        return self._place, steps

    def _own_engine(self) -> Engine:
        # After a fork, the locks and the workers are the parent's.
        if self._engine is None or self._engine.process != os.getpid():
            self._engine = Engine(self._setup)
        return self._engine

    def __iter__(self) -> Iterator[Any]:
        # A generator does nothing until its first batch is asked for. Lightning relies on that.
        sharding = self._sharding()
        place, steps = self._begin(sharding)
        if not len(steps):
            place.position = place.length or 0
            return
        plan = self._order.plan(place.epoch, steps)
        filler = (place.length or 0) + sharding.rank * self._batch_size
        padding = range(filler, filler + self._batch_size) if self._tail == "pad" else None
        engine = self._own_engine()
        current = Pass(engine, plan, steps, derive_key(self._order.seed, place.epoch), padding)
        self._passes.add(current)
        try:
            for step in range(len(steps)):
                ready = [self._take(current.next, engine)]
                # A look at another pass in the meantime does not move this one's place.
                place.position, self._place = steps.delivered(step), place
                # A caller that knows the length never asks again after the last batch.
                if step == len(steps) - 1:
                    current.stop()
                yield ready.pop()
        except Stopped:
            return
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt):
                engine.stop_processes()
            current.stop(HURRIED_SECONDS)
            raise
        finally:
            current.stop()

    def _take(self, wait: Callable[[], Result], engine: Engine) -> Any:
        started = time.perf_counter()
        result = wait()
        result.costs.wait_seconds = time.perf_counter() - started
        for row, message in result.skipped:
            if len(self._skipped) >= self._setup.assembler.max_errors:
                raise too_many_errors(message, len(self._skipped))
            _log.warning("Skipped row %d: %s", row, message)
            self._skipped.append((row, message))
        self._costs.add(result.costs)
        return engine.handover.deliver(result.batch)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        data = data_fingerprint(self._table, self._order.row_count)
        return {"data": data, "seed": self._order.seed, "order": self._order.fingerprint()}

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch taken: small, JSON-able, and the same on every rank."""
        place = self._place if self._asked_epoch is None else self._place.following(self._asked_epoch)
        rows = self._order.listing_digest(place.epoch) if place.under_way else None
        return states.save(dataclasses.replace(place, rows=place.rows or rows), self._identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`. The batch size and the number of ranks may have changed.

        Raises ValueError for a state from other data or another order.
        """
        place = states.load(state, self._identity)
        if place.under_way:
            states.require_same("rows", place.rows, self._order.listing_digest(place.epoch))
            states.require_same("data", place.length, self._order.begin(place.epoch))
            # A rank that is looked up may not be known yet; the first batch checks again.
            if self._order.interleaved and self._shard is not True:
                states.require_same("world_size", place.world_size, self._sharding().world_size)
        self._place, self._asked_epoch = place, None

    def stats(self) -> dict[str, Any]:
        """Figures for all the batches taken so far, and the rows skipped in the latest pass."""
        costs = self._costs
        return {
            "shuffle": self._order.mode,
            "workers": self._setup.workers,
            **vars(costs),
            "read_amplification": costs.bytes_read / max(1, costs.bytes_delivered),
            "skipped_rows": [row for row, _ in self._skipped],
        }

    def close(self) -> None:
        """End any pass, stop the workers, and free memory and files. Another pass takes them again."""
        if self._engine:
            self._engine.stop_processes()
        for one in list(self._passes):
            one.stop()
        self._engine = None
        for column in self._setup.assembler.reader.columns.values():
            column.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._order.row_count:,} rows, batch_size={self._batch_size}, shuffle={self._order.mode!r})"


def stop_pooling(loader: Loader) -> None:
    """For a consumer that hands NumPy batches to JAX, which may still copy from one that it no longer refers to."""
    loader.close()
    loader._setup = dataclasses.replace(loader._setup, pooled=False)


def setup_of(loader: Loader) -> Setup:
    """How a loader makes its batches, for the layers above."""
    return loader._setup


def coming_rows(loader: Loader, count: int) -> tuple[int, Rows]:
    """The key and the first rows of the next epoch, as one rank would have it. The loader keeps its place."""
    order, epoch = loader._order, loader._place.following(loader._asked_epoch).epoch
    length, rows = order.begin(epoch), np.empty(0, np.int64)
    if length:
        plan = order.plan(epoch, Steps(Sharding(loader.batch_size), length))
        rows = plan.rows_at(np.arange(min(count, length)))
    return derive_key(order.seed, epoch), rows
