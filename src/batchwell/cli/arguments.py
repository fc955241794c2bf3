"""Turns a command's SOURCE, and the flags that stand for `open`'s arguments, into datasets and loaders."""

from __future__ import annotations

import contextlib
import glob
import inspect
import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.markup import escape

from batchwell.dataset.dataset import Dataset
from batchwell.errors import parse_bytes
from batchwell.formats.detection.yolo_layout import is_config
from batchwell.formats.opening import open as open_dataset
from batchwell.formats.reaching import RemoteAccess
from batchwell.io.urls import is_url
from batchwell.loader.loader import Loader
from batchwell.recipe import Recipe
from batchwell.recipe.open_arguments import OpenArgument, OptionType, open_arguments
from batchwell.tools.splits import ALL, named_splits
from batchwell.tools.timing import usual_batch_size
from batchwell.transforms.pipeline import parse_stages
from batchwell.transforms.tokenizing import Tokenize

_DEFAULT_MEMORY = inspect.signature(Loader).parameters["memory"].default
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false"}
_NUMBER_TYPES = {number: OptionType.of([number]) for number in (int, float)}
# Keeps the parameters for `open`'s arguments apart from a command's own.
_OPEN_PREFIX = "open_"
_FIELD_PATTERN = re.compile(r"[\w-]+=.")

_Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE", help="A file, a folder or a glob; several files; FIELD=PATTERN; a YAML recipe."),
]
_Split = Annotated[
    str | None, typer.Option(metavar="SPLIT", help="A split, such as train or 'train\\[:10%]'; or a recipe's section.")
]


def first_choice(names: list[str]) -> str:
    """Return "train" if it is among the names, or else the first that has that word, or else the first."""
    return min(names, key=lambda name: (name != "train", "train" not in name.lower()))


def _is_recipe(source: str) -> bool:
    """Tell a recipe from YOLO's `data.yaml`, which may also be at a URL."""
    return source.lower().endswith((".yaml", ".yml")) and not (is_url(source) or is_config(os.path.expanduser(source)))


