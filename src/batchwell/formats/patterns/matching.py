"""Finds the files that a path pattern matches, and what each of its names stands for in them."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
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
# Together, these bound the time that it takes to match one name.
_MOST_WILDCARDS, _MOST_WITH_REPEATS, _LONGEST_DIVIDED_NAME = 8, 3, 255
# Each `**` multiplies the number of visits to a folder by its depth.
_MOST_ANY_DEPTHS = 2


class _Part(NamedTuple):
    """What lies between two slashes of a pattern."""

    names: tuple[str, ...]
    # The greedy expression and the lazy one. They may be the same.
    readings: tuple[re.Pattern[str], re.Pattern[str]]
    # The one name that it matches, if it has no wildcard.
    literal: str | None


def _wildcards(part: str) -> list[str]:
    return [token for token in _TOKEN.findall(part) if token not in ("{{", "}}")]


def _unescaped(text: str) -> str:
    return text.replace("{{", "{").replace("}}", "}")


def _name_in(token: str) -> str:
    """Return the name in a wildcard, or nothing if it has none."""
    match = _NAME.fullmatch(token)
    return match[1] if match else ""


def _without_backtracking(start: str, steps: list[tuple[str, str]]) -> str:
    """Join wildcards, each with the text after it, so that a match takes time in proportion to their number.

    Each but the last commits to the first end from which the rest can match. The rest can match if it does when every
    wildcard takes the least, so that test needs no backtracking either.
    """
    least = [(".*?" if wildcard.startswith(".*") else ".+?") + text for wildcard, text in steps]
    pieces = [start]
    for place, step in enumerate(steps[:-1]):
        rest = "".join(f"(?>{piece})" for piece in least[place + 1 : -1]) + least[-1]
        pieces.append(rf"(?>{''.join(step)}(?={rest}\Z))")
    return "".join([*pieces, *steps[-1]])


def _expression(part: str, known: Mapping[str, str], greedy: bool) -> re.Pattern[str]:
    """Compile a part. `known` has the names that earlier parts have settled."""
    marks = {match[1]: match[2] for match in map(_NAME.fullmatch, _wildcards(part)) if match and match[2]}
    others_greedy = "shortest" in marks.values() if marks else greedy
    # There is a text before the first wildcard, and one after each.
    wildcards: list[str] = []
    seen: set[str] = set()
    texts, has_repeats = [""], False
    for token in _TOKEN.split(part):
        name = _name_in(token)
        if not _wildcards(token):
            texts[-1] += re.escape(_unescaped(token))
        elif name in known:
            texts[-1] += re.escape(known[name])
        elif name and name in seen:
            texts[-1] += f"(?P={name})"
            has_repeats = True
        else:
            is_greedy = marks[name] == "longest" if name in marks else others_greedy
            laziness = "" if is_greedy else "?"
            wildcards.append(f"(?P<{name}>.+{laziness})" if name else f".*{laziness}")
            texts.append("")
            seen.add(name)
    steps = list(zip(wildcards, texts[1:], strict=True))
    if len(steps) > 2 and not has_repeats:
        return re.compile(_without_backtracking(texts[0], steps), re.DOTALL)
    return re.compile(texts[0] + "".join(map("".join, steps)), re.DOTALL)


def _part(text: str, known: Mapping[str, str]) -> _Part:
    count = len(_wildcards(text))
    first = _expression(text, known, True)
    second = _expression(text, known, False) if count > 1 else first
    return _Part(tuple(first.groupindex), (first, second), None if count else _unescaped(text))


class Pattern:
    """A path in which `{name}` and `*` match within one part, and `**` stands for any folders."""

    def __init__(self, field: str, text: str) -> None:
        self.field, self.text = field, text
        path = os.path.expanduser(text).replace(os.sep, "/")
        self.start = "/" if path.startswith("/") else ""
        self.parts = [part for part in path.split("/") if part not in ("", ".")]
        if not self.parts or self.parts[-1] == _ANY_DEPTH or path.endswith("/"):
            raise ValueError(f"The pattern of {field!r} must end in a file's name, as in 'images/{{id}}.png'.")
        if self.parts.count(_ANY_DEPTH) > _MOST_ANY_DEPTHS:
            raise ValueError(f"The pattern of {field!r} has ** more than {_MOST_ANY_DEPTHS} times.")
        self.names = tuple(dict.fromkeys(name for part in self.parts for name in self._checked_names(part)))

    def _checked_names(self, part: str) -> list[str]:
        wildcards = _wildcards(part)
        if malformed := [token for token in wildcards if token[0] != "*" and not _name_in(token)]:
            raise ValueError(
                f"The pattern of {self.field!r}, {self.text!r}, has {malformed[0]!r}. Write a name as {{id}}, "
                "{id:longest} or {id:shortest}, and a brace of the path itself as {{ or }}."
            )
        names = list(filter(None, map(_name_in, wildcards)))
        repeats = len(names) - len(set(names))
        if len(wildcards) > _MOST_WILDCARDS or (repeats and len(wildcards) - repeats > _MOST_WITH_REPEATS):
            raise ValueError(
                f"The pattern of {self.field!r} has over {_MOST_WILDCARDS} names and stars in one part, or over "
                f"{_MOST_WITH_REPEATS} different ones in a part that repeats a name."
            )
        return names

    def marked(self, names: Collection[str], mark: str) -> str:
        """Return the pattern's text with the first of `names` in each part marked as "longest" or "shortest"."""
        parts = self.text.split("/")
        for place, part in enumerate(parts):
            wildcards = _wildcards(part)
            unclear = [token for token in wildcards if token[1:-1] in names]
            if unclear and len(wildcards) > 1 and ":" not in "".join(wildcards):
                parts[place] = part.replace(unclear[0], f"{unclear[0][:-1]}:{mark}}}")
        return "/".join(parts)


