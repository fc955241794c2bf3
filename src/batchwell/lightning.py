"""A Lightning data module over a recipe."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any

from batchwell import Loader, Recipe

try:
    from lightning.pytorch import LightningDataModule
except ImportError as error:
    raise ImportError("This needs the package lightning. Install it, or Batchwell's 'lightning' extra.") from error

__all__ = ["DataModule"]

_SECTION_OF_STAGE = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class BaseDataModule(LightningDataModule):
    """Shards and closes the loaders that a subclass makes."""

    def __init__(self) -> None:
        super().__init__()
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_loaders": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())

    def _make_loader(self, section: str, shard: bool | tuple[int, int]) -> Loader:
        """Make the loader of a section."""
        raise NotImplementedError

    def _loader(self, section: str) -> Loader:
        shard: bool | tuple[int, int] = True
        if self.trainer is not None:
            # This is not the global rank, since ranks that share one model's tensors need the same batches.
            ranks = self.trainer.distributed_sampler_kwargs
            shard = (ranks["rank"], ranks["num_replicas"]) if ranks else (0, 1)
        loader = self._make_loader(section, shard)
        self._loaders.add(loader)
        return loader

    def train_dataloader(self) -> Loader:
        return self._loader("train")

    def val_dataloader(self) -> Loader:
        return self._loader("val")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("predict")

    def teardown(self, stage: str | None = None) -> None:
        """Stop the loaders' workers, and release their memory and files."""
        for loader in list(self._loaders):
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        # Lightning skips teardown after an error.
        BaseDataModule.teardown(self)


class DataModule(BaseDataModule):
    """Gives a recipe's sections as torch tensors, for fit, validate, test and predict.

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

    def _make_loader(self, section: str, shard: bool | tuple[int, int]) -> Loader:
        settings = self.recipe.section_settings.get(section)
        # The trainer's ranks apply unless the recipe turns sharding off, or names a rank itself.
        if settings and settings.arguments.get("shard", True) is not True:
            shard = settings.arguments["shard"]
        return self.recipe.loader(section, to="torch", shard=shard)