class CommandInput:
    """What a command works on: a source with `open`'s arguments, or a recipe."""

    def __init__(self, sources: list[str], split: str | None, arguments: dict[str, Any]) -> None:
        self.sources, self.split, self.arguments = sources, split, arguments
        self.recipe = None
        if len(sources) == 1 and _is_recipe(sources[0]):
            if arguments:
                raise ValueError(f"{sources[0]}: a recipe opens its own data. Set {', '.join(arguments)} under data.")
            self.recipe = Recipe.load(sources[0])

    @property
    def source(self) -> str | list[str] | dict[str, str]:
        """What `open` is given. Words such as `image=PATTERN` that are not paths make a mapping."""
        if all(_FIELD_PATTERN.match(word) and not (os.path.exists(word) or glob.glob(word)) for word in self.sources):
            return dict(word.split("=", 1) for word in self.sources)
        return self.sources[0] if len(self.sources) == 1 else self.sources

    def files(self) -> list[str]:
        """Return the files and folders that the command line names."""
        files = []
        for path in map(os.path.expanduser, self.sources):
            files += [path] if is_url(path) or os.path.exists(path) else glob.glob(path, recursive=True)
        return files

    @property
    def remote_arguments(self) -> dict[str, Any]:
        """The arguments that say how URLs are reached, which hold whatever is opened."""
        return {
            name: self.arguments[name] for name in inspect.signature(RemoteAccess).parameters if name in self.arguments
        }

    def _sections(self, recipe: Recipe) -> list[str]:
        if self.split is not None:
            return [self.split]
        divided = ["val"] if recipe.division else []
        return list(dict.fromkeys([*recipe.section_settings, *divided]))

    def datasets(self) -> dict[str, Dataset]:
        """Return the split or section that was asked for, or else all of them, by name."""
        if self.recipe:
            return {section: self.recipe.dataset(section) for section in self._sections(self.recipe)}
        dataset = open_dataset(self.source, split=self.split, **self.arguments)
        if self.split is None or self.split in dataset.splits:
            return named_splits(dataset)
        # Slices of one split keep its name.
        names = {term.strip() for term in re.sub(r"\[.*?\]", "", self.split).split("+")}
        return {names.pop() if len(names) == 1 else ALL: dataset}

    def dataset(self) -> tuple[str, Dataset]:
        """Return the split or section that was asked for, or else train, or else the first, with its name."""
        if self.recipe:
            section = first_choice(self._sections(self.recipe))
            return section, self.recipe.dataset(section)
        datasets = self.datasets()
        name = first_choice(list(datasets))
        return name, datasets[name].split(name) if len(datasets) > 1 else datasets[name]

    def _settings(self, section: str) -> dict[str, Any]:
        sections = self.recipe.section_settings if self.recipe else {}
        return sections[section].arguments if section in sections else {}

    def has_transforms(self, section: str) -> bool:
        """Tell whether a recipe gives the section's loader any transforms."""
        return bool(self._settings(section).get("transforms"))

    def tokenizer(self, section: str) -> Tokenize | None:
        """Return the first Tokenize with which a recipe maps or caches the section's rows, if there is one."""
        if not self.recipe:
            return None
        settings = self.recipe.section_settings[section]
        for part in [settings, *(settings.mix.all_data() if settings.mix else ())]:
            for view in filter(None, part.views.values()):
                for chain in parse_stages(view.arguments.get("transforms")):
                    for step in chain.transforms:
                        if isinstance(step, Tokenize):
                            return step
        return None

    def memory(self, name: str, override: str | None) -> int:
        """Return the memory limit of a split's loader, in bytes."""
        limit = self._settings(name).get("memory", _DEFAULT_MEMORY) if override is None else override
        return parse_bytes("memory", limit)

    def loader(self, name: str, dataset: Dataset, **overrides: Any) -> Loader:
        """Return the recipe's loader, or else a shuffled one."""
        if self._settings(name).keys().isdisjoint(["batch_size", "batch_sampler"]):
            overrides.setdefault("batch_size", usual_batch_size(dataset))
        # A command is one process, even where a launcher has started several, and always shows the same rows.
        overrides = {"shard": False, "seed": self._settings(name).get("seed", 0), **overrides}
        return self.recipe.loader(name, **overrides) if self.recipe else Loader(dataset, shuffle=True, **overrides)


def spelling(argument: str) -> str:
    """Return the flag for an argument's name."""
    return "--" + argument.replace("_", "-")


def _is_json(words: Sequence[str]) -> bool:
    return len(words) == 1 and words[0].startswith(("[", "{"))


def _scalar(kind: OptionType, word: str) -> object:
    """Return the number, truth value or text that one word stands for."""
    if word in kind.choices:
        return kind.choices[word]
    if bool in kind.scalars and word.lower() in ("true", "false"):
        return word.lower() == "true"
    could_be_text = str in kind.scalars or (kind.items and str in kind.items.scalars)
    for number in (int, float):
        if number in kind.scalars and (number is float or word.isdecimal() or not could_be_text):
            with contextlib.suppress(ValueError):
                return number(word)
    # A wrong choice is left for `open`, whose message suggests the nearest.
    if str in kind.scalars or kind.choices:
        return word
    expected = " or ".join(words for scalar, words in _TYPE_NAMES.items() if scalar in kind.scalars)
    raise ValueError(f"{word!r} is not {expected or 'JSON'}")


