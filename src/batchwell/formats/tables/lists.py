"""Reads a list whose lines each start with a path, as the columns `path` and `label`."""

from __future__ import annotations

import contextlib
import csv
import functools
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from batchwell.errors import DataError
from batchwell.formats.layout.names import is_media_name, is_split_name
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.siblings import training_siblings
from batchwell.formats.tables import text_file
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.header import NUMERIC
from batchwell.formats.tables.options import TextOptions
from batchwell.formats.tables.part import Part
from batchwell.formats.tables.text_file import EXCEL_HINT, HEAD_ROWS, TextFile
from batchwell.io.paths import is_file
from batchwell.io.urls import as_path


class _Entry(NamedTuple):
    """One line of a list. Its `separator` is "" for spaces."""

    line: int
    path: str
    separator: str
    labels: str


def _entries(file: TextFile, finder: ImageFinder) -> Iterator[_Entry]:
    """Yield each line that is neither blank nor a comment."""
    for number, line in enumerate(file.lines(), 1):
        path, separator, labels = text_file.split_line(line.strip())
        is_comment = line[0] == "#" and (line[1] == " " or not (is_media_name(path) or finder.has(path)))
        if (path or labels.strip(",; ")) and not is_comment and not (number == 1 and EXCEL_HINT.fullmatch(line)):
            yield _Entry(number, path, separator, labels)


def _cells(labels: str, separator: str) -> list[str]:
    if '"' not in labels or len(labels) > csv.field_size_limit():
        cells = labels.split(separator) if separator else [labels]
    else:
        cells = next(csv.reader([labels], delimiter=separator or "\t", skipinitialspace=True))
    return "\t".join(map(str.strip, cells)).rstrip().split("\t")


def _has_count(head: list[_Entry], finder: ImageFinder) -> bool:
    """Tell whether the first line only counts the others."""
    if len(head) < 2 or head[0].labels or not head[0].path.isdigit() or head[1].path.isdigit():
        return False
    return not finder.has(head[0].path)


def starts_with_paths(file: TextFile, finder: ImageFinder, options: TextOptions, need_extension: bool = False) -> bool:
    """Tell whether the lines read as a path and then one label, a vector or tags."""
    entries = itertools.islice(_entries(file, finder), HEAD_ROWS)
    head = list(itertools.islice(entries, 2))
    if _has_count(head, finder):
        del head[0]
    if not head or (need_extension and not is_media_name(head[0].path)):
        return False
    head += entries
    several = (cells for entry in head if len(cells := _cells(entry.labels, entry.separator)) > 1)
    if not options.multilabel and any(cell and not NUMERIC.fullmatch(cell) for cell in next(several, ())):
        return False
    present = [entry.path for entry in head if finder.has(entry.path)]
    if present and not all(map(str.isdigit, present)):
        return True
    # What precedes an extension may be a cell of its own, or the start of a missing file's name.
    first = head[0].path
    if is_media_name(first):
        return not re.search(r"[\t,;|]|^[0-9]+ ", first) and not finder.has(first.partition(" ")[2])
    return bool(present) and not any(is_media_name(word) for word in re.split(r"[\s,;|]", head[0].labels))


def check_count(count: str, rows: int, where: str) -> None:
    """Refuse a list that does not have the rows that its first line counts, as after a broken download."""
    if count.isdigit() and count.lstrip("0") != str(rows):
        raise Refusal(where, f"the line counts {count:.20} rows, but {rows:,} follow. Fetch the file, or correct it.")


def _parent_name(path: str) -> str:
    name = path.replace("\\", "/").rpartition("/")[0].rpartition("/")[2]
    return "" if name in (".", "..") or is_split_name(name) else name


def class_index(list_path: str) -> dict[str, str]:
    """Return the name of each label's number, if a `classInd.txt` lies beside a list, as in UCF-101."""
    path = os.path.join(os.path.dirname(list_path), "classInd.txt")
    lines = TextFile(as_path(path), None).lines() if is_file(path) else ()
    return {match[1]: match[2] for line in lines if (match := re.fullmatch(r"([0-9]+)\s+(.+)", line.strip()))}


def _numbered_as_training(folders: list[str], file: TextFile, finder: ImageFinder) -> list[str]:
    """Return the numbers that the training list beside `file` gives to some class folders, or else their names."""
    siblings = (str(sibling) for sibling, _, _ in training_siblings(file.name, None))
    with contextlib.suppress(DataError, OSError):
        if all(folders):
            for path in filter(is_file, siblings):
                entries = _entries(TextFile(as_path(path), None), finder)
                numbers = dict(pairs := {(_parent_name(entry.path), entry.labels) for entry in entries})
                if len(numbers) == len(pairs) and all(numbers.get(folder, "").isdigit() for folder in folders):
                    return [numbers[folder] for folder in folders]
    return folders


def read_list(file: TextFile, finder: ImageFinder, options: TextOptions) -> Part:
    """Return the paths, and the labels with a tab between cells. Without labels, the paths' folders stand for them."""
    entries = _entries(file, finder)
    head = list(itertools.islice(entries, 2))
    count = head.pop(0) if _has_count(head, finder) else None
    tidy = functools.cache(lambda labels, separator: "\t".join(_cells(labels, separator)))
    lines, paths, labels = [], [], []
    for line, path, separator, written in itertools.chain(head, entries):
        lines.append(line)
        paths.append(path)
        labels.append(tidy(written, separator))
    if count and options.header is None:
        check_count(count.path, len(paths), f"{file.name}, line {count.line}")
    if not any(labels):
        labels = list(map(_parent_name, paths))
        labels = _numbered_as_training(labels, file, finder) if options.classes is None else labels
    elif options.classes and options.classes == tuple((names := class_index(file.name)).values()):
        labels = [names.get(label, label) for label in labels]
    columns = {"path": pa.array(paths, pa.string())}
    if any(labels):
        columns["label"] = pa.array([label or None for label in labels], pa.string())
    return Part(file.name, columns, lambda row: f"line {lines[row]}", "list", head[0].separator or " ")
