"""Derives path patterns from real paths, so that advice works on the user's own names. Nothing here reads the disk."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from batchwell.formats.layout.names import is_split_name, split_affix

_TOKEN = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_WILDCARD = re.compile(r"(\{\{|\}\}|\{[\w:]+\}|\*)")
_SEPARATORS = "-_. "
_SAMPLED, _MOST_AFFIXES = 64, 8
_GOLDEN_RATIO = 0.6180339887

# This is what comes before and after the id in a stem.
_Affixes: TypeAlias = tuple[str, str]


class Pairing(NamedTuple):
    """These two patterns give `rows` pairs. Unless it is complete, some files that they match have no partner."""

    first: str
    second: str
    rows: int
    is_complete: bool


def sample(items: Sequence[str], count: int = _SAMPLED) -> Sequence[str]:
    """Return up to `count` of the items, at uneven steps, so that names which take turns are all seen."""
    if len(items) <= count:
        return items
    return [items[place] for place in sorted({int(step * _GOLDEN_RATIO % 1 * len(items)) for step in range(count)})]


def stem(path: str) -> str:
    """Return a file's name without its folders and its extension."""
    return path[path.rfind("/") + 1 : path.rfind(".")]


def _extension(path: str) -> str:
    return path[-7:] if path.endswith(".nii.gz") else path[path.rfind(".") :]


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _matcher(pattern: str) -> re.Pattern[str]:
    """Compile one of the patterns made here, in which no name recurs."""
    pieces = _WILDCARD.split(pattern)
    pieces[::2] = map(re.escape, pieces[::2])
    fixed = {"{{": r"\{", "}}": r"\}", "*": "[^/]*"}
    pieces[1::2] = [fixed.get(one) or f"(?P<{one[1:-1].partition(':')[0]}>[^/]+)" for one in pieces[1::2]]
    return re.compile("".join(pieces))


def _affixes(stems: Sequence[str]) -> list[_Affixes]:
    """Return the starts and ends, in whole words and numbers, that many stems have. The empty ones come first."""
    starts: Counter[str] = Counter()
    ends: Counter[str] = Counter()
    for tokens in map(_TOKEN.findall, some := sample(stems)):
        starts.update("".join(tokens[:length]) for length in range(len(tokens)))
        ends.update("".join(tokens[length:]) for length in range(len(tokens), 0, -1))
    usual_starts, usual_ends = (
        [text for text, count in counts.most_common(2 * _MOST_AFFIXES) if 5 * count >= len(some)]
        for counts in (starts, ends)
    )
    return list(itertools.product(usual_starts, usual_ends))


def _id(text: str, affixes: _Affixes) -> str:
    """Return what lies between the affixes, or "" if the text lacks them."""
    start, end = affixes
    inner = text[len(start) : len(text) - len(end)] if text.startswith(start) and text.endswith(end) else ""
    return inner if inner.strip(_SEPARATORS) else ""


def _best_affixes(first: Sequence[str], second: Sequence[str]) -> list[tuple[_Affixes, _Affixes]]:
    """Return each side's affixes under which the most stems find a partner, keeping as much as can be in the id."""
    if len(second) < len(first):
        return [(one, other) for other, one in _best_affixes(second, first)]
    known, their_affixes, scores = set(second), _affixes(second), {}
    for own in _affixes(first):
        ids = list(filter(None, (_id(text, own) for text in sample(first))))
        for start, end in their_affixes:
            found = [one for one in ids if start + one + end in known]
            kept = sum(len(one.strip(_SEPARATORS)) for one in found)
            scores[own, (start, end)] = len(found), kept, -sum(map(len, found))
    best = max(scores.values(), default=(0, 0, 0))
    return [pair for pair, score in scores.items() if score == best and best[0]]


def _at_usual_depth(paths: Sequence[str]) -> list[str]:
    depth = Counter(path.count("/") for path in paths).most_common(1)[0][0]
    return [path for path in paths if path.count("/") == depth]


def _levels(paths: Sequence[str]) -> list[set[str]]:
    """Return the names of the folders at each depth."""
    parents = {path[: path.rfind("/") + 1] for path in paths}
    return [set(names) for names in zip(*(parent.split("/")[:-1] for parent in parents), strict=True)]


def _split_part(names: set[str]) -> str | None:
    """Return a part such as "{split}" or "{split}_images" if the names differ only in their split."""
    if all(map(is_split_name, names)):
        return "{split}"
    parts = {
        affix and _literal(name).replace(affix[1], "{split}", 1) for name in names for affix in [split_affix(name)]
    }
    return parts.pop() if len(parts) == 1 else None


def _unused(name: str, parts: Sequence[str]) -> str:
    numbered = (f"{{{name}{number if number > 1 else ''}}}" for number in itertools.count(1))
    return next(one for one in numbered if not any(one in part for part in parts))


