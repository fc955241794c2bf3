"""Defines the Loader, which checks its arguments and leaves the work to an `Engine`."""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self

from batchwell._native.threads import core_share
from batchwell.dataset.dataset import Dataset, table_of
from batchwell.dataset.mix import Mix, parts_of
from batchwell.errors import parse_bytes, whole_number
from batchwell.loader import lightning_loop
from batchwell.loader.batches import BatchBuilder, Collation, Output
from batchwell.loader.callers import calling_line
from batchwell.loader.engine import Engine
from batchwell.loader.handover import check_target
from batchwell.loader.ordering import Ordering
from batchwell.loader.placement import WorkerOptions
from batchwell.loader.ranks import ShardArgument, count_of_ranks, parse_shard
from batchwell.loader.seeds import SeedSource
from batchwell.loader.torch_arguments import check_torch_arguments
from batchwell.loader.workers import LoaderConfig
from batchwell.order.buckets import Buckets
from batchwell.order.steps import Tail
from batchwell.transforms.pipeline import Stages

_NO_COPY = (
    "A DataLoader cannot be made from the attributes of a Loader. For accelerate's skip_first_batches and for "
    "transformers.Trainer, pass them batchwell.accelerate.prepare(loader)."
)


def _check_beside_batch_sampler(
    batch_sampler: object, batch_size: object, shuffle: object, sampler: object, pad_last: bool
) -> None:
    # Buckets cuts whatever stream it is given.
    given = {"batch_size": batch_size is not None, "pad_last": pad_last}
    if not isinstance(batch_sampler, Buckets):
        given |= {"sampler": sampler is not None, "shuffle": bool(shuffle)}
    for name in filter(given.get, given):
        raise ValueError(f"A batch_sampler gives the order and the size of the batches itself. Leave {name} out.")


def _seed_source(seed: object, data: object, ordering: Ordering, batch_size: int, shard: ShardArgument) -> SeedSource:
    fields = ordering.table.columns.items() if ordering.table else ()
    schema = str([(name, column.field.dtype.name) for name, column in fields] or type(data).__name__)
    kind = str((schema, ordering.shuffles, ordering.is_sampled, bool(batch_size), calling_line()))
    return SeedSource(None if seed is None else whole_number("seed", seed), kind, f"{ordering.length} {schema}", shard)


