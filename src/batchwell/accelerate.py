"""Fits a Loader to Hugging Face's accelerate, and so to `transformers.Trainer`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.state import GradientState, PartialState
from accelerate.utils import recursively_apply, send_to_device

from batchwell.loader.callers import calling_object
from batchwell.loader.engine import Engine
from batchwell.loader.loader import Loader, engine_of
from batchwell.loader.ranks import ranks_in_replica
from batchwell.order.steps import Tail

__all__ = ["prepare"]


@dataclass(eq=False)
class _Progress:
    """What accelerate asks of an iteration, to trim the padding of its last step and to end an accumulation there."""

    remainder: int
    end_of_dataloader: bool = False


class _ExactGather:
    """Gathers each real row once, in place of the Trainer's `gather_function`, from batches of any sizes.

    The Trainer repeats a batch's loss by its own batch size, and so would weigh a short batch like a whole one.
    """

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._accelerator, self._loss_repeats, self._engine = trainer.accelerator, trainer.args.eval_batch_size, engine
        self.expects_loss = True

    def _gather(self, tensor: Any) -> Any:
        rows, tensor = self._engine.real_rows, tensor if tensor.ndim else tensor[None]
        if self.expects_loss and tensor.shape == (self._loss_repeats,):
            tensor = tensor[torch.arange(rows) % len(tensor)]
        elif self._engine.tail == "pad" or not rows:
            tensor = tensor[:rows]
        self.expects_loss, accelerator = False, self._accelerator
        sizes = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = torch.cat([tensor, tensor.new_zeros((max(sizes) - len(tensor), *tensor.shape[1:]))])
        parts = accelerator.gather(padded).tensor_split(len(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)][:: ranks_in_replica()])

    def __call__(self, results: Any) -> Any:
        return recursively_apply(self._gather, results)


def _unpadded_tail(engine: Engine) -> Tail:
    """Return the tail that pads only where some rank would otherwise have no rows in the last step."""
    if engine.tail == "even":
        with contextlib.suppress(ValueError):
            engine.order.step_count(engine.next_cursor().epoch, replace(engine.rank_slice(), tail="keep"))
            return "keep"
    return engine.tail


def _batches(loader: Loader, skipped: int | None = None) -> Iterator[Any]:
    """Yield an iteration on accelerate's device. With `skipped`, it starts that many steps into its epoch."""
    state = GradientState()
    if not (hasattr(state, "_add_dataloader") and hasattr(state, "_remove_dataloader")):
        raise ImportError("This version of accelerate cannot be told of a loader. Install accelerate 1.16.")
    engine, progress, gather = engine_of(loader), _Progress(-1), None
    usual_tail = engine.tail
    if trainer := calling_object("transformers", "Trainer.evaluation_loop"):
        # The loop puts its own function back when it ends.
        trainer.gather_function = gather = _ExactGather(trainer, engine)
        engine.tail = _unpadded_tail(engine)
    elif trainer := calling_object("transformers", "Trainer.train"):
        arguments = trainer.args
        engine.adopt_seed(
            engine.seeds.of_trainer(arguments.seed if arguments.data_seed is None else arguments.data_seed)
        )
    if skipped is not None:
        engine.skip(skipped)
    state._add_dataloader(progress)  # noqa: SLF001
    try:
        before = engine.next_cursor().position
        for batch in loader:
            if engine.cursor.finished:
                progress.end_of_dataloader = True
                progress.remainder = engine.cursor.position - before if engine.tail == "even" else -1
            before = engine.cursor.position
            if gather:
                gather.expects_loss = True
            yield send_to_device(batch, PartialState().device)
    finally:
        engine.tail = usual_tail
        state._remove_dataloader(progress)  # noqa: SLF001


class _Steps:
    """The batch sampler from which `skip_first_batches` makes a DataLoader.

    It gives a ticket for each step, which costs nothing to skip. The first that is used starts the iteration.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    def __iter__(self) -> Iterator[tuple[list[Iterator[Any]], int]]:
        started: list[Iterator[Any]] = []
        return ((started, step) for step in range(len(self)))

    def __len__(self) -> int:
        return len(self._loader)


class _Rows:
    """The dataset of that DataLoader, which gives a whole batch for a ticket."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return engine_of(self._loader).ordering.length

    def __getitems__(self, ticket: tuple[list[Iterator[Any]], int]) -> Any:
        started, step = ticket
        if not started:
            started.append(_batches(self._loader, step))
        return next(started[0])


class _Prepared:
    """Gives a loader's batches, and has the attributes of a DataLoader that accelerate and Trainer read."""

    sampler = prefetch_factor = None

    def __init__(self, loader: Loader) -> None:
        self._loader, self.batch_size = loader, loader.batch_size
        self.dataset, self.batch_sampler = _Rows(loader), _Steps(loader)
        self.set_epoch, self.state_dict, self.load_state_dict = (
            loader.set_epoch,
            loader.state_dict,
            loader.load_state_dict,
        )
        # A DataLoader without one would take a draw from the model's generator, and only in a resumed run.
        self.generator = torch.Generator()

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        return batch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return _batches(self._loader)


def prepare(loader: Loader | str) -> Any:
    """Return what accelerate and Trainer can use as a prepared DataLoader. The loader needs `to="torch"`.

    Its batches are on accelerate's device, and it works with `skip_first_batches`. If the loader does not shuffle,
    its last step is from now on padded to be equal on all ranks, and `gather_for_metrics` removes that padding.
    Within a Trainer, a name stands for that loader in its dict of evaluation sets.
    """
    if isinstance(loader, str) and (trainer := calling_object("transformers", "Trainer.")):
        loader = trainer.eval_dataset[loader]
    if not isinstance(loader, Loader):
        raise TypeError(f"prepare takes a batchwell.Loader, not a {type(loader).__name__}.")
    engine = engine_of(loader)
    if engine.config.to != "torch":
        raise ValueError("accelerate works with tensors. Make the loader with to='torch'.")
    if engine.tail == "keep" and engine.order.mode == "none" and loader.batch_size:
        engine.tail = "even"
    return _Prepared(loader)
