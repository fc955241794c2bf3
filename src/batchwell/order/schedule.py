"""When rows enter memory, for orders over blocks that do not all fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.storage.types import Array, Rows


@dataclass(frozen=True)
class Schedule:
    """One rank's reads. A turn is a place in the sequence of rows that this rank delivers.

    Load `j` reads the rows of the turns `turns[edges[j]:edges[j + 1]]`. If each load is made only when a turn needs
    it or a later one, no more than `capacity` rows are ever waiting.
    """

    rows: Array  # by turn
    turns: Array
    edges: Rows
    capacity: int
    first_turn: int = 0  # earlier ones were delivered before a resume


def index_type(count: int) -> type[np.signedinteger[Any]]:
    """A schedule has several numbers for every row, which for small rows would rival the window itself."""
    return np.int32 if count < 2**31 else np.int64


def cut(edges: Rows, longest: int) -> Rows:
    """Add edges so that no piece is longer than `longest`."""
    long = np.flatnonzero(np.diff(edges) > longest)
    if not len(long):
        return edges
    return np.sort(np.concatenate([edges, *(np.arange(edges[at] + longest, edges[at + 1], longest) for at in long)]))


def merge(edges: Rows, longest: int) -> Rows:
    """Drop edges, to join neighbouring pieces while they stay within `longest`."""
    kept = [0]
    while kept[-1] < len(edges) - 1:
        reach = int(np.searchsorted(edges, edges[kept[-1]] + longest, side="right")) - 1
        kept.append(max(reach, kept[-1] + 1))
    return edges[kept]
