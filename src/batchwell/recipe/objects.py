"""Makes the transforms and samplers that a recipe names, reading each one's arguments by its signature."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from batchwell import samplers, transforms
from batchwell.ext import Transform
from batchwell.formats.registry import TRANSFORM_GROUP, installed, load
from batchwell.recipe.nodes import Reader, RecipeNode, blaming, one_or_list, read_value
from batchwell.transforms.pipeline import Stage, parse_stages

_TAKING_CODE = ("PerSample", "PerBatch")
_TRANSFORMS: dict[str, type] = {
    name: getattr(transforms, name) for name in transforms.__all__ if name not in _TAKING_CODE
}
_BATCH_SAMPLERS = {"Buckets": samplers.Buckets}
_SAMPLERS = {name: getattr(samplers, name) for name in samplers.__all__ if name not in _BATCH_SAMPLERS}
# These are stages by themselves, and are not listed under a field.
_STAGES = ("Concatenate", "NextToken", "Stack", "Views")
# These words of an annotation say nothing about its scalars.
_NO_TYPE = {"None", "Optional", "Union"}
_LIST_TYPES = {"Sequence", "list", "tuple"}
_NUMBER_TYPES = {"int", "float", "Array", "ArrayLike", "ndarray"}


def _untyped(node: RecipeNode, name: str) -> object:
    """Read a value by its looks, where no annotation says what it is."""
    if node.is_mapping:
        return {key.text(name): read_value(value, name, one_or_list(_untyped)) for key, value in node.pairs(name)}
    is_boolean = isinstance(node.content, bool) or (node.is_unquoted and node.content.lower() in ("true", "false"))
    return node.boolean(name) if is_boolean else node.number_or_text(name)


def _steps(node: RecipeNode, name: str) -> list[object]:
    """Read a list of transforms, in which a list stands for those that RandomChoice takes as one."""
    items = [] if node.is_null else node.items()
    return [_steps(item, name) if item.is_list else _make_transform(item) for item in items]


def _argument(node: RecipeNode, name: str, parameter: inspect.Parameter) -> object:
    """Read an argument by the words of its annotation, since a string may name what cannot be imported."""
    annotation = "None | Any" if parameter.annotation is parameter.empty else parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    words = set(re.findall(r"(\w+)\b(?!\.)", text))
    if node.is_null and (parameter.default is None or words & {"None", "Optional"}):
        return None
    if {"Step", "Mapping"} <= words:
        return {key.text(name): _steps(value, name) for key, value in node.pairs(name)}
    if "Step" in words:
        return _steps(node, name)
    if "PathLike" in words:
        return read_value(node, name, RecipeNode.path)
    scalars = words - _NO_TYPE - _LIST_TYPES
    reader: Reader = _untyped
    if scalars == {"bool"}:
        reader = RecipeNode.boolean
    elif scalars in ({"str"}, {"DTypeLike"}):
        reader = RecipeNode.text
    elif scalars and scalars <= _NUMBER_TYPES:
        reader = RecipeNode.number
    is_single = reader in (RecipeNode.boolean, RecipeNode.text) and not words & _LIST_TYPES
    return read_value(node, name, reader if is_single else one_or_list(reader))


def _arguments(node: RecipeNode, name: str, cls: type) -> dict[str, object]:
    """Read the arguments of a class. Its signature says what each is, so a new transform needs nothing here."""
    parameters = {
        argument: parameter
        for argument, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    if node.is_mapping or node.is_null:
        entries = node.entries(name, parameters, "argument")
    elif parameters:
        entries = {next(iter(parameters)): node}
    else:
        raise node.error(f"{name} takes no arguments. Write its name alone.")
    arguments = {}
    for argument, parameter in parameters.items():
        if argument in entries:
            arguments[argument] = _argument(entries[argument], f"{argument} of {name}", parameter)
        elif parameter.default is parameter.empty:
            raise node.error(f"{name} needs {argument}, as in {{{name}: {{{argument}: ...}}}}.")
    return arguments


def _transform_class(key: RecipeNode) -> type:
    """Return the transform that `key` names. That of another package is imported only now."""
    if key.content in _TRANSFORMS:
        return _TRANSFORMS[key.content]
    plug_ins = installed(TRANSFORM_GROUP)
    entry = plug_ins[key.choice("transform", _TRANSFORMS | plug_ins)]
    cls = load(entry)
    if not (isinstance(cls, type) and issubclass(cls, Transform)):
        raise key.error(
            f"the plug-in {entry.name!r} names {entry.value}, which is not a subclass of batchwell.ext.Transform."
        )
    return cls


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
    key, value = pairs[0]
    name = key.text(f"A {what}")
    if name in _TAKING_CODE:
        raise key.error(
            f"{name} runs a function, and a recipe cannot name code. Pass it from Python: "
            "recipe.loader(section, transforms=...)."
        )
    cls = find_class(key)
    arguments = _arguments(value, name, cls)
    with blaming(f"{key.place}: {name}"):
        return cls(**arguments)


def _make_transform(node: RecipeNode) -> object:
    return _make(node, "transform", _transform_class)


def read_sampler(node: RecipeNode, name: str) -> object:
    """Make the sampler, or the batch sampler, that stands under the key `name`."""
    known = _BATCH_SAMPLERS if name == "batch_sampler" else _SAMPLERS
    return _make(node, name, lambda key: known[key.choice(name, known)])


def _field_names(key: RecipeNode) -> tuple[str, ...]:
    """Return the fields of a key, which is written `[image, mask]`, `(image, mask)` or `image, mask` for several."""
    if key.is_text and "," in key.content:
        return tuple(name.strip() for name in key.content.removeprefix("(").removesuffix(")").split(","))
    return tuple(item.text("A field's name") for item in key.items())


def _is_one_transform(stage: RecipeNode) -> bool:
    """Tell whether a stage is a transform that stands by itself. A column of a table may well be called Views too."""
    if stage.is_text:
        return stage.content in _STAGES
    pairs = stage.pairs("transforms") if stage.is_mapping else []
    if len(pairs) != 1 or pairs[0][0].content not in _STAGES:
        return False
    key, value = pairs[0]
    return key.content != "Views" or (value.is_mapping and not {"field", "views"}.isdisjoint(value.content))


def _stage(node: RecipeNode) -> Any:
    if node.is_object:
        return node.content
    if _is_one_transform(node):
        return _make_transform(node)
    if not node.is_mapping:
        raise node.mismatch("A stage of transforms", "a mapping of field to transforms, such as image: [ToFloat]")
    stage: dict[str | tuple[str, ...], list[object]] = {}
    for key, value in node.pairs("transforms"):
        names = _field_names(key)
        fields = names[0] if len(names) == 1 else names
        if fields in stage:
            raise key.error(f"duplicate key {fields!r}. Keep one, or write a list of stages.")
        if fields in _TRANSFORMS and fields != "Views":
            raise key.error(f"say which field {fields} applies to, as in image: [{fields}].")
        stage[fields] = [] if value.is_null else [_make_transform(item) for item in value.items()]
    return stage


def read_transforms(node: RecipeNode, name: str) -> list[Stage]:
    """Make a list of stages, or a lone one."""
    stages = [_stage(item) for item in node.items()]
    with blaming(node.place):
        parse_stages(stages)
    return stages


def mentioned_fields(section: Mapping[str, RecipeNode]) -> dict[str, str]:
    """Return the place at which a section's transforms or output first name each field."""
    mentions: list[RecipeNode] = []
    if "transforms" in section:
        for stage in section["transforms"].items():
            if stage.is_mapping and not _is_one_transform(stage):
                mentions += [key for key, _ in stage.pairs("transforms")]
    if "output" in section:
        mentions += [item for item in section["output"].items() if item.is_text]
    return {name: mention.place for mention in reversed(mentions) for name in _field_names(mention)}
