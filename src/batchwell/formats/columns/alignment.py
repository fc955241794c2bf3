"""Lays NIfTI masks on the grid of their images, since each file records an orientation of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchwell.dataset.column import Column
from batchwell.formats.api import Request
from batchwell.formats.columns.array_files import ArrayFiles
from batchwell.formats.columns.images import is_mask
from batchwell.formats.layout.words import LABEL, has_word


def with_masks_on_grid(columns: Mapping[str, Column], request: Request[Any]) -> dict[str, Column]:
    """Return the columns of a table, with NIfTI masks in their image's orientation."""
    aligned = dict(columns)
    volumes = {name: column for name, column in columns.items() if isinstance(column, ArrayFiles) and column.is_nifti}
    # A volume of labels is a mask, unless `kinds` says otherwise.
    labels = [
        name for name in volumes if is_mask(name, request) or (name not in request.kinds and has_word(name, LABEL))
    ]
    if images := [column for name, column in volumes.items() if name not in labels]:
        aligned |= {name: volumes[name].on_grid_of(images[0]) for name in labels}
    return aligned
