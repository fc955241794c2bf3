"""Replaces `pipeline.py` of woodywff/deepcorr, which gives NumPy batches by fold as its config.yml says."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

import batchwell as bw
from batchwell import DataError
from batchwell.dataset.fold_files import read_folds
from batchwell.errors import whole_number
from batchwell.loader.loader import engine_of

__all__ = ["Dataset", "Generator"]


def _open_rows(h5_path: str | os.PathLike[str] | None) -> bw.Dataset:
    return bw.open(h5_path, format="hdf5", fields={"x": "/data/x", "y": "/data/y"})


@dataclass
class _Shuffle:
    """The shuffle's state, which a Dataset's generators share so that a new one does not repeat an order."""

    seed: int = 0
    epochs_begun: int = 0


class Generator:
    """Batches `(x, y)` of the rows `ids`, from the arrays `x` and `y` or else from the file.

    Each `epoch()` has a new order, unless `is_test`, which keeps that of `ids`. `spe` is its number of batches.
    """

    def __init__(
        self,
        ids: Sequence[int],
        h5_path: str | os.PathLike[str] | None,
        batch_size: int,
        is_test: bool = False,
        channel_last: bool = True,
        x: NDArray[Any] | None = None,
        y: NDArray[Any] | None = None,
    ) -> None:
        if (x is None) != (y is None):
            raise ValueError("Pass both x and y, or neither to read them from h5_path.")
        self.ids = ids
        self.h5_path = h5_path
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.is_test = is_test
        self.channel_last = channel_last
        self.x, self.y = x, y
        self.spe = math.ceil(len(ids) / self.batch_size)
        self.shuffle_state = _Shuffle()

    @functools.cached_property
    def _stored(self) -> bw.Dataset:
        return _open_rows(self.h5_path)

    def _with_channel(self, x: NDArray[Any]) -> NDArray[Any]:
        """Add the channel axis to a batch, unless the arrays were given with one."""
        if x.ndim > 3:
            return x
        return x[..., None] if self.channel_last else x[:, None]

    def _is_overridden(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Generator, method)

    def _batches(self, rows: bw.Dataset) -> Iterator[dict[str, NDArray[Any]]]:
        seed = self.shuffle_state.seed
        with bw.Loader(rows, self.batch_size, shuffle=not self.is_test, seed=seed, shard=False) as loader:
            # This loader lasts one epoch, so rows that it cached would never be used again.
            engine_of(loader).configure(keeps_rows=False)
            if not self.is_test:
                loader.set_epoch(self.shuffle_state.epochs_begun)
                self.shuffle_state.epochs_begun += 1
            yield from loader

    def epoch(self) -> Iterator[Any]:
        """Yield every row once. The last batch may be short."""
        if self._is_overridden("append"):
            yield from self._epoch_by_row()
            return
        rows = self._stored if self.x is None else bw.from_arrays({"x": self.x, "y": self.y})
        for batch in self._batches(rows.subset(np.asarray(self.ids))):
            x, y = self._with_channel(batch["x"]), batch["y"]
            yield self.feed(list(x), list(y)) if self._is_overridden("feed") else (x, y)

    def _epoch_by_row(self) -> Iterator[Any]:
        for batch in self._batches(bw.from_arrays({"ids": np.asarray(self.ids)})):
            x: list[Any] = []
            y: list[Any] = []
            for row in batch["ids"]:
                self.append(x, y, row)
            yield self.feed(x, y)

    def append(self, x: list[Any], y: list[Any], i: int) -> None:
        """Add row `i` to two lists. Where a subclass replaces this, batches are built through it, row by row."""
        row = self._stored[i] if self.x is None or self.y is None else {"x": self.x[i], "y": self.y[i]}
        x.append(self._with_channel(np.asarray(row["x"])[None])[0])
        y.append(row["y"])

    def feed(self, x: list[Any], y: list[Any]) -> Any:
        """Make a batch of two lists of samples. A subclass may replace this."""
        return np.asarray(x), np.asarray(y)


class Dataset:
    """The training, validation and test generators of one fold.

    Args:
        cf: The config.yml. Paths in it start at the working folder.
        cv_i: The fold. From `n_fold` up, all training rows are trained on, and validation overlaps them.
        test_only: Read neither the folds nor the training rows.
        channel_last: Whether `x` is (batch, 8, length, 1), or else (batch, 1, 8, length).
        h5_path: Replaces the config's file.
        in_mem: Read the whole file once, into `x` and `y`.
    """

    def __init__(
        self,
        cf: str | os.PathLike[str] = "config.yml",
        cv_i: int = 0,
        test_only: bool = False,
        channel_last: bool = True,
        h5_path: str | os.PathLike[str] | None = None,
        in_mem: bool = True,
    ) -> None:
        self._config_path, self._test_only = cf, test_only
        try:
            self.config = yaml.safe_load(Path(cf).read_bytes())
        except yaml.YAMLError as error:
            raise DataError(f"{cf}: cannot be read as plain YAML: {error}") from error
        self.h5_path = h5_path or self._setting("data", "h5_path")
        self.channel_last = channel_last
        self.x = self.y = None
        data_settings = self.config.get("data") or {}
        self.shuffle_state = _Shuffle(whole_number("data.seed", data_settings.get("seed") or 0))
        with _open_rows(self.h5_path) as rows:
            if in_mem and not test_only:
                self.x, self.y = rows[:].values()
        if not test_only:
            self.cv_i = whole_number("cv_i", cv_i)
            self.n_fold = whole_number("data.n_fold", self._setting("data", "n_fold"), 1)
            self.crossval_dict = self._read_folds(Path(self._setting("data", "crossval_indices_path")))
            if self.cv_i >= self.n_fold:
                warnings.warn(
                    f"cv_i={cv_i} is past the last fold, so all training rows are trained on and validation overlaps "
                    f"them. Its scores say nothing about new data; for that, pass a cv_i below {self.n_fold}.",
                    stacklevel=2,
                )

    def _setting(self, group: str, key: str) -> Any:
        try:
            return self.config[group][key]
        except (KeyError, TypeError):
            raise DataError(f"{self._config_path}: {group}.{key} is missing. Add {key} under {group}.") from None

    def _read_folds(self, path: Path) -> dict[str, list[int]]:
        folds = read_folds(path)
        if len(folds) <= self.cv_i < self.n_fold:
            raise DataError(f"{path} holds {len(folds)} folds, but n_fold is {self.n_fold}. Make the folds again.")
        return {
            f"{side}_{number}": rows.tolist()
            for number, fold in enumerate(folds)
            for side, rows in zip(("train", "val"), fold, strict=True)
        }

    def _fold_ids(self, side: str) -> list[int]:
        if self._test_only:
            raise ValueError(f"There is no {side}_generator, as the folds were not read. Pass test_only=False.")
        if self.cv_i >= self.n_fold:
            return self.crossval_dict["train_0"] + self.crossval_dict["val_0"]
        return self.crossval_dict[f"{side}_{self.cv_i}"]

    def _generator(self, ids: list[int], group: str, in_order: bool) -> Generator:
        batch_size = self._setting(group, "batch_size")
        generator = Generator(ids, self.h5_path, batch_size, in_order, self.channel_last, self.x, self.y)
        generator.shuffle_state = self.shuffle_state
        return generator

    @property
    def train_generator(self) -> Generator:
        return self._generator(self._fold_ids("train"), "train", in_order=False)

    @property
    def val_generator(self) -> Generator:
        return self._generator(self._fold_ids("val"), "train", in_order=True)

    @property
    def test_generator(self) -> Generator:
        with bw.open(self.h5_path, format="hdf5", fields={"ids": "/indices/test"}) as test_rows:
            return self._generator(test_rows[:]["ids"].tolist(), "test", in_order=True)
