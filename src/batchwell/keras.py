"""Adapts a Loader for Keras's `fit`, `evaluate` and `predict`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras

from batchwell.loader.loader import Loader, engine_of

__all__ = ["Dataset"]

if not hasattr(getattr(keras.utils, "PyDataset", None), "num_batches"):
    raise ImportError(
        f"Keras {keras.__version__} has no PyDataset.num_batches, by which a loader learns that an epoch starts. "
        "Install Batchwell's 'keras' extra."
    )

# Keras looks at up to this many batches to build a model, and then starts over.
_MOST_PEEKED = 3
_END = object()


class Dataset(keras.utils.PyDataset):  # type: ignore[misc]
    """This gives a loader's batches, epoch after epoch. Give the loader `output=("x", "y")`, as Keras takes tuples.

    The loader sets the order: whichever index Keras asks for, it gets the next batch.
    """

    def __init__(self, loader: Loader) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"batchwell.keras.Dataset takes a Loader, not {type(loader).__name__}.")
        super().__init__()
        # JAX may still copy from a NumPy array that it no longer refers to.
        engine_of(loader).configure(pooled=False)
        self._loader = loader
        self._pass: Iterator[object] = iter(loader)
        self._first: list[object] = []
        self._taken = 0
        self._may_peek = True
        # After a resume in mid-epoch, Keras's epochs straddle the loader's.
        self._straddling = False

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def num_batches(self) -> int:
        # Keras reads this whenever it starts over. Its epoch hooks cannot tell a peek from `steps_per_epoch`.
        if self._taken:
            peeked = self._may_peek and self._taken <= _MOST_PEEKED and self._taken < len(self)
            if not peeked:
                self._first = []
                self._pass = self._pass if self._straddling else iter(self._loader)
            self._taken, self._may_peek = 0, False
        return len(self)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(f"Batch {index} is out of range: an epoch has {len(self):,}.")
        if self._taken < len(self._first):
            batch = self._first[self._taken]
        else:
            batch = next(self._pass, _END)
            if batch is _END:
                self._pass, self._straddling = iter(self._loader), True
                batch = next(self._pass)
            if self._may_peek and self._taken < _MOST_PEEKED:
                self._first.append(batch)
        self._taken += 1
        return batch
