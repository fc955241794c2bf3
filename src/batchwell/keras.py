"""Adapts a Loader for Keras's `fit`, `evaluate` and `predict`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
_MOST_PEEKED = 3
_END = object()


def _unpadded(loader: Loader) -> Iterator[object]:
    """Yield an iteration without the rows that `pad_last` adds, which Keras would count in its loss and metrics."""
    engine = engine_of(loader)
    output = engine.config.builder.output
    # Devices that share a batch need equal parts of it.
    is_trimmed = engine.tail == "pad" and keras.distribution.distribution() is None
    for batch in loader:
        is_short = is_trimmed and 0 < engine.real_rows < engine.batch_size
        batch = map_nested(batch, _first_rows(engine.real_rows)) if is_short else batch
        # Keras takes inputs, targets and weights, and `valid` has nothing left to say.
        yield batch[:3] if is_trimmed and isinstance(output, tuple | list) and list(output[3:]) == [VALID] else batch


def _first_rows(count: int) -> Callable[[Any], Any]:
    return lambda values: values[:count] if getattr(values, "ndim", 0) else values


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
                self._batches = self._batches if self._straddling else _unpadded(self._loader)
            self._taken, self._may_peek = 0, False
        return len(self)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(f"Batch {index} is out of range: an epoch has {len(self):,}.")
        if self._taken < len(self._first):
            batch = self._first[self._taken]
        else:
            batch = next(self._batches, _END)
            if batch is _END:
                self._batches, self._straddling = _unpadded(self._loader), True
                batch = next(self._batches)
            if self._may_peek and self._taken < _MOST_PEEKED:
                self._first.append(batch)
        self._taken += 1
        return batch
