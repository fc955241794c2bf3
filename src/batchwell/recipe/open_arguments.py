"""Says which values each argument of `open` allows, from which a recipe's key and a flag are both made."""

from __future__ import annotations

import dataclasses
import os
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, cast

from batchwell.dataset.field import KINDS
from batchwell.formats.api import alternatives
from batchwell.formats.registry import all_options, formats
from batchwell.io.urls import is_url
from batchwell.recipe.nodes import RecipeNode, read_value


@dataclass(frozen=True)
class OptionType:
    """The values that an annotation allows, as far as a recipe or a flag can spell them. It is false if none."""

    # Some of bool, int, float and str. A path counts as str.
    scalars: frozenset[type] = frozenset()
    # The members of its Literals, by their spelling.
    choices: Mapping[str, object] = dataclasses.field(default_factory=dict)
    is_path: bool = False
    # The types of a list's items and of a mapping's values, if it may be either.
    items: OptionType | None = None
    values: OptionType | None = None

    @classmethod
    def of(cls, kinds: Iterable[object]) -> OptionType:
        """Unite the alternatives of annotations, leaving out those that cannot be spelt."""
        scalars: set[type] = set()
        choices: dict[str, object] = {}
        items: list[object] = []
        values: list[object] = []
        is_path = False
        for kind in kinds:
            origin = typing.get_origin(kind) or kind
            inner = typing.get_args(kind)
            if origin is Literal:
                choices |= {str(member): member for member in inner}
            elif not isinstance(origin, type):
                continue
            elif origin in (bool, int, float, str):
                scalars.add(origin)
            elif issubclass(origin, os.PathLike):
                scalars.add(str)
                is_path = True
            elif origin in (Sequence, list, tuple):
                items += [alternative for item in inner for alternative in alternatives(item)]
            elif origin in (Mapping, dict) and inner[:1] == (str,):
                values += alternatives(inner[-1])
        return cls(frozenset(scalars), choices, is_path, cls._nested(items), cls._nested(values))

    @classmethod
    def _nested(cls, kinds: Sequence[object]) -> OptionType | None:
        """Return the type of a container's members, or None if none of them can be spelt."""
        if not kinds:
            return None
        return cls.of(kinds) or None

    def __bool__(self) -> bool:
        return bool(self.scalars or self.choices or self.items or self.values)

    def read(self, node: RecipeNode, name: str) -> object:
        """Return the value that a node gives for an option of this type."""
        has_scalars = self.scalars or self.choices
        if self.values and (node.is_mapping or not (has_scalars or self.items)):
            return {key.text(name): read_value(value, name, self.values.read) for key, value in node.pairs(name)}
        if self.items and (node.is_list or not has_scalars):
            return [read_value(item, name, self.items.read) for item in node.items()]
        if str(node.content) in self.choices:
            return self.choices[str(node.content)]
        if str in self.scalars:
            return node.text(name)
        if self.scalars & {int, float} and (bool not in self.scalars or not node.is_boolean):
            return node.number(name) if float in self.scalars else node.integer(name, None)
        if bool in self.scalars:
            return node.boolean(name, self.choices)
        if self.choices:
            return node.choice(f"value for {name}:", self.choices)
        raise node.error(f"{name} cannot be written in a recipe's file. Give Recipe.load a mapping that holds it.")

    def located(self, value: object, folder: Path) -> object:
        """Make the paths in `value` start at `folder`."""
        if self.values and isinstance(value, dict):
            return {key: self.values.located(item, folder) for key, item in value.items()}
        if self.items and isinstance(value, list):
            return [self.items.located(item, folder) for item in value]
        is_path = self.is_path and isinstance(value, str | os.PathLike) and value not in self.choices
        return folder / os.path.expanduser(cast(str, value)) if is_path and not is_url(value) else value


class _StorageSetting(OptionType):
    """A value of `storage_options`, whose type only the library that takes it knows."""

    def read(self, node: RecipeNode, name: str) -> object:
        if node.is_mapping:
            return {key.text(name): self.read(value, name) for key, value in node.pairs(name)}
        if node.is_list:
            return [self.read(item, name) for item in node.items()]
        if node.is_null:
            return None
        return _typed(node.content) if node.is_unquoted else node.content


def _typed(text: str) -> object:
    """Return a truth value or a short number for text that spells one. A longer number may be a key or an account."""
    if re.fullmatch(r"(0|[1-9][0-9]{0,4})(\.[0-9]{1,6})?", text):
        return float(text) if "." in text else int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


_STORAGE_OPTIONS = OptionType(values=_StorageSetting(scalars=frozenset([str, bool])))


class OpenArgument(NamedTuple):
    """An argument of `open`, from which a recipe's key and a flag are both made."""

    type: OptionType
    help: str
    metavar: str | None
    # Whether its flag stands alone, as `--exif` does.
    is_switch: bool = False


def common_arguments() -> dict[str, OpenArgument]:
    """Return the arguments of `open` that hold for every format, other than `source` and `split`."""
    *others, last = formats()
    names = OptionType.of([Sequence[str], Mapping[str, str]])
    known = OptionType.of([Literal[(*others, last)]])
    by_field = OptionType.of([Mapping[str, str]])
    kinds = OptionType(values=OptionType.of([Literal[KINDS]]))
    return {
        "fields": OpenArgument(names, "The fields to keep, as a,b; or to rename, as x=/data/x,y=/data/y.", "NAMES"),
        "format": OpenArgument(known, f"Override the format that is found: {', '.join(others)} or {last}.", "NAME"),
        "axes": OpenArgument(by_field, "Name a field's axes, as x=hwc. An n marks the axis of rows.", "FIELD=AXES"),
        "kinds": OpenArgument(kinds, "Say that a field is an image or a mask, as y=mask.", "FIELD=KIND"),
        "sort": OpenArgument(OptionType.of([bool]), "Join files in the natural order of their names.", None, True),
        "storage_options": OpenArgument(_STORAGE_OPTIONS, "URLs: settings, as profile=work or as JSON.", "NAME=VALUE"),
        "cache_dir": OpenArgument(OptionType.of([Path]), "URLs: a local folder that keeps what is fetched.", "FOLDER"),
        "cache_size": OpenArgument(OptionType.of([str]), "URLs: the most that is kept there, as 50GB.", "SIZE"),
    }


def open_arguments() -> dict[str, OpenArgument]:
    """Return the arguments of `open` other than `source` and `split`. This imports every format."""
    arguments = common_arguments()
    for name, declarations in all_options().items():
        if name not in ("source", "split", *arguments):
            first = declarations[0]
            united = OptionType.of(kind for declared in declarations for kind in declared.kinds)
            # A plug-in that shares an option's name cannot turn it into a path, or give its switch a value.
            united = dataclasses.replace(united, is_path=OptionType.of(first.kinds).is_path)
            arguments[name] = OpenArgument(united, first.help, first.metavar, is_switch=first.kinds == (bool,))
    return arguments
