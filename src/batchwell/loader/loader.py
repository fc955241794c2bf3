"""Defines the Loader: its arguments, and which epoch and position each pass starts from."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import logging
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self

from batchwell._native.hashing import derive_key, digest
from batchwell._native.threads import core_share
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.mix import Mix
from batchwell.errors import parse_bytes, printable, whole_number
from batchwell.io.fetching import Traffic
from batchwell.loader.batches import BatchBuilder, Collation, Costs, Output, too_many_errors
from batchwell.loader.handover import Handover, check_target, make_handover
from batchwell.loader.ordering import budget_and_order
from batchwell.loader.prefetch import Stopped
from batchwell.loader.ranks import find_rank, launched_rank, parse_shard
from batchwell.loader.scheduling import with_schedules
from batchwell.loader.state import Cursor, is_of_order, load_state, save_state
from batchwell.loader.torch_arguments import check_torch_arguments
from batchwell.loader.workers import EpochIterator, LoaderConfig, Workers
from batchwell.order.buckets import Buckets
from batchwell.order.orders import Order
from batchwell.order.plan import EpochPlan, Shard, Tail
from batchwell.transforms.pipeline import Stages
from batchwell.transforms.transform import global_states

_log = logging.getLogger("batchwell")
_SHARED_GENERATORS = (
    "The data or a transform draws from a global random generator, which worker threads share. The draws will not "
    "repeat with the seed, and code that seeds it to keep an image and its mask in step will misalign them. Pass "
    "processes=True or num_workers=0, or have a PerSample's function take `rng` and draw from that."
)

_NO_COPY = (
    "A DataLoader cannot be made from the attributes of a Loader. For accelerate's skip_first_batches and for "
    "transformers.Trainer, pass them batchwell.accelerate.prepare(loader)."
)


def _check_beside_batch_sampler(
    batch_sampler: object, batch_size: object, shuffle: object, sampler: object, pad_last: bool
) -> None:
    # Buckets always shuffles.
    given = {"batch_size": batch_size is not None, "sampler": sampler is not None, "pad_last": pad_last}
    given["shuffle"] = bool(shuffle) and not isinstance(batch_sampler, Buckets)
    for name in filter(given.get, given):
        raise ValueError(f"A batch_sampler gives the order and the size of the batches itself. Leave {name} out.")


def _why_empty(length: int, shard: Shard) -> str:
    if not length:
        return "This epoch has no batches, because the sampler gives no rows."
    if not shard.batch_size:
        return f"This epoch has fewer batches than there are ranks ({shard.world_size}), so drop_last=True leaves none."
    return (
        f"This epoch has no batches: its {length:,} rows do not fill one step of "
        f"{shard.batch_size * shard.world_size:,}, which drop_last=True leaves out. Lower batch_size, or use pad_last."
    )


def _warn_of_cautions(builder: BatchBuilder) -> None:
    for caution in builder.pipeline.cautions(builder.reader.columns):
        warnings.warn(caution, stacklevel=3)


class Loader:
    """A loader gives batches of `data`, made ahead on worker threads. Each pass is the next epoch.

    A batch depends only on the seed, the epoch and its positions in that epoch, and belongs to the caller.

    Args:
        data: A Dataset, a mix, or any object with `__len__` and `__getitem__`.
        batch_size: Rows in a batch, for each rank.
        shuffle: True picks "full" or "blocks" by what a row costs to read; either word pins it.
        seed: Keys the order and every random transform. It must be the same on all ranks.
        sampler: Gives the order instead: a Balanced, a Weighted, a function `(rng, epoch) -> rows`, or an iterable.
        batch_sampler: Gives whole batches, in place of `batch_size`: a Buckets, or an iterable of lists of rows.
        transforms: A stage `{field: [transform, ...]}`, or a list of stages.
        output: A field's name, or nested tuples of names, to yield instead of the dict.
        drop_last: Leave out a short last step.
        pad_last: Fill a short last batch, and add the bool field `valid` to every batch.
        shard: True for this process's rank in torch.distributed or JAX, False for all rows, or `(index, count)`.
        num_workers: By default this process's share of the cores; 0 works inline.
        processes: Work in processes, for Python code that holds the GIL.
        prefetch: How many batches are made ahead. By default enough for every worker, within 1 GiB.
        memory: Bytes, or a size such as "512MiB". It bounds decoded chunks, kept rows and the shuffle window.
        to: "numpy", "torch" or "jax".
        device: Where torch or JAX arrays go.
        pin_memory: Give pinned tensors, where torch has a CUDA device.
        max_errors: How many rows that raise DataError a rank may replace in an epoch. Adds the field `valid`.
        collate_fn: Makes the batch from a list of the transformed samples, as in torch.
        torch_arguments: DataLoader's other arguments are ignored if harmless, or else refused with their equivalent.
    """

    # Lightning reads this beside `sampler`.
    batch_sampler: Any = None
    dataset: Any
    num_workers: int
    drop_last: bool

    def __init__(
        self,
        data: Any = None,
        batch_size: int | None = None,
        shuffle: bool | Literal["full", "blocks"] = False,
        *,
        seed: int = 0,
        sampler: Any = None,
        batch_sampler: Any = None,
        transforms: Stages = None,
        output: Output | None = None,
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
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **torch_arguments: object,
    ) -> None:
        check_torch_arguments(torch_arguments, _ARGUMENTS)
        if not (collate_fn is None or callable(collate_fn)):
            raise TypeError(f"collate_fn must be a function of a list of samples, not {collate_fn!r:.80}.")
        if shuffle not in (True, False, None, "full", "blocks"):
            raise ValueError(f"shuffle must be True, False, 'full' or 'blocks', not {shuffle!r}.")
        if shuffle and sampler is not None:
            raise ValueError("A sampler gives the order itself. Pass either shuffle or sampler.")
        if drop_last and pad_last:
            raise ValueError("A short last batch is either dropped or padded. Pass one of drop_last and pad_last.")
        if processes and os.name != "posix":
            raise ValueError("processes=True needs Linux or macOS. Leave it out to work on threads.")
        check_target(to, device)
        if batch_sampler is not None:
            _check_beside_batch_sampler(batch_sampler, batch_size, shuffle, sampler, pad_last)
            self.batch_sampler = batch_sampler
        elif batch_size is None:
            raise TypeError("A Loader needs a batch_size, or a batch_sampler in its place.")
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._tail: Tail = "drop" if drop_last else "pad" if pad_last else "keep"
        self._shard = parse_shard(shard)
        given = data
        mix, data = (data, data._rows) if isinstance(data, Mix) else (None, data)
        self._table = data._table if isinstance(data, Dataset) else None
        seed = whole_number("seed", seed)
        workers = core_share() if num_workers is None else whole_number("num_workers", num_workers)
        ahead = None if prefetch is None else whole_number("prefetch", prefetch, 1)
        self._rows_from, self._transforms = data if self._table is None else self._table, transforms
        builder = BatchBuilder.of(
            self._rows_from,
            transforms,
            output,
            pad_last,
            whole_number("max_errors", max_errors),
            collate_fn and Collation(collate_fn, to == "torch"),
        )
        self._ordering = functools.partial(
            budget_and_order, builder.reader, self._table, mix, parse_bytes("memory", memory), seed
        )
        ranks = self._shard[1] if isinstance(self._shard, tuple) else launched_rank()[1] if self._shard else 1
        budget, self._order = self._ordering(shuffle, sampler, batch_sampler, ranks > 1)
        always_shuffles = mix is not None or isinstance(batch_sampler, Buckets)
        chooses = shuffle is True or (always_shuffles and not shuffle)
        # A state may be from any of these, since the choice goes by what a row costs to read.
        self._possible_shuffles: list[bool | str] = [True, "full"] if chooses else [shuffle] if shuffle else []
        self._traffic, self._epoch_traffic = Traffic(), Traffic()
        self._config = LoaderConfig(builder, budget, workers, processes, ahead, to, device, pin_memory)
        _warn_of_cautions(builder)
        # These are as on a DataLoader. A user's subclass may have set its own.
        for name, value in (("dataset", given), ("num_workers", workers), ("drop_last", bool(drop_last))):
            vars(self).setdefault(name, value)
        self._unfused: dict[str, None] = {}
        self._cursor = Cursor()
        self._asked_epoch: int | None = None
        self._costs, self._has_told_cost = Costs(), False
        self._skipped: list[tuple[int, str]] = []
        self._workers: Workers | None = None
        self._passes: weakref.WeakSet[EpochIterator] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_workers": None, "_passes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _passes=weakref.WeakSet())

    def __setattr__(self, name: str, value: object) -> None:
        # A user's subclass may keep attributes of its own under these names.
        if name in _FIXED_ARGUMENTS and "_passes" in vars(self) and type(self).__module__.startswith("batchwell."):
            raise AttributeError(
                f"A loader's {name} cannot change. Make a new Loader, and give it this one's state_dict() to go on."
            )
        super().__setattr__(name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            # Only code that copies a DataLoader asks for this, and its copy would lack the transforms and the order.
            if name == "timeout":
                raise TypeError(_NO_COPY)
            return super().__getattribute__(name)

    @property
    def batch_size(self) -> int | None:
        """This is the number of rows in a batch, for each rank, or None if a batch sampler decides it."""
        return self._batch_size

    @property
    def transforms(self) -> Stages:
        """These are the stages of transforms. New ones apply from the next pass on, which keeps the loader's place."""
        return self._transforms

    @transforms.setter
    def transforms(self, transforms: Stages) -> None:
        if "_passes" not in vars(self):
            self._transforms = transforms  # a subclass keeps its argument before it calls ours
            return
        old = self._config.builder
        new = BatchBuilder.of(self._rows_from, transforms, old.output, old.pad_last, old.max_errors, old.collation)
        if new.reader.columns.keys() != old.reader.columns.keys():
            raise ValueError("These transforms need other fields than the present ones do. Make a new Loader.")
        _warn_of_cautions(new)
        self._unfused = {}
        self._transforms, self._config = transforms, dataclasses.replace(self._config, builder=new)

    @property
    def sampler(self) -> Any:
        """This is where Lightning, and code written for torch's DataLoader, look for `set_epoch`."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded state's position applies only if it is of the same epoch."""
        self._asked_epoch = whole_number("epoch", epoch)

    def _asked(self) -> int | None:
        return self._order.asked_epoch() if self._asked_epoch is None else self._asked_epoch

    def _plan(self, epoch: int, shard: Shard, start: int = 0, first_world_size: int | None = None) -> EpochPlan:
        order = self._order
        plan = (
            order.continued(epoch, shard, start, first_world_size)
            if first_world_size
            else order.plan(epoch, shard, start)
        )
        # Ranks that each have a sampler of their own count the same positions, and would draw the same numbers.
        rank = self._order.draws_by_rank(launched_rank()[0]) if self._shard is False else 0
        return dataclasses.replace(plan, key=derive_key(plan.key, "rank", rank)) if rank else plan

    def _own_shard(self) -> Shard:
        return Shard(self._batch_size or 0, *find_rank(self._shard), self._tail)

    def __len__(self) -> int:
        """Return this rank's steps in a whole epoch, even after a resume."""
        running = any(one.running for one in self._passes)
        cursor = self._cursor if running else self._cursor.following(self._asked())
        return self._order.step_count(cursor.epoch, self._own_shard())

    def _own_workers(self, handover: Handover, shard: Shard) -> Workers:
        # After a fork, the locks and the workers are the parent's.
        workers = self._workers if self._workers and self._workers.process == os.getpid() else None
        if workers and workers.config is not self._config:
            # A pass that is still open goes on with the transforms that it began with.
            workers = None if any(one.running for one in self._passes) else workers.use(self._config)
        self._workers = workers or Workers(self._config, handover.pools, shard.world_size)
        return self._workers

    def _begin(self) -> tuple[Cursor, EpochPlan | None]:
        """Settle the next pass. It has no plan if a state was loaded at the end of the epoch that is asked for."""
        shard, cursor, order = self._own_shard(), self._cursor.following(self._asked()), self._order
        # An interleaved epoch keeps the order that it had on the ranks that began it.
        world_size = (cursor.world_size if cursor.under_way else shard.world_size) if order.interleaved else None
        is_over = cursor.finished and cursor.length
        plan = None if is_over else self._plan(cursor.epoch, shard, cursor.position, world_size)
        length = cursor.length if plan is None else plan.steps.length
        self._cursor = dataclasses.replace(cursor, length=length, resumes=False, rows=None, world_size=world_size)
        self._asked_epoch, self._skipped = None, []
        order.note_epoch()
        return self._cursor, plan

    def _skip(self, steps: int) -> None:
        """Make the next pass start this many steps into its epoch."""
        shard, epoch = self._own_shard(), self._cursor.following(self._asked()).epoch
        whole = self._plan(epoch, shard).steps
        position = whole.delivered(steps - 1) if steps else 0
        self._cursor, self._asked_epoch = Cursor(epoch, position, whole.length, world_size=shard.world_size), epoch

    def _coming_plan(self) -> EpochPlan:
        """Return the plan of the next epoch, as a single rank would have it. The loader keeps its place."""
        return self._plan(self._cursor.following(self._asked()).epoch, Shard(self._batch_size or 0))

    def _stop_pooling(self) -> None:
        """Never reuse a batch's memory. JAX may still copy from a NumPy array that it no longer refers to."""
        self.close()
        self._config = dataclasses.replace(self._config, pooled=False)

    def __iter__(self) -> Iterator[Any]:
        # A generator does nothing until its first batch is asked for. Lightning relies on that.
        cursor, plan = self._begin()
        if not plan:
            if self._order.row_count and not cursor.position:
                warnings.warn(_why_empty(cursor.length or 0, self._own_shard()), stacklevel=2)
            cursor.position = cursor.length or 0
            return
        config, steps = self._config, plan.steps
        handover = make_handover(config.to, config.device, config.pin_memory)
        handover.check_steps(steps, has_collate_fn=config.builder.collation is not None)
        config.builder.pipeline.run_trial(config.builder.reader.columns)
        on_threads = config.workers and not config.processes
        # This thread only waits until the first batch, so whatever draws meanwhile is a worker.
        before = global_states() if on_threads and config.builder.runs_users_code and not self._costs.batches else None
        workers = self._own_workers(handover, steps.shard)
        self._epoch_traffic = Traffic()
        plan, cost = with_schedules(plan, config.budget, config.builder.reader.columns)
        if cost and not self._has_told_cost:
            self._has_told_cost = True
            warnings.warn(cost, stacklevel=2)
        current = EpochIterator(workers, plan, handover, (self._traffic, self._epoch_traffic))
        self._passes.add(current)
        try:
            for step in range(count := len(plan)):
                ready = [self._take(current)]
                if before and not step and before != global_states():
                    warnings.warn(_SHARED_GENERATORS, stacklevel=2)
                # A look at another pass in the meantime does not move this one's place.
                cursor.position = steps.delivered(step)
                if self._cursor is not cursor:
                    self._cursor = cursor
                # A caller that knows the length never asks again after the last batch.
                if step == count - 1:
                    current.stop()
                yield ready.pop()
        except Stopped:
            return
        except KeyboardInterrupt:
            workers.stop_processes()
            raise
        finally:
            current.stop()

    def _take(self, current: EpochIterator) -> Any:
        started = time.perf_counter()
        result = current.next()
        costs = self._costs
        costs.wait_seconds += time.perf_counter() - started
        for row, message in result.skipped:
            if len(self._skipped) >= self._config.builder.max_errors:
                raise too_many_errors(message, len(self._skipped))
            _log.warning("Skipped row %d: %s", row, printable(message))
            self._skipped.append((row, message))
        self._unfused |= dict.fromkeys(result.unfused)
        costs.batches += 1
        costs.samples += result.samples
        if result.costs:
            costs.add(result.costs)
        return current.deliver(result)

    @functools.cached_property
    def _fingerprint(self) -> str:
        length = self._order.row_count
        # Of a foreign Dataset only the length is known.
        if self._table is None:
            return f"{length} items"
        return digest(length, *(column.fingerprint() for column in self._table.columns.values()))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch taken. It is small, JSON-able, and the same on every rank."""
        cursor = self._cursor if self._asked() is None else self._cursor.following(self._asked())
        return save_state(cursor, self._fingerprint, self._order)

    def _as_when_saved(self, state: Any) -> tuple[LoaderConfig, Order]:
        """Return the shuffle that a state is from. Over URLs, that also depends on whether there were other ranks."""
        if not is_of_order(state, self._order):
            for shuffle, among_ranks in itertools.product(self._possible_shuffles, (False, True)):
                with warnings.catch_warnings(action="always", record=True) as costs:
                    budget, order = self._ordering(shuffle, None, self.batch_sampler, among_ranks)
                if is_of_order(state, order):
                    for cost in costs:
                        warnings.warn(cost.message, stacklevel=3)
                    return dataclasses.replace(self._config, budget=budget), order
        return self._config, self._order

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`. The batch size and the number of ranks may have changed.

        Raises ValueError for a state from other data or another order.
        """
        config, order = self._as_when_saved(state)
        cursor, order = load_state(state, self._fingerprint, order)
        if config is not self._config:
            self.close()
        self._cursor, self._order, self._config, self._asked_epoch = cursor, order, config, None
        self._order.note_epoch()

    def stats(self) -> dict[str, Any]:
        """Return figures for all the batches taken so far, and the requests and the skipped rows of the latest pass."""
        costs = self._costs
        return {
            "shuffle": self._order.mode,
            "workers": self._config.workers,
            **vars(costs),
            "read_amplification": costs.bytes_read / max(1, costs.bytes_delivered),
            "requests": self._traffic.requests,
            "bytes_fetched": self._traffic.bytes,
            "requests_per_sample": self._traffic.requests / max(1, costs.samples),
            "bytes_fetched_per_sample": self._traffic.bytes / max(1, costs.samples),
            "epoch_requests": self._epoch_traffic.requests,
            "epoch_bytes_fetched": self._epoch_traffic.bytes,
            "unfused": list(dict.fromkeys([*self._config.builder.pipeline.unfused, *self._unfused])),
            "skipped_rows": [row for row, _ in self._skipped],
        }

    def close(self) -> None:
        """End any pass, stop the workers, and free memory and files. Another pass takes them again."""
        if self._workers:
            self._workers.stop_processes()
        for one in list(self._passes):
            one.stop()
        self._workers = None
        for column in self._config.builder.reader.columns.values():
            column.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._order.row_count:,} rows, batch_size={self._batch_size}, shuffle={self._order.mode!r})"


_ARGUMENTS = list(inspect.signature(Loader).parameters)[:-1]
_FIXED_ARGUMENTS = set(_ARGUMENTS) - {"transforms"}
