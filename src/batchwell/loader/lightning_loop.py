"""Keeps a loader in step with the Lightning trainer that trains on it.

Lightning saves and loads a loader's state, and sets its epoch. But after a resume it drops the state if the module has
asked for `estimated_stepping_batches`, and it miscounts epochs under `max_steps` or from an epoch's last step. It has
no hook for a loader, so the loader finds the loop among its callers and reads the loop's own counters.
"""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any

from batchwell.loader.callers import calling_object
from batchwell.loader.engine import Engine


@dataclass
class _Stream:
    """The place of one of a run's training loaders. It outlives the loader, which Lightning may make again."""

    # A checkpoint's state that no iteration has taken up yet.
    restored: dict[str, Any] | None = None
    # Of the latest iteration.
    epoch: int | None = None
    seed: int = 0


_streams: weakref.WeakKeyDictionary[Any, dict[int, _Stream]] = weakref.WeakKeyDictionary()


def _trained_on(loader: object) -> tuple[Any, _Stream] | None:
    """Return the calling fit loop and the loader's stream, if it is one of that loop's training loaders."""
    if not ("lightning" in sys.modules or "pytorch_lightning" in sys.modules):
        return None
    loop = calling_object("lightning", "_FitLoop.")
    loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
    numbers = [number for number, other in enumerate(loaders) if other is loader]
    return (loop, _streams.setdefault(loop, {}).setdefault(numbers[0], _Stream())) if numbers else None


def is_set_by_lightning(loader: object) -> bool:
    """Tell whether `begin_iteration` will set the epoch, so that the one from the calling loop can be ignored."""
    return _trained_on(loader) is not None


def note_state(loader: object, state: dict[str, Any]) -> None:
    """Keep a state that the calling loop has loaded, until an iteration begins."""
    if place := _trained_on(loader):
        place[1].restored = state


def _count_epoch_as_started(loop: Any) -> None:
    """Count the epoch, as Lightning fails to after a resume from an epoch's last step.

    Its later checkpoints would otherwise replay an epoch.
    """
    progress = loop.epoch_progress
    if progress.current.ready == progress.current.started == progress.current.processed:
        progress.increment_ready()
        progress.increment_started()


def _next_epoch(loop: Any, stream: _Stream) -> int:
    if state := stream.restored:
        # Lightning's count of batches tells whether it goes on with the saved epoch, even if none of it is left.
        goes_on = loop.batch_idx >= 0 or not state["position"]
        return int(state["epoch"]) + (not goes_on)
    return int(loop.trainer.current_epoch) if stream.epoch is None else stream.epoch + 1


def _count_rows_as_floats(trainer: Any, *_: object, **__: object) -> None:
    for metric in (getattr(trainer, "_results", None) or {}).values():
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)


def _keep_means_exact(trainer: Any) -> None:
    """Mend `log(sync_dist=True)`, which rounds the ranks' mean number of rows down, and ours differ by a row."""
    hooks = [f"on_{stage}_batch_end" for stage in ("train", "validation", "test")]
    if not any(getattr(callback, hooks[0]) is _count_rows_as_floats for callback in trainer.callbacks):
        package = "lightning.pytorch" if "lightning.pytorch" in sys.modules else "pytorch_lightning"
        trainer.callbacks.append(callback := sys.modules[package].Callback())
        vars(callback).update(dict.fromkeys(hooks, _count_rows_as_floats))


def begin_iteration(loader: object, engine: Engine) -> None:
    """Set the loader's place, if Lightning is asking for the first batch of a training epoch."""
    if engine.shard and (trainer := calling_object("lightning", "Trainer.")) and trainer.world_size > 1:
        _keep_means_exact(trainer)
    if not (place := _trained_on(loader)):
        return
    loop, stream = place
    try:
        # A callback may look at the loader too, which is no part of the run.
        if calling_object("lightning", "_DataFetcher.__next__") is not loop._data_fetcher:  # noqa: SLF001
            return
        dropped_states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []  # noqa: SLF001
        loop._combined_loader._load_state_dicts(dropped_states)  # noqa: SLF001
        epoch = _next_epoch(loop, stream)
        _count_epoch_as_started(loop)
    except AttributeError as error:
        raise RuntimeError(
            f"This version of Lightning has no {error.name}, which an exact resume relies on. Upgrade Batchwell, or "
            "install lightning 2.6."
        ) from error
    asked = engine.asked_epoch
    if stream.restored:
        engine.load_state(stream.restored)
    elif stream.epoch is not None:
        engine.adopt_seed(stream.seed)
    engine.asked_epoch = epoch if asked is None else asked
    stream.restored = None
    stream.epoch = engine.asked_epoch
    stream.seed = engine.seed()
