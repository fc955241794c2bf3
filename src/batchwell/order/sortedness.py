"""Tells whether rows are so sorted that a shuffle of a few blocks at a time would give one-sided batches."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.rows import Selection, look_up
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.order.orders import permutation

_SAMPLED_BLOCKS, _SAMPLED_ROWS, _SAMPLED_FIELDS = 16, 512, 4
# Rows count as sorted if, beyond chance, this share of a batch would have to change for it to resemble the whole.
_MOST_DISTANCE = 0.4


def _spread(length: int, count: int) -> Rows:
    """Return up to `count` places that lie evenly over `range(length)`."""
    return np.unique((2 * np.arange(count) + 1) * length // (2 * count))


def _distance(labels: Rows, is_chosen: Array) -> float:
    """Return the total variation distance between the chosen labels and all of them."""
    shares = np.bincount(labels) / len(labels)
    return float(np.abs(np.bincount(labels[is_chosen], minlength=len(shares)) / is_chosen.sum() - shares).sum() / 2)


def sorted_field(columns: Mapping[str, Column], rows: Selection, edges: Rows, blocks_at_once: float) -> str | None:
    """Return a field of labels that `blocks_at_once` blocks show one-sidedly, judged from a sample of the blocks.

    Block `j` has the rows `rows[edges[j]:edges[j + 1]]`.
    """
    names = [name for name, column in columns.items() if column.field.dtype.kind in "biu"]
    names = [name for name in names if set(columns[name].field.shape) <= {1}]
    # Rows leave the buffer at random, so a batch draws on about twice as many blocks as fit.
    mixed_blocks = max(1, round(2 * blocks_at_once))
    if not names or mixed_blocks >= _SAMPLED_BLOCKS:
        return None
    blocks = _spread(len(edges) - 1, _SAMPLED_BLOCKS)
    places = [edges[block] + _spread(edges[block + 1] - edges[block], _SAMPLED_ROWS) for block in blocks]
    block_of_place = np.repeat(np.arange(len(blocks)), list(map(len, places)))
    is_in_buffer = np.isin(block_of_place, _spread(len(blocks), mixed_blocks))
    for name in sorted(names, key=lambda name: columns[name].field.classes is None)[:_SAMPLED_FIELDS]:
        try:
            values = read_decoded(columns[name], look_up(rows, np.concatenate(places)), ReadContext())
        except DataError:  # The batch that has the row reports it.
            continue
        classes, labels = np.unique(np.ravel(values), return_inverse=True)
        by_chance = _distance(labels[permutation(0, len(labels))], is_in_buffer)
        # Values that seldom repeat are ids or measurements.
        if 4 * len(classes) <= len(labels) and _distance(labels, is_in_buffer) - by_chance > _MOST_DISTANCE:
            return name
    return None
