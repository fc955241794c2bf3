"""Gives the splits of a source one schema, also where a split is opened by its own path, as `pets/val` is."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping

from batchwell.dataset.column import Column
from batchwell.dataset.table import Source, with_one_schema
from batchwell.errors import DataError
from batchwell.formats.layout.names import in_split_order
from batchwell.formats.layout.words import LABEL, SPLIT_STAGES

_EVALUATION = re.compile(
    rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{'|'.join(SPLIT_STAGES[1:])})(?:(?![a-z])|(?=set(?![a-z])))"
)
_SHARD_COUNT = re.compile(r"[0-9]+-of-[0-9]+[^./]*")
# A split's name is looked for in this many of a path's last parts, as in `val/*/*.jpg`.
_NAMED_PARTS = 4


def with_shared_schema(source: Source) -> Source:
    """Give all the splits one schema, led by the training split. One that cannot follow it fails when it is chosen."""
    names = [name for name in in_split_order(source.splits) if not source.splits[name].problem]
    if source.table is not None or len(names) < 2:
        return source
    splits = dict(source.splits)

    def shared(chosen: list[str]) -> None:
        tables = with_one_schema([source.splits[name] for name in chosen], [f"the split {name!r}" for name in chosen])
        splits.update(zip(chosen, tables, strict=True))

    try:
        shared(names)
    except DataError:
        fitting = names[:1]
        for name in names[1:]:
            try:
                shared([*fitting, name])
                fitting.append(name)
            except DataError as error:
                splits[name] = dataclasses.replace(splits[name], problem=str(error).partition(": ")[2])
    return dataclasses.replace(source, splits=splits)


def needs_training_schema(name: str, column: Column, has_given_classes: bool) -> bool:
    """Tell whether a field could mean something else than it does in the training data."""
    if column.meaning:
        return True
    is_label = bool(LABEL.fullmatch(name)) and column.field.dtype.kind == "i" and column.storage().in_memory
    return not has_given_classes and (column.field.classes is not None or is_label)


def _for_training(text: str, word: str, depth: int) -> str:
    def in_same_case(match: re.Match[str]) -> str:
        return word.upper() if match[0].isupper() else word.title() if match[0][0].isupper() else word

    head, *tail = text.rstrip("/").rsplit("/", depth)
    if len(tail) < depth:
        return _EVALUATION.sub(in_same_case, text)
    return "/".join([head, *(_EVALUATION.sub(in_same_case, part) for part in tail)])


def training_siblings(source: object, root: object) -> Iterator[tuple[object, object]]:
    """Yield each source and `root` that may be the training data of one that is named for another split."""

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
                yield sibling
