"""Turns indices within each sample into indices within a joined batch."""

from __future__ import annotations

from batchwell._native.arrays import Rows
from batchwell._native.jit import brief_kernel


@brief_kernel
def shift_indices(indices: Rows, edges: Rows, target_edges: Rows) -> int:
    """Add each sample's start in the target to its indices. Return the place of the first outside its target, or -1."""
    for sample in range(len(edges) - 1):
        start, length = target_edges[sample], target_edges[sample + 1] - target_edges[sample]
        for place in range(edges[sample], edges[sample + 1]):
            if not 0 <= indices[place] < length:
                return place
            indices[place] += start
    return -1
