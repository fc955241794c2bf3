"""Adapts a Loader for Keras's `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import keras

from batchwell.dataset.collate import map_nested
from batchwell.loader.batches import VALID
from batchwell.loader.loader import Loader, engine_of

__all__ = ["Dataset"]

if not hasattr(getattr(keras.utils, "PyDataset", None), "num_batches"):
    raise ImportError(
        f"Keras {keras.__version__} has no PyDataset.num_batches, by which a loader learns that an epoch starts. "
        "Install Batchwell's 'keras' extra."
    )

# Keras looks at up to this many batches to build a model, and then starts over.
_MAX_PEEKED = 3
_END = object()


def _unpadded(loader: Loader) -> Iterator[object]:
    """Yield an iteration without the rows that `pad_last` adds, which Keras would count in its loss and metrics."""
    engine = engine_of(loader)
    output = engine.config.builder.output
    # Devices that share a batch need equal parts of it.
    is_trimmed = engine.tail == "pad" and keras.distribution.distribution() is None
    # Keras takes inputs, targets and weights, and after trimming `valid` has nothing left to say.
    drops_valid = is_trimmed and isinstance(output, tuple | list) and list(output[3:]) == [VALID]
    for batch in loader:
        if is_trimmed and 0 < engine.real_rows < engine.batch_size:
            batch = map_nested(batch, functools.partial(_first_rows, engine.real_rows))
        yield batch[:3] if drops_valid else batch


def _first_rows(count: int, values: Any) -> Any:
    return values[:count] if getattr(values, "ndim", 0) else values


class Dataset(keras.utils.PyDataset):  # type: ignore[misc]
    """Gives a loader's batches, epoch after epoch. Give the loader `output=("x", "y")`, as Keras takes tuples.

    The loader sets the order: whichever index Keras asks for, it gets the next batch.
    """

    def __init__(self, loader: Loader) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"batchwell.keras.Dataset takes a Loader, not {type(loader).__name__}.")
        super().__init__()
        # JAX may still copy from a NumPy array that it no longer refers to.
        engine_of(loader).configure(pooled=False)
        self._loader = loader
        self._batches: Iterator[object] = _unpadded(loader)
        # The first batches, which are given again if Keras turns out to have only peeked at them.
        self._peeked: list[object] = []
        # Batches that Keras has taken since it last started over.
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
            was_peek = self._may_peek and self._taken <= _MAX_PEEKED and self._taken < len(self)
            if not was_peek:
                self._peeked = []
                if not self._straddling:
                    self._batches = _unpadded(self._loader)
            self._taken = 0
            self._may_peek = False
        return len(self)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(f"Batch {index} is out of range: an epoch has {len(self):,}.")
        if self._taken < len(self._peeked):
            batch = self._peeked[self._taken]
        else:
            batch = next(self._batches, _END)
            if batch is _END:
                self._straddling = True
                self._batches = _unpadded(self._loader)
                batch = next(self._batches)
            if self._may_peek and self._taken < _MAX_PEEKED:
                self._peeked.append(batch)
        self._taken += 1
        return batch
