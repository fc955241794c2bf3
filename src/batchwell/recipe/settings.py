"""The keys of a recipe, and what each holds."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from batchwell.dataset.field import KINDS
from batchwell.dataset.pipeline import parse_stages
from batchwell.errors import DataError
from batchwell.formats.registry import formats
from batchwell.loader.budget import parse_memory
from batchwell.loader.ranks import parse_shard
from batchwell.recipe.named import field_names, read_sampler, read_transforms
from batchwell.recipe.nodes import Node, Reader, blaming, one_or_list, read_value

VERSION = 1
SECTIONS = ("train", "val", "test", "predict")

_count = functools.partial(Node.whole, least=1)
_names = one_or_list(Node.text)


def _choice(known: Collection[str]) -> Reader:
    return lambda node, name: node.choice(f"value for {name}:", known)


def _by_field(reader: Reader) -> Reader:
    return lambda node, name: {key.text(name): read_value(value, name, reader) for key, value in node.pairs(name)}


def _or_by_field(reader: Reader) -> Reader:
    return lambda node, name: (_by_field(reader) if node.is_mapping else reader)(node, name)


def _fields(node: Node, name: str) -> Any:
    return _by_field(Node.text)(node, name) if node.is_mapping else [item.text(name) for item in node.items()]


def _classes(node: Node, name: str) -> Any:
    return [item.text(name) for item in node.content] if node.is_list else node.whole(name, 1)


def _fraction(node: Node, name: str) -> Any:
    if not 0 < node.number(name) < 1:
        raise node.mismatch(name, "above 0 and below 1")
    return node.number(name)


def _memory(node: Node, name: str) -> int:
    size = node.number_or_text(name)
    with blaming(node.place):
        return parse_memory(size)


def _shard(node: Node, name: str) -> Any:
    shard = [item.whole(name) for item in node.content] if node.is_list else node.flag(name)
    with blaming(node.place):
        return parse_shard(shard)


def _transforms(node: Node, name: str) -> list[Any]:
    stages = read_transforms(node, name)
    with blaming(node.place):
        parse_stages(stages)
    return stages


DATA_KEYS: dict[str, Reader] = {
    "source": _names,
    "split": Node.text,
    "fields": _fields,
    "format": _choice(formats()),
    "axes": _by_field(Node.text),
    "kinds": _by_field(_choice(KINDS)),
    "records": Node.text,
    "root": Node.text,
    "path_column": Node.text,
    "split_column": Node.text,
    "text": _names,
    "multilabel": _or_by_field(_names),
    "classes": _or_by_field(_classes),
    "decimal": Node.text,
    "sheet": Node.text,
    "mode": _choice(("RGB", "L", "unchanged")),
    "exif": Node.flag,
    "jpeg": _choice(("exact", "fast")),
    "decode": Node.flag,
    "max_pixels": _count,
}
LOADER_KEYS: dict[str, Reader] = {
    "batch_size": _count,
    "shuffle": functools.partial(Node.flag, words=("full", "blocks")),
    "seed": Node.whole,
    "sampler": read_sampler,
    "transforms": _transforms,
    "output": _names,
    "drop_last": Node.flag,
    "pad_last": Node.flag,
    "shard": _shard,
    "num_workers": Node.whole,
    "processes": Node.flag,
    "prefetch": _count,
    "memory": _memory,
    "to": _choice(("numpy", "torch", "jax")),
    "device": Node.number_or_text,
    "pin_memory": Node.flag,
    "max_errors": Node.whole,
}
_SPLITTER_KEYS: dict[str, Reader] = {"seed": Node.whole, "stratify": Node.text, "group": Node.text}
# Each is a method of Dataset, with its arguments.
_DIVISIONS: dict[str, dict[str, Reader]] = {
    "holdout": {"fraction": _fraction, **_SPLITTER_KEYS},
    "kfold": {"k": functools.partial(Node.whole, least=2), **_SPLITTER_KEYS, "fold": Node.whole},
    "folds": {"source": Node.text, "fold": Node.whole},
}


def _read(node: Node, name: str, readers: Mapping[str, Reader]) -> dict[str, Any]:
    """The settings of a mapping. A null is the default, and a lone value stands for the first key."""
    if not (node.is_mapping or node.is_null):
        first = next(iter(readers))
        return {first: read_value(node, name, readers[first])}
    given = node.entries(name, readers)
    for key, value in given.items():
        if value.bare and not value.content:
            raise value.error(f"{key} has no value. Give it one, or write null for the default.")
    return {key: read_value(value, key, readers[key]) for key, value in given.items() if not value.is_null}


@dataclass(frozen=True)
class Data:
    """The arguments of `open`."""

    place: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Section:
    place: str
    data: Data
    split: str | None
    arguments: dict[str, Any]
    # Where it names each field. Only the data tells whether that is misspelt.
    mentions: dict[str, str]


@dataclass(frozen=True)
class Division:
    """How `train` becomes train and val."""

    place: str
    method: str
    arguments: dict[str, Any]
    fold: int


def _mentions(given: Mapping[str, Node]) -> dict[str, str]:
    stages = given["transforms"].items() if "transforms" in given else []
    keys = [key for stage in stages if stage.is_mapping for key, _ in stage.pairs("transforms")]
    keys += [item for item in given["output"].items() if item.is_text] if "output" in given else []
    return {name: key.place for key in reversed(keys) for name in field_names(key)}


def _section(name: str, place: str, node: Node, shared: Data) -> Section:
    readers: dict[str, Reader] = {
        "split": Node.text,
        "data": functools.partial(_read, readers=DATA_KEYS),
        **LOADER_KEYS,
    }
    given = node.entries(name, readers)
    arguments = _read(node, name, readers)
    data = Data(given["data"].place, shared.arguments | arguments.pop("data")) if "data" in arguments else shared
    if "source" not in data.arguments:
        raise DataError(f"{data.place}: data needs a source, as in data: {{source: images/}}.")
    for one, other in (("shuffle", "sampler"), ("drop_last", "pad_last")):
        if arguments.get(one) and arguments.get(other, False) is not False:
            raise given[other].error(f"{name} has both {one} and {other}. Keep one.")
    return Section(place, data, arguments.pop("split", data.arguments.get("split")), arguments, _mentions(given))


def _division(given: Mapping[str, Node]) -> Division | None:
    methods = [method for method in _DIVISIONS if method in given and not given[method].is_null]
    beside = given["fold"] if "fold" in given and not given["fold"].is_null else None
    if len(methods) > 1:
        raise given[methods[1]].error(f"both {methods[0]} and {methods[1]} would divide train. Keep one.")
    if beside and methods in ([], ["holdout"]):
        raise beside.error("fold chooses among the folds of kfold or folds, and the recipe has neither.")
    if not methods:
        return None
    method, node = methods[0], given[methods[0]]
    arguments, first = _read(node, method, _DIVISIONS[method]), next(iter(_DIVISIONS[method]))
    if first not in arguments:
        raise node.error(f"{method} needs {first}.")
    if "train" not in given:
        raise node.error(f"{method} divides the train section, and the recipe has none.")
    if beside and "fold" in arguments:
        raise beside.error(f"duplicate key 'fold': it is also inside {method}. Keep one.")
    if method != "holdout" and not beside and "fold" not in arguments:
        raise node.error(f"{method} needs a fold to validate on, counting from 0, as in fold: 0.")
    fold = beside.whole("fold") if beside else arguments.pop("fold", 0)
    if fold >= arguments.get("k", fold + 1):
        raise (beside or node).error(f"fold {fold} is out of range: the folds are 0 to {arguments['k'] - 1}.")
    return Division(node.place, method, arguments, fold)


def _check_version(root: Node) -> None:
    # Before the keys are checked, since a later version may have others.
    for key, value in root.pairs("A recipe"):
        if key.content == "version" and (version := value.whole("version", 1)) > VERSION:
            raise value.error(f"the recipe has version {version}, and this Batchwell reads {VERSION}. Upgrade it.")


def read_recipe(root: Node) -> tuple[dict[str, Section], Division | None]:
    _check_version(root)
    given = root.entries("the recipe", ("version", "data", *SECTIONS, *_DIVISIONS, "fold"))
    places = {key.content: key.place for key, _ in root.pairs("A recipe")}
    data = Data(places.get("data", root.place), _read(given.get("data", Node(None, root.place)), "data", DATA_KEYS))
    sections = {name: _section(name, places[name], given[name], data) for name in SECTIONS if name in given}
    if not sections:
        raise root.error(f"the recipe is empty of sections. It needs data, and at least one of {', '.join(SECTIONS)}.")
    division = _division(given)
    for key, value in given["val"].pairs("val") if division and "val" in given else ():
        if division and key.content in ("split", "data") and not value.is_null:
            raise key.error(f"val takes its rows from {division.method}, so it cannot have {key.content}. Keep one.")
    return sections, division
