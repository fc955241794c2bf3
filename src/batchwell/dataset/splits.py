"""Reads split expressions, such as `train[:10%]+test`, with the meaning and rounding that TFDS gives them."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re

import numpy as np

from batchwell.dataset.lineage import sharing_groups
from batchwell.dataset.rows import as_array, join
from batchwell.dataset.table import Source, Table, join_tables
from batchwell.errors import DataError, listing, unknown

_TERM = re.compile(r"(?P<name>[^\[\]]+)(?:\[(?P<slice>[^\[\]]*)\])?")
_BOUND = re.compile(r"(?P<number>-?[0-9]{1,18}(?:_[0-9]{1,18}){0,8}(?:\.[0-9]{1,18})?)(?P<unit>%|shard|)")
_FORMS = "Write a split as train, train[:100], train[10%:50%], train[1shard] or all, and join several with +."
VALIDATION_NAMES = ("validation", "valid", "val", "dev")
# Windows and tokens may number billions, so only this many on each side of a cut are checked for shared data.
_CHECKED_WINDOWS, _CHECKED_ROWS = 1 << 19, 1 << 24
# A percentage moves by at most this share of the rows, to a place where it parts no rows that share data.
_MOST_MOVED = 0.1


def _clean_cut(table: Table, cut: int, reach: int) -> int | None:
    """Return the nearest place within `reach` rows of `cut` across which no rows share data, if there is one.

    The edge of an episode comes before a place between two of its windows.
    """
    if cut in (0, len(table)):
        return cut
    margin = _CHECKED_WINDOWS if table.episodes else _CHECKED_ROWS
    near = range(max(0, cut - margin), min(len(table), cut + margin))
    for by_episode in (True, False):
        groups = sharing_groups(table.take(near), by_episode=by_episode)
        if groups is None:
            return cut
        last_rows = np.zeros(len(groups), np.int64)
        np.maximum.at(last_rows, groups, np.arange(len(groups)))
        places = np.flatnonzero(np.maximum.accumulate(last_rows[groups])[:-1] == np.arange(len(groups) - 1))
        distances = places + near.start + 1 - cut
        if len(distances) and abs(distances).min() <= reach:
            return cut + int(distances[abs(distances).argmin()])
    return None


def _slice_rows(text: str, table: Table) -> range:
    """Return the rows that the text between the brackets selects."""
    parts = [part.strip() for part in text.split(":")]
    bounds = [_BOUND.fullmatch(part) for part in parts]
    given = [bound for bound in bounds if bound]
    # A bare 0 is the start in any unit.
    units = {bound["unit"] for bound in given if bound[0] != "0" or bound is given[-1]}
    if len(parts) > 2 or not units or any(part and not bound for part, bound in zip(parts, bounds, strict=True)):
        raise ValueError(f"[{text}] is not a slice. {_FORMS}")
    if len(units) > 1:
        raise ValueError(f"[{text}] mixes units. Give both ends the same one.")
    unit, length = units.pop(), len(table)
    edges = [0, *itertools.accumulate(table.shards or (length,))]
    limit, noun = {"%": (100, "percent"), "shard": (len(edges) - 1, "shards"), "": (length, "rows")}[unit]
    if unit != "%" and "." in text:
        raise ValueError(f"[{text}] has a fraction, which only a percentage may have.")
    numbers = [(float if unit == "%" else int)(bound["number"]) if bound else None for bound in bounds]
    if any(number is not None and abs(number) > limit for number in numbers):
        raise ValueError(f"[{text}] is out of range: the split has {limit:,} {noun}.")
    if len(numbers) == 1:
        if unit != "shard":
            raise ValueError(f"[{text}] needs a colon; only a shard can be chosen alone. {_FORMS}")
        if numbers[0] == limit:
            raise ValueError(f"[{text}] is out of range: the split has {limit:,} shards, counted from 0.")
        shard = int(numbers[0] or 0) % limit
        numbers = [shard, shard + 1]

    def row(number: float | None, default: int) -> int:
        if number is None:
            return default
        if unit == "shard":
            return edges[int(number) + (limit if number < 0 else 0)]
        # Halves round to even, as in TFDS. A negative share too small for one row is the end, not TFDS's start.
        count = round(number * length / 100) if unit == "%" else int(number)
        return count + length if number < 0 else count

    reach = math.ceil(_MOST_MOVED * length) if unit == "%" else 0
    start = _clean_cut(table, row(numbers[0], 0), reach)
    stop = row(numbers[1], length)
    # Of two slices that would share data, it is enough to refuse the later.
    if start is None:
        raise ValueError(
            f"[{text}] starts among rows that share a file, an episode or steps with the rows before it, so the same "
            "data would lie on both sides. Use holdout(), which keeps such rows together, or slice a series before "
            "episodes() and windows(). To take these very rows, use subset()."
        )
    rows = range(start, (_clean_cut(table, stop, reach) or stop) if reach else stop)
    if not rows:
        raise ValueError(f"[{text}] selects none of the {length:,} rows.")
    return rows


def _stored_name(source: Source, name: str) -> str:
    """Let "val" stand for "validation", as some formats rename the split of `val.csv`, and so for its other names."""
    synonyms = [split for split in source.splits if split in VALIDATION_NAMES]
    return synonyms[0] if name in VALIDATION_NAMES and len(synonyms) == 1 else name


def _named(source: Source, name: str) -> Table:
    if source.table is not None and name == "all":
        return source.table.checked(source.name)
    if not source.splits:
        raise ValueError("this source has no splits. Leave split= out, or slice all its rows, as in all[:10%].")
    if name not in source.splits:
        raise ValueError(f"{unknown('split', name, source.splits)} For every row, pass 'all'.")
    return source.splits[name].checked(f"{source.name}, split {name!r}")


def _every_row_once(source: Source) -> list[tuple[str, Table]]:
    """Return all the splits, less the rows that an earlier split has."""
    parts = [(name, _named(source, name)) for name in source.splits]
    seen = np.empty(0, np.int64)
    for index, (name, table) in enumerate(parts):
        if table.shared_numbers is not None:
            rows = as_array(table.shared_numbers)
            fresh = np.flatnonzero(~np.isin(rows, seen))
            parts[index] = (name, table if len(fresh) == len(rows) else table.take(fresh))
            seen = np.concatenate([seen, rows])
    return parts


def _term(source: Source, text: str) -> list[tuple[str, Table]]:
    if text in source.splits:
        return [(text, _named(source, text))]
    term = _TERM.fullmatch(text)
    if not term:
        raise ValueError(f"{text!r} is not a split. {_FORMS}")
    name = term["name"].strip()
    if name == "all" and source.table is None and name not in source.splits:
        if term["slice"] is None:
            return _every_row_once(source)
        if len(source.splits) > 1:
            raise ValueError("all cannot be sliced. Slice each split, as in train[:10%]+test[:10%].")
        name = next(iter(source.splits), name)
    name = _stored_name(source, name)
    table = _named(source, name)
    return [(name, table if term["slice"] is None else table.take(_slice_rows(term["slice"], table)))]


def select_split(source: Source, expression: str) -> Table:
    """Return the rows of `expression` in the order written, with the fields that all its splits have."""
    if not isinstance(expression, str):
        raise TypeError(f"A split is text, such as 'train' or 'train+test', not {expression!r}.")
    terms = [expression] if expression in source.splits else [term.strip() for term in expression.split("+")]
    try:
        parts = [part for term in terms for part in _term(source, term)]
    except DataError:
        raise
    except ValueError as error:
        raise ValueError(f"{source.name}, split {expression!r}: {error}") from None
    names, tables = zip(*parts, strict=True)
    if len(tables) == 1:
        return parts[0][1]
    shared = [field for field in tables[0].columns if all(field in table.columns for table in tables)]
    if not shared:
        raise DataError(f"{source.name}: the splits {listing(names)} have no field in common. Open them one by one.")
    joined = join_tables(
        [table.with_columns({field: table.columns[field] for field in shared}) for table in tables],
        [f"{source.name}, split {name!r}" for name in names],
    )
    if source.table is None and any(source.splits[name].origin is None for name in names):
        return joined
    origins = [range(len(table)) if table.origin is None else table.origin for table in tables]
    return dataclasses.replace(joined, origin=join(origins))
