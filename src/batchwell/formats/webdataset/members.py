"""Makes a column of each kind of member, which is decoded by its extension. Nothing is ever unpickled."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.hashing import digest
from batchwell.dataset.collate import OBJECTS
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.field import TEXT, Field, is_text
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Table
from batchwell.errors import unknown
from batchwell.formats.api import FieldLabelOptions, LabelOptions, Request, option
from batchwell.formats.columns.array_files import array_members
from batchwell.formats.columns.class_names import with_given_classes
from batchwell.formats.columns.images import image_column
from batchwell.formats.columns.labels import columns_named
from batchwell.formats.columns.spans import BYTES, FileGroup, Parsed, SpanColumn, Utf8
from batchwell.formats.layout.names import IMAGE_EXTENSIONS
from batchwell.formats.webdataset.samples import INTEGER_EXTENSIONS, KEY, Samples
from batchwell.io.context import ReadContext
from batchwell.io.store import File

_TEXT_EXTENSIONS, _JSON_EXTENSIONS = ("txt", "text", "transcript", "caption"), ("json", "jsn")
_INTEGER = re.compile(rb"\s*[-+]?[0-9]{1,18}\s*")
_PROBED_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Options(FieldLabelOptions):
    """These are the options of WebDataset tars."""

    missing: Literal["error", "drop"] | None = option(
        "Tar shards: error, or drop to leave out samples that lack a member.", metavar="WHAT"
    )
    text: str | Sequence[str] | None = option("Tar shards: members to read as text.", metavar="NAMES")


class _Members(SpanColumn):
    """This has the bytes of one member of each sample."""

    def __init__(self, group: FileGroup, name: str, keys: TextColumn, spans: Rows) -> None:
        super().__init__(group, name, BYTES)
        self._keys, self._offsets = keys, spans[0]
        self.sizes: Rows = spans[1]

    def spans(self, rows: Rows) -> tuple[Rows, Rows]:
        return self._offsets[rows], self.sizes[rows]

    def _sizes_on_axis(self, axis: int) -> Rows:
        return self.sizes

    def row_bytes(self) -> int:
        return max(1, int(self.sizes.mean()))

    def storage(self) -> Storage:
        return Storage("tar members")

    def cache_key(self) -> str:
        return digest(super().cache_key(), self._offsets)

    def locate(self, row: int) -> str:
        return f"{self._group.locate(row)}, member {f'{self._keys.at(row)}.{self._name}'!r}"


class _Integers(Parsed):
    def __init__(self, base: Column) -> None:
        super().__init__(base, Field(np.dtype(np.int64), ()))

    def parse(self, sample: object) -> int:
        assert isinstance(sample, np.ndarray)
        if not _INTEGER.fullmatch(text := sample.tobytes()):
            raise ValueError(f"{text[:40]!r} is not a whole number. Correct it, or name this field in text=.")
        return int(text)


class _Json(Parsed):
    def __init__(self, base: Column) -> None:
        super().__init__(base, OBJECTS)

    def parse(self, sample: object) -> object:
        assert isinstance(sample, np.ndarray)
        try:
            return json.loads(sample.tobytes())
        except ValueError as error:
            raise ValueError(f"this is not JSON: {error}. Correct it, or name this field in text=.") from None


class _JsonValue(Parsed):
    """This has the value under some keys of each row's JSON, with the type that the first few show."""

    def __init__(self, base: Column, keys: tuple[str, ...]) -> None:
        super().__init__(base, OBJECTS, keys)
        self._keys = keys
        first = self.read_rows(np.arange(min(len(base), _PROBED_ROWS)), ReadContext())
        kinds = set(map(type, first)) - {type(None)}
        if kinds == {str}:
            self.field = Field(TEXT, ())
        elif kinds and kinds <= {bool, int, float}:
            self.field = Field(np.dtype(float if None in first or len(kinds) > 1 else kinds.pop()), ())

    def parse(self, sample: object) -> object:
        for key in self._keys:
            if not isinstance(sample, dict) or key not in sample:
                raise ValueError(unknown("key of the JSON:", key, sample if isinstance(sample, dict) else ()))
            sample = sample[key]
        kind = self.field.dtype.kind
        if kind == "O" or (sample is None and kind in "Uf"):
            return {"O": sample, "U": "", "f": np.nan}[kind]
        fits = {"U": (str,), "b": (bool,), "i": (int,), "f": (float, int, bool)}[kind]
        if type(sample) not in fits or (isinstance(sample, int) and abs(sample) >> (63 if kind == "i" else 53)):
            raise ValueError(
                f"{'/'.join(self._keys)!r} is {sample!r:.40}, unlike in the first samples, which have "
                f"{'text' if is_text(self.field) else self.field.dtype}. Read the whole member, and use PerSample."
            )
        return sample

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), *self._keys)

    def cache_key(self) -> str:
        return digest(super().cache_key(), *self._keys)


def _decoded(members: _Members, name: str, request: Request[LabelOptions]) -> Column:
    extension = name.removesuffix(".gz" if name.endswith("nii.gz") else "").rpartition(".")[2]
    if extension in IMAGE_EXTENSIONS:
        return image_column(members, request, name)
    if extension in ("npy", "nii") and request.options.decodes:
        return array_members(members, members.sizes, is_npy=extension == "npy")
    if extension in INTEGER_EXTENSIONS:
        return _Integers(members)
    if extension in _JSON_EXTENSIONS:
        return _Json(members)
    return Utf8(members) if extension in _TEXT_EXTENSIONS else members


def _member_of(name: str, fields: Sequence[str]) -> str | None:
    """Return the member from which a field is read: its own, or the JSON of a name such as "json/label"."""
    member = name.partition("/")[0]
    return member if member in fields and (member == name or member.endswith(_JSON_EXTENSIONS)) else None


def table_of(files: Sequence[File], request: Request[Options]) -> Table:
    """Return the samples of some tars, with the fields that are asked for."""
    samples, where, options = Samples(files), files[0].path, request.options
    names = [name for name in request.fields or samples.fields if name != KEY]
    if not all(_member_of(name, samples.fields) for name in names):
        # `open` then reports the unknown name, with these to choose from.
        names = list(dict.fromkeys([*samples.complete_fields(), *(n for n in names if _member_of(n, samples.fields))]))
    wanted = list(dict.fromkeys(name.partition("/")[0] for name in names))
    lengths, keys, spans = samples.select(wanted, options.missing == "drop")
    group, text = FileGroup(files, lengths), columns_named(options.text, "text", samples.fields, where)
    columns: dict[str, Column] = {}
    for name in names:
        member, *inner = name.split("/")
        stored = _Members(group, member, keys, spans[member])
        if inner:
            columns[name] = _JsonValue(_Json(stored), tuple(inner))
        else:
            columns[name] = Utf8(stored) if name in text else _decoded(stored, name, request)
    return group.table({**with_given_classes(columns, request.options.classes, where), KEY: keys}, keys)
