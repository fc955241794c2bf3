"""Provides a Lightning data module over a recipe."""

from __future__ import annotations

import functools
import operator
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from batchwell.loader.loader import Loader, engine_of
from batchwell.recipe.recipe import Recipe

try:
    import lightning
    from lightning.pytorch import LightningDataModule, Trainer
    from lightning.pytorch.utilities import CombinedLoader
except ImportError as error:
    raise ImportError("This needs the package lightning. Install it, or Batchwell's 'lightning' extra.") from error

__all__ = ["DataModule"]

_SECTION_OF_STAGE = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}
_COUNTERS = (
    *(f"fit_loop.epoch_progress.current.{name}" for name in ("ready", "started", "processed")),
    *(f"fit_loop.epoch_progress.increment_{name}" for name in ("ready", "started")),
    "fit_loop.batch_idx",
    "fit_loop.total_batch_idx",
    "distributed_sampler_kwargs",
)


class _TrainingLoader(Loader):
    """This loader lets its data module say where each pass starts, when the pass's first batch is asked for."""

    # This keeps Lightning from setting the epoch: after a resume under max_steps, its count is one ahead.
    sampler = None

    def __init__(self, before_pass: Callable[[Loader], None], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._before_pass = before_pass

    def __iter__(self) -> Iterator[Any]:
        self._before_pass(self)
        yield from super().__iter__()


def _require_counters(trainer: Trainer) -> None:
    """Raise unless the trainer has the undocumented counters by which a resume finds its place."""
    for path in _COUNTERS:
        try:
            operator.attrgetter(path)(trainer)
        except AttributeError:
            raise RuntimeError(
                f"Lightning {lightning.__version__} has no trainer.{path}, which an exact resume relies on. Upgrade "
                "Batchwell, or install lightning 2.6."
            ) from None


def _count_epoch_as_started(trainer: Trainer) -> None:
    """Count the epoch, as Lightning fails to after a resume from an epoch's last step.

    Its later checkpoints would otherwise replay an epoch.
    """
    progress: Any = trainer.fit_loop.epoch_progress
    if progress.current.ready == progress.current.started == progress.current.processed:
        progress.increment_ready()
        progress.increment_started()


class BaseDataModule(LightningDataModule):
    """This base shards, resumes and closes the loaders that a subclass makes."""

    def __init__(self) -> None:
        super().__init__()
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        # These are the loader that is being trained on, and a checkpoint's state that no pass has taken up yet.
        self._training: Loader | None = None
        self._restored: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_loaders": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())

    def _make_loader(self, section: str, kind: Callable[..., Loader], shard: bool | tuple[int, int]) -> Loader:
        """Make the loader of a section by calling `kind`, which is Loader or takes the same arguments."""
        raise NotImplementedError

    def _loader(self, section: str, kind: Callable[..., Loader] = Loader) -> Loader:
        shard: bool | tuple[int, int] = True
        if self.trainer is not None:
            _require_counters(self.trainer)
            # This is not the global rank, since ranks that share one model's tensors need the same batches.
            ranks = self.trainer.distributed_sampler_kwargs
            shard = (ranks["rank"], ranks["num_replicas"]) if ranks else (0, 1)
        loader = self._make_loader(section, kind, shard)
        self._loaders.add(loader)
        return loader

    def train_dataloader(self) -> Loader:
        return self._loader("train", functools.partial(_TrainingLoader, self._before_pass))

    def val_dataloader(self) -> Loader:
        return self._loader("val")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("predict")

    def _next_epoch(self, trainer: Trainer) -> int:
        if state := self._restored:
            # Lightning's count of batches tells whether it goes on with the saved epoch, even if none of it is left.
            goes_on = trainer.fit_loop.batch_idx >= 0 or not state["position"]
            return int(state["epoch"]) + (not goes_on)
        # A trainer that has taken no batch yet starts a new run.
        if self._training is None or trainer.fit_loop.total_batch_idx < 0:
            return trainer.current_epoch
        return int(self._training.state_dict()["epoch"]) + 1

    def _before_pass(self, loader: Loader) -> None:
        trainer = self.trainer
        # A callback may look at a loader of its own, which is no part of the run.
        if trainer and not (trainer.training and loader in CombinedLoader(trainer.train_dataloader).flattened):
            return
        if self._restored:
            loader.load_state_dict(self._restored)
        if trainer:
            loader.set_epoch(self._next_epoch(trainer))
            _count_epoch_as_started(trainer)
        self._training, self._restored = loader, None

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the training stream. Lightning drops it if `estimated_stepping_batches` is used."""
        state = self._restored or (None if self._training is None else self._training.state_dict())
        return {"train": state} if state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict.get("train")

    def teardown(self, stage: str | None = None) -> None:
        """Stop the loaders' workers, and release their memory and files."""
        for loader in list(self._loaders):
            loader.close()
        self._restored = None

    def on_exception(self, exception: BaseException) -> None:
        # Lightning skips teardown after an error.
        BaseDataModule.teardown(self)


class DataModule(BaseDataModule):
    """This gives a recipe's sections as torch tensors, for fit, validate, test and predict.

    Rows are divided among the trainer's ranks, and a checkpoint resumes the training stream exactly.

    Args:
        recipe: A Recipe, or the path or mapping to load one from.
    """

    def __init__(self, recipe: Recipe | str | os.PathLike[str] | Mapping[str, Any]) -> None:
        super().__init__()
        self.recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
        if "val" not in self.recipe.section_settings and type(self).val_dataloader is BaseDataModule.val_dataloader:
            # Lightning skips validation only where this hook is its own.
            vars(self)["val_dataloader"] = functools.partial(LightningDataModule.val_dataloader, self)

    def setup(self, stage: str | None = None) -> None:
        """Open the data that a stage needs, so that a fault in it shows before the model is set up."""
        if stage in _SECTION_OF_STAGE:
            self.recipe.dataset(_SECTION_OF_STAGE[stage])

    def _make_loader(self, section: str, kind: Callable[..., Loader], shard: bool | tuple[int, int]) -> Loader:
        settings, seed = self.recipe._section(section).arguments, os.environ.get("PL_GLOBAL_SEED", "0")
        asked = settings.get("shard", True)
        loader = self.recipe._make_loader(section, kind, {"to": "torch", "shard": shard if asked is True else asked})
        is_random = (
            engine_of(loader).order.mode != "none" or engine_of(loader).config.builder.pipeline.random_transforms()
        )
        # Lightning's seed is not taken, since programs often give each rank its own, and the ranks need one order.
        if section == "train" and is_random and "seed" not in settings and seed != "0":
            warnings.warn(
                "seed_everything does not reach the order of the rows or their augmentation, which are the same in "
                f"every run. Set the seed in the recipe's train section, as in seed: {seed}.",
                stacklevel=2,
            )
        return loader
