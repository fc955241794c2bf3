"""Spells the choices that settle a refusal, in Python and as commands to paste."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from batchwell.cli.arguments import CommandInput, as_flags, spelling
from batchwell.formats.layout.refusal import as_plain_data, as_python, with_choice
from batchwell.io.urls import without_secrets
from batchwell.recipe.open_arguments import open_arguments


def words_for(arguments: Mapping[str, object], *paths: str) -> str | None:
    """Spell arguments of `open` for the shell, with `paths` after the source. Return None if flags cannot."""
    flags = {name: as_plain_data(value) for name, value in arguments.items() if value is not None}
    source = flags.pop("source", [])
    split = flags.pop("split", None)
    known = open_arguments()
    if isinstance(source, dict):
        source = [f"{name}={pattern}" for name, pattern in source.items()]
    sources = source if isinstance(source, list) else [source]
    if not all(isinstance(path, str) for path in sources):
        return None
    if not all(name in known and known[name].type for name in flags):
        return None
    words = [shlex.quote(f"./{path}" if path.startswith("-") else path) for path in (*sources, *paths)]
    text = " ".join([*words, *([] if split is None else ["--split", shlex.quote(split)]), *as_flags(flags)])
    # Anything else is escaped when it is printed, and would then mean something else.
    return text if text.isprintable() else None


def in_brief(choice: Mapping[str, object]) -> str:
    """Say what a choice changes in a command, or else in Python."""
    words = words_for(choice)
    dropped = [f"without {spelling(name)}" for name, value in choice.items() if value is None]
    return as_python(choice) if words is None else " ".join(filter(None, [words, *dropped]))


def arguments_of(inputs: CommandInput, choice: Mapping[str, object]) -> dict[str, object]:
    """Return all the arguments of `open` once `choice` is made. A recipe has its own, so then only the choice's."""
    if inputs.recipe:
        return dict(choice)
    arguments = {"source": inputs.source, "split": inputs.split, **inputs.arguments}
    return dict(without_secrets(with_choice(arguments, choice) | inputs.remote_arguments))


def command_for(name: str, inputs: CommandInput, choice: Mapping[str, object], *paths: str) -> str | None:
    """Return the command `name` with `choice` made, or None if flags cannot spell it. A recipe takes no flags."""
    if inputs.recipe and choice and "source" not in choice:
        return None
    arguments = arguments_of(inputs, choice) or {"source": inputs.source, "split": inputs.split}
    words = words_for(arguments, *paths)
    return words and f"batchwell {name} {words}"
