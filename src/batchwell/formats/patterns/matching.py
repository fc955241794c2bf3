"""Finds the files that a path pattern matches, and what each of its names stands for in them."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from batchwell.errors import DataError, listing
from batchwell.formats.layout.names import in_natural_order, is_left_by_tools
from batchwell.io.paths import is_file, is_folder, scan

_TOKEN = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}]|\*+)")
_NAME = re.compile(r"\{([^\W\d]\w*)(?::(longest|shortest))?\}")
_ANY_DEPTH = "**"
_MOST_DEPTH = 64
# The time to refuse a name grows as a power of this.
_MOST_WILDCARDS = 8
_MOST_COMPARED = 2000


class _Part(NamedTuple):
    """This is what lies between two slashes of a pattern."""

    text: str
    names: tuple[str, ...]
    # The earlier wildcards take the most in the first of these, and the least in the second. They may be the same.
    readings: tuple[re.Pattern[str], re.Pattern[str]]
    # This is the one name that it matches, if it has no wildcard.
    literal: str | None


def _expression(tokens: Sequence[str], known: Mapping[str, str], greedy: bool) -> re.Pattern[str]:
    """Compile a part. `known` has the names that earlier parts have settled."""
    marks = {found[1]: found[2] for found in map(_NAME.fullmatch, tokens[1::2]) if found and found[2]}
    others_greedy = "shortest" in marks.values() if marks else greedy
    pieces, seen = [], set()
    for place, token in enumerate(tokens):
        name = found[1] if place % 2 and (found := _NAME.fullmatch(token)) else None
        if place % 2 == 0 or token in ("{{", "}}"):
            pieces.append(re.escape(token[: 1 if place % 2 else None]))
        elif name is None:
            pieces.append(".*" if others_greedy else ".*?")
        elif name in known:
            pieces.append(re.escape(known[name]))
        elif name in seen:
            pieces.append(f"(?P={name})")
        else:
            seen.add(name)
            is_greedy = marks[name] == "longest" if name in marks else others_greedy
            pieces.append(f"(?P<{name}>.+{'' if is_greedy else '?'})")
    return re.compile("".join(pieces), re.DOTALL)


def _part(text: str, known: Mapping[str, str]) -> _Part:
    tokens = _TOKEN.split(text)
    wildcards = [token for token in tokens[1::2] if token not in ("{{", "}}")]
    first = _expression(tokens, known, True)
    second = _expression(tokens, known, False) if len(wildcards) > 1 else first
    literal = None if wildcards else text.replace("{{", "{").replace("}}", "}")
    return _Part(text, tuple(first.groupindex), (first, second), literal)


class Pattern:
    """A pattern is a path in which `{name}` and `*` match within one part, and `**` stands for any folders."""

    def __init__(self, field: str, text: str) -> None:
        self.field, self.text = field, text
        path = os.path.expanduser(text).replace(os.sep, "/")
        self.start = "/" if path.startswith("/") else ""
        self.parts = [part for part in path.split("/") if part not in ("", ".")]
        if not self.parts or self.parts[-1] == _ANY_DEPTH or path.endswith("/"):
            raise ValueError(f"The pattern of {field!r} must end in a file's name, as in 'images/{{id}}.png'.")
        names = []
        for part in self.parts:
            wildcards = [token for token in _TOKEN.findall(part) if token not in ("{{", "}}")]
            for token in wildcards:
                if found := _NAME.fullmatch(token):
                    names.append(found[1])
                elif token[0] != "*":
                    raise ValueError(
                        f"The pattern of {field!r}, {text!r}, has {token!r}. Write a name as {{id}}, {{id:longest}} or "
                        "{id:shortest}, and a brace of the path itself as {{ or }}."
                    )
            if len(wildcards) > _MOST_WILDCARDS:
                raise ValueError(f"The pattern of {field!r} has over {_MOST_WILDCARDS} names and stars in one part.")
        self.names = tuple(dict.fromkeys(names))

    def marked(self, name: str, mark: str) -> str:
        """Return the pattern's text with `name` marked as "longest" or "shortest"."""
        return self.text.replace(f"{{{name}}}", f"{{{name}:{mark}}}")


@dataclass
class _Folder:
    """This is a folder that a pattern reaches, with the files in it that match the pattern's last part."""

    prefix: str
    known: dict[str, str]
    part: _Part
    files: list[str]


