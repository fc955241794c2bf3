"""Reads a mapping of field to path pattern: files pair by the names in their paths, and each name is a field too.

It imports `columns` and `layout`, and no other format.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.codecs.decoding import MAX_PIXELS
from batchwell.dataset.column import Column
from batchwell.dataset.field import Field
from batchwell.dataset.lineage import Beside
from batchwell.dataset.memory import MemoryColumn, TextColumn
from batchwell.dataset.provenance import FilePaths
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing
from batchwell.formats.api import LabelOptions, Location, Request, option
from batchwell.formats.columns.array_files import array_files
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.columns.images import is_mask
from batchwell.formats.columns.labels import Classes, classes_by_column, columns_named, folder_labels, is_integer
from batchwell.formats.columns.media import SIGNATURE_BYTES, are_sounds, given_kind, kind_by_signature, media_files
from batchwell.formats.layout.names import in_split_order, media_kind, wrapper_in_archive
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import PROSE_FILE, is_training
from batchwell.formats.patterns.matching import Matches, Pattern, find_files
from batchwell.formats.patterns.text_files import TextFiles
from batchwell.io.context import ReadContext
from batchwell.io.paths import is_folder
from batchwell.io.urls import absolute, divided, is_url

_SPLIT, _ID = "split", "id"
_MARKS = "shortest", "longest"
_DECIMAL = re.compile(r"-?[0-9]{1,15}(?:\.[0-9]{1,15})?")


@dataclass(frozen=True)
class Options(LabelOptions):
    """The options of path patterns."""

    root: str | os.PathLike[str] | None = option("Patterns: the folder at which they start.", metavar="FOLDER")
    missing: Literal["error", "drop"] | None = option(
        "Patterns: error, or drop to leave out files that have no partner.", metavar="WHAT"
    )
    text: str | Sequence[str] | None = option("Patterns: names to leave as text.", metavar="NAMES")


def recognises(location: Location) -> bool:
    """Tell whether this is a mapping."""
    return isinstance(location.value, Mapping)


def _patterns(source: object) -> list[Pattern]:
    texts = dict(source) if isinstance(source, Mapping) else {}
    if not texts or not all(isinstance(k, str) and isinstance(v, str | os.PathLike) for k, v in texts.items()):
        raise TypeError(
            "A mapping gives a path pattern for each field, as in {'image': '{label}/{id}.jpg'}. For arrays in memory, "
            "use batchwell.from_arrays."
        )
    patterns = [Pattern(field, os.fspath(text)) for field, text in texts.items()]
    known: set[str] = set()
    for pattern in patterns:
        if clashes := [name for name in pattern.names if name in texts]:
            raise ValueError(f"{clashes[0]!r} is both a field and a name in {pattern.text!r}. Rename one of them.")
        if pattern is not patterns[0] and known.isdisjoint(pattern.names):
            raise ValueError(
                f"{pattern.text!r} shares no name with the patterns before it, so its files cannot be paired. Write "
                "{id} in each for the part that partners share, as in 'images/{id}.jpg' and 'masks/{id}.png'."
            )
        known.update(pattern.names)
    return patterns


def _root(folder: object) -> str:
    if not isinstance(folder, str | os.PathLike | None):
        raise TypeError(f"root must be the path of the folder at which the patterns start, not {folder!r}.")
    root = absolute(os.path.expanduser(folder or "."))
    if not is_folder(root):
        raise DataError(f"{root}: no such folder. Pass the folder at which the patterns start as root=.")
    return root


def _numbered_names(matches: Matches) -> int:
    """Count the names that stand for a whole number in every file."""
    return sum(all(map(is_integer, values)) for values in matches.values.values())


def _differences(first: Matches, second: Matches) -> dict[str, str]:
    """Describe one file for each name that two readings of a pattern give different values."""
    examples = {}
    for name, values in first.values.items():
        others = dict(zip(second.paths, second.values[name], strict=True))
        differing = (pair for pair in zip(first.paths, values, strict=True) if others.get(*pair) != pair[1])
        if example := min(differing, default=None):
            path, value = example
            examples[name] = f"in {path!r}, {{{name}}} could be {value!r} or {others[path]!r}."
    return examples


def _with_marks(patterns: list[Pattern], names: Collection[str], request: Request[Options]) -> list[Choice]:
    """Return the call that was made, with each of the two marks on the names that are unclear."""
    arguments = {name: value for name, value in vars(request.options).items() if value is not None}
    arguments |= {name: dict(value) for name, value in (("axes", request.axes), ("kinds", request.kinds)) if value}
    if request.fields is not None:
        arguments["fields"] = {request.new_names.get(name, name): name for name in request.fields}
    sources = {mark: {pattern.field: pattern.marked(names, mark) for pattern in patterns} for mark in _MARKS}
    return [({"source": source, **arguments}, f"the {mark} value") for mark, source in sources.items()]


def _match(root: str, patterns: list[Pattern], request: Request[Options]) -> list[Matches]:
    """Match the patterns. Where a name divides in two ways, one way must make more of the names numbers throughout."""
    matches = find_files(root, patterns, True)
    if not any(reading.has_second_reading for reading in matches):
        return matches
    unclear: dict[str, str] = {}
    for place, (first, second) in enumerate(zip(matches, find_files(root, patterns, False), strict=True)):
        if first.has_second_reading and _numbered_names(first) == _numbered_names(second):
            unclear |= _differences(first, second)
        matches[place] = max(first, second, key=_numbered_names)
    if unclear:
        raise Refusal(root, next(iter(unclear.values())), _with_marks(patterns, unclear, request))
    return matches


class _Unpaired(NamedTuple):
    """The files of one pattern that have no partner in `wanted`, and the split of each, or ""."""

    paths: list[str]
    splits: list[str]
    wanted: Pattern


def _keys(values: Mapping[str, list[str]], names: Sequence[str]) -> list[str]:
    return values[names[0]] if len(names) == 1 else list(map("/".join, zip(*map(values.get, names), strict=True)))


def _partners(root: str, rows: Matches, pattern: Pattern, candidates: Matches) -> Rows:
    """Return which of `candidates` is each row's partner, or -1."""
    shared = [name for name in pattern.names if name in rows.values]
    keys = _keys(candidates.values, shared)
    place_of = dict(zip(keys, range(len(keys)), strict=True))
    if len(place_of) < len(keys):
        repeated = min(key for place, key in enumerate(keys) if place_of[key] != place)
        files = sorted(path for path, key in zip(candidates.paths, keys, strict=True) if key == repeated)
        raise DataError(
            f"{root}: {listing(files, 3)} all match {pattern.text!r} with the same {listing(shared)}, so it is unclear "
            f"which is a row's {pattern.field!r}. Narrow that pattern or, for a row with each, put it first."
        )
    return np.fromiter(map(place_of.get, _keys(rows.values, shared), itertools.repeat(-1)), np.int64, len(rows.paths))


