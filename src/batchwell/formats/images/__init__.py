"""Reads folders of images, sounds or videos, flat or by class and split, and globs or lists of such files.

The word "images" stands for all three in this package. It imports `columns` and `layout`, and no other format.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.lineage import ListedFiles
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.provenance import FilePaths
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.api import LabelOptions, Location, Request, option
from batchwell.formats.columns.labels import Classes, class_name, column_named, folder_labels, is_integer, parse_classes
from batchwell.formats.columns.media import are_sounds, media_files
from batchwell.formats.images import belonging, librispeech, split_lists
from batchwell.formats.images.layout import ClassFolder, Folder, FolderLayout, read_layout, scan, tree_of
from batchwell.formats.layout.corpora import corpus_tables
from batchwell.formats.layout.metadata_files import described_folder
from batchwell.formats.layout.names import (
    IMAGE_EXTENSIONS,
    count_kinds,
    is_left_by_tools,
    is_media_name,
    media_kind,
)
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import is_training
from batchwell.io.context import ReadContext
from batchwell.io.paths import shared_folder

_CORPUS_ENDING = re.compile(r"\.(txt|jsonl|ndjson)(\.gz|\.zstd?|\.bz2|\.xz)?$")


@dataclasses.dataclass(frozen=True)
class Options(LabelOptions):
    """The options of folders."""

    missing: Literal["error", "drop"] | None = option(
        "Folders: error, or drop what a list or a transcript names in vain, and sounds without a text.", metavar="WAY"
    )


def recognises(location: Location) -> bool:
    """Tell whether `location` is a folder that has no table of metadata, or is named as a media file is."""
    if location.path is None:
        return False
    if location.is_folder():
        return described_folder(str(location.path)) is None and not corpus_tables(str(location.path))
    return is_media_name(location.path.name)


def _given_classes(request: Request[LabelOptions], source: str) -> Classes:
    """Return the classes that the user gave, which are none by default."""
    option = request.options.classes
    if isinstance(option, Mapping):
        by_column = {column_named(name, "classes", ["label"], source): value for name, value in option.items()}
        option = by_column.get("label")
    return () if option is None else parse_classes(option)


def _classes_of(layout: FolderLayout, root: str) -> Classes | None:
    """Return the names of the class folders, the training split's first, or None if all are numbers."""
    names = {class_name(group.name) for group in layout.every_group()} - {""}
    training_groups = (group for split, groups in layout.groups.items() if is_training(split) for group in groups)
    training = {class_name(group.name) for group in training_groups}
    classes = tuple(sorted(names, key=lambda name: (name not in training, name)))
    spellings: dict[str, str] = {}
    for name in classes:
        if (first := spellings.setdefault(name.casefold(), name)) != name:
            merged = list({name.casefold(): name for name in reversed(classes)}.values())[::-1]
            raise Refusal(
                root,
                f"the class folders {first!r} and {name!r} differ only in case.",
                [({"classes": merged}, "they are one class"), ({"classes": list(classes)}, "they are two")],
            )
    return None if all(map(is_integer, classes)) else classes


def _labels(layout: FolderLayout, classes: Classes, root: str) -> Column:
    groups = layout.every_group()

    def error(name: str, problem: str) -> DataError:
        prefix = next(group.prefix for group in groups if group.name == name)
        return DataError(f"{root}, folder {prefix}: {name!r} in 'label' {problem}")

    codes = np.repeat(np.arange(len(groups)), [len(group.files) for group in groups])
    return folder_labels([group.name for group in groups], codes, classes or _classes_of(layout, root), error)


class _Stems(Wrapper):
    """Each file's stem, by which `zip` pairs rows. They are worked out on first use.

    A stem has no folder, so that class folders pair with a flat folder, unless stems would then repeat in its split.
    `splits` has each split's folder and its number of rows.
    """

    def __init__(self, paths: TextColumn, splits: Sequence[tuple[str, int]]) -> None:
        super().__init__(paths, paths.field)
        self._splits = splits

    @functools.cached_property
    def _stems(self) -> TextColumn:
        every_path = iter(self.base.read_rows(np.arange(len(self)), ReadContext()))
        stems = []
        for prefix, count in self._splits:
            paths = [path.rpartition(".")[0] for path in itertools.islice(every_path, count)]
            bare = [path[path.rfind("/") + 1 :] for path in paths]
            stems += bare if len(set(bare)) == count else [path[len(prefix) :] for path in paths]
        return TextColumn(stems)

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        return self._stems.read_rows(rows, context)


