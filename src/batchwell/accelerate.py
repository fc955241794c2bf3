"""Fits a Loader to Hugging Face's accelerate, and so to `transformers.Trainer`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.state import GradientState, PartialState
from accelerate.utils import send_to_device

from batchwell.loader.loader import Loader, engine_of

__all__ = ["prepare"]


@dataclass(eq=False)
class _Progress:
    """This is what accelerate asks of a pass, to trim the padding of its last step and to end an accumulation there."""

    remainder: int
    end_of_dataloader: bool = False


def _batches(loader: Loader, skipped: int | None = None) -> Iterator[Any]:
    """Yield a pass on accelerate's device. With `skipped`, it starts that many steps into its epoch."""
    state = GradientState()
    if not (hasattr(state, "_add_dataloader") and hasattr(state, "_remove_dataloader")):
        raise ImportError("This version of accelerate cannot be told of a loader. Install accelerate 1.16.")
    engine, progress = engine_of(loader), _Progress(-1)
    if skipped is not None:
        engine.skip(skipped)
    state._add_dataloader(progress)
    try:
        before = engine.next_cursor().position
        for batch in loader:
            if engine.cursor.finished:
                progress.end_of_dataloader = True
                progress.remainder = engine.cursor.position - before if engine.tail == "even" else -1
            before = engine.cursor.position
            yield send_to_device(batch, PartialState().device)
    finally:
        state._remove_dataloader(progress)


class _Steps:
    """This is the batch sampler from which `skip_first_batches` makes a DataLoader.

    It gives a ticket for each step, which costs nothing to skip. The first that is used starts the pass.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    def __iter__(self) -> Iterator[tuple[list[Iterator[Any]], int]]:
        started: list[Iterator[Any]] = []
        return ((started, step) for step in range(len(self)))

    def __len__(self) -> int:
        return len(self._loader)


class _Rows:
    """This is the dataset of that DataLoader, which gives a whole batch for a ticket."""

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
    """This gives a loader's batches, and has the attributes of a DataLoader that accelerate and Trainer read."""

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


def prepare(loader: Loader) -> Any:
    """Return what accelerate and Trainer can use as a prepared DataLoader. The loader needs `to="torch"`.

    Its batches are on accelerate's device, and it works with `skip_first_batches`. If the loader does not shuffle,
    its last step is from now on padded to be equal on all ranks, and `gather_for_metrics` removes that padding.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"prepare takes a batchwell.Loader, not a {type(loader).__name__}.")
    engine = engine_of(loader)
    if engine.config.to != "torch":
        raise ValueError("accelerate works with tensors. Make the loader with to='torch'.")
    if engine.tail == "keep" and engine.order.mode == "none" and loader.batch_size:
        engine.tail = "even"
    return _Prepared(loader)