def _parse(kind: OptionType, words: Sequence[str]) -> object:
    """Return a repeatable flag's value: a list from `a,b`, a mapping from `a=b,c=d`, and either from JSON."""
    if not (kind.items or kind.values):
        return _scalar(kind, words[-1])
    items = [item for word in words for item in word.split(",")]
    if _is_json(words):
        value = json.loads(words[0])
        if kind.items or isinstance(value, dict):
            return value
    elif kind.values and any("=" in item for item in items):
        return {item.partition("=")[0]: _scalar(kind.values, item.split("=", 1)[-1]) for item in items}
    else:
        if len(items) == 1:
            with contextlib.suppress(ValueError):
                return _scalar(kind, items[0])
        if kind.items:
            return [_scalar(kind.items, item) for item in items]
    raise ValueError("write it as FIELD=VALUE")


def _parse_flag(name: str, kind: OptionType, value: object) -> object:
    """Return an argument of `open` from what Typer gives, which is the value itself for a switch or a number."""
    if not isinstance(value, list):
        return value
    try:
        return _parse(kind, value)
    except ValueError as error:
        shown = "that" if name == "storage_options" else shlex.join(value)
        raise ValueError(f"{spelling(name)} cannot be {shown}: {error}.") from None


def as_flags(arguments: Mapping[str, object]) -> list[str]:
    """Return the words of a shell command that give these arguments."""
    known, words = open_arguments(), []
    for name, value in arguments.items():
        if known[name].is_switch:
            words.append(spelling(name if value else f"no_{name}"))
            continue
        text = str(value)
        if isinstance(value, list | dict):
            text = ",".join(map(str, value if isinstance(value, list) else (f"{k}={v}" for k, v in value.items())))
            try:
                is_plain = text.isprintable() and not _is_json([text]) and _parse(known[name].type, [text]) == value
            except ValueError:
                is_plain = False
            text = text if is_plain else json.dumps(value)
        words += [spelling(name), shlex.quote(text)]
    return words


def _parameter(name: str, annotation: object, default: object = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _flag_annotation(flags: Sequence[str], argument: OpenArgument) -> object:
    """Return what declares a flag to Typer, which itself reads switches and plain numbers."""
    plain = next((number for number, option_type in _NUMBER_TYPES.items() if argument.type == option_type), list[str])
    option = typer.Option(
        "/".join(flags),
        metavar=argument.metavar,
        help=escape(argument.help),
        rich_help_panel="Opening the source",
        show_default=False,
    )
    return Annotated[(bool if argument.is_switch else plain) | None, option]


class SourceCommand:
    """Wraps a command, and replaces its first parameter, a CommandInput, with the flags that make one."""

    def __init__(self, command: Callable[..., None]) -> None:
        self._command = command
        # The arguments of `open` from which the flags were made.
        self._arguments: dict[str, OpenArgument] = {}
        self.__name__, self.__doc__, self.__annotations__ = command.__name__, command.__doc__, {}

    @property
    def __signature__(self) -> inspect.Signature:
        """Typer reads this when the program runs, so importing the commands loads no format."""
        parameters = [_parameter("source", _Sources, inspect.Parameter.empty), _parameter("split", _Split)]
        for parameter in list(inspect.signature(self._command).parameters.values())[1:]:
            parameters.append(_parameter(parameter.name, parameter.annotation, parameter.default))
        taken = {"--help", "--json", *(spelling(parameter.name) for parameter in parameters)}
        self._arguments = open_arguments()
        for name, argument in self._arguments.items():
            flags = [spelling(name), spelling(f"no_{name}")] if argument.is_switch else [spelling(name)]
            # A plug-in's option has no flag if that is taken, or if its values cannot be spelt.
            if argument.type and taken.isdisjoint(flags):
                taken.update(flags)
                parameters.append(_parameter(_OPEN_PREFIX + name, _flag_annotation(flags, argument)))
        return inspect.Signature(parameters)

    def __call__(self, source: list[str], split: str | None, **flags: object) -> None:
        arguments = {}
        for name, argument in self._arguments.items():
            if (value := flags.pop(_OPEN_PREFIX + name, None)) not in (None, []):
                arguments[name] = _parse_flag(name, argument.type, value)
        self._command(CommandInput(source, split, arguments), **flags)
