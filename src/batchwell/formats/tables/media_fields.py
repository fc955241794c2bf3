"""Makes fields of the images, sounds or videos that a table's columns name."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.lineage import Beside
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.provenance import FilePaths
from batchwell.errors import DataError
from batchwell.formats.api import Request
from batchwell.formats.columnar.columns import ArrowText
from batchwell.formats.columnar.image_lists import image_lists
from batchwell.formats.columnar.media_bytes import OptionalFiles
from batchwell.formats.columns.images import image_column
from batchwell.formats.columns.media import given_kind, media_files
from batchwell.formats.layout.names import PLURALS, is_media_name
from batchwell.formats.layout.refusal import MOST_CHOICES, Choice, Refusal
from batchwell.formats.tables.distinct import read_paths
from batchwell.formats.tables.options import TableOptions
from batchwell.formats.tables.part import shown
from batchwell.formats.tables.piece import Piece
from batchwell.formats.tables.roles import Roles
from batchwell.formats.tables.sound_corpora import NEMO_PATH, cut_by_manifest
from batchwell.io.context import ReadContext
from batchwell.io.paths import shared_folder


class Stems(Wrapper):
    """The stems of a column of paths. Only `zip` reads them, so they are worked out when they are read."""

    def __init__(self, paths: Column) -> None:
        super().__init__(paths, TextColumn.field)

    def read_rows(self, rows: Rows, context: ReadContext) -> list[str]:
        paths = [path.rpartition(".")[0] if is_media_name(path) else path for path in read_paths(self.base)]
        stems = [path[path.rfind("/") + 1 :] for path in paths]
        # As in a folder of images, stems that repeat keep their folders.
        if len(set(stems)) < len(set(paths)):
            cut = len(shared_folder(paths))
            stems = [path[cut:] for path in paths]
        return [stems[row] for row in rows.tolist()]


def _add_to_lineage(piece: Piece, files: Sequence[str]) -> TextColumn:
    """Record each row's file, so that no split parts the rows which name the same one. Return them as a column."""
    paths = column = TextColumn(files)
    if not all(files):
        # Rows without a file have nothing in common.
        paths = TextColumn(file or f"{piece.name}, {piece.split}, row {row}" for row, file in enumerate(files))
    lineage = Beside([*filter(None, [piece.table.lineage]), FilePaths(piece.finder.root, paths)])
    piece.table = dataclasses.replace(piece.table, lineage=lineage)
    return column


def _with_stand_ins(files: Sequence[str]) -> list[str]:
    """Replace each blank by some real file. Its row never reads it, but opening looks at the first files."""
    stand_in = next(filter(None, files), "")
    return [file or stand_in for file in files]


class MediaFields:
    """Adds to each of `pieces` the files that its columns name. `dropped` then counts the rows that were left out."""

    def __init__(self, pieces: Sequence[Piece], roles: Roles, request: Request[TableOptions]) -> None:
        self._roles, self._request = roles, request
        self._drops_rows = request.options.missing == "drop"
        self.dropped: list[str] = []
        self._paths: dict[Piece, list[str]] = {}
        for piece in pieces:
            if roles.path is not None and roles.path in piece.table.columns:
                self._paths[piece] = read_paths(piece.table.columns[roles.path])
        # Chats about images are often mixed with chats of text alone.
        may_lack_images = roles.kind == "image" and roles.has_chats and not self._drops_rows
        self._are_optional = may_lack_images and not all(map(all, self._paths.values()))

    def _refusal(self, piece: Piece, names: Sequence[str], missing: list[int], what: str) -> Refusal:
        examples = "; ".join(f"{shown(names[row])}, {piece.locate(row).rpartition(', ')[2]}" for row in missing[:3])
        cause = f"{len(missing):,} of {len(names):,} {what} are missing under {piece.finder.root} (first: {examples})."
        if piece.finder.is_unlisted:
            return Refusal(piece.name, f"{cause} The folder cannot be listed, so each name needs its extension.")
        choices: list[Choice] = [({"missing": "drop"}, "leaves their rows out")]
        filled = list(filter(None, names))
        if len(missing) == len(names) or (self._are_optional and len(missing) == len(filled)):
            choices = [({"root": root}, f"has the {what}") for root in piece.finder.roots_with((filled or names)[:8])]
            if not self._roles.asks_for_images:
                plain: Choice = {"text": [*self._roles.text, *self._roles.seeming]}, f"reads the table without {what}"
                choices = [*choices[: MOST_CHOICES - 1], plain]
        return Refusal(piece.name, f"{cause} Pass root= if they are elsewhere. Case and leading zeros matter.", choices)

    def _files(self, piece: Piece, names: Sequence[str], field_name: str, kind: str) -> Column:
        """Return the files that `names` stand for. With missing="drop", take the rows without one from the piece."""
        files = piece.finder.files(names, piece.locate)
        if missing := [row for row, file in enumerate(files) if not file]:
            if not self._drops_rows or len(missing) == len(names):
                raise self._refusal(piece, names, missing, PLURALS[kind])
            left_out = f"{len(missing):,} rows of {piece.name} are left out"
            self.dropped.append(f"{left_out}, as their {PLURALS[kind]} are missing.")
            for split, rows in piece.rows.items():
                piece.rows[split] = np.setdiff1d(np.arange(len(names)) if rows is None else rows, missing)
            files = _with_stand_ins(files)
        return media_files(piece.finder.root, _add_to_lineage(piece, files), self._request, field_name, kind)

    def _optional_images(self, piece: Piece, names: Sequence[str]) -> Column:
        """Return a list of images for each row, which is empty where the name is blank."""
        files = piece.finder.files(names, piece.locate)
        if missing := [row for row, file in enumerate(files) if names[row] and not file]:
            raise self._refusal(piece, names, missing, "images")
        _add_to_lineage(piece, files)
        undecoded = self._request.with_options(decode=False)
        stored = media_files(piece.finder.root, TextColumn(_with_stand_ins(files)), undecoded, "image", "image")
        lists = OptionalFiles(stored, np.array(list(map(bool, files))))
        return image_lists(lists, functools.partial(image_column, request=self._request, name="image"))

    def add_to(self, piece: Piece) -> None:
        """Replace the piece's further columns of files by those files, and put the path column's files first."""
        roles, path = self._roles, self._roles.path
        for name in roles.files:
            if name in piece.columns:
                kind = given_kind(self._request, name) or "image"
                piece.columns[name] = self._files(piece, read_paths(piece.table.columns[name]), name, kind)
        if path is None or path not in piece.columns:
            return
        if clash := {roles.kind, roles.field_name(path)} & (set(piece.columns) - {path}):
            raise DataError(
                f"{piece.name}: the column {min(clash)!r} has the name of a field that is made from the files' "
                f"column, {path!r}. Rename it, or name the files' column with path_column=."
            )
        paths = self._paths.pop(piece)
        piece.columns[path] = ArrowText([pa.array(paths, pa.large_string())])
        piece.table = dataclasses.replace(piece.table, stems=piece.columns[path])
        piece.columns = {roles.field_name(name): column for name, column in piece.columns.items()}
        if not self._request.wants(roles.kind) and set(self._request.fields or ()) <= set(piece.columns):
            _add_to_lineage(piece, paths)
            return
        if self._are_optional:
            media = self._optional_images(piece, paths)
        else:
            media = self._files(piece, paths, roles.kind, roles.kind)
        if path == NEMO_PATH:
            media = cut_by_manifest(media, piece.table.columns)
        piece.columns = {roles.kind: media, **piece.columns}
