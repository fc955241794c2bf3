"""Applies `classes=` to columns that are read from files: names become their places, and numbers gain names."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field, is_text
from batchwell.dataset.views import Conversion, with_field
from batchwell.errors import DataError, listing
from batchwell.formats.columns.labels import BLANK, LABEL_HEADINGS, Classes, class_indices, column_named, parse_classes
from batchwell.io.context import ReadContext


class ClassIndices(Conversion):
    """This gives the place in `classes` of each name in a column of text, or of one that has classes of its own."""

    def __init__(self, base: Column, classes: Classes) -> None:
        super().__init__(base, Field(np.dtype(np.int64), (), classes=classes), classes)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        values, own = self.base.read_rows(rows, context), self.base.field.classes
        labels = values if isinstance(values, list) else values.tolist()
        distinct = list(dict.fromkeys(labels))
        texts = [own[n] if 0 <= n < len(own) else "" if n == BLANK else str(n) for n in distinct] if own else distinct

        def error(text: str, problem: str) -> DataError:
            row = int(rows[labels.index(distinct[texts.index(text)])])
            return DataError(f"{self.locate(row)}: {text[:200]!r} {problem}")

        places = dict(zip(distinct, class_indices(texts, self.field.classes, error)[0], strict=True))
        return np.fromiter(map(places.__getitem__, labels), np.int64, len(labels))

    def row_bytes(self) -> int:
        return Column.row_bytes(self)

    def cache_key(self) -> str:
        return digest(super().cache_key(), *self.field.classes or ())


def with_classes(column: Column, classes: Classes) -> Column:
    """Return a column of names or of whole numbers as labels of these classes."""
    if is_text(column.field) or (column.field.classes and not column.field.shape):
        return ClassIndices(column, classes)
    return with_field(column, dataclasses.replace(column.field, classes=classes))


def with_given_classes(columns: dict[str, Column], given: object, where: str) -> dict[str, Column]:
    """Apply the option `classes`. A plain list is for the one column that is, or is named like, a label."""
    if given is None:
        return columns
    fields = {name: column.field for name, column in columns.items() if not column.encoded}
    labels = [name for name, one in fields.items() if one.dtype.kind in "iu" or (is_text(one) and not one.shape)]
    if not isinstance(given, Mapping):
        single = [name for name in labels if not fields[name].shape]
        usual = [name for name in single if name.rpartition("/")[2].lower() in {"cls", *LABEL_HEADINGS}]
        if len(usual or single) > 1:
            raise ValueError(
                f"{where}: classes= could be meant for any of {listing(usual or single)}. Say which, as in "
                f"classes={{{(usual or single)[0]!r}: [...]}}."
            )
        given = dict.fromkeys(usual or single, given)
    chosen = {column_named(name, "classes", labels, where): parse_classes(one) for name, one in given.items()}
    return {name: with_classes(column, chosen[name]) if name in chosen else column for name, column in columns.items()}