def _take(values: list[str], places: Rows) -> list[str]:
    return list(map(values.__getitem__, places.tolist()))


def _pair(
    root: str, patterns: list[Pattern], matches: list[Matches]
) -> tuple[list[list[str]], Matches, list[_Unpaired]]:
    """Return each pattern's file in each whole row, what the names stand for in those rows, and the other files."""
    rows, files, unpaired = matches[0], [matches[0].paths], []

    def leave_out(side: Matches, places: Rows, wanted: Pattern) -> None:
        if len(places):
            splits = _take(side.values[_SPLIT], places) if _SPLIT in side.values else [""] * len(places)
            unpaired.append(_Unpaired(_take(side.paths, places), splits, wanted))

    for pattern, later in zip(patterns[1:], matches[1:], strict=True):
        partners = _partners(root, rows, pattern, later)
        uses = np.bincount(partners + 1, minlength=len(later.paths) + 1)[1:]
        leave_out(rows, np.flatnonzero(partners < 0), pattern)
        leave_out(later, np.flatnonzero(uses == 0), patterns[0])
        values = dict(rows.values)
        if len(paired := np.flatnonzero(partners >= 0)) < len(partners):
            files = [_take(paths, paired) for paths in files]
            partners = partners[paired]
            values = {name: _take(texts, paired) for name, texts in values.items()}
        files.append(_take(later.paths, partners))
        values |= {name: _take(texts, partners) for name, texts in later.values.items() if name not in values}
        rows = Matches(files[0], values, has_second_reading=False)
    return files, rows, unpaired


def _describe(paths: list[str], wanted: Pattern) -> str:
    first = listing(sorted(paths)[:3])
    return f"{len(paths):,} of the files have no partner that matches {wanted.text!r} (first: {first})"


def _without_partner(unpaired: Sequence[_Unpaired], split: str | None, has_no_rows: bool) -> str | None:
    """Name the first files of a split, or of the whole, that have no partner."""
    for files in unpaired:
        pairs = zip(files.paths, files.splits, strict=True)
        if paths := [path for path, file_split in pairs if split is None or file_split in (split, "")]:
            fix = "Mend the patterns, or add the partners" if has_no_rows else "Add them, or pass missing='drop'"
            return f"{_describe(paths, files.wanted)}. {fix}."
    return None


def _file_column(root: str, pattern: Pattern, paths: TextColumn, request: Request[Options], training: Rows) -> Column:
    """Return the value in each file: an image, a sound, a video or an array by its content, or text by its name."""
    files = FileBytes(root, paths, request.options.max_pixels or MAX_PIXELS)
    if arrays := array_files(files, "mask" if is_mask(pattern.field, request) else None):
        return arrays
    kind = given_kind(request, pattern.field) or media_kind(paths.at(0))
    with contextlib.suppress(DataError), files.open(0) as file:
        kind = kind or kind_by_signature(np.frombuffer(file.read(SIGNATURE_BYTES), np.uint8))
    may_be_sounds = kind == "video" and not given_kind(request, pattern.field)
    if may_be_sounds and are_sounds(root, paths.read_rows(np.arange(len(paths)), ReadContext())):
        kind = "audio"
    if kind is None and request.options.decodes:
        if PROSE_FILE.fullmatch(paths.at(0)):
            return TextFiles(files)
        raise DataError(
            f"{files.locate(0)}: this file of {pattern.field!r} is not an image, a sound, a video, a .npy file, a "
            "NIfTI file or a .txt file. Narrow the pattern, or pass decode=False for the files' bytes."
        )
    return media_files(root, paths, request, pattern.field, kind, training) if kind else files


