"""Parses records of JSON: with Python's parser, which says what they mean, or by a faster way that agrees."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from batchwell._native.arrays import Bytes, Rows
from batchwell.formats.tables.splitting import NOT_AN_OBJECT_FIX, NOT_UTF8

# Text that was cut within an emoji has half of a surrogate pair, which is no character. Only that fills the group.
_SURROGATES = re.compile(rb"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")
_MAY_HAVE_SURROGATES = re.compile(rb"\\u[dD][89a-fA-F]")
_DECODER = json.JSONDecoder()


def repaired(record: bytes) -> bytes:
    """Return a record with U+FFFD for each half of a surrogate pair."""
    if not _MAY_HAVE_SURROGATES.search(record):
        return record
    return _SURROGATES.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], record)


def parse_record(record: bytes) -> dict[str, Any]:
    """Return the object in a record, or raise ValueError with the cause and a fix."""
    fix = "Write one whole object on each line, or one list of objects. If the file was cut short, fetch it again."
    try:
        value = _DECODER.decode(str(record, "utf-8"))
    except UnicodeDecodeError:
        raise ValueError(NOT_UTF8) from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        if error.doc.startswith(("//", "/*", "#"), error.pos):
            cause, fix = "it has a comment, which JSON does not allow", "Remove the comment."
    except (ValueError, RecursionError) as error:
        cause = str(error)
    else:
        if isinstance(value, dict):
            return value
        cause, fix = "it is not an object in braces", NOT_AN_OBJECT_FIX
    raise ValueError(f"this cannot be read as JSON: {cause}. {fix}")


def parse_valid_records(records: Sequence[bytes]) -> list[dict[str, Any]]:
    """Return the objects in records that are each known to hold one, by a single call."""
    objects: list[dict[str, Any]] = _DECODER.decode(f"[{str(b','.join(records), 'utf-8')}]")
    return objects


def _joined(texts: Sequence[bytes]) -> tuple[Bytes, Rows]:
    return np.frombuffer(b"".join(texts), np.uint8), np.array([0, *itertools.accumulate(map(len, texts))], np.int64)


def parse_integer_lists(records: Sequence[bytes], keys: Sequence[str]) -> dict[str, list[Rows]] | None:
    """Return an array for each key of each valid record, or None unless all are lists of whole numbers or absent."""
    from batchwell.formats.tables.json_kernels import read_integer_lists

    data, edges = _joined(records)
    # A number takes at least a digit and a comma.
    values = np.empty(len(data) // 2, np.int64)
    spans = np.zeros((len(keys), 2, len(records)), np.int64)
    if (count := read_integer_lists(data, edges, *_joined([key.encode() for key in keys]), values, spans)) < 0:
        return None
    values.resize(count, refcheck=False)
    return {
        key: list(map(values.__getitem__, map(slice, *ends))) for key, ends in zip(keys, spans.tolist(), strict=True)
    }


def _has_exact_floats(cells: pa.Array) -> bool:
    """Tell whether all the floats, at any depth, are finite and too small to be whole numbers that were rounded."""
    if pa.types.is_struct(cells.type):
        return all(map(_has_exact_floats, cells.flatten()))
    if pa.types.is_list(cells.type):
        return _has_exact_floats(cells.flatten())
    return not pa.types.is_floating(cells.type) or bool((abs(cells.drop_null().to_numpy()) < 1 << 53).all())


def parse_as_arrow(records: Sequence[bytes], schema: pa.Schema, other_keys: str) -> dict[str, pa.Array] | None:
    """Return the columns of `schema`, or None unless pyarrow reads just what Python would.

    Left to find the types itself, pyarrow would take text for dates. `other_keys` is "error" or "ignore".
    """
    data = b"\n".join([*records, b""])
    with contextlib.suppress(pa.ArrowException, OverflowError):
        table = pa.json.read_json(
            pa.BufferReader(data),
            pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pa.json.ParseOptions(schema, unexpected_field_behavior=other_keys),
        )
        columns = {name: cells.chunk(0) for name, cells in zip(table.column_names, table.columns, strict=True)}
        has_every_row = len(table) == len(records) == len(next(iter(columns.values())))
        if has_every_row and all(map(_has_exact_floats, columns.values())):
            return columns
    return None
