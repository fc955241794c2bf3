"""Several labels a row, as a float32 multi-hot vector."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.field import Field
from batchwell.formats.shared.cells import Cells
from batchwell.formats.shared.labels import MOST_CLASSES, TRUTHS, Classes, class_name, number_labels, whole_labels
from batchwell.formats.shared.numbers import whole_number
from batchwell.io.context import ReadContext

_SEPARATORS = "|;,"
_LIST_ITEM = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'|([^\s,]+)""")


class MultiHotColumn(Column):
    """Keeps only the ones, since a million rows of 20,000 classes would take 80 GB.

    Row `i` has the set of labels `sets[i]`, and set `s` is `labels[edges[s]:edges[s + 1]]`.
    """

    def __init__(self, sets: Rows, edges: Rows, labels: Rows, width: int, classes: Classes | None) -> None:
        self._sets, self._edges, self._labels, self._width = sets, edges, labels, width
        self.field = Field(np.dtype(np.float32), (width,), classes=classes)

    def __len__(self) -> int:
        return len(self._sets)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        sets = self._sets[rows]
        spans = zip(self._edges[sets].tolist(), self._edges[sets + 1].tolist(), strict=True)
        out = np.zeros((len(rows), self._width), np.float32)
        # NumPy would give up the GIL for each of its steps, which costs more than this loop under a busy consumer.
        flat, labels = out.reshape(-1).data, self._labels.data
        for start, (first, last) in zip(range(0, out.size, self._width), spans, strict=True):
            for label in labels[first:last]:
                flat[start + label] = 1
        return out

    def storage(self) -> Storage:
        return Storage("memory", in_memory=True)

    def fingerprint(self) -> str:
        return digest(self._width, self._sets, self._edges, self._labels)

    def cache_key(self) -> str:
        return digest(self.fingerprint(), *self.field.classes or ())


def _list_items(text: str) -> list[str]:
    return [re.sub(r"\\(.)", r"\1", "".join(groups)) for groups in _LIST_ITEM.findall(text[1:-1])]


def _splitter(cells: Cells, classes: Classes | None) -> Callable[[str], list[str]]:
    """What divides a cell into tags. Spaces do only where nothing else does, since tags may then hold them."""
    if all(text[0] == "[" and text[-1] == "]" for text in cells.distinct if text):
        return _list_items
    whole = set(map(class_name, classes or ()))
    texts = [text for text in cells.distinct if class_name(text) not in whole]
    used = [separator for separator in _SEPARATORS if any(separator in text for text in texts)]
    separator = used[0] if used else None
    return lambda text: [text] if class_name(text) in whole else text.split(separator)


def tag_column(cells: Cells, classes: Classes | None) -> Column:
    """From a column of tags, such as "haze primary". Whole numbers are their own places."""
    split = _splitter(cells, classes)
    sets = [[tag for tag in map(str.strip, split(text)) if tag] for text in cells.distinct]
    # pandas writes a lone 3 as 3.0 once the column has a blank.
    sets = [[re.sub(r"^([0-9]+)\.0$", r"\1", tags[0])] if len(tags) == 1 else tags for tags in sets]
    tags = list(dict.fromkeys(itertools.chain.from_iterable(sets)))

    def error(tag: str, problem: str) -> Exception:
        text = next(text for text, found in zip(cells.distinct, sets, strict=True) if tag in found)
        return cells.error(text, f"has the tag {tag[:80]!r}, which {problem}")

    if not tags and classes is None:
        raise cells.error(cells.distinct[0], "has no tags, nor has any other row. Pass classes=, or leave it out.")
    places = whole_labels(tags, error) if classes is None and not any(tag[0] == "-" for tag in tags) else None
    if places is None:
        places, classes = number_labels(tags, classes, error)
    for tag, place in zip(tags, places, strict=True):
        if not 0 <= place < MOST_CLASSES:
            raise error(tag, f"is not a place in a vector of up to {MOST_CLASSES:,}. List the tags in classes=[...].")
    place_of = dict(zip(tags, places, strict=True))
    labels = np.array([place_of[tag] for tags in sets for tag in tags], np.int64)
    edges = np.cumsum([0, *map(len, sets)], dtype=np.int64)
    return MultiHotColumn(cells.codes(), edges, labels, len(classes) if classes else max(places) + 1, classes)


def _flag_value(text: str) -> int | None:
    return TRUTHS.get(text.lower(), whole_number(text.replace(",", ".")))


def _flag(cells: Cells, text: str, absent: int) -> bool:
    value = _flag_value(text)
    if value not in (absent, 1):
        raise cells.error(text, "is neither 0 nor 1, as multilabel= needs. Correct it, or leave this column out.")
    return value == 1


def flag_column(columns: Sequence[Cells]) -> Column:
    """From a column of 0 and 1 for each class."""
    # CelebA writes -1 for absent. Beside zeros it means something else, such as uncertain.
    absent = -1 if all(_flag_value(text) in (-1, 1) for cells in columns for text in cells.distinct) else 0
    flags = [np.array([_flag(cells, text, absent) for text in cells.distinct])[cells.codes()] for cells in columns]
    rows, labels = np.nonzero(np.stack(flags, axis=1))
    edges = np.searchsorted(rows, np.arange(len(flags[0]) + 1))
    classes = tuple(cells.name for cells in columns)
    return MultiHotColumn(np.arange(len(flags[0])), edges, np.ascontiguousarray(labels), len(classes), classes)
