"""The keys of a recipe, and the checked settings that are read from them."""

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
from batchwell.recipe.nodes import Reader, RecipeNode, blaming, one_or_list, read_settings, read_value
from batchwell.recipe.objects import mentioned_fields, read_sampler, read_transforms
from batchwell.recipe.open_arguments import OptionType, common_arguments, open_arguments
from batchwell.recipe.views import AFTER_DIVISION, VIEW_KEYS, ViewSettings

_VERSION = 1
_SECTIONS = ("train", "val", "test", "predict")
# These keys of `data` say which rows it has.
CHOOSING_ROWS = {"source", "root", "split", "records"}
_EXCLUSIVE_KEYS = (
    ("shuffle", "sampler"),
    ("drop_last", "pad_last"),
    ("batch_size", "batch_sampler"),
    ("mix", "sampler"),
)


def _fraction(node: RecipeNode, name: str) -> float:
    if not 0 < node.number(name) < 1:
        raise node.mismatch(name, "above 0 and below 1")
    return node.number(name)


def _memory(node: RecipeNode, name: str) -> int:
    size = node.number_or_text(name)
    with blaming(node.place):
        return parse_bytes("memory", size)


def _shard(node: RecipeNode, name: str) -> object:
    shard = [item.integer(name) for item in node.content] if node.is_list else node.boolean(name)
    with blaming(node.place):
        return parse_shard(shard)


_count = functools.partial(RecipeNode.integer, least=1)
_names = one_or_list(RecipeNode.text)
_LOADER_KEYS: dict[str, Reader] = {
    "batch_size": _count,
    "shuffle": functools.partial(RecipeNode.boolean, words=("full", "blocks")),
    "seed": RecipeNode.integer,
    "sampler": read_sampler,
    "batch_sampler": read_sampler,
    "transforms": read_transforms,
    "output": _names,
    "drop_last": RecipeNode.boolean,
    "pad_last": RecipeNode.boolean,
    "shard": _shard,
    "num_workers": RecipeNode.integer,
    "processes": RecipeNode.boolean,
    "prefetch": _count,
    "memory": _memory,
    "to": OptionType.of([Literal["numpy", "torch", "jax"]]).read,
    "device": RecipeNode.number_or_text,
    "pin_memory": RecipeNode.boolean,
    "max_errors": RecipeNode.integer,
}
_SPLITTER_KEYS: dict[str, Reader] = {"seed": RecipeNode.integer, "stratify": RecipeNode.text, "group": RecipeNode.text}
# Each is a method of Dataset, with its arguments.
_DIVISIONS: dict[str, dict[str, Reader]] = {
    "holdout": {"fraction": _fraction, **_SPLITTER_KEYS},
    "kfold": {"k": functools.partial(RecipeNode.integer, least=2), **_SPLITTER_KEYS, "fold": RecipeNode.integer},
    "folds": {"source": RecipeNode.text, "fold": RecipeNode.integer},
}


def _source(node: RecipeNode, name: str) -> object:
    """Read a path, a list of them, or a mapping of field to path pattern."""
    return OptionType.of([Mapping[str, str]]).read(node, name) if node.is_mapping else _names(node, name)


def _open_settings(node: RecipeNode, name: str, folder: Path, **more: Reader) -> dict[str, Any]:
    """Read the arguments of `open`, and `more` keys. The formats are imported only for what may be their option."""
    readers: dict[str, Reader] = {"source": _source, "split": RecipeNode.text, **more}
    known = common_arguments()
    if node.is_mapping and not node.content.keys() <= {*readers, *known}:
        known = open_arguments()
    values = read_settings(node, name, readers | {key: argument.type.read for key, argument in known.items()})
    return {key: known[key].type.located(value, folder) if key in known else value for key, value in values.items()}


@dataclass(frozen=True)
class DataSettings:
    """The arguments of `open`, and their place in the recipe."""

    place: str
    arguments: dict[str, Any]
    # A source of a mix may have views of its own, in place of its section's.
    views: Mapping[str, ViewSettings | None] = field(default_factory=dict)
    # Whether a pickle has left out keys or tokens that opening needs.
    lacks_secrets: bool = False

    def __getstate__(self) -> dict[str, object]:
        if may_pickle_secrets() or not has_secrets(self.arguments):
            return vars(self)
        return vars(self) | {"arguments": without_secrets(self.arguments), "lacks_secrets": True}

    def __deepcopy__(self, memo: object) -> DataSettings:
        # A copy would go through `__getstate__`, and lose the secrets.
        return self


