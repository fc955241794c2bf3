"""Does the work of a Loader: settles where each iteration starts, runs it, and counts what it costs."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import os
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from batchwell._native.hashing import derive_key
from batchwell.dataset.rows import as_array, parse_rows
from batchwell.errors import printable
from batchwell.io.fetching import Traffic
from batchwell.loader.batches import Costs, Result, too_many_errors
from batchwell.loader.compiling import compiling_side_by_side
from batchwell.loader.foreign import chosen_rows_digest
from batchwell.loader.handover import Handover, make_handover
from batchwell.loader.iteration import Iteration, LocalIteration
from batchwell.loader.ordering import Ordering
from batchwell.loader.prefetch import Stopped
from batchwell.loader.ranks import ShardArgument, count_of_ranks, find_rank, launched_rank
from batchwell.loader.seeds import SeedSource
from batchwell.loader.state import (
    STATE_VERSION,
    Cursor,
    DataDigest,
    digest_of,
    load_state,
    require_same,
    save_state,
    version_of,
)
from batchwell.loader.workers import LoaderConfig, Workers
from batchwell.order.batchers import Batcher
from batchwell.order.listed import Listed
from batchwell.order.plan import Deals, EpochPlan, PlannedBatch
from batchwell.order.steps import RankSlice, Tail
from batchwell.transforms.transform import BatchContext

_log = logging.getLogger("batchwell")


def _refuse_empty(length: int, part: RankSlice) -> None:
    """Raise ValueError if it is `drop_last` that has left an epoch with no batches."""
    if length and not part.batch_size:
        raise ValueError(
            f"This epoch has fewer batches than there are ranks ({part.world_size}), so drop_last=True leaves none. "
            "Make the batches smaller, or leave drop_last out."
        )
    if length:
        raise ValueError(
            f"This epoch has no batches: its {length:,} rows do not fill one step of "
            f"{part.batch_size * part.world_size:,}, which drop_last=True leaves out. Lower batch_size, or use "
            "pad_last."
        )


class Cluster(Protocol):
    """Makes a loader's batches on other machines, by `readers` that take the steps in turn. A copy has its own."""

    readers: int

    def iterate(self, engine: Engine, plan: EpochPlan, handover: Handover, traffic: Sequence[Traffic]) -> Iteration:
        """Start on the plan of the engine's present epoch."""

    def close(self) -> None:
        """Give up the machines, until the next iteration."""


class _Start(NamedTuple):
    """Where a loader stood when it was made, or when its state was loaded."""

    cursor: Cursor
    is_loaded: bool = False
    # How many batches the loader had given by then.
    batches: int = 0
    # The epoch that was set for the first iteration since.
    asked: int | None = None


