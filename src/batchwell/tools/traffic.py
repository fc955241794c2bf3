"""Says how many requests and bytes a sample and an epoch of remote data take."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from batchwell.dataset.column import Column, ranges_of
from batchwell.dataset.windows import window_columns
from batchwell.errors import DataError
from batchwell.io.fetching import estimate
from batchwell.loader.budget import Budget

# Finding a row's bytes may take its file's index, so only a few places are looked at.
_SAMPLED_BLOCKS, _SAMPLED_ROWS = 4, 16


@dataclass(frozen=True)
class TrafficFigures:
    """The requests and the bytes of a sample, and those of an epoch."""

    requests_per_sample: float
    bytes_per_sample: float
    requests_per_epoch: int
    bytes_per_epoch: int

    @classmethod
    def of(cls, requests: float, size: float, samples: int, length: int) -> TrafficFigures:
        """Scale what some samples took to an epoch of `length`."""
        samples = max(1, samples)
        return cls(
            requests / samples, size / samples, round(requests * length / samples), round(size * length / samples)
        )


def _spread(count: int, most: int) -> list[int]:
    return list(np.unique(np.linspace(0, count - 1, min(count, most), dtype=np.int64)).tolist())


def estimated_traffic(columns: Mapping[str, Column], budget: Budget) -> TrafficFigures | None:
    """Estimate a shuffled first epoch from where a few rows lie. Return None for local data and for windows."""
    remote = {name: column for name, column in columns.items() if column.is_remote()}
    length = len(next(iter(remote.values()), ()))
    if not length or any(map(window_columns, remote.values())):
        return None
    # Fields that are read in the same blocks share their requests.
    groups: dict[str | None, list[str]] = {}
    blocks_of = {name: budget.blocks if name in budget.streamed else budget.kept.get(name) for name in remote}
    for name, blocks in blocks_of.items():
        groups.setdefault(blocks.digest() if blocks else None, []).append(name)
    totals = np.zeros(2)
    with contextlib.suppress(DataError):
        for names in groups.values():
            if (blocks := blocks_of[names[0]]) is None:
                parts = [np.array([row]) for row in _spread(length, _SAMPLED_ROWS)]
            else:
                numbers = _spread(len(blocks), _SAMPLED_BLOCKS)
                parts = [blocks.rows_in(*blocks.edges[number : number + 2]) for number in numbers]
            costs = [estimate(ranges_of(map(remote.__getitem__, names), rows)) for rows in parts]
            requests, size = np.sum(costs, axis=0)
            totals += requests * len(blocks or range(length)) / len(parts), size * length / sum(map(len, parts))
        return TrafficFigures.of(totals[0].item(), totals[1].item(), length, length)
    return None
