"""Reads files of `train_0`, `val_0`, ...: JSON, npz or pickle, told apart by content."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.dataset.safe_pickle import load_plain
from batchwell.errors import DataError, listing
from batchwell.storage.types import Rows

_KEY = re.compile(r"(?:train|val)_([0-9]{1,6})")


def _parse(data: bytes) -> Any:
    if data.startswith(b"PK"):
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            return dict(archive)
    is_json = data[:4096].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"[")
    return json.loads(data) if is_json else load_plain(data)


def _rows(path: Path, key: str, content: Mapping[Any, Any]) -> Rows:
    if key not in content:
        raise DataError(f"{path}: {key} is missing. Folds are numbered from 0, each with a train_N and a val_N.")
    value = content[key]
    try:
        rows = np.asarray(sorted(value) if isinstance(value, set | frozenset) else value)
    except (TypeError, ValueError, MemoryError):
        rows = np.empty(())
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise DataError(f"{path}: {key} must be a flat list of row numbers, not {value!r:.60}.")
    return rows.astype(np.int64)


def read_folds(path: Path) -> list[tuple[Rows, Rows]]:
    """Each fold's `(train, val)`, as rows of the source."""
    try:
        content = _parse(path.read_bytes())
    except Exception as error:
        raise DataError(f"{path}: cannot be read as a JSON, npz or pickle file of folds: {error}") from error
    keys = list(content) if isinstance(content, Mapping) else []
    numbers = [int(match[1]) for key in keys if (match := _KEY.fullmatch(str(key)))]
    if not numbers:
        raise DataError(f"{path}: expected the keys train_0, val_0, ... but found {listing(keys)}.")
    folds = [(_rows(path, f"train_{n}", content), _rows(path, f"val_{n}", content)) for n in range(max(numbers) + 1)]
    for number, (train, val) in enumerate(folds):
        both = np.intersect1d(train, val)
        if len(both):
            raise DataError(
                f"{path}: train_{number} and val_{number} overlap in {len(both):,} rows (first: "
                f"{listing(both.tolist(), 3)}), so validation would see training data. Remove them from one."
            )
    return folds