class Engine:
    """The inside of a Loader, for the adapters and tools of this package. `engine_of(loader)` gives it."""

    def __init__(
        self,
        ordering: Ordering,
        order: Batcher,
        seeds: SeedSource,
        config: LoaderConfig,
        batch_size: int,
        tail: Tail,
        shard: ShardArgument,
    ) -> None:
        self.ordering, self.order, self.seeds, self.config = ordering, order, seeds, config
        self.batch_size, self.tail, self.shard = batch_size, tail, shard
        self.cursor, self._start = Cursor(), _Start(Cursor())
        self.asked_epoch: int | None = None
        self._costs = Costs()
        self._traffic = Traffic()
        self._epoch_traffic = Traffic()
        self._unfused: dict[str, None] = {}
        self._skipped: list[tuple[int, str]] = []
        self._has_told_cost = self._in_processes = False
        # Of the latest batch, not counting padding.
        self.real_rows = 0
        self.cluster: Cluster | None = None
        self._workers: Workers | None = None
        self._iterations: weakref.WeakSet[Iteration] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        copies = {"seeds": copy.copy(self.seeds), "cluster": copy.copy(self.cluster)}
        return {**vars(self), **copies, "_workers": None, "_iterations": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _iterations=weakref.WeakSet())

    def configure(self, **changes: Any) -> None:
        """Change some of the config's settings, from the next iteration on."""
        if changes.keys() != {"builder"}:
            self.close()
        self.config, self._unfused = dataclasses.replace(self.config, **changes), {}

    @property
    def _sampler(self) -> Listed | None:
        return self.order.stream if isinstance(self.order.stream, Listed) else None

    def _asked(self) -> int | None:
        """Return the epoch that the user has set, on the loader or on a sampler of their own."""
        return self._sampler.asked_epoch() if self.asked_epoch is None and self._sampler else self.asked_epoch

    def _forget_asked(self) -> None:
        self.asked_epoch = None
        if self._sampler:
            self._sampler.note_epoch()

    def _order_with(self, seed: int) -> Batcher:
        """Return the present order under a seed."""
        order = self.order if seed == self.order.stream.seed else self.ordering.restore(self.order.spec(), seed)
        if isinstance(order.stream, Listed):
            order.stream.is_shared = count_of_ranks(self.shard) > 1
        return order

    def seed(self) -> int:
        """Return the seed, which is settled from now on."""
        if not self._is_running:
            builder = self.config.builder
            matters = self.order.mode != "none" or builder.runs_users_code or builder.pipeline.random_transforms()
            self.order = self._order_with(self.seeds.settle(self.order.stream.seed, bool(matters)))
        return self.order.stream.seed

    def adopt_seed(self, seed: int) -> None:
        """Take this seed from now on, unless the loader was given one or has adopted one."""
        if self.seeds.is_open:
            self.order, self.seeds.is_open = self._order_with(seed), False

    def _compare_with_ranks(self, epoch: int, part: RankSlice) -> None:
        if store := self.seeds.store_to_compare_in():
            stream = self.order.stream
            rows = chosen_rows_digest(getattr(self.config.builder.reader, "data", None))
            # In stored order, seeds that differ do harm only where ranks share their rows.
            seed = stream.seed if self.order.mode != "none" or part.world_size < store.world_size else None
            facts = {
                "data": [self._fingerprint, rows],
                "seed": seed,
                "batch_size": self.batch_size,
                "order": self.order.spec(),
            }
            self.seeds.compare(store, {**facts, "sampler's rows": stream.rows_digest(epoch)})

    def _follow_length(self) -> None:
        """Take up the length that a foreign Dataset has now, as DataLoader does for each epoch."""
        length = self.config.builder.reader.length
        if length != self.ordering.length and not self._is_running:
            self.ordering = dataclasses.replace(self.ordering, length=length)
            self.configure(budgets=self.ordering.budgets())
            self.order = self.ordering.choose(self.config.budgets, self.order.stream.seed)
            vars(self).pop("_fingerprint", None)

    def next_cursor(self) -> Cursor:
        """Return where the next iteration starts."""
        asked, start = self._asked(), self._start
        # A look at the first batch must not lose a loaded position, nor put one rank an epoch ahead of the others.
        was_a_look = self._costs.batches == start.batches + 1 and not (self.cursor.resumes or self.cursor.finished)
        if was_a_look and (start.is_loaded or (self.shard and launched_rank()[1] > 1)):
            return dataclasses.replace(start.cursor.following(start.asked if asked is None else asked))
        return self.cursor.following(asked)

    def rank_slice(self) -> RankSlice:
        """Return this process's part of each step."""
        readers = self.cluster.readers if self.cluster and self.order.mode == "blocks" else 1
        return RankSlice(self.batch_size, *find_rank(self.shard), self.tail, readers)

    def plan(self, epoch: int, part: RankSlice, start: int = 0, deals: Deals = ()) -> EpochPlan:
        """Return a rank's batches from a position on. The loader keeps its place."""
        self.seed()
        if self._sampler and part.world_size > 1:
            self._sampler.require_whole()
        plan = self.order.plan(epoch, part, start, deals)
        # Ranks that each have a sampler of their own count the same positions, and would draw the same numbers.
        rank = self._sampler.draws_by_rank(launched_rank()[0]) if self._sampler and self.shard is False else 0
        return dataclasses.replace(plan, key=derive_key(plan.key, "rank", rank)) if rank else plan

    @property
    def _is_running(self) -> bool:
        return any(iteration.running for iteration in self._iterations)

    def step_count(self) -> int:
        """Return this rank's steps in the whole of the present or the coming epoch."""
        self._follow_length()
        if self.ordering.is_sampled or self.ordering.buckets:
            self.seed()
        epoch = (self.cursor if self._is_running else self.next_cursor()).epoch
        part = self.rank_slice()
        # A framework that learns of an empty epoch skips it without a word.
        if not (count := self.order.step_count(epoch, part)):
            _refuse_empty(self.order.stream.length(epoch), part)
        return count

    def skip(self, steps: int) -> None:
        """Make the next iteration start this many steps into its epoch."""
        self.asked_epoch = epoch = self.next_cursor().epoch
        whole = self.plan(epoch, self.rank_slice())
        self.cursor = Cursor(
            epoch, whole.steps.delivered(steps - 1) if steps else 0, whole.steps.length, deals=whole.deals
        )

    def _begin(self) -> tuple[Cursor, EpochPlan | None]:
        """Settle the next iteration. It has no plan if a state was loaded at the end of the epoch that is asked for."""
        self._follow_length()
        part, cursor = self.rank_slice(), self.next_cursor()
        if self._costs.batches == self._start.batches:
            self._start = self._start._replace(cursor=self.cursor, asked=self._asked())
        cursor, plan = dataclasses.replace(cursor, resumes=False, rows=None), None
        if not (cursor.finished and cursor.length):
            place = cursor.epoch, part, cursor.position, cursor.deals if cursor.under_way else ()
            plan = self.plan(*place)
            self.order = self.order.as_dealt(*place)
            cursor.length, cursor.deals = plan.steps.length, plan.deals
            self._compare_with_ranks(cursor.epoch, part)
        self.cursor, self._skipped = cursor, []
        self._forget_asked()
        return cursor, plan

    def _workers_for(self, handover: Handover, part: RankSlice) -> Workers:
        # After a fork, the locks and the workers are the parent's.
        workers = self._workers if self._workers and self._workers.process == os.getpid() else None
        if workers and workers.config is not self.config:
            # An iteration that is still open goes on with the transforms that it began with.
            workers = None if self._is_running else workers.use(self.config)
        self._workers = workers or Workers(self.config, handover.pools, part)
        return self._workers

    def batches(self) -> Iterator[Any]:
        """Yield the batches of the next iteration. Nothing is done until the first is asked for."""
        cursor, plan = self._begin()
        if not plan:
            if self.order.stream.row_count and not cursor.position:
                _refuse_empty(cursor.length or 0, self.rank_slice())
                warnings.warn("This epoch has no batches, because the sampler gives no rows.", stacklevel=3)
            cursor.position = cursor.length or 0
            return
        config, steps = self.config, plan.steps
        handover = make_handover(config.to, config.device, config.pin_memory)
        handover.check_steps(steps, has_collate_fn=config.builder.collation is not None)
        config.builder.pipeline.run_trial(config.builder.reader.columns)
        self._epoch_traffic = Traffic()
        workers, traffic = None, (self._traffic, self._epoch_traffic)
        if self.cluster:
            iteration = self.cluster.iterate(self, plan, handover, traffic)
        else:
            workers = self._workers_for(handover, steps.part)
            iteration = LocalIteration(workers, plan, handover, traffic)
        self._iterations.add(iteration)
        due, process = deque[Result](), os.getpid()
        try:
            for step in range(count := len(plan)):
                # After a fork, asking again raises.
                if not due or os.getpid() != process:
                    due = self._wait(iteration)
                ready = [iteration.deliver(self._counted(due.popleft()))]
                # A look at another iteration in the meantime does not move this one's place.
                cursor.position, self.cursor = steps.delivered(step), cursor
                # A caller that knows the length never asks again after the last batch.
                if step == count - 1:
                    iteration.stop()
                yield ready.pop()
        except Stopped:
            return
        except KeyboardInterrupt:
            if workers:
                workers.stop_processes()
            raise
        finally:
            iteration.stop()

    def _wait(self, iteration: Iteration) -> deque[Result]:
        """Return the results that are due. Stopping the iteration empties them."""
        started = time.perf_counter()
        costs = self._costs
        builder = self.config.builder
        if costs.batches:
            due = iteration.take()
        else:
            with compiling_side_by_side(builder.pipeline, builder.reader.columns, self.config.workers.count):
                due = iteration.take()
        costs.wait_seconds += time.perf_counter() - started
        self._in_processes = iteration.place in ("forked", "spawned")
        if not self._has_told_cost and (warning := iteration.warning):
            self._has_told_cost = True
            warnings.warn(warning, stacklevel=4)
        return due

    def _counted(self, result: Result) -> Result:
        costs = self._costs
        # Of batches that were made as one, only the first has more to tell than its size.
        if result.costs:
            for row, message in result.skipped:
                if len(self._skipped) >= self.config.builder.max_errors:
                    raise too_many_errors(message, len(self._skipped))
                _log.warning("Skipped row %d: %s", row, printable(message))
                self._skipped.append((row, message))
            self._unfused |= dict.fromkeys(result.unfused)
            costs.add(result.costs)
        self.real_rows = result.samples
        costs.batches += 1
        costs.samples += result.samples
        return result

    def batch_of(self, rows: object) -> Any:
        """Make a batch of some rows, which draw as if they began the present epoch."""
        config, builder = self.config, self.config.builder
        chosen = as_array(parse_rows(rows, builder.reader.length))
        if not len(chosen):
            raise ValueError("A batch needs at least one row.")
        key = derive_key(self.order.stream.seed, self.cursor.epoch)
        positions = np.arange(len(chosen))
        builder.pipeline.run_trial(builder.reader.columns)
        # The field `valid` stays.
        marks_valid = builder.pad_last or bool(builder.max_errors and (self.ordering.table or builder.output))
        builder = dataclasses.replace(builder, max_errors=0, pad_last=marks_valid)
        result = builder.build(
            PlannedBatch(key, positions, chosen, len(chosen)), {}, BatchContext(key, positions, chosen)
        )
        handover = make_handover(config.to, config.device, config.pin_memory)
        return handover.deliver(handover.prepare(result.batch))

    @functools.cached_property
    def _fingerprint(self) -> DataDigest:
        table, mix = self.ordering.table, self.ordering.mix
        if mix:
            return dict(zip(mix.names, map(digest_of, mix.tables), strict=True))
        # Of a foreign Dataset only the length is known.
        return f"{self.ordering.length} items" if table is None else digest_of(table)

    def state(self) -> dict[str, Any]:
        """Return the place after the last batch taken."""
        self.seed()
        return save_state(self.cursor if self._asked() is None else self.next_cursor(), self._fingerprint, self.order)

    def load_state(self, state: Any) -> None:
        """Make the next iteration go on from a state of any version, in the order that it was saved under."""
        version = version_of(state)
        if self.seeds.given is not None:
            require_same("seed", state["fingerprint"]["seed"], self.seeds.given)
        order = self._order_with(state["fingerprint"]["seed"])
        if version < STATE_VERSION:
            from batchwell.loader.old_states import migrated

            state = migrated(state, self.ordering, order)
        cursor, order = load_state(state, self._fingerprint, self.ordering, order)
        if order.mode != self.order.mode:
            self.configure(budgets=self.ordering.budgets_for(order))
            self.ordering.warn(order, self.config.budgets, may_refuse=False)
        self.cursor, self.order, self.seeds.is_open = cursor, order, False
        self._start = _Start(cursor, True, self._costs.batches)
        self._forget_asked()

    def stats(self) -> dict[str, Any]:
        """Return the figures that `Loader.stats` gives."""
        costs, traffic = self._costs, self._traffic
        return {
            "shuffle": self.order.mode,
            "workers": self.config.workers.count,
            "processes": self._in_processes,
            **vars(costs),
            "read_amplification": costs.bytes_read / max(1, costs.bytes_delivered),
            "requests": traffic.requests,
            "bytes_fetched": traffic.bytes,
            "requests_per_sample": traffic.requests / max(1, costs.samples),
            "bytes_fetched_per_sample": traffic.bytes / max(1, costs.samples),
            "epoch_requests": self._epoch_traffic.requests,
            "epoch_bytes_fetched": self._epoch_traffic.bytes,
            "unfused": list(dict.fromkeys([*self.config.builder.pipeline.unfused, *self._unfused])),
            "skipped_rows": [row for row, _ in self._skipped],
        }

    def close(self) -> None:
        """End any iteration, stop the workers, and free memory and files."""
        if self._workers:
            self._workers.stop_processes()
        for iteration in list(self._iterations):
            iteration.stop()
        if self.cluster:
            self.cluster.close()
        self._workers = None
        for column in self.config.builder.reader.columns.values():
            column.close()
