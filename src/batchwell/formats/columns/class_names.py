"""Applies `classes=` to columns that are read from files: names become their places, and numbers gain names."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, is_text
from batchwell.dataset.views import Conversion, with_field
from batchwell.errors import DataError, listing
from batchwell.formats.columns.labels import BLANK, Classes, class_indices, classes_by_column, is_integer, parse_classes
from batchwell.formats.layout.words import LABEL
from batchwell.io.context import ReadContext


def label_texts(values: Sequence[Any], field: Field) -> list[str]:
    """Spell the values of a field as the names of classes, with "" for a blank."""
    classes = () if field.shape else field.classes or ()

    def spelt(value: Any) -> str:
        if classes and BLANK <= value < len(classes):
            return "" if value == BLANK else classes[value]
        if isinstance(value, float):
            return "" if math.isnan(value) else str(value).removesuffix(".0")
        return "" if value is None else str(value)

    return list(map(spelt, values))


class ClassIndices(Conversion):
    """The place in `classes` of each name or number in a column, which may have classes of its own."""

    def __init__(self, base: Column, classes: Classes) -> None:
        super().__init__(base, Field(np.dtype(np.int64), (), classes=classes), classes)
        self._places = {name: place for place, name in enumerate(classes)} | {"": BLANK}

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        texts, codes = self.base.read_coded(rows, context) or self._read_texts(rows, context)

        def error(text: str, problem: str) -> DataError:
            row = rows[np.argmax(np.array([other == text for other in texts])[codes])]
            return DataError(f"{self.locate(int(row))}: {text[:200]!r} {problem}")

        places = self._places
        if others := [text for text in dict.fromkeys(texts) if text not in places]:
            places = places | dict(zip(others, class_indices(others, self.field.classes, error)[0], strict=True))
        return np.fromiter(map(places.__getitem__, texts), np.int64, len(texts))[codes]

    def _read_texts(self, rows: Rows, context: ReadContext) -> tuple[list[str], slice]:
        values = self.base.read_rows(rows, context)
        return values if isinstance(values, list) else label_texts(values.tolist(), self.base.field), slice(None)

    def row_bytes(self) -> int:
        return Column.row_bytes(self)

    def cache_key(self) -> str:
        return digest(super().cache_key(), *self.field.classes or ())


def with_classes(column: Column, classes: Classes) -> Column:
    """Return a column of names or of whole numbers as labels of these classes."""
    field = column.field
    # Whole numbers are places already, unless the classes are other numbers.
    are_renumbered = all(map(is_integer, classes)) and classes != parse_classes(len(classes))
    if not field.shape and (field.dtype.kind not in "iu" or field.classes or are_renumbered):
        return ClassIndices(column, classes)
    return with_field(column, dataclasses.replace(column.field, classes=classes))


def with_given_classes(columns: dict[str, Column], option: object, where: str) -> dict[str, Column]:
    """Apply the option `classes`. A plain list is for the one column that is, or is named like, a label."""
    if option is None:
        return columns
    fields = {name: column.field for name, column in columns.items() if not column.encoded}
    texts = [name for name, field in fields.items() if is_text(field) and not field.shape]
    labels = [name for name, field in fields.items() if field.dtype.kind in "iu" or name in texts]
    if not isinstance(option, Mapping):
        scalars = [name for name in labels if not fields[name].shape]
        candidates = [name for name in scalars if LABEL.fullmatch(name.rpartition("/")[2])] or scalars
        if len(candidates) > 1:
            raise ValueError(
                f"{where}: classes= could be meant for any of {listing(candidates)}. Say which, as in "
                f"classes={{{candidates[0]!r}: [...]}}."
            )
        option = dict.fromkeys(candidates, option)
    chosen = classes_by_column(option, labels, where)
    return {name: with_classes(column, chosen[name]) if name in chosen else column for name, column in columns.items()}
