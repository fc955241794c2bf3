"""A pandas DataFrame as cells, without importing pandas."""

from __future__ import annotations

import itertools
import json
import sys
from typing import Any

import numpy as np

from batchwell.errors import DataError
from batchwell.formats.shared.cells import Cells, Sheet, StoredNumber, check_headings

_SOURCE = "DataFrame"


def is_frame(source: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(source, pandas.DataFrame)


def cell_text(value: Any) -> str:
    """A value as a CSV file would hold it, so that one set of rules serves every table. Numbers lose nothing."""
    if value is None:
        return ""
    if isinstance(value, float):
        return StoredNumber(value)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(cell_text, value))
        return json.dumps(sorted(items) if isinstance(value, set | frozenset) else items, ensure_ascii=False)
    return (value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)).strip()


def read_frame(frame: Any) -> Sheet:
    """Rows count by position, whatever the index. A named index is a column."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(level=levels)
    names = [cell_text(name) for name in frame.columns]
    check_headings(names, _SOURCE)
    filled = frame.notna().to_numpy()
    kept = filled.any(axis=1).tolist()
    rows = list(itertools.compress(range(len(frame)), kept))
    if not rows:
        raise DataError(f"{_SOURCE}: there are no rows. Check the filter that made it.")
    columns = {}
    for place, name in enumerate(names):
        cells = itertools.compress(zip(frame.iloc[:, place].tolist(), filled[:, place].tolist(), strict=True), kept)
        columns[name] = Cells(_SOURCE, name, [cell_text(value) if there else "" for value, there in cells], rows, "row")
    return Sheet(_SOURCE, columns)
