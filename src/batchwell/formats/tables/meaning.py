"""Applies what a table means to its typed columns, whatever its format: splits, labels, tags and images."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from batchwell.dataset.field import Field, is_text
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.table import Source, Table, join_tables
from batchwell.errors import DataError, listing
from batchwell.formats.api import Request
from batchwell.formats.columns.class_names import with_classes
from batchwell.formats.columns.labels import Classes, class_indices, class_name, parse_classes, spelling_key
from batchwell.formats.layout.names import is_media_name
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.layout.words import LABEL, is_training
from batchwell.formats.tables import tags
from batchwell.formats.tables.distinct import Distinct, stored_names
from batchwell.formats.tables.media_fields import MediaFields, Stems
from batchwell.formats.tables.options import TableOptions
from batchwell.formats.tables.piece import Piece
from batchwell.formats.tables.roles import Roles

_MOST_CLASSES_OFFERED = 30


class Meaning:
    """Makes one source of `pieces`, whose columns have these `roles`.

    It divides the pieces by their split column, turns labels and tags into numbers with one list of classes for all
    the splits, and adds the media that columns name.
    """

    def __init__(self, pieces: Sequence[Piece], roles: Roles, request: Request[TableOptions]) -> None:
        self._pieces, self._roles, self._request = pieces, roles, request
        self._fields = {name: column.field for piece in pieces for name, column in piece.columns.items()}

    def _having(self, name: str | None) -> list[Piece]:
        return [piece for piece in self._pieces if name in piece.table.columns]

    def _divide(self, piece: Piece, name: str) -> None:
        """Divide a piece by its split column."""
        cells = piece.distinct(name)
        if "" in cells.texts:
            raise cells.error("", "names no split. Fill it in, or remove the row.")
        if len(cells.texts) > 1:
            groups = np.split(np.argsort(cells.codes, kind="stable"), np.cumsum(np.bincount(cells.codes))[:-1])
            piece.rows = dict(zip(cells.texts, groups, strict=True))
        # Among files that are named for several splits, a file keeps its own name.
        elif cells.texts and len({other.split for other in self._pieces}) == 1:
            piece.rows = {cells.texts[0]: None}

    def _given_classes(self) -> Mapping[str, Classes | None]:
        """Return the option `classes` by column. A plain list is for the one column that it can be meant for."""
        roles, fields, option = self._roles, self._fields, self._request.options.classes
        if option is None or isinstance(option, Mapping):
            return roles.classes
        classes, as_written = parse_classes(option), roles.as_written
        headed = [name for name in roles.labels if name not in as_written]
        scalars = [name for name, field in fields.items() if field.dtype.kind in "biufU" and not field.shape]
        scalars = [name for name in scalars if name not in as_written]
        candidates = roles.tags or list(filter(LABEL.fullmatch, headed)) or headed or scalars
        labels = [name for name in candidates if name in fields]
        are_names = not all(map(str.isdigit, classes))
        labels = [name for name in labels if bool(is_text(fields[name]) or fields[name].classes) == are_names] or labels
        if len(labels) > 1:
            cause = f"classes= could be meant for any of {listing(labels)}."
            raise Refusal(roles.where, f"{cause} Say which, as in classes={{{labels[0]!r}: [...]}}.")
        return dict.fromkeys(labels, classes)

    def _find_classes(self, name: str, training: Iterable[str], everywhere: Iterable[str]) -> Classes:
        """Return the sorted names of the training split, and then any others. Refuse two spellings of one."""
        first = set(map(class_name, training)) - {""}
        classes = (*sorted(first), *sorted(set(map(class_name, everywhere)) - first - {""}))
        spellings: dict[str, list[str]] = {}
        for label in classes:
            spellings.setdefault(spelling_key(label), []).append(label)
        if alike := next((labels for labels in spellings.values() if len(labels) > 1), None):
            merged = [min(labels, key=lambda label: (len(label), label.swapcase())) for labels in spellings.values()]
            choices: list[Choice] = []
            if len(classes) <= _MOST_CLASSES_OFFERED:
                choices.append(({"classes": {**self._roles.classes, name: merged}}, "reads them as one"))
                choices.append(({"classes": {**self._roles.classes, name: list(classes)}}, "keeps them apart"))
            if name not in self._roles.tags:
                choices.append(({"text": [*self._roles.text, name]}, "keeps the cells as written"))
            cause = f"{name!r} has {listing(alike)}, which may be one class. Correct the cells, or pass classes=."
            raise Refusal(self._roles.where, cause, choices)
        return classes

    def _training_texts(self, cells: Sequence[Distinct]) -> list[str]:
        """Return the texts that the training split has, given a column's cells in each piece."""
        texts = []
        for piece, column in zip(self._having(cells[0].name), cells, strict=True):
            for split, rows in piece.rows.items():
                if split and is_training(split):
                    codes = range(len(column.texts)) if rows is None else np.unique(column.codes[rows]).tolist()
                    texts += [column.texts[code] for code in codes]
        return texts

    def _make_labels(self, name: str, classes: Classes | None) -> None:
        pieces = self._having(name)
        # The labels of rows that stay in their files are looked up with each batch instead.
        is_read_now = pieces[0].columns[name].storage().in_memory or any(len(piece.rows) > 1 for piece in pieces)
        cells = [piece.distinct(name) for piece in pieces] if is_read_now and not self._fields[name].shape else []
        if classes is None:
            names = cells or [stored_names(piece.columns[name], name) for piece in pieces]
            texts = [text for column in names for text in column.texts if text]
            if all(map(is_media_name, texts)):
                return
            classes = self._find_classes(name, self._training_texts(names), texts)
        for piece, column in itertools.zip_longest(pieces, cells):
            if column is None:
                piece.columns[name] = with_classes(piece.columns[name], classes)
            else:
                labels = np.array(class_indices(column.texts, classes, column.error)[0], np.int64)
                piece.columns[name] = MemoryColumn(labels[column.codes], Field(labels.dtype, (), classes=classes))

    def _make_tags(self, name: str, classes: Classes | None) -> None:
        pieces = self._having(name)
        cells = [piece.distinct(name) for piece in pieces]
        inner_marks = self._request.marks_in_tags.get(self._request.new_names.get(name, name), "")
        tags_of = tags.split_tags([text for column in cells for text in column.texts], classes, inner_marks)
        if classes is None:
            every_tag = list({tag for cell_tags in tags_of.values() for tag in cell_tags})
            training = (tag for text in self._training_texts(cells) for tag in tags_of[text])
            classes = tags.numbered_classes(every_tag) or self._find_classes(name, training, every_tag)
        if not classes:
            raise DataError(f"{self._roles.where}: {name!r} has no tags in any row. Pass classes=, or leave it out.")
        for piece, column in zip(pieces, cells, strict=True):
            piece.columns[name] = tags.tag_column(column, tags_of, classes)

    def source(self, name: str, format_name: str) -> Source:
        """Apply every role, and join the pieces of each split."""
        roles = self._roles
        for piece in self._having(roles.split):
            self._divide(piece, str(roles.split))
        given_classes = self._given_classes()
        for column, field in self._fields.items():
            if column in roles.tags:
                self._make_tags(column, given_classes.get(column))
            elif column in given_classes or (is_text(field) and not field.shape and roles.is_label(column)):
                self._make_labels(column, given_classes.get(column))
        media = MediaFields(self._pieces, roles, self._request)
        splits: dict[str | None, list[tuple[Table, str]]] = {}
        for piece in self._pieces:
            for field_name, members in roles.flags.items():
                if all(member in piece.columns for member in members):
                    piece.columns[field_name] = tags.flag_column(list(map(piece.distinct, members)))
            media.add_to(piece)
            table = piece.table.with_columns(piece.columns)
            for split, rows in piece.rows.items():
                splits.setdefault(split, []).append((table if rows is None else table.take(rows), piece.name))
        if None in splits and len(splits) > 1:
            raise DataError(f"{splits[None][0][1]}: there is no column {roles.split!r}, unlike the other files.")
        tables = {split: join_tables(*map(list, zip(*parts, strict=True))) for split, parts in splits.items()}
        for split, table in tables.items():
            if roles.path and table.stems:  # Whether stems repeat is judged within each split.
                tables[split] = dataclasses.replace(table, stems=Stems(table.stems))
        named = {split: table for split, table in tables.items() if split is not None}
        return Source(name, format_name, tables.get(None), named, dropped=media.dropped)
