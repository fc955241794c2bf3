"""Applies `columns=` and `sparse=` to the matrices of all the files and splits of a source, so that they agree."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.matrices import ABSENT, Picks, column_names, entry_columns, is_matrix, is_sparse, with_picks
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.layout.refusal import Choice, Refusal

_SHARED, _ALL = "shared", "all"


class _Part(NamedTuple):
    """The columns that a matrix has in one or more files, of which the first is `where`."""

    where: str
    width: int
    names: tuple[str, ...] | None


def _key(column: Column) -> tuple[int, int | None]:
    """Return what the files with the same columns share. Equal names are mostly one object, and slow to hash."""
    return id(column.field.columns), column.field.shape[0]


def _matrices(tables: Iterable[Table]) -> dict[str, Column]:
    """Return the fields that are sparse or have named columns."""
    columns = (item for table in tables for item in table.columns.items() if is_matrix(item[1]))
    return {name: column for name, column in columns if column.field.columns is not None or is_sparse(column)}


def _choices(sources: Sequence[Source], option: Any, new_names: Mapping[str, str], is_partial: bool) -> dict[str, Any]:
    """Return what `columns=` says of each matrix, which may be None."""
    tables = [table for source in sources for table in source.tables()]
    matrices = _matrices(tables)
    choices = dict.fromkeys(matrices)
    if not isinstance(option, Mapping):
        if option is not None and not matrices and not is_partial:
            raise ValueError(
                f"{sources[0].name}: no field is sparse or has named columns. Leave columns= out, or say which field "
                "it is for, as in columns={'x': [0, 2]}."
            )
        named = [name for name, column in matrices.items() if column.field.columns is not None]
        return choices | dict.fromkeys(named or matrices, option)
    offered = {name: None for table in tables for name, column in table.columns.items() if is_matrix(column)}
    for key, choice in option.items():
        if (name := key if key in offered else new_names.get(key)) in offered:
            choices[name] = choice
        elif not is_partial:
            raise ValueError(f"{sources[0].name}: {unknown('field with columns in columns=:', key, offered)}")
    return choices


def _shared_and_all(parts: Sequence[_Part]) -> dict[str, list[str]]:
    lists = [part.names or () for part in parts]
    shared = set(lists[0]).intersection(*lists[1:])
    union = list(dict.fromkeys(itertools.chain.from_iterable(lists)))
    return {_SHARED: [name for name in union if name in shared], _ALL: union}


def _refuse_if_unlike(name: str, parts: Sequence[_Part]) -> None:
    """Refuse parts that have other columns than the first. Another order of the same names is no fault."""
    first = parts[0]
    for part in parts[1:]:
        if first.names is None or part.names is None:
            if part.width != first.width:
                raise DataError(
                    f"{part.where}: {name!r} has {part.width:,} columns, but {first.width:,} in {first.where}, and no "
                    "names to match them by. Save them alike, or choose the same numbers in each with columns=."
                )
        elif others := sorted(set(part.names) ^ set(first.names)):
            counts = {word: len(names) for word, names in _shared_and_all(parts).items()}
            choices: list[Choice] = [
                ({"columns": _SHARED}, f"the {counts[_SHARED]:,} that every file has"),
                ({"columns": _ALL}, f"all {counts[_ALL]:,}, with zeros where a file lacks one"),
            ]
            raise Refusal(
                part.where,
                f"{name!r} has other columns than in {first.where}: only one of the two has {listing(others, 4)}.",
                choices if counts[_SHARED] else choices[1:],
            )


def _listed(choice: Any, parts: Sequence[_Part]) -> list[str] | list[int]:
    """Return the names or the numbers that the user listed."""
    if isinstance(choice, str):
        choice = [choice]
    # A pandas mask such as `var.highly_variable` says by its index which column each mark is for.
    if getattr(choice, "dtype", None) == np.bool_ and hasattr(choice, "index") and isinstance(choice.index[0], str):
        choice = choice.index[choice]
    if isinstance(choice, bytes | Set | Mapping) or not isinstance(choice, Iterable):
        raise TypeError(f"columns must be a list of names or of numbers, 'shared' or 'all', not {choice!r:.80}.")
    items = [item.item() if isinstance(item, np.generic) else item for item in choice]
    if items and all(type(item) is bool for item in items):
        if wrong := [part for part in parts if part.width != len(items)]:
            raise ValueError(
                f"{wrong[0].where}: columns marks {len(items):,} columns, but there are {wrong[0].width:,}."
            )
        items = np.flatnonzero(items).tolist()
    are_names = all(isinstance(item, str) for item in items)
    if not items or not (are_names or all(type(item) is int for item in items)):
        raise ValueError(f"columns must list one or more columns, all by name or all by number, not {choice!r:.80}.")
    # A recipe or a flag spells numbers as text.
    stored_names = (name for part in parts for name in part.names or ())
    if are_names and all(map(str.isdecimal, items)) and not any(map(str.isdecimal, stored_names)):
        items = list(map(int, items))
    if len(set(items)) < len(items):
        repeated = (item for item, copies in itertools.groupby(sorted(items)) if len(list(copies)) > 1)
        raise ValueError(f"columns lists {listing(repeated, 4)} more than once. List each column once.")
    return items


def _by_number(name: str, numbers: list[int], part: _Part) -> Picks:
    if outside := [number for number in numbers if not 0 <= number < part.width]:
        raise DataError(
            f"{part.where}: {name!r} has {part.width:,} columns, which count from 0, so it lacks "
            f"{listing(outside, 4)}. Correct columns=."
        )
    names = None if part.names is None else column_names([part.names[number] for number in numbers])
    return Picks(np.array(numbers, np.int64), part.width, names)


def _by_name(name: str, wanted: list[str], parts: Sequence[_Part], fills: bool) -> list[Picks]:
    names = column_names(wanted)
    picks = [Picks.by_name(part.names or (), names, part.where) for part in parts]
    absent = [choice.sources == ABSENT for choice in picks]
    if nowhere := list(itertools.compress(names, functools.reduce(np.logical_and, absent))):
        more = f" So are {len(nowhere) - 1:,} more in columns=." if len(nowhere) > 1 else ""
        raise DataError(f"{parts[0].where}: {unknown(f'column of {name!r}:', nowhere[0], parts[0].names or ())}{more}")
    for part, is_absent in zip(parts, absent, strict=True):
        if is_absent.any() and not fills:
            cause = f"{name!r} lacks the columns {listing(itertools.compress(names, is_absent), 4)}, which others have."
            raise Refusal(part.where, cause, [({"missing": "fill"}, "zeros where a file lacks a column")])
    return picks


def _picks(name: str, choice: Any, parts: Sequence[_Part], fills: bool) -> list[Picks] | None:
    """Return the choice among the columns of each part, or None if they are taken as they are."""
    is_word = isinstance(choice, str) and choice in (_SHARED, _ALL)
    if choice is None or (is_word and (len(parts) == 1 or any(part.names is None for part in parts))):
        _refuse_if_unlike(name, parts)
        return None
    wanted: Any = _shared_and_all(parts)[choice] if is_word else _listed(choice, parts)
    if not wanted:
        raise DataError(
            f"{parts[0].where}: no column of {name!r} is in every file. Check that they name them alike: those of "
            f"this file start with {listing((parts[0].names or ())[:2])}, and those of {parts[-1].where} with "
            f"{listing((parts[-1].names or ())[:2])}."
        )
    if isinstance(wanted[0], int):
        return [_by_number(name, wanted, part) for part in parts]
    if unnamed := [part for part in parts if part.names is None]:
        raise DataError(f"{unnamed[0].where}: the columns of {name!r} have no names. Choose them by number.")
    return _by_name(name, wanted, parts, fills or is_word)


def with_chosen_columns(
    sources: Sequence[Source], options: Mapping[str, Any], new_names: Mapping[str, str], is_partial: bool
) -> list[Source]:
    """Return the files of a source with the columns that the options `columns` and `missing` ask for.

    Args:
        sources: What each file holds, with its fields renamed.
        options: Those of `open`.
        new_names: What `fields` renames each of the source's names to.
        is_partial: Whether only some of the user's fields were opened, so that `columns` may speak of others.
    """
    picks: dict[tuple[str, object], Picks] = {}
    for name, choice in _choices(sources, options.get("columns"), new_names, is_partial).items():
        parts: dict[object, _Part] = {}
        for source in sources:
            for table in source.tables():
                if (column := table.columns.get(name)) is not None and is_matrix(column):
                    parts.setdefault(_key(column), _Part(source.name, column.field.shape[0] or 0, column.field.columns))
        chosen = _picks(name, choice, list(parts.values()), options.get("missing") == "fill")
        picks |= {(name, key): part_picks for key, part_picks in zip(parts, chosen or (), strict=False)}

    def picked(name: str, column: Column) -> Column:
        choice = picks.get((name, _key(column))) if is_matrix(column) else None
        return column if choice is None else with_picks(column, choice)

    def picked_table(table: Table) -> Table:
        return table.with_columns({name: picked(name, column) for name, column in table.columns.items()})

    return [source.with_tables(picked_table) for source in sources] if picks else list(sources)


def with_entries(source: Source) -> Source:
    """Return the source with each matrix as the two fields of `sparse=True`."""
    matrices = _matrices(source.tables())
    if not matrices:
        raise ValueError(f"{source.name}: no field is sparse or has named columns. Leave sparse= out.")

    def as_entries(table: Table) -> Table:
        columns = {}
        for name, column in table.columns.items():
            if name not in matrices or not is_matrix(column):
                columns[name] = column
            elif (second := f"{name}_columns") in table.columns:
                raise ValueError(f"{source.name}: sparse=True adds {second!r}, but a field has that name. Rename it.")
            else:
                columns[name], columns[second] = entry_columns(column)
        return table.with_columns(columns)

    return source.with_tables(as_entries)
