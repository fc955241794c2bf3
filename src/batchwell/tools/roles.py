"""Recognises labels, tokens, the edges of graphs and volumes, for the tools that describe or draw data.

These are guesses from names and shapes. They change what is shown, and never what is read.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from batchwell.dataset.field import Field
from batchwell.dataset.sequences import POSITION, SEGMENT

_TOKEN_NAME = re.compile(r"(.*[_/])?(tokens|token_ids|input_ids)")
_EDGES_NAME = re.compile(r"(.*[_/])?(edges|edge_index|edge_indices|bonds)")
VOLUME_AXES = "dhw"
# An array with three unnamed axes is taken for a volume if none is shorter than this.
SHORTEST_VOLUME_SIDE = 16


def class_name(label: int, classes: Sequence[str]) -> str:
    """Return the name of a label, or its number if it has none."""
    if 0 <= label < len(classes):
        return classes[label]
    return "(blank)" if classes and label == -1 else str(label)


def holds_tokens(name: object, field: Field) -> bool:
    """Tell whether each sample is a token id, or a row of them."""
    is_ids = field.dtype.kind in "iu" and len(field.shape) <= 1 and not field.classes
    return is_ids and bool(_TOKEN_NAME.fullmatch(str(name)))


def holds_edges(name: object, field: Field) -> bool:
    """Tell whether each sample lists the edges of a graph, as pairs of node numbers."""
    is_pairs = field.dtype.kind in "iu" and len(field.shape) == 2 and 2 in field.shape
    return is_pairs and bool(_EDGES_NAME.fullmatch(str(name)))


def is_volume(field: Field) -> bool:
    """Tell whether the field's axes are named as those of a volume."""
    return set(VOLUME_AXES) <= set(field.axes or "")


def is_packed(fields: Mapping[Any, Field]) -> bool:
    """Tell whether rows with these fields come from `Dataset.sequences`."""
    return all(name in fields and len(fields[name].shape) == 1 for name in (POSITION, SEGMENT))