def _tables(root: str, layout: FolderLayout, classes: Classes, request: Request[LabelOptions]) -> dict[str, Table]:
    """Return the table of each split in the layout."""
    paths = TextColumn(layout.files())
    counts = {split: sum(len(group.files) for group in groups) for split, groups in layout.groups.items()}
    stems = _Stems(paths, [(layout.folders[split].prefix, count) for split, count in counts.items()])
    kind = layout.top.kind
    stops = zip(counts.items(), itertools.accumulate(counts.values()), strict=True)
    rows_of = {split: range(stop - count, stop) for (split, count), stop in stops}
    training = next((rows for split, rows in rows_of.items() if is_training(split)), range(0))
    # Of the files' contents, only the rate of sounds must agree between splits.
    has_samples = kind == "audio" or not request.only_schema
    columns = {kind: media_files(root, paths, request, kind, kind, training)} if has_samples else {}
    if layout.class_names():
        columns["label"] = _labels(layout, classes, root)
    files = FilePaths(root, paths)
    whole = Table({**columns, "path": paths}, stems=stems, files=files, lineage=ListedFiles(files))
    if not layout.has_splits:
        return {"": whole}
    unlabelled = whole.with_columns({name: column for name, column in whole.columns.items() if name != "label"})
    return {split: (whole if layout.is_labelled(split) else unlabelled).take(rows) for split, rows in rows_of.items()}


def _source(
    root: str, tables: dict[str, Table], skipped: Sequence[str], absent: Mapping[str, str], drops: bool
) -> Source:
    """Return the source. What a split lacks, by `absent`, is an error once it is chosen, or a warning if `drops`."""
    if not drops:
        for split, sentence in absent.items():
            problem = f"{sentence} Fetch the data again or, to leave those out, pass missing='drop'."
            tables[split] = dataclasses.replace(tables.get(split) or Table({}), problem=problem)
    splits = {name: table for name, table in tables.items() if name}
    dropped = list(absent.values()) if drops else []
    return Source(root, "folder", tables.get(""), splits, skipped=skipped, dropped=dropped)


def _no_images(root: str, others: Sequence[str]) -> DataError:
    types = ", ".join(sorted(IMAGE_EXTENSIONS))
    cause = f"the folder holds no images ({types}), sounds or videos, and no data files that open together."
    if not others:
        return DataError(f"{root}: {cause} Check the path.")
    endings = sorted({match[0] for path in others if (match := _CORPUS_ENDING.search(path))})
    choices: list[Choice] = [
        ({"source": os.path.join(root, "**", f"*{ending}")}, "these files as one table")
        for ending in endings
        if not ending.startswith(".txt")
    ]
    if len(choices) < len(endings):
        choices.append(({"format": "text"}, "a row for each line of text"))
    return Refusal(
        root,
        f"{cause} Open tables or archives by a path or a glob, or a file for each sample with a pattern such as "
        "{'scan': '{id}.nii.gz'} and root=. Save other images as PNG or TIFF.",
        choices,
    )


def _chosen_kinds(root: str, paths: Sequence[str], request: Request[LabelOptions]) -> tuple[str, ...]:
    """Return the kind that `fields` asks for, or else that of most files. "video" follows if such files are sounds."""
    counts = count_kinds(paths)
    may_be_sounds = "video" in counts and "video" not in (*(request.fields or ()), *request.kinds)
    videos_are_sounds = may_be_sounds and are_sounds(root, [path for path in paths if media_kind(path) == "video"])
    if videos_are_sounds:
        counts["audio"] += counts.pop("video")
    kind = max([kind for kind in counts if request.wants(kind)] or counts, key=counts.__getitem__)
    return (kind, "video") if videos_are_sounds and kind == "audio" else (kind,)


