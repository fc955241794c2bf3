"""Makes multi-hot vectors of a column of tags, or of a column of 0 and 1 for each class."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.field import Field
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.ragged import Ragged
from batchwell.formats.columns.labels import BLANK, MOST_CLASSES, Classes, class_indices, class_name, parse_integer
from batchwell.formats.layout.words import TAG_SEPARATORS
from batchwell.formats.tables.distinct import Distinct
from batchwell.io.context import ReadContext

_LIST_ITEM = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'|([^\s,]+)""")
_TRUTHS = {"false": 0, "true": 1}


class _MultiHotColumn(Column):
    """Float32 multi-hot vectors, of which only the ones are stored: a million rows of 20,000 classes would take 80 GB.

    Row `i` has the set of labels `sets[i]`, and set `s` is sample `s` of `labels`.
    """

    def __init__(self, sets: Rows, labels: Ragged, classes: Classes) -> None:
        self._sets, self._labels, self._width = sets, labels, len(classes)
        self.field = Field(np.dtype(np.float32), (len(classes),), classes=classes)

    def __len__(self) -> int:
        return len(self._sets)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        sets, offsets = self._sets[rows], self._labels.offsets
        spans = zip(offsets[sets].tolist(), offsets[sets + 1].tolist(), strict=True)
        out = np.zeros((len(rows), self._width), np.float32)
        # NumPy would give up the GIL for each of its steps, which costs more than this loop under a busy consumer.
        flat, labels = out.reshape(-1).data, self._labels.values.data
        for start, (first, last) in zip(range(0, out.size, self._width), spans, strict=True):
            for label in labels[first:last]:
                flat[start + label] = 1
        return out

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        return digest(self._width, self._sets, self._labels.offsets, self._labels.values)

    def cache_key(self) -> str:
        return digest(self.fingerprint(), *self.field.classes or ())


def split_tags(texts: Sequence[str], classes: Classes | None, inner_marks: str) -> dict[str, list[str]]:
    """Return the tags in each cell. They are divided by the first separator in use, other than the `inner_marks`."""
    whole = set(map(class_name, classes or ()))
    divided = [text for text in texts if class_name(text) not in whole]
    candidates = [mark for mark in TAG_SEPARATORS if mark not in inner_marks]
    separator = next((mark for mark in candidates if any(mark in text for text in divided)), None)
    are_lists = all(text[0] + text[-1] == "[]" for text in divided if text)

    def split(text: str) -> list[str]:
        if are_lists:
            return [re.sub(r"\\(.)", r"\1", "".join(groups)) for groups in _LIST_ITEM.findall(text[1:-1])]
        # pandas writes a lone 3 as 3.0 once the column has a blank.
        text = re.sub(r"^([0-9]+)\.0$", r"\1", text)
        if separator in (" ", None):
            return [text] if " " in inner_marks else text.split()
        return text.split(separator)

    tags = {text: [text] for text in texts}
    return tags | {text: list(filter(None, map(str.strip, split(text)))) for text in divided}


def numbered_classes(tags: Sequence[str]) -> Classes | None:
    """Return the classes "0" to the highest tag, if all tags are whole numbers that can be their own places."""
    numbers = [parse_integer(tag) if tag.isdigit() else None for tag in tags]
    places = [number for number in numbers if number is not None and number < MOST_CLASSES]
    return tuple(map(str, range(max(places) + 1))) if places and len(places) == len(tags) else None


def tag_column(cells: Distinct, tags_of: dict[str, list[str]], classes: Classes) -> Column:
    """Return multi-hot vectors for cells such as "haze primary", whose tags are in `tags_of`."""
    sets = [tags_of[text] for text in cells.texts]
    tags = list(dict.fromkeys(itertools.chain.from_iterable(sets)))

    def error(tag: str, problem: str) -> Exception:
        text = next(text for text in cells.texts if tag in tags_of[text])
        return cells.error(text, f"has the tag {tag!r:.80}, which {problem}")

    places = dict(zip(tags, class_indices(tags, classes, error)[0], strict=True))
    labels = [[places[tag] for tag in cell_tags if places[tag] != BLANK] for cell_tags in sets]
    flat = np.fromiter(itertools.chain(*labels), np.int64)
    return _MultiHotColumn(cells.codes, Ragged.of_lengths(flat, np.array(list(map(len, labels)), np.int64)), classes)


def flag_column(columns: Sequence[Distinct]) -> Column:
    """Return multi-hot vectors from a column of 0 and 1 for each class."""
    values = {text: _TRUTHS.get(text.lower(), parse_integer(text)) for cells in columns for text in cells.texts}
    # CelebA writes -1 for absent. Beside zeros it means something else, such as uncertain.
    absent = 0 if 0 in values.values() else -1

    for cells in columns:
        if (text := next((text for text in cells.texts if values[text] not in (absent, 1)), None)) is not None:
            raise cells.error(text, "is neither 0 nor 1, as multilabel= needs. Correct it, or leave the column out.")
    flags = [np.array([values[text] == 1 for text in cells.texts], np.float32)[cells.codes] for cells in columns]
    classes = tuple(cells.name for cells in columns)
    return MemoryColumn(np.stack(flags, axis=1), Field(np.dtype(np.float32), (len(classes),), classes=classes))