class Loader:
    """Gives batches of `data`, made ahead by workers. Each iteration is the next epoch.

    A batch depends only on the seed, the epoch and its positions in that epoch, and belongs to the caller.

    Args:
        data: A Dataset, a mix, or any object with `__len__` and `__getitem__`.
        batch_size: Rows in a batch, for each rank.
        shuffle: True picks "full" or "blocks" by what a row costs to read; either word pins it.
        seed: Keys the order and every random transform. By default each loader has one of its own, which repeats with
            the program and with the seed that torch was given, and is the same on all ranks.
        sampler: Gives the order instead: one of `bw.samplers`, a function `(rng, epoch) -> rows`, or an iterable.
        batch_sampler: Gives whole batches, in place of `batch_size`: a Buckets, or an iterable of lists of rows.
        transforms: A stage `{field: [transform, ...]}`, or a list of stages.
        output: A field's name, or nested tuples of names, to yield instead of the dict.
        drop_last: Leave out a short last step.
        pad_last: Fill a short last batch, and add the bool field `valid` to every batch.
        shard: True for this process's rank in torch.distributed or JAX, False for all rows, or `(index, count)`.
        num_workers: By default this process's share of the cores; 0 works inline.
        processes: By default the loader chooses. True always works in new processes. False never does, and says that
            the data is thread-safe.
        prefetch: How many batches are made ahead. By default enough for every worker, within 1 GiB.
        memory: Bytes, or a size such as "512MiB". It bounds the decoded data that is cached.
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
        seed: int | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        transforms: Stages = None,
        output: Output | None = None,
        drop_last: bool = False,
        pad_last: bool = False,
        shard: bool | tuple[int, int] | None = None,
        num_workers: int | None = None,
        processes: bool | None = None,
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
            raise ValueError("processes=True needs Linux or macOS. Leave it out.")
        check_target(to, device)
        if batch_sampler is not None:
            _check_beside_batch_sampler(batch_sampler, batch_size, shuffle, sampler, pad_last)
            self.batch_sampler = batch_sampler
        elif batch_size is None:
            raise TypeError("A Loader needs a batch_size, or a batch_sampler in its place.")
        rows_in_batch = 0 if batch_size is None else whole_number("batch_size", batch_size, 1)
        tail: Tail = "drop" if drop_last else "pad" if pad_last else "keep"
        shard = parse_shard(shard)
        memory = parse_bytes("memory", memory)
        max_errors = whole_number("max_errors", max_errors)
        workers = WorkerOptions(
            count=core_share() if num_workers is None else whole_number("num_workers", num_workers),
            count_is_given=num_workers is not None,
            processes=None if processes is None else bool(processes),
            persistent=bool(torch_arguments.get("persistent_workers")),
            prefetch=None if prefetch is None else whole_number("prefetch", prefetch, 1),
        )
        mix = parts_of(data) if isinstance(data, Mix) else None
        table = mix.rows if mix else table_of(data) if isinstance(data, Dataset) else None
        self._transforms = transforms
        self._builder_for = functools.partial(
            BatchBuilder.of,
            data if table is None else table,
            output=output,
            pad_last=pad_last,
            max_errors=max_errors,
            collation=collate_fn and Collation(collate_fn, to == "torch"),
            data_is_thread_safe=workers.processes is False,
        )
        builder = self._builder_for(transforms)
        among_ranks = count_of_ranks(shard) > 1
        columns, length = builder.reader.columns, builder.reader.length
        ordering = Ordering(columns, length, table, mix, memory, shuffle, sampler, batch_sampler, among_ranks)
        seeds = _seed_source(seed, data, ordering, rows_in_batch, shard)
        budgets = ordering.budgets()
        order = ordering.choose(budgets, seeds.derived() if seeds.given is None else seeds.given)
        ordering.warn(order, budgets, may_refuse=True)
        # These are as on a DataLoader. A user's subclass may have set its own.
        for name, value in (("dataset", data), ("num_workers", workers.count), ("drop_last", bool(drop_last))):
            vars(self).setdefault(name, value)
        config = LoaderConfig(builder, budgets, memory, workers, to, device, pin_memory)
        self._engine = Engine(ordering, order, seeds, config, rows_in_batch, tail, shard)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _engine=copy.copy(self._engine))
        return other

    def __setattr__(self, name: str, value: object) -> None:
        # A user's subclass may keep attributes of its own under these names.
        if name in _FIXED_ARGUMENTS and "_engine" in vars(self) and type(self).__module__.startswith("batchwell."):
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
        """Rows in a batch, for each rank, or None if a batch sampler decides it."""
        return self._engine.batch_size or None

    @property
    def transforms(self) -> Stages:
        """The stages of transforms. New ones apply from the next iteration on, which keeps the loader's place."""
        return self._transforms

    @transforms.setter
    def transforms(self, transforms: Stages) -> None:
        if "_engine" not in vars(self):
            self._transforms = transforms  # a subclass keeps its argument before it calls ours
            return
        builder = self._builder_for(transforms)
        if builder.reader.columns.keys() != self._engine.config.builder.reader.columns.keys():
            raise ValueError("These transforms need other fields than the present ones do. Make a new Loader.")
        self._transforms = transforms
        self._engine.configure(builder=builder)

    @property
    def sampler(self) -> Any:
        """Where Lightning, and code written for torch's DataLoader, look for `set_epoch`."""
        return SimpleNamespace(set_epoch=self._set_epoch_of_sampler)

    def _set_epoch_of_sampler(self, epoch: int) -> None:
        if not lightning_loop.is_set_by_lightning(self):
            self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch. A loaded state's position applies only if it is of the same epoch."""
        self._engine.asked_epoch = whole_number("epoch", epoch)

    def __len__(self) -> int:
        """Return this rank's steps in a whole epoch, even after a resume."""
        return self._engine.step_count()

    def __bool__(self) -> bool:
        # `loader or other` must not need the length, which depends on the ranks.
        return True

    def __iter__(self) -> Iterator[Any]:
        # A generator does nothing until its first batch is asked for. Lightning relies on that.
        lightning_loop.begin_iteration(self, self._engine)
        yield from self._engine.batches()

    def batch(self, rows: Any) -> Any:
        """Return the batch of a slice, list or array of rows, made on this thread so that a debugger can stop in it.

        A bad row raises, whatever `max_errors` is. The loader's place does not move.
        """
        return self._engine.batch_of(rows)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch taken. It is small, JSON-able, and the same on every rank."""
        return self._engine.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration go on from `state`. The batch size, memory and number of ranks may have changed.

        Raises:
            ValueError: The state is from other data or another order.
        """
        self._engine.load_state(state)
        lightning_loop.note_state(self, state)

    def stats(self) -> dict[str, Any]:
        """Return figures for all the batches taken so far, and the latest iteration's requests and skipped rows."""
        return self._engine.stats()

    def close(self) -> None:
        """End any iteration, stop the workers, and free memory and files. Another iteration takes them again."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        order = self._engine.order
        return f"Loader({order.stream.row_count:,} rows, batch_size={self.batch_size}, shuffle={order.mode!r})"


def engine_of(loader: Loader) -> Engine:
    """Return the inside of a loader. It is for use inside the package."""
    return loader._engine  # noqa: SLF001


_ARGUMENTS = list(inspect.signature(Loader).parameters)[:-1]
_FIXED_ARGUMENTS = set(_ARGUMENTS) - {"transforms"}