def _folder_parts(first: list[set[str]], second: list[set[str]], last_name: str | None) -> list[list[str]]:
    """Return each side's folders as parts of a pattern. Levels that hold the same folders get the same name."""
    sides = [[_literal(min(names)) if len(names) == 1 else "" for names in levels] for levels in (first, second)]
    named: list[str] = []
    waiting = list(range(len(second)))
    for depth, names in enumerate(first):
        own = _split_part(names)
        twins = (at for at in waiting if names & second[at] or (own and _split_part(second[at])))
        twin = next((at for at in twins if len(names) > 1 or len(second[at]) > 1), None)
        if twin is None and len(names) == 1:
            continue
        theirs = own if twin is None else _split_part(second[twin])
        if not (own and theirs) or any("{split}" in part for part in named):
            # Only a level above the place where the two sides part can be a class.
            is_above = twin == depth and sides[0][:depth] == sides[1][:depth] and "{label}" not in named
            own = theirs = _unused("label" if is_above else "folder", named)
        named.append(own)
        sides[0][depth] = own
        if twin is not None:
            sides[1][twin] = theirs
            waiting.remove(twin)
    if last_name and named:
        sides = [[last_name if part == named[-1] else part for part in side] for side in sides]
    return [[part or "*" for part in side] for side in sides]


def _file_parts(paths: Sequence[str], start: str, end: str, has_id: bool = True) -> list[str]:
    """Return the last part of a pattern for any of the files' extensions, and then for the most usual one."""
    extensions = Counter(map(_extension, paths))
    usual = _literal(start) + "{id}" * has_id + _literal(end + extensions.most_common(1)[0][0])
    if len(extensions) == 1:
        return [usual]
    has_dots = any("." in stem(path) for path in paths)
    return [_literal(start) + ("{id:longest}" if has_dots else "{id}") * has_id + _literal(end) + ".*", usual]


def _checked(first: str, second: str, images: Sequence[str], others: Sequence[str]) -> Pairing | None:
    """Count the pairs that two patterns give. Return None if a file has several partners, or is no image."""
    one, other = _matcher(first), _matcher(second)
    shared = [name for name in one.groupindex if name in other.groupindex]
    if not shared or any(map(one.fullmatch, others)) or any(map(other.fullmatch, others)):
        return None
    keys: tuple[list[object], list[object]] = [], []
    for path in images:
        if found := other.fullmatch(path) or one.fullmatch(path):
            keys[found.re is other].append(found.group(*shared))
    own, theirs = map(set, keys)
    count = len(own & theirs)
    if not count or len(own) < len(keys[0]) or len(theirs) < len(keys[1]):
        return None
    return Pairing(first, second, count, own == theirs)


def pair_patterns(
    first: Sequence[str], second: Sequence[str], images: Sequence[str] = (), others: Sequence[str] = ()
) -> list[Pairing]:
    """Return the patterns that pair two lists of paths by name, of which there are several if several fit as well.

    `images` has all the images that a pattern could reach, and `others` the files that it must not match.
    """
    images, lists = images or [*first, *second], (_at_usual_depth(first), _at_usual_depth(second))
    stems = [list(map(stem, paths)) for paths in lists]
    # Where each sample has a folder, as in case1/image.png and case1/mask.png, that folder is the id.
    has_id = len(lists[0]) == 1 or len({*stems[0]}) > 1 or len({*stems[1]}) > 1 or stems[0][0] in stems[1][0]
    found: list[Pairing] = []
    for affixes in _best_affixes(*stems) if has_id else [((stems[0][0], ""), (stems[1][0], ""))]:
        sides = [
            [path for path, text in zip(paths, texts, strict=True) if not has_id or _id(text, own)]
            for paths, texts, own in zip(lists, stems, affixes, strict=True)
        ]
        folders = _folder_parts(_levels(sides[0]), _levels(sides[1]), None if has_id else "{id}")
        patterns = [
            ["/".join([*parts, name]) for name in _file_parts(paths, *own, has_id)]
            for paths, parts, own in zip(sides, folders, affixes, strict=True)
        ]
        tried = (_checked(one, other, images, others) for one, other in itertools.product(*patterns))
        found += itertools.islice(filter(None, tried), 1)
    return sorted(found)


def class_pattern(paths: Sequence[str], others: Sequence[str] = ()) -> tuple[str, int]:
    """Return a pattern whose label is the last folder that varies, and how many of `paths` it matches."""
    usual = _at_usual_depth(paths)
    parts: list[str] = []
    for names in reversed(_levels(usual)):
        split = None if any("{split}" in part for part in parts) else _split_part(names)
        name = _unused("folder" if "{label}" in parts else "label", parts)
        parts.insert(0, _literal(min(names)) if len(names) == 1 else split or name)
    *wider, pattern = ["/".join([*parts, name]) for name in _file_parts(usual, "", "")]
    pattern = next((one for one in wider if not any(map(_matcher(one).fullmatch, others))), pattern)
    return pattern, sum(map(bool, map(_matcher(pattern).fullmatch, usual)))
