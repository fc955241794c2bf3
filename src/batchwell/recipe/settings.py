"""Defines the keys of a recipe, and reads what each holds."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from batchwell._native.secrets import may_pickle_secrets
from batchwell.errors import DataError, parse_bytes
from batchwell.io.urls import has_secrets, without_secrets
from batchwell.loader.ranks import parse_shard
from batchwell.recipe.document import Reader, RecipeNode, blaming, one_or_list, read_settings, read_value
from batchwell.recipe.objects import mentioned_fields, read_sampler, read_transforms
from batchwell.recipe.open_arguments import OptionType, common_arguments, open_arguments
from batchwell.recipe.views import AFTER_DIVISION, VIEW_KEYS, ViewSettings

_VERSION = 1
_SECTIONS = ("train", "val", "test", "predict")
# These keys of `data` say which rows it has.
CHOOSING_ROWS = {"source", "root", "split", "records"}


def _fraction(node: RecipeNode, name: str) -> float:
    if not 0 < node.number(name) < 1:
        raise node.mismatch(name, "above 0 and below 1")
    return node.number(name)


def _memory(node: RecipeNode, name: str) -> int:
    size = node.number_or_text(name)
    with blaming(node.place):
        return parse_bytes("memory", size)


def _shard(node: RecipeNode, name: str) -> object:
    shard = [item.whole(name) for item in node.content] if node.is_list else node.flag(name)
    with blaming(node.place):
        return parse_shard(shard)


_count = functools.partial(RecipeNode.whole, least=1)
_names = one_or_list(RecipeNode.text)
_LOADER_KEYS: dict[str, Reader] = {
    "batch_size": _count,
    "shuffle": functools.partial(RecipeNode.flag, words=("full", "blocks")),
    "seed": RecipeNode.whole,
    "sampler": read_sampler,
    "batch_sampler": read_sampler,
    "transforms": read_transforms,
    "output": _names,
    "drop_last": RecipeNode.flag,
    "pad_last": RecipeNode.flag,
    "shard": _shard,
    "num_workers": RecipeNode.whole,
    "processes": RecipeNode.flag,
    "prefetch": _count,
    "memory": _memory,
    "to": OptionType.of([Literal["numpy", "torch", "jax"]]).read,
    "device": RecipeNode.number_or_text,
    "pin_memory": RecipeNode.flag,
    "max_errors": RecipeNode.whole,
}
_SPLITTER_KEYS: dict[str, Reader] = {"seed": RecipeNode.whole, "stratify": RecipeNode.text, "group": RecipeNode.text}
# Each is a method of Dataset, with its arguments.
_DIVISIONS: dict[str, dict[str, Reader]] = {
    "holdout": {"fraction": _fraction, **_SPLITTER_KEYS},
    "kfold": {"k": functools.partial(RecipeNode.whole, least=2), **_SPLITTER_KEYS, "fold": RecipeNode.whole},
    "folds": {"source": RecipeNode.text, "fold": RecipeNode.whole},
}


def _source(node: RecipeNode, name: str) -> object:
    """Read a path, a list of them, or a mapping of field to path pattern."""
    return OptionType.of([Mapping[str, str]]).read(node, name) if node.is_mapping else _names(node, name)


def _data(node: RecipeNode, name: str, folder: Path, **more: Reader) -> dict[str, Any]:
    """Read the arguments of `open`, and `more` keys. The formats are imported only for what may be their option."""
    readers: dict[str, Reader] = {"source": _source, "split": RecipeNode.text, **more}
    known = common_arguments()
    if node.is_mapping and not node.content.keys() <= {*readers, *known}:
        known = open_arguments()
    given = read_settings(node, name, readers | {key: argument.type.read for key, argument in known.items()})
    return {key: known[key].type.located(value, folder) if key in known else value for key, value in given.items()}


@dataclass(frozen=True)
class DataSettings:
    """The arguments of `open`, and their place in the recipe."""

    place: str
    arguments: dict[str, Any]
    # A source of a mix may have views of its own, in place of its section's.
    views: Mapping[str, ViewSettings | None] = field(default_factory=dict)
    lacks_secrets: bool = False

    def __getstate__(self) -> dict[str, object]:
        if may_pickle_secrets() or not has_secrets(self.arguments):
            return vars(self)
        return vars(self) | {"arguments": without_secrets(self.arguments), "lacks_secrets": True}

    def __deepcopy__(self, memo: object) -> DataSettings:
        return self


@dataclass(frozen=True)
class MixSettings:
    """The data or the inner mix of each source, and the other arguments of `mix`."""

    place: str
    sources: dict[str, DataSettings | MixSettings]
    arguments: dict[str, Any]

    def all_data(self) -> list[DataSettings]:
        """Return the data of every source, those of inner mixes too."""
        sources = self.sources.values()
        return [data for part in sources for data in (part.all_data() if isinstance(part, MixSettings) else [part])]


def _mix(node: RecipeNode, name: str, shared: DataSettings, folder: Path) -> MixSettings:
    """Read a mix. Each of its sources has the keys of `data`, whose own it adds to, and those of views."""

    def source(given: RecipeNode, what: str) -> DataSettings | MixSettings:
        if [key.content for key, _ in (given.pairs(what) if given.is_mapping else ())] == ["mix"]:
            return _mix(given.pairs(what)[0][1], what, shared, folder)
        arguments = _data(given, what, folder, **VIEW_KEYS)
        views = {key: arguments.pop(key) for key in VIEW_KEYS if key in arguments}
        return DataSettings(given.place, shared.arguments | arguments, views)

    def sources(given: RecipeNode, what: str) -> dict[str, DataSettings | MixSettings]:
        pairs = ((key.text("A source's name"), value) for key, value in given.pairs(what))
        return {source_name: source(value, source_name) for source_name, value in pairs}

    weights = OptionType.of([Sequence[float], Mapping[str, float]]).read

    def phases(given: RecipeNode, what: str) -> dict[int, object]:
        return {_count(key, "A position in then"): read_value(value, what, weights) for key, value in given.pairs(what)}

    arguments = read_settings(node, name, {"sources": sources, "weights": weights, "length": _count, "then": phases})
    if not arguments.get("sources"):
        raise node.error("mix needs sources, as in mix: {sources: {web: {source: web/}, books: {source: books/}}}.")
    return MixSettings(node.place, arguments.pop("sources"), arguments)


@dataclass(frozen=True)
class JoinSettings:
    """The table whose fields are added by key, and the other arguments of `join`."""

    table: DataSettings
    arguments: dict[str, Any]


def _join(node: RecipeNode, name: str, folder: Path) -> JoinSettings:
    missing = OptionType.of([Literal["error", "drop"]])
    readers: dict[str, Reader] = {
        "data": functools.partial(_data, folder=folder),
        "on": _names,
        "missing": missing.read,
    }
    arguments = read_settings(node, name, readers)
    if "on" not in arguments or "source" not in arguments.get("data", ()):
        raise node.error("join needs a table and a key, as in join: {data: {source: labels.csv}, on: [path, id]}.")
    return JoinSettings(DataSettings(node.place, arguments.pop("data")), arguments)


def _row_keys(folder: Path) -> dict[str, Reader]:
    """Return the keys that shape the rows. Each may stand at the top, for all sections, or in one."""
    return {"join": functools.partial(_join, folder=folder), **VIEW_KEYS}


@dataclass(frozen=True)
class Section:
    """A section holds the data and the arguments of Loader for train, val, test or predict."""

    place: str
    data: DataSettings
    split: str | None
    arguments: dict[str, Any]
    # This is where it names each field. Only the data tells whether a name is misspelt.
    mentions: dict[str, str]
    join: JoinSettings | None
    # By the name of each method of Dataset that makes its rows.
    views: Mapping[str, ViewSettings | None]
    mix: MixSettings | None
    # Whether the section itself says which rows it has, and does not just inherit them.
    names_rows: bool


@dataclass(frozen=True)
class Division:
    """A division says how `train` becomes train and val."""

    place: str
    method: str
    arguments: dict[str, Any]
    fold: int


def _section(
    name: str, place: str, node: RecipeNode, shared: DataSettings, at_top: Mapping[str, Any], folder: Path
) -> Section:
    readers: dict[str, Reader] = {
        "split": RecipeNode.text,
        "data": functools.partial(_data, folder=folder),
        "mix": functools.partial(_mix, shared=shared, folder=folder),
        **_row_keys(folder),
        **_LOADER_KEYS,
    }
    given = node.entries(name, readers)
    arguments = read_settings(node, name, readers)
    names_rows = "split" in arguments or "mix" in arguments or bool(CHOOSING_ROWS & set(arguments.get("data", ())))
    data = (
        DataSettings(given["data"].place, shared.arguments | arguments.pop("data")) if "data" in arguments else shared
    )
    for one_data in arguments["mix"].all_data() if "mix" in arguments else [data]:
        if "source" not in one_data.arguments:
            raise DataError(f"{one_data.place}: data needs a source, as in data: {{source: images/}}.")
    if "mix" in arguments and "data" in given and not given["data"].is_null:
        raise given["data"].error(f"{name} has both mix and data. Put those keys in each source, or at the top.")
    for one, other in (
        ("shuffle", "sampler"),
        ("drop_last", "pad_last"),
        ("batch_size", "batch_sampler"),
        ("mix", "sampler"),
    ):
        if arguments.get(one) and arguments.get(other, False) is not False:
            raise given[other].error(f"{name} has both {one} and {other}. Keep one.")
    rows = {key: arguments.pop(key, at_top.get(key)) for key in ("join", "mix")}
    rows["views"] = {key: arguments.pop(key, at_top.get(key)) for key in VIEW_KEYS}
    split = arguments.pop("split", data.arguments.get("split"))
    return Section(place, data, split, arguments, mentioned_fields(given), names_rows=names_rows, **rows)


def _division(given: Mapping[str, RecipeNode]) -> Division | None:
    methods = [method for method in _DIVISIONS if method in given and not given[method].is_null]
    beside = given["fold"] if "fold" in given and not given["fold"].is_null else None
    if len(methods) > 1:
        raise given[methods[1]].error(f"both {methods[0]} and {methods[1]} would divide train. Keep one.")
    if beside and methods in ([], ["holdout"]):
        raise beside.error("fold chooses among the folds of kfold or folds, and the recipe has neither.")
    if not methods:
        return None
    method, node = methods[0], given[methods[0]]
    arguments, first = read_settings(node, method, _DIVISIONS[method]), next(iter(_DIVISIONS[method]))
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


def _check_version(root: RecipeNode) -> None:
    """Refuse a later version before the keys are checked, since it may have others."""
    for key, value in root.pairs("A recipe"):
        if key.content == "version" and (version := value.whole("version", 1)) > _VERSION:
            raise value.error(f"the recipe has version {version}, and this Batchwell reads {_VERSION}. Upgrade it.")


def read_recipe(root: RecipeNode, folder: Path) -> tuple[dict[str, Section], Division | None]:
    """Check a whole recipe, whose paths start at `folder`, and return its sections and its division of train."""
    _check_version(root)
    row_keys = _row_keys(folder)
    given = root.entries("the recipe", ("version", "data", *row_keys, *_SECTIONS, *_DIVISIONS, "fold"))
    places = {key.content: key.place for key, _ in root.pairs("A recipe")}
    shared = given.get("data", RecipeNode(None, root.place))
    data = DataSettings(places.get("data", root.place), _data(shared, "data", folder))
    at_top = {key: read(given[key], key) for key, read in row_keys.items() if key in given and not given[key].is_null}
    sections = {
        name: _section(name, places[name], given[name], data, at_top, folder) for name in _SECTIONS if name in given
    }
    if not sections:
        raise root.error(f"the recipe is empty of sections. It needs data, and at least one of {', '.join(_SECTIONS)}.")
    division = _division(given)
    if division and any(sections[name].mix for name in ("train", "val") if name in sections):
        raise DataError(
            f"{division.place}: {division.method} cannot divide a mix. Give each source a split, such as 'train[:90%]'."
        )
    for key, value in given["val"].pairs("val") if division and "val" in given else ():
        if division and key.content in {"split", "data", "join", *VIEW_KEYS} - {*AFTER_DIVISION} and not value.is_null:
            raise key.error(f"val takes its rows from {division.method}, so it cannot have {key.content}. Keep one.")
    return sections, division
