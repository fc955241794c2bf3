"""Applies what a table means to its typed columns, whatever its format: splits, labels, tags and images."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.field import Field, is_text
from batchwell.dataset.lineage import Beside
from batchwell.dataset.memory import MemoryColumn, TextColumn
from batchwell.dataset.provenance import FilePaths
from batchwell.dataset.table import Source, Table, join_tables
from batchwell.errors import DataError, listing
from batchwell.formats.api import Request
from batchwell.formats.columnar.columns import ArrowText
from batchwell.formats.columns.class_names import with_classes
from batchwell.formats.columns.labels import Classes, class_indices, class_name, parse_classes, spelling_key
from batchwell.formats.columns.media import given_kind, media_files
from batchwell.formats.layout.names import PLURALS, is_media_name
from batchwell.formats.layout.refusal import MOST_CHOICES, Choice, Refusal
from batchwell.formats.layout.words import LABEL
from batchwell.formats.tables import tags
from batchwell.formats.tables.distinct import Distinct, read_distinct, read_paths, stored_names
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.options import TableOptions
from batchwell.formats.tables.part import shown
from batchwell.formats.tables.roles import Roles
from batchwell.formats.tables.sound_corpora import NEMO_PATH, cut_by_manifest
from batchwell.io.context import ReadContext

_MOST_CLASSES_OFFERED = 30


@dataclass
class Piece:
    """The rows of one file, or of one split of Parquet. `Meaning` replaces the `columns` and divides the `rows`."""

    name: str
    split: str | None
    table: Table
    finder: ImageFinder
    locate: Callable[[int], str]

    def __post_init__(self) -> None:
        self.columns = dict(self.table.columns)
        # The rows of each split that it has. None stands for all.
        self.rows: dict[str | None, Rows | None] = {self.split: None}

    def distinct(self, name: str) -> Distinct:
        return read_distinct(self.table.columns[name], name, self.locate)


class _Stems(Wrapper):
    """The stems of a column of paths. Only `zip` reads them, so they are worked out when they are read."""

    def __init__(self, paths: Column) -> None:
        super().__init__(paths, TextColumn.field)

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        paths = [path.rpartition(".")[0] if is_media_name(path) else path for path in read_paths(self.base)]
        stems = [path[path.rfind("/") + 1 :] for path in paths]
        # As in a folder of images, stems that repeat keep their folders.
        if len(set(stems)) < len(set(paths)):
            cut = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (it is cut at a slash)
            stems = [path[cut:] for path in paths]
        return [stems[row] for row in rows.tolist()]


class Meaning:
    """Makes one source of `pieces`, whose columns have these `roles`."""

    def __init__(self, pieces: Sequence[Piece], roles: Roles, request: Request[TableOptions]) -> None:
        self._pieces, self._roles, self._request = pieces, roles, request
        self._fields = {name: column.field for piece in pieces for name, column in piece.columns.items()}
        self._taken = {roles.path, roles.split, *roles.text, *roles.files}
        self._dropped: list[str] = []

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

    def _given_classes(self) -> dict[str, Classes]:
        """Return the option `classes` by column. A plain list is for the one column that it can be meant for."""
        roles, fields, given = self._roles, self._fields, self._request.options.classes
        if given is None or isinstance(given, Mapping):
            return roles.classes
        classes, taken = parse_classes(given), self._taken
        names = [name for name in fields if fields[name].dtype.kind in "biufU" and not fields[name].shape]
        headed, names = ([name for name in some if name not in taken] for some in (roles.labels, names))
        labels = list(filter(fields.__contains__, roles.tags or [*filter(LABEL.fullmatch, headed)] or headed or names))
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
            choices: list[Choice] = [
                ({"classes": {**self._roles.classes, name: list(names)}}, result)
                for names, result in ((merged, "reads them as one"), (classes, "keeps them apart"))
                if len(classes) <= _MOST_CLASSES_OFFERED
            ]
            if name not in self._roles.tags:
                choices.append(({"text": [*self._roles.text, name]}, "keeps the cells as written"))
            cause = f"{name!r} has {listing(alike)}, which may be one class. Correct the cells, or pass classes=."
            raise Refusal(self._roles.where, cause, choices)
        return classes

    def _training_texts(self, cells: Sequence[Distinct]) -> list[str]:
        return [
            column.texts[code]
            for piece, column in zip(self._having(cells[0].name), cells, strict=True)
            for split, rows in piece.rows.items()
            if str(split).lower() in ("train", "training")
            for code in (range(len(column.texts)) if rows is None else np.unique(column.codes[rows]).tolist())
        ]

    def _make_labels(self, name: str, classes: Classes | None) -> None:
        pieces = self._having(name)
        is_read = pieces[0].columns[name].storage().in_memory or any(len(piece.rows) > 1 for piece in pieces)
        # Rows in files are read, and their labels looked up, with each batch.
        cells = [piece.distinct(name) for piece in pieces] if is_read and not self._fields[name].shape else []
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
        tags_of = tags.split_tags([text for column in cells for text in column.texts], classes)
        if classes is None:
            every_tag = list({tag for some in tags_of.values() for tag in some})
            training = (tag for text in self._training_texts(cells) for tag in tags_of[text])
            classes = tags.numbered_classes(every_tag) or self._find_classes(name, training, every_tag)
        if not classes:
            raise DataError(f"{self._roles.where}: {name!r} has no tags in any row. Pass classes=, or leave it out.")
        for piece, column in zip(pieces, cells, strict=True):
            piece.columns[name] = tags.tag_column(column, tags_of, classes)

    def _missing_images(self, piece: Piece, names: Sequence[str], missing: list[int], what: str) -> Refusal:
        examples = "; ".join(f"{shown(names[row])}, {piece.locate(row).rpartition(', ')[2]}" for row in missing[:3])
        cause = f"{len(missing):,} of {len(names):,} {what} are missing under {piece.finder.root} (first: {examples})."
        if piece.finder.is_unlisted:
            return Refusal(piece.name, f"{cause} The folder cannot be listed, so each name needs its extension.")
        choices: list[Choice] = [({"missing": "drop"}, "leaves their rows out")]
        if len(missing) == len(names):
            choices = [({"root": root}, f"has the {what}") for root in piece.finder.roots_with(names[:8])]
            if not self._roles.asks_for_images:
                plain: Choice = {"text": [*self._roles.text, *self._roles.seeming]}, f"reads the table without {what}"
                choices = [*choices[: MOST_CHOICES - 1], plain]
        return Refusal(piece.name, f"{cause} Pass root= if they are elsewhere. Case and leading zeros matter.", choices)

    def _images(self, piece: Piece, names: Sequence[str], field_name: str, kind: str) -> Column:
        """Return the files that `names` stand for. With missing="drop", take the rows without one from the piece."""
        files = piece.finder.files(names, piece.locate)
        if missing := [row for row, file in enumerate(files) if not file]:
            if self._request.options.missing != "drop" or len(missing) == len(names):
                raise self._missing_images(piece, names, missing, PLURALS[kind])
            left_out = f"{len(missing):,} rows of {piece.name} are left out"
            self._dropped.append(f"{left_out}, as their {PLURALS[kind]} are missing.")
            for split, rows in piece.rows.items():
                piece.rows[split] = np.setdiff1d(np.arange(len(names)) if rows is None else rows, missing)
            # A row that is dropped is never read, but opening looks at the first files.
            stand_in = next(filter(None, files))
            files = [file or stand_in for file in files]
        return media_files(piece.finder.root, self._noted_files(piece, files), self._request, field_name, kind)

    @staticmethod
    def _noted_files(piece: Piece, files: Sequence[str]) -> TextColumn:
        """Add a file for each row to the piece's lineage, so that rows which name the same one stay together."""
        paths = TextColumn(files)
        lineage = Beside([*filter(None, [piece.table.lineage]), FilePaths(piece.finder.root, paths)])
        piece.table = dataclasses.replace(piece.table, lineage=lineage)
        return paths

    def _make_images(self, piece: Piece) -> None:
        roles, path = self._roles, self._roles.path
        for name in roles.files:
            if name in piece.columns:
                paths, kind = read_paths(piece.table.columns[name]), given_kind(self._request, name) or "image"
                piece.columns[name] = self._images(piece, paths, name, kind)
        if path is None or path not in piece.columns:
            return
        if clash := {roles.kind, roles.field_name(path)} & (set(piece.columns) - {path}):
            raise DataError(
                f"{piece.name}: the column {min(clash)!r} has the name of a field that is made from the files' "
                f"column, {path!r}. Rename it, or name the files' column with path_column=."
            )
        paths = read_paths(piece.table.columns[path])
        piece.columns[path] = ArrowText([pa.array(paths, pa.large_string())])
        piece.table = dataclasses.replace(piece.table, stems=piece.columns[path])
        piece.columns = {roles.field_name(name): column for name, column in piece.columns.items()}
        if self._request.wants(roles.kind) or not set(self._request.fields or ()) <= set(piece.columns):
            media = self._images(piece, paths, roles.kind, roles.kind)
            media = cut_by_manifest(media, piece.table.columns) if path == NEMO_PATH else media
            piece.columns = {roles.kind: media, **piece.columns}
        else:
            self._noted_files(piece, paths)

    def source(self, name: str, format_name: str) -> Source:
        roles = self._roles
        for piece in self._having(roles.split):
            self._divide(piece, str(roles.split))
        given = self._given_classes()
        for column, field in self._fields.items():
            is_label = column in roles.labels and is_text(field) and not field.shape
            if column in roles.tags:
                self._make_tags(column, given.get(column))
            elif column in given or (is_label and column not in self._taken):
                self._make_labels(column, given.get(column))
        splits: dict[str | None, list[tuple[Table, str]]] = {}
        for piece in self._pieces:
            for field_name, members in roles.flags.items():
                if all(member in piece.columns for member in members):
                    piece.columns[field_name] = tags.flag_column(list(map(piece.distinct, members)))
            self._make_images(piece)
            table = piece.table.with_columns(piece.columns)
            for split, rows in piece.rows.items():
                splits.setdefault(split, []).append((table if rows is None else table.take(rows), piece.name))
        if None in splits and len(splits) > 1:
            raise DataError(f"{splits[None][0][1]}: there is no column {roles.split!r}, unlike the other files.")
        tables = {split: join_tables(*map(list, zip(*parts, strict=True))) for split, parts in splits.items()}
        for split, table in tables.items():
            if roles.path and table.stems:  # Whether stems repeat is judged within each split.
                tables[split] = dataclasses.replace(table, stems=_Stems(table.stems))
        named = {split: table for split, table in tables.items() if split is not None}
        return Source(name, format_name, tables.get(None), named, dropped=self._dropped)