def _scanned(root: str, request: Request[LabelOptions]) -> tuple[Folder, list[str]]:
    """Return the tree of the files of one kind, and the paths of all other files."""
    others: list[str] = []
    tree = scan(root, ["image"], others, first_only=request.only_schema)
    if count_kinds(others) and "image" not in (kinds := _chosen_kinds(root, [*tree.files(), *others], request)):
        others.clear()
        tree = scan(root, kinds, others, first_only=request.only_schema)
    return tree, others


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the images in a folder, with their paths and any labels and splits."""
    root = str(location.value)
    if not location.is_folder():
        return describe_together([location], request)
    classes = _given_classes(request, root)
    with_labels = request.wants("label")
    tree, others = _scanned(root, request)
    if not tree.images and not tree.folders:
        if request.only_schema:
            return Source(root, "folder", Table({}))
        raise _no_images(root, others)
    is_checked = not (request.format_given or request.only_schema)
    drops = request.options.missing == "drop"
    transcripts = [path for path in others if path.endswith(librispeech.TRANSCRIPT_SUFFIX)]
    if is_checked and transcripts and tree.kind == "audio":
        tables, absent = librispeech.utterance_tables(root, list(tree.files()), transcripts, request)
        return _source(root, tables, sorted(set(others) - set(transcripts)), absent, drops)
    if is_checked:
        belonging.refuse_pairs(tree, classes)
    layout = read_layout(tree, classes, with_labels)
    if is_checked and with_labels and not classes:
        belonging.refuse_nested(tree, layout)
    problems, absent = {}, {}
    if is_checked and request.fields is None:
        belonging.refuse_left_out(tree, layout, others)
        problems = belonging.unread_labels(layout, others)
    if is_checked and with_labels and not classes:
        belonging.refuse_false_classes(tree, layout, others)
    if is_checked and (lists := split_lists.find_lists(root, layout, others)):
        layout, absent = split_lists.by_lists(root, layout, lists)
        others = sorted(set(others) - {listed.path for listed in lists})
    tables = _tables(root, layout, classes, request)
    tables |= {split: dataclasses.replace(tables[split], problem=problem) for split, problem in problems.items()}
    return _source(root, tables, others, absent, drops)


def _places(paths: list[str], listed: list[str]) -> Rows:
    """Return the place in `listed` of each of `paths` that it has."""
    place_of = dict(zip(listed, itertools.count()))
    return np.array([place_of[path] for path in paths if path in place_of], np.int64)


def describe_together(locations: Sequence[Location], request: Request[LabelOptions]) -> Source:
    """Return some image files in the order given, with the labels and splits that their folders plainly give."""
    images, rest = list[str](), list[str]()
    for location in locations:
        path = str(location.value).replace(os.sep, "/")
        (images if is_media_name(path.rpartition("/")[2]) else rest).append(path)
    if not images:
        raise DataError(f"{rest[0]}: this is no folder or media file. Leave format= out to have the format found.")
    return describe_files(images, rest, request)


def describe_files(images: list[str], rest: list[str], request: Request[LabelOptions]) -> Source:
    """Do `describe_together`, given the absolute paths of the images and of the other files, with forward slashes."""
    kinds = _chosen_kinds(images[0].rpartition("/")[0] or "/", images, request)
    if len(count_kinds(images)) > 1:
        rest = [*rest, *(path for path in images if media_kind(path) not in kinds)]
        images = [path for path in images if media_kind(path) in kinds]
    shared = shared_folder(images)
    root = shared.rstrip("/") or "/"
    paths = [path.removeprefix(shared) for path in images]
    # A recursive glob also matches the folders above the images.
    parents = {path[: path.rfind("/") + 1] for path in images} if rest else ()
    above = {parent[:end] for parent in parents for end, letter in enumerate(parent) if letter == "/"}
    others = [
        path.removeprefix(shared) for path in rest if not (is_left_by_tools(os.path.basename(path)) or path in above)
    ]
    classes = _given_classes(request, root)
    tree = tree_of(root, paths, kinds[0])
    if not request.format_given:
        belonging.refuse_unread_samples(root, others, -1, len(paths), tree.kind)
        belonging.refuse_pairs(tree, classes)
    layout = FolderLayout(tree, {"": tree}, {"": [ClassFolder("", "", paths)]})
    with contextlib.suppress(Refusal):
        by_folders = read_layout(tree, classes, request.wants("label"))
        is_nested = not (classes or request.format_given) and belonging.nested_class(by_folders)
        if not is_nested and not (by_folders.has_splits and by_folders.top.images):
            layout = by_folders
    tables = _tables(root, layout, classes, request)
    for name, groups in layout.groups.items():
        # A list may name a file twice, so its rows are traced by their paths.
        tables[name] = dataclasses.replace(tables[name], lineage=None)
        listed = [path for group in groups for path in group.files]
        if listed != paths:
            tables[name] = dataclasses.replace(tables[name].take(_places(paths, listed)), origin=None)
    return _source(root, tables, others, absent={}, drops=False)