@dataclass(frozen=True)
class MixSettings:
    """The data or the inner mix of each source, and the other arguments of `mix`."""

    place: str
    sources: dict[str, DataSettings | MixSettings]
    arguments: dict[str, Any]

    def all_data(self) -> list[DataSettings]:
        """Return the data of every source, those of inner mixes too."""
        data: list[DataSettings] = []
        for source in self.sources.values():
            data += source.all_data() if isinstance(source, MixSettings) else [source]
        return data


_weights = OptionType.of([Sequence[float], Mapping[str, float]]).read


def _phases(node: RecipeNode, name: str) -> dict[int, object]:
    return {_count(key, "A position in then"): read_value(value, name, _weights) for key, value in node.pairs(name)}


def _mix_source(node: RecipeNode, name: str, shared: DataSettings, folder: Path) -> DataSettings | MixSettings:
    """Read an inner mix, or else the keys of views and of `data`. The latter add to the `shared` ones at the top."""
    if node.is_mapping and list(node.content) == ["mix"]:
        ((_, inner_mix),) = node.pairs(name)
        return _mix(inner_mix, name, shared, folder)
    arguments = _open_settings(node, name, folder, **VIEW_KEYS)
    views = {key: arguments.pop(key) for key in VIEW_KEYS if key in arguments}
    return DataSettings(node.place, shared.arguments | arguments, views)


def _mix_sources(node: RecipeNode, name: str, shared: DataSettings, folder: Path) -> dict[str, object]:
    pairs = ((key.text("A source's name"), value) for key, value in node.pairs(name))
    return {source: _mix_source(value, source, shared, folder) for source, value in pairs}


def _mix(node: RecipeNode, name: str, shared: DataSettings, folder: Path) -> MixSettings:
    sources = functools.partial(_mix_sources, shared=shared, folder=folder)
    arguments = read_settings(node, name, {"sources": sources, "weights": _weights, "length": _count, "then": _phases})
    if not arguments.get("sources"):
        raise node.error("mix needs sources, as in mix: {sources: {web: {source: web/}, books: {source: books/}}}.")
    return MixSettings(node.place, arguments.pop("sources"), arguments)


@dataclass(frozen=True)
class JoinSettings:
    """The table whose fields are added by key, and the other arguments of `join`."""

    table: DataSettings
    arguments: dict[str, Any]


