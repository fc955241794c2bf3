"""Gives the splits of a source one schema, also where a split is opened by its own path, as `pets/val` is."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import os
import re
from collections.abc import Iterator, Mapping

from batchwell.dataset.column import Column
from batchwell.dataset.table import Source, Table, with_one_schema
from batchwell.errors import DataError
from batchwell.formats.layout.names import in_split_order
from batchwell.formats.layout.words import LABEL, SPLIT_STAGES
from batchwell.io.paths import scan
from batchwell.io.store import Unlisted

_EVALUATION = re.compile(
    rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{'|'.join(SPLIT_STAGES[1:])})(?:(?![a-z])|(?=set(?![a-z])))"
)
_SHARD_COUNT = re.compile(r"[0-9]+-of-[0-9]+[^./]*")
# A split's name is looked for in this many of a path's last parts, as in `val/*/*.jpg`.
_NAMED_PARTS = 4
_MOST_LISTED_SIBLINGS = 3


def with_shared_schema(source: Source) -> Source:
    """Give all the splits one schema, led by the training split. One that cannot follow it fails when it is chosen."""
    names = [name for name in in_split_order(source.splits) if not source.splits[name].problem]
    if source.table is not None or len(names) < 2:
        return source
    splits = dict(source.splits)

    def share_schema(chosen: list[str]) -> None:
        tables = with_one_schema([source.splits[name] for name in chosen], [f"the split {name!r}" for name in chosen])
        splits.update(zip(chosen, tables, strict=True))

    try:
        share_schema(names)
    except DataError:
        fitting = names[:1]
        for name in names[1:]:
            try:
                share_schema([*fitting, name])
                fitting.append(name)
            except DataError as error:
                if not source.is_declared:
                    splits[name] = dataclasses.replace(splits[name], problem=str(error).partition(": ")[2])
    return dataclasses.replace(source, splits=splits)


def needs_training_schema(name: str, column: Column, options: Mapping[str, object]) -> bool:
    """Tell whether a field could mean something else than it does in the training data."""
    if column.meaning or column.field.columns is not None:
        return True
    if column.field.kind == "audio":
        return options.get("sample_rate") is None
    is_label = bool(LABEL.fullmatch(name)) and column.field.dtype.kind == "i" and column.storage().in_memory
    given = options.get("classes")
    has_given_classes = (given.get(name) if isinstance(given, Mapping) else given) is not None
    return not has_given_classes and (column.field.classes is not None or is_label)


def _for_training(text: str, word: str, depth: int) -> str:
    """Put `word` in place of an evaluation split's name in the last `depth` parts of a path, in the same case."""

    def in_same_case(match: re.Match[str]) -> str:
        if match[0].isupper():
            return word.upper()
        return word.title() if match[0][0].isupper() else word

    head, *tail = text.rstrip("/").rsplit("/", depth)
    if len(tail) < depth:
        return _EVALUATION.sub(in_same_case, text)
    return "/".join([head, *(_EVALUATION.sub(in_same_case, part) for part in tail)])


def shares_a_class(table: Table, other: Table) -> bool:
    """Tell whether some field of both tables has a class of the same name."""
    pairs = ((column, other.columns[name]) for name, column in table.columns.items() if name in other.columns)
    return any(set(first.field.classes or ()) & set(second.field.classes or ()) for first, second in pairs)


def _listed_siblings(path: str) -> Iterator[str]:
    """Yield the siblings with "train" in their names of a path such as `KDDTest+.csv`, the most similar first."""
    parts = path.rstrip("/").split("/")
    for place in reversed(range(max(0, len(parts) - _NAMED_PARTS), len(parts))):
        if re.search("(?i)test|val|dev", parts[place]) and "train" not in parts[place].lower():
            with contextlib.suppress(OSError, Unlisted, DataError):
                names = [name for name, _ in scan("/".join([*parts[:place], ""]) or ".") if "train" in name.lower()]
                for name in difflib.get_close_matches(parts[place], names, _MOST_LISTED_SIBLINGS, 0):
                    yield "/".join([*parts[:place], name, *parts[place + 1 :]])
            return


def training_siblings(source: object, root: object) -> Iterator[tuple[object, object, bool]]:
    """Yield each source and `root` that may be the training data of one that is named for another split.

    The flag says whether their names differ only by the split's, so that no further evidence is needed.
    """

    def changed(value: object, word: str, depth: int) -> object:
        if isinstance(value, list | tuple):
            return changed(value[0], word, depth)
        if type(value) is dict:
            return {name: changed(pattern, word, depth) for name, pattern in value.items()}
        if not isinstance(value, str | os.PathLike):
            return value
        text = os.fspath(value)
        sibling = _for_training(text, word, depth)
        return value if sibling == text.rstrip("/") or sibling == text else _SHARD_COUNT.sub("*-of-*", sibling)

    first = source[0] if isinstance(source, list | tuple) else source
    if not isinstance(first, str | os.PathLike | Mapping):
        return
    tried: list[tuple[object, object]] = [(first, root)]
    for depth in range(1, _NAMED_PARTS + 1):
        for word in ("train", "training"):
            # The root of patterns is part of the source. That of a table only says where its images are.
            sibling = changed(first, word, depth), changed(root, word, depth) if type(first) is dict else root
            if sibling not in tried:
                tried.append(sibling)
                yield *sibling, True
    if isinstance(first, str | os.PathLike):
        yield from ((path, root, False) for path in _listed_siblings(os.path.expanduser(first)))