class _Search:
    """A search walks the folders of one pattern, and remembers how near it came to a match."""

    def __init__(self, root: str, pattern: Pattern, greedy: bool) -> None:
        self._root, self._pattern, self._reading = root, pattern, 0 if greedy else 1
        self._parts: dict[tuple[str, ...], _Part] = {}
        self._nearest: tuple[int, str] = 0, pattern.start
        # Whether some folder's name can be divided in two ways.
        self.has_second_reading = False

    def _compiled(self, text: str, known: dict[str, str]) -> _Part:
        key = (text, *(value for name, value in known.items() if "{" + name in text))
        if key not in self._parts:
            self._parts[key] = _part(text, known)
        return self._parts[key]

    def _list(self, prefix: str, folders: bool, hidden: bool = False) -> list[str]:
        try:
            # A broken link counts as a file, so that reading it names it.
            names = [name for name, has_entries in scan(os.path.join(self._root, prefix)) if has_entries == folders]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return names if hidden else [name for name in names if not is_left_by_tools(name)]

    def walk(self, depth: int, prefix: str, known: dict[str, str]) -> Iterator[_Folder]:
        """Yield the folders in natural order, from the pattern's part at `depth` on."""
        if prefix.count("/") > _MOST_DEPTH or (self._pattern.parts[depth] == _ANY_DEPTH and self._loops(prefix)):
            raise DataError(
                f"{os.path.join(self._root, prefix)}: the folders form a loop, or are over {_MOST_DEPTH} deep. "
                "Remove the link that does it."
            )
        text, is_last = self._pattern.parts[depth], depth == len(self._pattern.parts) - 1
        if depth > self._nearest[0]:
            self._nearest = depth, prefix
        if text == _ANY_DEPTH:
            yield from self.walk(depth + 1, prefix, known)
            for name in in_natural_order(self._list(prefix, True)):
                yield from self.walk(depth, f"{prefix}{name}/", known)
            return
        part = self._compiled(text, known)
        if part.literal is None:
            names = list(filter(part.readings[0].fullmatch, self._list(prefix, not is_last, text[0] == ".")))
        else:
            path = os.path.join(self._root, prefix, part.literal)
            is_there = (
                is_file(path) or (os.path.lexists(path) and not os.path.isdir(path)) if is_last else is_folder(path)
            )
            names = [part.literal] if is_there else []
        if is_last:
            yield _Folder(prefix, known, part, names)
            return
        for name in in_natural_order(names):
            readings = [found.groupdict() for reading in part.readings if (found := reading.fullmatch(name))]
            self.has_second_reading |= readings[0] != readings[1]
            yield from self.walk(depth + 1, f"{prefix}{name}/", known | readings[self._reading])

    def _loops(self, prefix: str) -> bool:
        path = Path(self._root, prefix)
        return bool(prefix) and path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())

    def failure(self) -> DataError:
        """Return the error for a pattern that matches nothing, with the paths that come nearest."""
        depth, prefix = self._nearest
        names = sorted([name + "/" for name in self._list(prefix, True)] + self._list(prefix, False))[:_MOST_COMPARED]
        wanted = _TOKEN.sub("", self._pattern.parts[depth])
        names.sort(key=lambda name: -difflib.SequenceMatcher(None, wanted.lower(), name.lower()).ratio())
        found = f"The nearest paths are {listing([prefix + name for name in names[:5]])}"
        found = found if names else f"The folder {prefix or self._root!r} is empty"
        return DataError(
            f"{self._root}: no file matches {self._pattern.text!r}, the pattern of {self._pattern.field!r}, at its "
            f"part {self._pattern.parts[depth]!r}. {found}. "
            "Mend the pattern, or pass the folder at which it starts as root=."
        )


class Matches(NamedTuple):
    """These are the files of one pattern, with what each name stands for in each."""

    paths: list[str]
    values: dict[str, list[str]]
    # Whether the names could stand for something else, had the earlier wildcards taken less or more.
    has_second_reading: bool


def _gathered(pattern: Pattern, folders: Sequence[_Folder], greedy: bool, is_ordered: bool, doubt: bool) -> Matches:
    paths: list[str] = []
    values: dict[str, list[str]] = {name: [] for name in pattern.names}
    for folder in folders:
        files = in_natural_order(folder.files) if is_ordered else folder.files
        paths += [folder.prefix + name for name in files]
        for name, value in folder.known.items():
            values[name] += [value] * len(files)
        own, other = folder.part.readings[:: 1 if greedy else -1]
        for name in folder.part.names:
            found = [match[name] for match in map(own.fullmatch, files) if match]
            values[name] += found
            if own is not other and not doubt:
                doubt = found != [match[name] for match in map(other.fullmatch, files) if match]
    return Matches(paths, values, doubt)


def find_files(root: str, patterns: Sequence[Pattern], greedy: Sequence[bool]) -> list[Matches]:
    """Return the files of each pattern, those of the first in natural order.

    A file that several patterns match belongs to the last of them. `greedy` says of each pattern whether its earlier
    wildcards take the most or the least.
    """
    found: list[Matches] = []
    taken: dict[str, list[str]] = {}
    for pattern, is_greedy in zip(patterns[::-1], greedy[::-1], strict=True):
        search = _Search(root, pattern, is_greedy)
        folders = [folder for folder in search.walk(0, pattern.start, {}) if folder.files]
        if not folders:
            raise search.failure()
        for folder in folders:
            later = taken.setdefault(os.path.normpath(os.path.join(root, folder.prefix)), [])
            if later:
                folder.files = list(set(folder.files).difference(later))
            later += folder.files
        found.append(_gathered(pattern, folders, is_greedy, pattern is patterns[0], search.has_second_reading))
        if not found[-1].paths:
            raise DataError(
                f"{root}: every file that matches {pattern.text!r}, the pattern of {pattern.field!r}, also matches a "
                "later pattern, and so belongs to that. Put the pattern that matches more files first."
            )
    return found[::-1]
