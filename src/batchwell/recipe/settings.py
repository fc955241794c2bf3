"""Defines the keys of a recipe, and reads what each holds."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from batchwell import transforms
from batchwell._native.secrets import may_pickle_secrets
from batchwell.errors import DataError, parse_bytes
from batchwell.formats.registry import TRANSFORM_GROUP, installed, load
from batchwell.io.urls import has_secrets, without_secrets
from batchwell.loader.ranks import parse_shard
from batchwell.order.buckets import Buckets
from batchwell.order.samplers import Balanced, Weighted
from batchwell.recipe.cutting import Cutting, read_episodes, read_windows
from batchwell.recipe.document import Reader, RecipeNode, blaming, one_or_list, read_settings, read_value
from batchwell.recipe.open_arguments import OptionType, common_arguments, open_arguments
from batchwell.transforms.pipeline import Stage, parse_stages
from batchwell.transforms.transform import Transform

_VERSION = 1
_SECTIONS = ("train", "val", "test", "predict")
# These keys of `data` decide which rows it has.
CHOOSING_ROWS = {"source", "root", "split", "fields", "records"}
_TAKING_CODE = ("PerSample", "PerBatch")
_TRANSFORMS: dict[str, type] = {
    name: getattr(transforms, name) for name in transforms.__all__ if name not in _TAKING_CODE
}
_SAMPLERS = {"Balanced": Balanced, "Weighted": Weighted}
# These words of an annotation say nothing about its scalars.
_NO_TYPE = {"None", "Optional", "Union"}
_LIST_TYPES = {"Sequence", "list", "tuple"}
_NUMBER_TYPES = {"int", "float", "Array", "ArrayLike", "ndarray"}


def _untyped(node: RecipeNode, name: str) -> object:
    """Read a value by its looks, where no annotation says what it is."""
    if node.is_mapping:
        return {key.text(name): read_value(value, name, one_or_list(_untyped)) for key, value in node.pairs(name)}
    is_flag = isinstance(node.content, bool) or (node.bare and node.content.lower() in ("true", "false"))
    return node.flag(name) if is_flag else node.number_or_text(name)


def _steps(node: RecipeNode, name: str) -> list[object]:
    """Read a list of transforms, in which a list stands for those that RandomChoice takes as one."""
    items = [] if node.is_null else node.items()
    return [_steps(item, name) if item.is_list else _make(item, "transform", _transform_class) for item in items]


def _argument(node: RecipeNode, name: str, parameter: inspect.Parameter) -> object:
    """Read an argument by the words of its annotation, since a string may name what cannot be imported."""
    annotation = "None | Any" if parameter.annotation is parameter.empty else parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    words = set(re.findall(r"(\w+)\b(?!\.)", text))
    if node.is_null and (parameter.default is None or words & {"None", "Optional"}):
        return None
    if "Step" in words:
        return (
            {key.text(name): _steps(own, name) for key, own in node.pairs(name)}
            if "Mapping" in words
            else _steps(node, name)
        )
    scalars = words - _NO_TYPE - _LIST_TYPES
    reader: Reader = _untyped
    if scalars == {"bool"}:
        reader = RecipeNode.flag
    elif scalars in ({"str"}, {"DTypeLike"}):
        reader = RecipeNode.text
    elif scalars and scalars <= _NUMBER_TYPES:
        reader = RecipeNode.number
    is_single = reader in (RecipeNode.flag, RecipeNode.text) and not words & _LIST_TYPES
    return read_value(node, name, reader if is_single else one_or_list(reader))


def _arguments(node: RecipeNode, name: str, made: type) -> dict[str, object]:
    """Read the arguments of a class. Its signature says what each is, so a new transform needs nothing here."""
    parameters = {
        argument: parameter
        for argument, parameter in inspect.signature(made).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    if node.is_mapping or node.is_null:
        given = node.entries(name, parameters, "argument")
    elif parameters:
        given = {next(iter(parameters)): node}
    else:
        raise node.error(f"{name} takes no arguments. Write its name alone.")
    arguments = {}
    for argument, parameter in parameters.items():
        if argument in given:
            arguments[argument] = _argument(given[argument], f"{argument} of {name}", parameter)
        elif parameter.default is parameter.empty:
            raise node.error(f"{name} needs {argument}, as in {{{name}: {{{argument}: ...}}}}.")
    return arguments


def _transform_class(key: RecipeNode) -> type:
    """Return the transform that `key` names. That of another package is imported only now."""
    if key.content in _TRANSFORMS:
        return _TRANSFORMS[key.content]
    plug_ins = installed(TRANSFORM_GROUP)
    entry = plug_ins[key.choice("transform", _TRANSFORMS | plug_ins)]
    found = load(entry)
    if not (isinstance(found, type) and issubclass(found, Transform)):
        raise key.error(
            f"the plug-in {entry.name!r} names {entry.value}, which is not a subclass of batchwell.ext.Transform."
        )
    return found


def _make(node: RecipeNode, what: str, find_class: Callable[[RecipeNode], type]) -> object:
    """Make an object from `Name`, `{Name: first argument}` or `{Name: {argument: value, ...}}`."""
    if node.is_object:
        return node.content
    pairs = node.pairs(what) if node.is_mapping else [(node, RecipeNode(None, node.place))]
    if len(pairs) != 1 or pairs[0][0].is_list:
        raise node.error(
            f"expected one {what}: a name, or {{Name: {{argument: value}}}}. Indent arguments further than their "
            "name, and write several transforms as a list."
        )
    key, given = pairs[0]
    name = key.text(f"A {what}")
    if name in _TAKING_CODE:
        raise key.error(
            f"{name} runs a function, and a recipe cannot name code. Pass it from Python: "
            "recipe.loader(section, transforms=...)."
        )
    made = find_class(key)
    arguments = _arguments(given, name, made)
    with blaming(f"{key.place}: {name}"):
        return made(**arguments)


def _sampler(node: RecipeNode, name: str, known: Mapping[str, type] = _SAMPLERS) -> object:
    return _make(node, name, lambda key: known[key.choice(name, known)])


def _field_names(key: RecipeNode) -> tuple[str, ...]:
    """Return the fields of a key, which is written `[image, mask]`, `(image, mask)` or `image, mask` for several."""
    if key.is_text and "," in key.content:
        return tuple(name.strip() for name in key.content.removeprefix("(").removesuffix(")").split(","))
    return tuple(item.text("A field's name") for item in key.items())


def _is_one_transform(stage: RecipeNode) -> bool:
    """Tell whether a stage is a Stack or a Views. A column of a table may well be called Views too."""
    pairs = stage.pairs("transforms") if stage.is_mapping else []
    if len(pairs) != 1 or pairs[0][0].content not in ("Stack", "Views"):
        return False
    key, value = pairs[0]
    return key.content == "Stack" or (value.is_mapping and not {"field", "views"}.isdisjoint(value.content))


def _stage(node: RecipeNode) -> Any:
    if node.is_object:
        return node.content
    if not node.is_mapping:
        raise node.mismatch("A stage of transforms", "a mapping of field to transforms, such as image: [ToFloat]")
    if _is_one_transform(node):
        return _make(node, "transform", _transform_class)
    stage: dict[str | tuple[str, ...], list[object]] = {}
    for key, value in node.pairs("transforms"):
        names = _field_names(key)
        fields = names[0] if len(names) == 1 else names
        if fields in stage:
            raise key.error(f"duplicate key {fields!r}. Keep one, or write a list of stages.")
        if fields in _TRANSFORMS and fields != "Views":
            raise key.error(f"say which field {fields} applies to, as in image: [{fields}].")
        stage[fields] = [] if value.is_null else [_make(item, "transform", _transform_class) for item in value.items()]
    return stage


def _transforms(node: RecipeNode, name: str) -> list[Stage]:
    stages = [_stage(item) for item in node.items()]
    with blaming(node.place):
        parse_stages(stages)
    return stages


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
    "sampler": _sampler,
    "batch_sampler": functools.partial(_sampler, known={"Buckets": Buckets}),
    "transforms": _transforms,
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


def _data(node: RecipeNode, name: str, folder: Path) -> dict[str, Any]:
    """Read the arguments of `open`. The formats are imported only for a key that may be one of their options."""
    readers: dict[str, Reader] = {"source": _source, "split": RecipeNode.text}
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
    """Read a mix. Each of its sources has the keys of `data`, whose own it adds to."""

    def source(given: RecipeNode, what: str) -> DataSettings | MixSettings:
        if [key.content for key, _ in (given.pairs(what) if given.is_mapping else ())] == ["mix"]:
            return _mix(given.pairs(what)[0][1], what, shared, folder)
        return DataSettings(given.place, shared.arguments | _data(given, what, folder))

    def sources(given: RecipeNode, what: str) -> dict[str, DataSettings | MixSettings]:
        pairs = ((key.text("A source's name"), value) for key, value in given.pairs(what))
        return {source_name: source(value, source_name) for source_name, value in pairs}

    weights = OptionType.of([Sequence[float], Mapping[str, float]])
    arguments = read_settings(node, name, {"sources": sources, "weights": weights.read, "length": _count})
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
    return {"join": functools.partial(_join, folder=folder), "episodes": read_episodes, "windows": read_windows}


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
    episodes: Cutting | None
    windows: Cutting | None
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


def _mentions(given: Mapping[str, RecipeNode]) -> dict[str, str]:
    """Return the place at which a section's transforms or output first name each field."""
    stages = given["transforms"].items() if "transforms" in given else []
    keys = [
        key
        for stage in stages
        if stage.is_mapping and not _is_one_transform(stage)
        for key, _ in stage.pairs("transforms")
    ]
    keys += [item for item in given["output"].items() if item.is_text] if "output" in given else []
    return {name: key.place for key in reversed(keys) for name in _field_names(key)}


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
    rows = {key: arguments.pop(key, at_top.get(key)) for key in [*_row_keys(folder), "mix"]}
    split = arguments.pop("split", data.arguments.get("split"))
    return Section(place, data, split, arguments, _mentions(given), names_rows=names_rows, **rows)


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
        if division and key.content in ("split", "data", "join", "episodes") and not value.is_null:
            raise key.error(f"val takes its rows from {division.method}, so it cannot have {key.content}. Keep one.")
    return sections, division
