"""Transforms and samplers, made from their names and arguments."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from batchwell import transforms
from batchwell.order.samplers import Balanced, Weighted
from batchwell.recipe.nodes import Node, Reader, blaming, one_or_list, read_value

_TAKING_CODE = ("PerSample", "PerBatch")
_TRANSFORMS = {name: getattr(transforms, name) for name in transforms.__all__ if name not in _TAKING_CODE}
_SAMPLERS = {"Balanced": Balanced, "Weighted": Weighted}


def _reader(annotation: str) -> Reader:
    """The signature says what an argument is, so a new transform needs nothing here."""
    kinds = set(annotation.split(" | ")) - {"None"}
    if kinds == {"bool"}:
        return Node.flag
    if kinds in ({"str"}, {"DTypeLike"}):
        return Node.text
    return one_or_list(Node.number_or_text if kinds & {"str", "Any"} else Node.number)


def _arguments(node: Node, name: str, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    if node.is_mapping or node.is_null:
        given = node.entries(name, parameters, "argument")
    elif parameters:
        given = {next(iter(parameters)): node}
    else:
        raise node.error(f"{name} takes no arguments. Write its name alone.")
    arguments: dict[str, Any] = {}
    for argument, parameter in parameters.items():
        value = given.get(argument)
        if value is None:
            if parameter.default is parameter.empty:
                raise node.error(f"{name} needs {argument}, as in {{{name}: {{{argument}: ...}}}}.")
        elif value.is_null and "None" in parameter.annotation:
            arguments[argument] = None
        else:
            arguments[argument] = read_value(value, f"{argument} of {name}", _reader(parameter.annotation))
    return arguments


def _make(node: Node, what: str, classes: Mapping[str, Any]) -> Any:
    """From `Name`, `{Name: first argument}` or `{Name: {argument: value, ...}}`."""
    if node.is_object:
        return node.content
    pairs = node.pairs(what) if node.is_mapping else [(node, Node(None, node.place))]
    if len(pairs) != 1 or pairs[0][0].is_list:
        raise node.error(
            f"expected one {what}: a name, or {{Name: {{argument: value}}}}. Indent arguments further than their "
            "name, and write several transforms as a list."
        )
    key, given = pairs[0]
    if key.text(f"A {what}") in _TAKING_CODE:
        raise key.error(
            f"{key.content} runs a function, and a recipe cannot name code. Pass it from Python: "
            "recipe.loader(section, transforms=...)."
        )
    name = key.choice(what, classes)
    arguments = _arguments(given, name, inspect.signature(classes[name]).parameters)
    with blaming(f"{key.place}: {name}"):
        return classes[name](**arguments)


def read_sampler(node: Node, name: str) -> Any:
    return _make(node, name, _SAMPLERS)


def field_names(key: Node) -> tuple[str, ...]:
    """Fields that share their draws are written `[image, mask]`, `(image, mask)` or `image, mask`."""
    if key.is_text and "," in key.content:
        return tuple(name.strip() for name in key.content.removeprefix("(").removesuffix(")").split(","))
    return tuple(item.text("A field's name") for item in key.items())


def _stage(node: Node) -> Any:
    if node.is_object:
        return node.content
    if not node.is_mapping:
        raise node.mismatch("A stage of transforms", "a mapping of field to transforms, such as image: [ToFloat]")
    stage: dict[Any, Any] = {}
    for key, value in node.pairs("transforms"):
        names = field_names(key)
        fields = names[0] if len(names) == 1 else names
        if fields in stage:
            raise key.error(f"duplicate key {fields!r}. Keep one, or write a list of stages.")
        if fields in _TRANSFORMS:
            raise key.error(f"say which field {fields} applies to, as in image: [{fields}].")
        stage[fields] = [] if value.is_null else [_make(item, "transform", _TRANSFORMS) for item in value.items()]
    return stage


def read_transforms(node: Node, name: str) -> list[Any]:
    return [_stage(item) for item in node.items()]