@dataclass
class _Folder:
    """A folder that a pattern reaches, with the files in it that match the pattern's last part."""

    prefix: str
    known: dict[str, str]
    part: _Part
    files: list[str]


def _is_file_or_broken_link(path: str) -> bool:
    return is_file(path) or (os.path.lexists(path) and not os.path.isdir(path))


class _Search:
    """Walks the folders of one pattern, and remembers how near it came to a match."""

    def __init__(self, root: str, pattern: Pattern, greedy: bool) -> None:
        self._root = root
        self._pattern = pattern
        self._reading = 0 if greedy else 1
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
            names = self._list(prefix, not is_last, text[0] == ".")
            if len(_wildcards(text)) > 1 and max(map(len, names), default=0) > _LONGEST_DIVIDED_NAME:
                raise DataError(
                    f"{os.path.join(self._root, prefix)}: a name has over {_LONGEST_DIVIDED_NAME} characters, which is "
                    f"the limit for a part with several names or stars, such as {text!r}. Shorten it, or use only one."
                )
            names = list(filter(part.readings[0].fullmatch, names))
        else:
            path = os.path.join(self._root, prefix, part.literal)
            names = [part.literal] if (_is_file_or_broken_link(path) if is_last else is_folder(path)) else []
        if is_last:
            yield _Folder(prefix, known, part, names)
            return
        for name in in_natural_order(names):
            readings = [match.groupdict() for reading in part.readings if (match := reading.fullmatch(name))]
            self.has_second_reading |= readings[0] != readings[1]
            yield from self.walk(depth + 1, f"{prefix}{name}/", known | readings[self._reading])

    def _loops(self, prefix: str) -> bool:
        path = Path(self._root, prefix)
        return bool(prefix) and path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())

    def failure(self) -> DataError:
        """Return the error for a pattern that matches nothing, with what lies where the search ended."""
        depth, prefix = self._nearest
        names = sorted([name + "/" for name in self._list(prefix, True)] + self._list(prefix, False))
        there = f"There it finds {listing([prefix + name for name in names], 5)}" if names else "That folder is empty"
        return DataError(
            f"{self._root}: no file matches {self._pattern.text!r}, the pattern of {self._pattern.field!r}, at its "
            f"part {self._pattern.parts[depth]!r}. {there}. "
            "Mend the pattern, or pass the folder at which it starts as root=."
        )


class Matches(NamedTuple):
    """The files of one pattern, with what each name stands for in each."""

    paths: list[str]
    values: dict[str, list[str]]
    # Whether the names could stand for something else, had the earlier wildcards taken less or more.
    has_second_reading: bool


def _gathered(
    pattern: Pattern, folders: Sequence[_Folder], greedy: bool, is_ordered: bool, is_unclear: bool
) -> Matches:
    paths: list[str] = []
    values: dict[str, list[str]] = {name: [] for name in pattern.names}
    for folder in folders:
        files = in_natural_order(folder.files) if is_ordered else folder.files
        paths += [folder.prefix + name for name in files]
        for name, value in folder.known.items():
            values[name] += [value] * len(files)
        reading, other = folder.part.readings if greedy else reversed(folder.part.readings)
        if folder.part.names:
            groups = [match.groups() for match in map(reading.fullmatch, files) if match]
            for place, name in enumerate(folder.part.names):
                values[name] += [group[place] for group in groups]
            if reading is not other and not is_unclear:
                is_unclear = groups != [match.groups() for match in map(other.fullmatch, files) if match]
    return Matches(paths, values, is_unclear)


def find_files(root: str, patterns: Sequence[Pattern], greedy: bool) -> list[Matches]:
    """Return the files of each pattern, those of the first in natural order.

    A file that several patterns match belongs to the last of them. `greedy` says whether the earlier wildcards of a
    part take the most or the least.
    """
    matches: list[Matches] = []
    taken: dict[str, list[str]] = {}
    for pattern in reversed(patterns):
        search = _Search(root, pattern, greedy)
        folders = [folder for folder in search.walk(0, pattern.start, {}) if folder.files]
        if not folders:
            raise search.failure()
        for folder in folders:
            later_files = taken.setdefault(os.path.normpath(os.path.join(root, folder.prefix)), [])
            if later_files:
                folder.files = list(set(folder.files).difference(later_files))
            later_files += folder.files
        matches.append(_gathered(pattern, folders, greedy, pattern is patterns[0], search.has_second_reading))
        if not matches[-1].paths:
            raise DataError(
                f"{root}: every file that matches {pattern.text!r}, the pattern of {pattern.field!r}, also matches a "
                "later pattern, and so belongs to that. Put the pattern that matches more files first."
            )
    return matches[::-1]
