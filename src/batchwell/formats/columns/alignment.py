"""Lays the NIfTI volumes of a row on one grid, since each file records an orientation of its own."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Layout, Storage, Wrapper
from batchwell.dataset.field import Field
from batchwell.dataset.views import with_field
from batchwell.formats.api import Request
from batchwell.formats.columns import nifti
from batchwell.formats.columns.array_files import ArrayFiles
from batchwell.formats.columns.images import is_mask
from batchwell.formats.layout.words import LABEL, has_word
from batchwell.io.context import ReadContext

_AFFINE = "_affine"
# Unlike the other words for a label, this may name a volume that a model is to synthesise.
_TARGET = re.compile("target", re.IGNORECASE)


class _Affines(Wrapper):
    """The matrix that takes the indices of a voxel to its place in space, from each volume's header."""

    def __init__(self, volumes: ArrayFiles) -> None:
        super().__init__(volumes, Field(np.dtype(np.float64), (4, 4)))
        self._volumes = volumes

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        return np.stack([nifti.affine(self._volumes.nifti_header(row)) for row in rows.tolist()])

    def stored_layout(self) -> Layout:
        return Layout(None, False)

    def row_bytes(self) -> int:
        return self.fixed_bytes

    def storage(self) -> Storage:
        return dataclasses.replace(self.base.storage(), layout="headers")

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), _AFFINE)


def _holds_labels(name: str, request: Request[Any]) -> bool:
    """Tell whether a volume is a mask. One that is named for labels is, unless `kinds` says otherwise."""
    names = name, request.new_names.get(name, name)
    is_label = any(has_word(text, LABEL) and not has_word(text, _TARGET) for text in names)
    return is_mask(name, request) or (is_label and name not in request.kinds)


def _described(field: Field, holds_labels: bool) -> Field:
    """Give a volume its kind, and name its axes unless its shape is that of a picture with channels."""
    is_picture = len(field.shape) == 3 and any(size in (1, 3, 4) for size in field.shape[::2])
    axes = None if is_picture else {3: "dhw", 4: "dhwc"}.get(len(field.shape))
    return dataclasses.replace(field, axes=axes, kind="mask" if holds_labels and len(field.shape) > 1 else field.kind)


def with_masks_on_grid(columns: Mapping[str, Column], request: Request[Any]) -> dict[str, Column]:
    """Return the columns of a table, with its NIfTI volumes in the orientation of the first that is no label.

    Each volume's `NAME_affine` is added if `fields` asks for it.
    """
    volumes = {
        name: column
        for name, column in columns.items()
        if isinstance(column, ArrayFiles) and column.is_nifti and (request.wants(name) or request.wants(name + _AFFINE))
    }
    aligned = dict(columns)
    if not volumes:
        return aligned
    masks = {name for name in volumes if _holds_labels(name, request)}
    first = volumes[min(volumes, key=lambda name: (name in masks, has_word(name, _TARGET)))]
    for name, volume in volumes.items():
        column = volume if volume is first else volume.on_grid_of(first)
        aligned[name] = with_field(column, _described(column.field, name in masks))
        if name + _AFFINE in (request.fields or ()):
            aligned.setdefault(name + _AFFINE, _Affines(first))
    return aligned
