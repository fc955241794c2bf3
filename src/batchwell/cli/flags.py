"""`open`'s arguments as flags, which every command that takes a source shares."""

import functools
import inspect
import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from batchwell.cli.target import Target

_PANEL = "Opening the source"


def _is_json(values: list[str]) -> bool:
    return len(values) == 1 and values[0].startswith(("[", "{"))


def _names(values: list[str]) -> Any:
    """A list from `a,b`, a mapping from `a=b,c=d`, and anything from JSON."""
    if _is_json(values):
        return json.loads(values[0])
    items = [item for value in values for item in value.split(",")]
    if not any("=" in item for item in items):
        return items
    return {item.partition("=")[0]: item.split("=", 1)[-1] for item in items}


def _pairs(values: list[str]) -> Any:
    if not isinstance(pairs := _names(values), dict):
        raise ValueError("write it as FIELD=VALUE")
    return pairs


def _name_or_names(values: list[str]) -> Any:
    names = _names(values)
    return names[0] if isinstance(names, list) and len(names) == 1 and not _is_json(values) else names


def _number_or_text(value: str) -> int | str:
    return int(value) if value.isdecimal() else value


def _classes(values: list[str]) -> Any:
    names = _names(values)
    if _is_json(values):
        return names
    if isinstance(names, dict):
        return {column: int(count) for column, count in names.items()}
    return int(names[0]) if len(names) == 1 and names[0].isdecimal() else names


@dataclass(frozen=True)
class _Flag:
    metavar: str | None
    help: str
    type: Any = str
    parse: Callable[[Any], Any] = lambda value: value


FLAGS = {
    "fields": _Flag("NAMES", "The fields to keep, as a,b; or to rename, as x=/data/x,y=/data/y.", list[str], _names),
    "format": _Flag("NAME", "Override the format that is found: hdf5, numpy, tfds, folder, list or table."),
    "axes": _Flag("FIELD=AXES", "Name a field's axes, as x=hwc. An n marks the axis of rows.", list[str], _pairs),
    "kinds": _Flag("FIELD=KIND", "Say that a field is an image or a mask, as y=mask.", list[str], _pairs),
    "records": _Flag("PATTERN", "HDF5: the groups that each hold a record, as 'data/*'."),
    "root": _Flag("FOLDER", "Tables and lists: the folder of the images."),
    "path_column": _Flag("NAME", "Tables: the column that names the images."),
    "split_column": _Flag("NAME", "Tables: the column that names each row's split."),
    "text": _Flag("NAMES", "Tables: columns to leave as text.", list[str], _names),
    "multilabel": _Flag("NAMES", "Tables: columns of tags.", list[str], _name_or_names),
    "classes": _Flag("NAMES", "Tables and folders: the classes in order, or their number.", list[str], _classes),
    "decimal": _Flag("MARK", "Tables: the decimal mark."),
    "sheet": _Flag("NAME", "Workbooks: the sheet's name or number.", str, _number_or_text),
    "mode": _Flag("MODE", "Images: RGB, L or unchanged."),
    "exif": _Flag(None, "Images: apply the EXIF orientation.", bool),
    "jpeg": _Flag("QUALITY", "Images: exact, or fast to decode less before a resize."),
    "decode": _Flag(None, "Images: decode them, or give their bytes.", bool),
    "max_pixels": _Flag("N", "Images: the most pixels that one may have.", int),
}


def spelling(argument: str) -> str:
    return "--" + argument.replace("_", "-")


def as_flags(arguments: Mapping[str, Any]) -> list[str]:
    """The words of a shell command that give these arguments."""
    words = []
    for name, value in arguments.items():
        if isinstance(value, bool):
            words.append(spelling(name if value else f"no_{name}"))
            continue
        text = str(value)
        if isinstance(value, list | dict):
            text = ",".join(map(str, value if isinstance(value, list) else (f"{k}={v}" for k, v in value.items())))
            try:
                is_plain = text.isprintable() and not _is_json([text]) and FLAGS[name].parse([text]) == value
            except ValueError:
                is_plain = False
            text = text if is_plain else json.dumps(value)
        words += [spelling(name), shlex.quote(text)]
    return words


def _parse(name: str, value: Any) -> Any:
    try:
        return FLAGS[name].parse(value)
    except ValueError as error:
        raise ValueError(f"{spelling(name)} cannot be {shlex.join(value)}: {error}.") from None


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _flag_parameter(name: str, flag: _Flag) -> inspect.Parameter:
    names = f"{spelling(name)}/{spelling(f'no_{name}')}" if flag.type is bool else spelling(name)
    option = typer.Option(names, metavar=flag.metavar, help=flag.help, rich_help_panel=_PANEL, show_default=False)
    return _parameter(name, Annotated[flag.type | None, option])


_Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE", help="A file, a folder or a glob; several files; or a YAML recipe.")
]
_Split = Annotated[
    str | None, typer.Option(metavar="SPLIT", help="A split, such as train or 'train\\[:10%]'; or a recipe's section.")
]


def takes_source(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, a Target, with the arguments and flags that make one."""

    @functools.wraps(command)
    def run(source: list[str], split: str | None, **given: Any) -> None:
        flags = {name: given.pop(name) for name in FLAGS}
        arguments = {name: _parse(name, value) for name, value in flags.items() if value not in (None, [])}
        command(Target(source, split, arguments), **given)

    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [
        _parameter("source", _Sources, inspect.Parameter.empty),
        _parameter("split", _Split),
        *(_parameter(one.name, one.annotation, one.default) for one in own),
        *(_flag_parameter(name, flag) for name, flag in FLAGS.items()),
    ]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run
