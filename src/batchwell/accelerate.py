"""Fits a Loader to Hugging Face's accelerate, and so to `transformers.Trainer`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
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

    # The real rows of the last step, over all ranks, or -1 if there is no padding to trim.
    remainder: int = -1
    end_of_dataloader: bool = False


class _ExactGather:
    """Gathers each real row once, in place of the Trainer's `gather_function`, from batches of any sizes.

    The Trainer repeats a batch's loss by its own batch size, and so would weigh a short batch like a whole one.
    """

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._accelerator = trainer.accelerator
        self._loss_repeats = trainer.args.eval_batch_size
        self._engine = engine
        # The loss, if there is one, is the first thing that the Trainer gathers in a step.
        self.expects_loss = True

    def _real_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a result with an entry for each of this rank's real rows."""
        count = self._engine.real_rows
        if self.expects_loss and tensor.shape == (self._loss_repeats,):
            return tensor[torch.arange(count) % len(tensor)]
        return tensor[:count] if self._engine.tail == "pad" or not count else tensor

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = self._real_rows(tensor if tensor.ndim else tensor[None])
        self.expects_loss = False
        sizes = self._accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = torch.cat([tensor, tensor.new_zeros((max(sizes) - len(tensor), *tensor.shape[1:]))])
        parts = self._accelerator.gather(padded).tensor_split(len(sizes))
        rank_results = [part[:size] for part, size in zip(parts, sizes, strict=True)]
        # The ranks that share one model's tensors have the same rows.
        return torch.cat(rank_results[:: ranks_in_replica()])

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
    engine = engine_of(loader)
    usual_tail = engine.tail
    progress = _Progress()
    gather = None
    if trainer := calling_object("transformers", "Trainer.evaluation_loop"):
        # The loop puts its own function back when it ends.
        trainer.gather_function = gather = _ExactGather(trainer, engine)
        engine.tail = _unpadded_tail(engine)
    elif trainer := calling_object("transformers", "Trainer.train"):
        seed = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
        engine.adopt_seed(engine.seeds.of_trainer(seed))
    if skipped is not None:
        engine.skip(skipped)
    state._add_dataloader(progress)  # noqa: SLF001
    try:
        step_start = engine.next_cursor().position
        for batch in loader:
            if engine.cursor.finished:
                progress.end_of_dataloader = True
                if engine.tail == "even":
                    progress.remainder = engine.cursor.position - step_start
            step_start = engine.cursor.position
            if gather:
                gather.expects_loss = True
            yield send_to_device(batch, PartialState().device)
    finally:
        engine.tail = usual_tail
        state._remove_dataloader(progress)  # noqa: SLF001


@dataclass
class _LateStart:
    """An iteration that starts at the first step that is asked of it."""

    loader: Loader
    batches: Iterator[Any] | None = None

    def batch(self, step: int) -> Any:
        if self.batches is None:
            self.batches = _batches(self.loader, skipped=step)
        return next(self.batches)


class _Steps:
    """The batch sampler from which `skip_first_batches` makes a DataLoader.

    For each step it gives a function that returns the batch, so a step that is skipped costs nothing.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.set_epoch = loader.set_epoch

    def __iter__(self) -> Iterator[Callable[[], Any]]:
        iteration = _LateStart(self._loader)
        return (functools.partial(iteration.batch, step) for step in range(len(self)))

    def __len__(self) -> int:
        return len(self._loader)


class _Rows:
    """The dataset of that DataLoader, which gets those functions in place of indices."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return engine_of(self._loader).ordering.length

    def __getitems__(self, get_batch: Callable[[], Any]) -> Any:
        return get_batch()


class _Prepared:
    """Gives a loader's batches, and has the attributes of a DataLoader that accelerate and Trainer read."""

    sampler = prefetch_factor = None

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.batch_size = loader.batch_size
        self.dataset = _Rows(loader)
        self.batch_sampler = _Steps(loader)
        self.set_epoch = loader.set_epoch
        self.state_dict = loader.state_dict
        self.load_state_dict = loader.load_state_dict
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