def _join(node: RecipeNode, name: str, folder: Path) -> JoinSettings:
    readers: dict[str, Reader] = {
        "data": functools.partial(_open_settings, folder=folder),
        "on": _names,
        "missing": OptionType.of([Literal["error", "drop"]]).read,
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
    """The data and the arguments of Loader for train, val, test or predict."""

    place: str
    data: DataSettings
    split: str | None
    arguments: dict[str, Any]
    # The place at which it names each field. Only the data tells whether a name is misspelt.
    mentions: dict[str, str]
    join: JoinSettings | None
    # By the name of each method of Dataset that makes its rows.
    views: Mapping[str, ViewSettings | None]
    mix: MixSettings | None
    # Whether the section itself says which rows it has, and does not just inherit them.
    names_rows: bool


@dataclass(frozen=True)
class Division:
    """The method of Dataset that divides `train` into train and val, its arguments, and the fold to take."""

    place: str
    method: str
    arguments: dict[str, Any]
    fold: int


def _without_nulls(entries: Mapping[str, RecipeNode]) -> dict[str, RecipeNode]:
    return {key: value for key, value in entries.items() if not value.is_null}


def _section(
    name: str, place: str, node: RecipeNode, shared: DataSettings, at_top: Mapping[str, Any], folder: Path
) -> Section:
    """Read a section. It inherits the `shared` data, and the other keys that shape rows from `at_top`."""
    readers: dict[str, Reader] = {
        "split": RecipeNode.text,
        "data": functools.partial(_open_settings, folder=folder),
        "mix": functools.partial(_mix, shared=shared, folder=folder),
        **_row_keys(folder),
        **_LOADER_KEYS,
    }
    entries = node.entries(name, readers)
    arguments = read_settings(node, name, readers)
    names_rows = "split" in arguments or "mix" in arguments or not CHOOSING_ROWS.isdisjoint(arguments.get("data", ()))
    data = shared
    if "data" in arguments:
        data = DataSettings(entries["data"].place, shared.arguments | arguments.pop("data"))

    mix = arguments.get("mix")
    sources = mix.all_data() if mix else [data]
    for source in sources:
        if "source" not in source.arguments:
            raise DataError(f"{source.place}: data needs a source, as in data: {{source: images/}}.")
    if mix and data is not shared:
        raise entries["data"].error(f"{name} has both mix and data. Put those keys in each source, or at the top.")
    for first, second in _EXCLUSIVE_KEYS:
        if arguments.get(first) and arguments.get(second, False) is not False:
            raise entries[second].error(f"{name} has both {first} and {second}. Keep one.")

    # What is left after these are taken out is for Loader.
    arguments.pop("mix", None)
    join = arguments.pop("join", at_top.get("join"))
    views = {key: arguments.pop(key, at_top.get(key)) for key in VIEW_KEYS}
    split = arguments.pop("split", data.arguments.get("split"))
    return Section(place, data, split, arguments, mentioned_fields(entries), join, views, mix, names_rows)


def _division(entries: Mapping[str, RecipeNode]) -> Division | None:
    """Read the division among a recipe's top-level entries. Its `fold` may stand inside it or beside it."""
    with_values = _without_nulls(entries)
    methods = [method for method in _DIVISIONS if method in with_values]
    outer_fold = with_values.get("fold")
    if len(methods) > 1:
        raise entries[methods[1]].error(f"both {methods[0]} and {methods[1]} would divide train. Keep one.")
    if outer_fold and methods in ([], ["holdout"]):
        raise outer_fold.error("fold chooses among the folds of kfold or folds, and the recipe has neither.")
    if not methods:
        return None
    (method,) = methods
    node = entries[method]
    arguments = read_settings(node, method, _DIVISIONS[method])
    required = next(iter(_DIVISIONS[method]))
    if required not in arguments:
        raise node.error(f"{method} needs {required}.")
    if "train" not in entries:
        raise node.error(f"{method} divides the train section, and the recipe has none.")
    if outer_fold and "fold" in arguments:
        raise outer_fold.error(f"duplicate key 'fold': it is also inside {method}. Keep one.")
    if method != "holdout" and not outer_fold and "fold" not in arguments:
        raise node.error(f"{method} needs a fold to validate on, counting from 0, as in fold: 0.")
    fold = outer_fold.integer("fold") if outer_fold else arguments.pop("fold", 0)
    if method == "kfold" and fold >= arguments["k"]:
        raise (outer_fold or node).error(f"fold {fold} is out of range: the folds are 0 to {arguments['k'] - 1}.")
    return Division(node.place, method, arguments, fold)


def _check_divisible(division: Division, sections: Mapping[str, Section], val: RecipeNode | None) -> None:
    """Refuse sections whose rows cannot come from the division."""
    if any(sections[name].mix for name in ("train", "val") if name in sections):
        raise DataError(
            f"{division.place}: {division.method} cannot divide a mix. Give each source a split, such as 'train[:90%]'."
        )
    if val is None:
        return
    before_division = {"split", "data", "join", *VIEW_KEYS}.difference(AFTER_DIVISION)
    for key, value in val.pairs("val"):
        if key.content in before_division and not value.is_null:
            raise key.error(f"val takes its rows from {division.method}, so it cannot have {key.content}. Keep one.")


def _check_version(root: RecipeNode) -> None:
    """Refuse a later version before the keys are checked, since it may have others."""
    for key, value in root.pairs("A recipe"):
        if key.content == "version" and (version := value.integer("version", 1)) > _VERSION:
            raise value.error(f"the recipe has version {version}, and this Batchwell reads {_VERSION}. Upgrade it.")


def read_recipe(root: RecipeNode, folder: Path) -> tuple[dict[str, Section], Division | None]:
    """Check a whole recipe, whose paths start at `folder`, and return its sections and its division of train."""
    _check_version(root)
    row_keys = _row_keys(folder)
    entries = root.entries("the recipe", ("version", "data", *row_keys, *_SECTIONS, *_DIVISIONS, "fold"))
    places = {key.content: key.place for key, _ in root.pairs("A recipe")}
    data_node = entries.get("data", RecipeNode(None, root.place))
    data = DataSettings(places.get("data", root.place), _open_settings(data_node, "data", folder))
    at_top = {key: row_keys[key](value, key) for key, value in _without_nulls(entries).items() if key in row_keys}
    sections = {
        name: _section(name, places[name], entries[name], data, at_top, folder) for name in _SECTIONS if name in entries
    }
    if not sections:
        raise root.error(f"the recipe is empty of sections. It needs data, and at least one of {', '.join(_SECTIONS)}.")
    division = _division(entries)
    if division:
        _check_divisible(division, sections, entries.get("val"))
    return sections, division
