"""Replaces the `H5Dataset` that projects copy for files with a group for each record."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from PIL import Image

import batchwell as bw

__all__ = ["H5Dataset"]


class H5Dataset(torch.utils.data.Dataset[Any]):
    """Pairs of tensors `(x, y)` from the groups "0", "1", ... of an HDF5 file, each with `data` and `target`.

    `transform` gets `x` as a PIL image. The dataset can be pickled at any time, and shared with forked workers.
    """

    def __init__(
        self, h5_path: str | os.PathLike[str], transform: Callable[[Image.Image], object] | None = None
    ) -> None:
        self.h5_path = h5_path
        self.transform = transform
        self._records = bw.open(h5_path, format="hdf5", records="[0-9]*", fields=["data", "target"], decode=False)
        self.length = len(self._records)

    def __len__(self) -> int:
        return self.length

    def _pair(self, record: Mapping[str, object]) -> tuple[object, torch.Tensor]:
        x = np.asarray(record["data"])
        y = torch.from_numpy(np.asarray(record["target"]))
        if self.transform is None:
            return torch.from_numpy(x), y
        return self.transform(Image.fromarray(x)), y

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """Return one pair, or a list of them for a slice."""
        if isinstance(index, slice):
            return self.__getitems__(range(len(self))[index])
        return self._pair(self._records[range(len(self))[index]])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return several pairs from one read. torch's DataLoader calls this."""
        if type(self).__getitem__ is not H5Dataset.__getitem__:
            return [self[index] for index in indices]  # a subclass has its own idea of an item
        return list(map(self._pair, self._records.__getitems__(indices)))

    def close(self) -> None:
        """Release the file. It opens again if a record is read later."""
        self._records.close()
