"""Gives the encoded bytes of media that a table holds in its cells, or names by their paths."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell._native.hashing import digest
from batchwell._native.pickling import attributes_except
from batchwell.dataset.collate import OBJECTS
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.io.context import ReadContext
from batchwell.io.paths import is_within, remote_store
from batchwell.io.store import Range
from batchwell.io.urls import is_url


class ImageBytes(Wrapper):
    """The `bytes` of a column of media or, where those are null, the file at its `path` under `root`."""

    def __init__(
        self, stored: Column, names: Column, has_nulls: Callable[[], bool], root: str | None, max_pixels: int
    ) -> None:
        super().__init__(stored, stored.field)
        self._names, self._has_nulls, self._root, self._max_pixels = names, has_nulls, root, max_pixels
        self._remote = remote_store() if is_url(root) else None

    def __getstate__(self) -> dict[str, object]:
        return attributes_except(self, "_all_names")

    @functools.cached_property
    def _all_names(self) -> TextColumn:
        names = self._names.read_rows(np.arange(len(self)), ReadContext())
        return TextColumn(itertools.chain.from_iterable(names) if self._names.field.shape else names)

    def _leads_outside(self, name: str) -> bool:
        return self._root is not None and ("://" in name or not is_within(self._root, os.path.join(self._root, name)))

    def _files(self, names: Iterable[str]) -> FileBytes:
        paths = TextColumn(map(os.path.normpath, names))
        return FileBytes(self._root or os.getcwd(), paths, self._max_pixels, self._remote)

    def _named_files(self) -> FileBytes:
        """Return every file that a row might be read from."""
        names = self._all_names.read_rows(np.arange(len(self._all_names)), ReadContext()) if self._has_nulls() else []
        return self._files(name for name in names if name and not self._leads_outside(name))

    def _from_files(self, rows: Rows, names: Sequence[str], context: ReadContext) -> Values:
        for row, name in zip(rows.tolist(), names, strict=True):
            if not name:
                raise DataError(f"{self.locate(row)}: the file is null. Leave the row out, or pass max_errors.")
            if self._leads_outside(name):
                raise DataError(
                    f"{self.locate(row)}: the file is only the path {name!r:.200}, which leads outside {self._root}. "
                    "Store the files' bytes in the table, as `datasets` does when it saves or pushes one."
                )
        return self._files(names).read_rows(np.arange(len(rows)), context)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        images = self.base.read_rows(rows, context)
        if places := [place for place, data in enumerate(images) if not len(data)]:
            files = self._from_files(rows[places], self._all_names.read_rows(rows[places], context), context)
            for place, data in zip(places, files, strict=True):
                images[place] = data
        return images

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return None

    def cache_key(self) -> str:
        files = self._named_files()
        return digest(super().cache_key(), files.cache_key() if len(files) else "")

    def files_read(self) -> Iterable[str]:
        return [*super().files_read(), *self._named_files().files_read()]


class ImageListBytes(ImageBytes):
    """`ImageBytes` for a column that has a list of images in each row."""

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        lists = self.base.read_rows(rows, context)
        blanks = [
            (place, item) for place, images in enumerate(lists) for item, data in enumerate(images) if not len(data)
        ]
        if blanks:
            paths = self._names.read_rows(rows, context)
            owners = rows[[place for place, _ in blanks]]
            names = [paths[place][item] for place, item in blanks]
            for (place, item), data in zip(blanks, self._from_files(owners, names, context), strict=True):
                lists[place][item] = data
        return lists


class OptionalFiles(Wrapper):
    """A list for each row of a column of files: of its file where `has_file` is set, and otherwise an empty one."""

    def __init__(self, files: Column, has_file: Array) -> None:
        super().__init__(files, OBJECTS)
        self._has_file = has_file

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        has_file = self._has_file[rows]
        files = iter(self.base.read_rows(rows[has_file], context) if has_file.any() else ())
        return [[next(files)] if is_present else [] for is_present in has_file.tolist()]

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return self.base.byte_ranges(rows[self._has_file[rows]])

    def cache_key(self) -> str:
        return digest(super().cache_key(), self._has_file)