def _numbered(values: list[str]) -> tuple[list[str], Rows]:
    """Return the distinct values, and each row's place among them."""
    places = dict(zip(dict.fromkeys(values), itertools.count()))
    return list(places), np.fromiter(map(places.__getitem__, values), np.int64, len(values))


def _label_column(root: str, name: str, rows: Matches, classes: Classes | None) -> Column:
    distinct, codes = _numbered(rows.values[name])
    if classes is None and all(map(_DECIMAL.fullmatch, distinct)) and not all(map(is_integer, distinct)):
        return MemoryColumn(np.array(distinct, np.float64)[codes], Field(np.dtype(np.float64), ()))

    def error(text: str, problem: str) -> DataError:
        path = rows.paths[rows.values[name].index(text)]
        return DataError(f"{root}, {path}: {text!r} in {name!r} {problem} Or keep it as text, with text={name!r}.")

    return folder_labels(distinct, codes, classes, error)


def _name_columns(root: str, rows: Matches, request: Request[Options]) -> dict[str, Column]:
    """Return a column for each name, by the label rules. `id` is text unless it is given classes."""
    names = [name for name in rows.values if name != _SPLIT]
    option = request.options.classes
    texts = columns_named(request.options.text, "text", names, root)
    if not isinstance(option, Mapping | None):
        labels = ["label"] if "label" in names else [name for name in names if name not in {*texts, _ID}]
        if len(labels) != 1:
            raise ValueError(f"{root}: say which of {listing(names)} has the classes, as in classes={{name: [...]}}.")
        option = {labels[0]: option}
    classes = classes_by_column(option or {}, names, root)
    return {
        name: TextColumn(rows.values[name])
        if name in texts or (name == _ID and name not in classes)
        else _label_column(root, name, rows, classes.get(name))
        for name in names
    }


def describe(location: Location, request: Request[Options]) -> Source:
    """Return a row for each file of the first pattern, with its partners and with the names in their paths."""
    patterns = _patterns(location.value)
    if origins := {divided(pattern.text)[0] for pattern in patterns if is_url(pattern.text)}:
        if len(origins) > 1 or not all(is_url(pattern.text) for pattern in patterns):
            raise ValueError("The patterns must lie in one bucket or on one host. Open each, and use batchwell.zip.")
        patterns = [Pattern(pattern.field, divided(pattern.text)[1]) for pattern in patterns]
        root = origins.pop()
    else:
        root = _root(request.options.root)
    try:
        matches = _match(root, patterns, request)
    except DataError as error:
        if isinstance(error, Refusal) or (inner := wrapper_in_archive(root)) is None:
            raise
        root, matches = inner, _match(inner, patterns, request)
    files, rows, unpaired = _pair(root, patterns, matches)
    del matches
    if not rows.paths:
        raise DataError(f"{root}: {_without_partner(unpaired, None, True)}")
    dropped = []
    if request.options.missing == "drop":
        dropped = [f"{_describe(left.paths, left.wanted)}, and are left out." for left in unpaired]
        unpaired = []
    paths = list(map(TextColumn, files))
    # Only the fields asked for have their headers read, unless all are needed to suggest the nearest name.
    is_misspelt = not {*rows.values, *(pattern.field for pattern in patterns)}.issuperset(request.fields or ())
    names, codes = _numbered(rows.values.get(_SPLIT, []))
    training = np.flatnonzero(np.isin(codes, [code for code, split in enumerate(names) if is_training(split)]))
    columns = {
        pattern.field: _file_column(root, pattern, field_paths, request, training)
        for pattern, field_paths in zip(patterns, paths, strict=True)
        if request.wants(pattern.field) or is_misspelt
    }
    columns |= _name_columns(root, rows, request)
    stems = columns[_ID] if isinstance(columns.get(_ID), TextColumn) else None
    stems = stems or TextColumn(os.path.splitext(path[path.rfind("/") + 1 :])[0] for path in rows.paths)
    every_file = [FilePaths(root, field_paths) for field_paths in paths]
    whole = Table(columns, stems=stems, files=every_file[0], lineage=Beside(every_file))
    if _SPLIT not in rows.values:
        whole = dataclasses.replace(whole, problem=_without_partner(unpaired, None, False))
        return Source(root, "patterns", whole, dropped=dropped)
    splits = {}
    for split in in_split_order({*names, *(split for left in unpaired for split in left.splits if split)}):
        places = np.flatnonzero(codes == (names.index(split) if split in names else -1))
        problem = _without_partner(unpaired, split, not len(places))
        splits[split] = dataclasses.replace(whole.take(places), problem=problem)
    return Source(root, "patterns", splits=splits, dropped=dropped)
