"""Replaces the ImageNet-64 data module of FOB's classification task (automl/FOB)."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray

import batchwell as bw
from batchwell import transforms as T
from batchwell._native.threads import core_share
from batchwell.errors import unknown
from batchwell.ext import DataError, Transform
from batchwell.formats.tfds.metadata import holds_dataset
from batchwell.lightning import BaseDataModule

__all__ = ["ImagenetDataModule"]

_NAME = "imagenet_resized/64x64"
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MAX_WORKERS = 16
_SECTIONS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
_Transforms: TypeAlias = Sequence[Transform] | Callable[[NDArray[Any]], Any] | None


def _augmentations(settings: Any) -> list[Transform]:
    crop, flip = settings.random_crop, settings.horizontal_flip
    steps: list[Transform] = []
    if crop.use:
        steps.append(T.RandomCrop(crop.size, padding=crop.padding, padding_mode=crop.padding_mode))
    if flip.use:
        steps.append(T.RandomHorizontalFlip(flip.p))
    if settings.trivial_augment.use:
        steps.append(T.TrivialAugmentWide(interpolation="bilinear"))
    return steps


class _Images(torch.utils.data.Dataset[dict[str, Any]]):
    """One split as a torch dataset, whose items are `{"image", "label"}`."""

    def __init__(self, rows: bw.Dataset, transforms: _Transforms) -> None:
        self.data = rows
        self.transforms = transforms

    def set_transform(self, transforms: _Transforms) -> None:
        """Take a list of Batchwell transforms, or a function of one uint8 array, height x width x 3."""
        self.transforms = transforms

    def loader_transforms(self) -> dict[str, Any]:
        """Return the transforms in the form that Loader takes."""
        if callable(self.transforms):
            return {"image": T.PerSample(self.transforms)}
        return {"image": self.transforms or []}

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        # Items draw from torch's generator, as torchvision's transforms do.
        may_draw = callable(self.transforms) or any(step.random for step in self.transforms or ())
        seed = int(torch.randint(1 << 62, ())) if may_draw else 0
        rows = self.data.subset(indices)
        transforms = self.loader_transforms()
        (batch,) = bw.Loader(rows, len(rows), seed=seed, transforms=transforms, shard=False, num_workers=0, to="torch")
        return [{"image": x, "label": int(y)} for x, y in zip(batch["image"], batch["label"], strict=True)]


class ImagenetDataModule(BaseDataModule):
    """Batches `{"image": float32 (B, 3, 64, 64), "label": int64 (B,)}` of TFDS's imagenet_resized/64x64.

    `config` is FOB's task config, read by attribute. Test and predict use the validation split, as there is no other.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.workers = min(config.workers, _MAX_WORKERS)
        self.data_dir = Path(config.data_dir) / config.name
        self.batch_size = config.batch_size
        self.collate_fn = None
        self.val_transforms = [T.ToFloat(), T.Normalize(_MEAN, _STD), T.ChannelsFirst()]
        self.train_transforms = [*_augmentations(config.train_transforms), *self.val_transforms]
        self.data_train: Any = None
        self.data_val: Any = None
        self.data_test: Any = None
        self.data_predict: Any = None

    def _is_prepared(self) -> bool:
        return holds_dataset(self.data_dir.expanduser() / _NAME)

    def _not_prepared(self) -> DataError:
        return DataError(
            f"{self.data_dir} holds no prepared {_NAME}. Copy that folder there from another machine, or run "
            "`pip install tensorflow-datasets tensorflow` and call prepare_data(). Reading needs neither package."
        )

    def prepare_data(self) -> None:
        """Leave prepared data alone. Otherwise have tensorflow-datasets download and prepare it."""
        if self._is_prepared():
            return
        # Unasked, TFDS looks for Google Cloud's metadata server and buckets. The images come from ImageNet's site.
        os.environ["NO_GCE_CHECK"] = "true"
        try:
            import tensorflow_datasets as tfds
        except ImportError as error:
            raise self._not_prepared() from error
        if hasattr(tfds, "core"):
            tfds.core.utils.gcs_utils._is_gcs_disabled = True  # noqa: SLF001
        layout = {"file_format": "array_record"}
        tfds.data_source(_NAME, data_dir=self.data_dir, download=True, try_gcs=False, builder_kwargs=layout)

    def _open(self, section: str) -> _Images:
        if not self._is_prepared():
            raise self._not_prepared()
        split = "train" if section == "train" else "validation"
        rows = bw.open(self.data_dir / _NAME, split=split, fields=["image", "label"])
        return _Images(rows, self.train_transforms if section == "train" else self.val_transforms)

    def setup(self, stage: str | None = None) -> None:
        """Set the `data_` attributes that a stage uses; with None, all four."""
        if stage is not None and stage not in _SECTIONS_OF_STAGE:
            raise ValueError(unknown("stage", stage, _SECTIONS_OF_STAGE))
        sections = ("train", "val", "test", "predict") if stage is None else _SECTIONS_OF_STAGE[stage]
        for section in sections:
            setattr(self, f"data_{section}", self._open(section))

    def check_dataset(self, data: object) -> None:
        """Raise NotImplementedError, as FOB does, for a missing dataset or batch size."""
        if not data:
            raise NotImplementedError("The dataset is empty, or not set up. Call setup() first.")
        if not self.batch_size or self.batch_size < 1:
            raise NotImplementedError(f"batch_size must be at least 1, not {self.batch_size!r}. Set it in the config.")

    def _make_loader(self, section: str, shard: bool | tuple[int, int]) -> bw.Loader:
        data = getattr(self, f"data_{section}")
        self.check_dataset(data)
        if self.collate_fn is not None:
            raise ValueError("Batches are made whole, so collate_fn must stay None. Use on_before_batch_transfer.")
        # Users may have put a dataset of their own in its place.
        rows, transforms = (data.data, data.loader_transforms()) if isinstance(data, _Images) else (data, None)
        return bw.Loader(
            rows,
            self.batch_size,
            shuffle=section == "train",
            # FOB's engine passes its seed to Lightning's seed_everything, which leaves it here for every rank.
            seed=int(os.environ.get("PL_GLOBAL_SEED", 0)),
            transforms=transforms,
            shard=shard,
            num_workers=min(self.workers, core_share()),
            to="torch",
        )
