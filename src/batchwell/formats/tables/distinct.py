"""Reads a column as its distinct values, so that each name or set of tags is worked on once."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwell._native.arrays import Rows
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.formats.columns.class_names import label_texts
from batchwell.formats.tables.json_columns import JsonColumn
from batchwell.formats.tables.part import shown
from batchwell.io import index_cache
from batchwell.io.context import ReadContext


class Distinct(NamedTuple):
    """The column `name`, whose row `i` is `texts[codes[i]]`. A blank is "", and a list is spelt as JSON."""

    name: str
    texts: list[str]
    codes: Rows
    locate: Callable[[int], str]

    def error(self, text: str, problem: str) -> DataError:
        """Return the error about the first cell that holds `text`, which is the subject of the sentence `problem`."""
        row = int(np.argmax(self.codes == self.texts.index(text)))
        return DataError(f"{self.locate(row)}: {shown(text)} in {self.name!r} {problem}")


def _arrow_text(column: TextColumn) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(column), pa.py_buffer(column.edges), pa.py_buffer(column.data))


def read_paths(column: Column) -> list[str]:
    """Read a whole column of names or numbers as paths, with forward slashes."""
    if isinstance(column, TextColumn):
        values = _arrow_text(column).to_pylist()
    else:
        values = read_decoded(column, np.arange(len(column)), ReadContext())
    texts = values if isinstance(values, list) else label_texts(values.tolist(), column.field)
    return [text.replace("\\", "/") for text in texts]


def _encode(values: Any, column: Column) -> tuple[list[str], Rows]:
    if column.field.shape:
        values = [json.dumps(np.asarray(items).tolist(), ensure_ascii=False) for items in values]
    encoded = (values if isinstance(values, pa.Array) else pa.array(values)).dictionary_encode()
    return label_texts(encoded.dictionary.to_pylist(), column.field), encoded.indices.to_numpy()


def _runs(column: Column, name: str) -> Iterable[tuple[Rows | slice, tuple[list[str], Rows]]]:
    """Return runs of rows, each with its own values and the place of each row among them."""
    if isinstance(column, TextColumn):
        return [(slice(None), _encode(_arrow_text(column), column))]

    def read(rows: Rows) -> tuple[list[str], Rows]:
        return column.read_coded(rows, ReadContext()) or _encode(read_decoded(column, rows, ReadContext()), column)

    return scan([column], read, f"Reading {name}")


def read_distinct(column: Column, name: str, locate: Callable[[int], str]) -> Distinct:
    """Read a whole column. Its distinct values are in order of first appearance."""
    places: dict[str, int] = {}
    codes = np.empty(len(column), np.int64)
    for rows, (texts, run_codes) in _runs(column, name):
        codes[rows] = np.array([places.setdefault(text, len(places)) for text in texts], np.int64)[run_codes]
    return Distinct(name, list(places), codes, locate)


def stored_names(column: Column, name: str) -> Distinct:
    """Return the names in a column of files, without codes. They are read once and then kept in the index cache."""
    if isinstance(column, JsonColumn):
        column = column.with_blanks_for_faults()

    def build() -> bytes:
        return json.dumps(sorted({text for _, (texts, _) in _runs(column, name) for text in texts})).encode()

    paths = column.paths()
    content = index_cache.load_or_build_bytes(["names", name, paths], column.cache_key(), build) if paths else build()
    return Distinct(name, json.loads(content), np.zeros(0, np.int64), column.locate)
