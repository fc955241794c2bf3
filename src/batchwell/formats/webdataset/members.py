"""Makes a column of each kind of member, which is decoded by its extension. Nothing is ever unpickled."""

from __future__ import annotations

import dataclasses
import gzip
import io
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell._native.hashing import digest
from batchwell.dataset.collate import OBJECTS
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.field import TEXT, Field, is_text
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Table
from batchwell.errors import DataError, unknown
from batchwell.formats.api import FieldLabelOptions, LabelOptions, Request, option
from batchwell.formats.columns.array_files import array_members
from batchwell.formats.columns.class_names import with_given_classes
from batchwell.formats.columns.labels import columns_named
from batchwell.formats.columns.media import given_kind, media_column
from batchwell.formats.columns.spans import BYTES, FileGroup, Parsed, SpanColumn, Utf8
from batchwell.formats.layout.names import MEDIA_EXTENSIONS
from batchwell.formats.webdataset.samples import INTEGER_EXTENSIONS, KEY, Samples
from batchwell.io.context import ReadContext

_EXTENSIONS = {
    **MEDIA_EXTENSIONS,
    "npy": {"npy"},
    "nii": {"nii"},
    "integer": INTEGER_EXTENSIONS,
    "json": {"json", "jsn"},
    "text": {"txt", "text", "transcript", "caption"},
}
_INTEGER = re.compile(rb"\s*[-+]?[0-9]{1,18}\s*")
_PROBED_ROWS = 64
_MOST_GUNZIPPED_BYTES, _PIECE_BYTES = 1 << 28, 1 << 16


@dataclasses.dataclass(frozen=True)
class Options(FieldLabelOptions):
    """Options of WebDataset tars."""

    missing: Literal["error", "drop"] | None = option(
        "Tar shards: error, or drop to leave out samples that lack a member.", metavar="WHAT"
    )
    text: str | Sequence[str] | None = option("Tar shards: members to read as text.", metavar="NAMES")


class _Members(SpanColumn):
    """The bytes of one member of each sample."""

    def __init__(self, group: FileGroup, name: str, keys: TextColumn, spans: Rows) -> None:
        super().__init__(group, name, BYTES)
        self._keys, self._offsets = keys, spans[0]
        self.sizes: Rows = spans[1]

    def spans(self, rows: Rows) -> tuple[Rows, Rows]:
        return self._offsets[rows], self.sizes[rows]

    def sizes_on_axis(self, axis: int) -> Rows:
        return self.sizes

    def row_bytes(self) -> int:
        return max(1, int(self.sizes.mean()))

    def storage(self) -> Storage:
        return Storage("tar members")

    def cache_key(self) -> str:
        return digest(super().cache_key(), self._offsets)

    def locate(self, row: int) -> str:
        return f"{self._group.locate(row)}, member {f'{self._keys.at(row)}.{self._name}'!r}"


class _Gunzipped(Parsed):
    field = BYTES

    def parse(self, sample: Bytes) -> Bytes:
        content = bytearray()
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(sample.data)) as stream:
                while len(content) <= _MOST_GUNZIPPED_BYTES and (piece := stream.read1(_PIECE_BYTES)):
                    content += piece
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"it cannot be unpacked with gzip: {error}. Restore the tar from its source.") from None
        if len(content) > _MOST_GUNZIPPED_BYTES:
            raise ValueError(f"it unpacks to over {_MOST_GUNZIPPED_BYTES:,} bytes. Pass decode=False to get it packed.")
        return np.frombuffer(content, np.uint8)


class _Integers(Parsed):
    field = Field(np.dtype(np.int64), ())

    def parse(self, sample: Bytes) -> int:
        if not _INTEGER.fullmatch(text := sample.tobytes()):
            raise ValueError(f"{text[:40]!r} is not a whole number. Correct it, or name this field in text=.")
        return int(text)


class _Json(Parsed):
    field = OBJECTS

    def parse(self, sample: Bytes) -> object:
        try:
            return json.loads(sample.tobytes())
        except ValueError as error:
            raise ValueError(f"this is not JSON: {error}. Correct it, or name this field in text=.") from None


class _JsonValue(Parsed):
    """The value under some keys of each row's JSON, with the type that the first few show."""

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
        if kind == "O":
            return sample
        if sample is None and kind in "Uf":
            return "" if kind == "U" else np.nan
        types = {"U": (str,), "b": (bool,), "i": (int,), "f": (float, int, bool)}[kind]
        if type(sample) not in types or (isinstance(sample, int) and abs(sample) >> (63 if kind == "i" else 53)):
            raise ValueError(
                f"{'/'.join(self._keys)!r} is {sample!r:.40}, unlike in the first samples, which have "
                f"{'text' if is_text(self.field) else self.field.dtype}. Read the whole member, and use PerSample."
            )
        return sample

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), *self._keys)

    def cache_key(self) -> str:
        return digest(super().cache_key(), *self._keys)


def _content_of(field: str) -> str:
    """Return what a member holds, by its extension: a key of _EXTENSIONS, or "bytes"."""
    extension = field.removesuffix(".gz").rpartition(".")[2]
    return next((content for content, extensions in _EXTENSIONS.items() if extension in extensions), "bytes")


def _column(
    members: _Members, fields: Sequence[str], request: Request[LabelOptions], name: str, as_text: bool
) -> Column:
    """Return the column `name`, decoded from members that each have one of `fields`."""
    if len({(_content_of(field), field.endswith(".gz")) for field in fields}) > 1:
        raise DataError(
            f"{members.paths()[0]}: the members {name!r} are not of one kind. Give each a field of its own."
        )
    content = "text" if as_text else _content_of(fields[0])
    is_gzipped = fields[0].endswith(".gz")
    json_keys = tuple(name.split("/")[1:])
    if content in ("npy", "nii") and request.options.decodes:
        return array_members(members, members.sizes, is_npy=content == "npy")
    if is_gzipped and not (request.options.decodes or as_text or json_keys):
        return members
    unpacked = _Gunzipped(members) if is_gzipped else members
    if content in MEDIA_EXTENSIONS or given_kind(request, name):
        return media_column(unpacked, request, name, content)
    match content:
        case "integer":
            return _Integers(unpacked)
        case "json":
            return _JsonValue(_Json(unpacked), json_keys) if json_keys else _Json(unpacked)
        case "text":
            return Utf8(unpacked)
    return unpacked


def _members_of(name: str, samples: Samples, aliases: Mapping[str, str]) -> list[str]:
    """Return the fields of the tars from which a name such as "cls", "jpg;png" or "json/label" is read."""
    alternatives, is_json_value, _ = aliases.get(name, name).partition("/")
    fields = [field for field in alternatives.split(";") if field in samples.fields]
    return [field for field in fields if _content_of(field) == "json"] if is_json_value else fields


def table_of(samples: Samples, aliases: Mapping[str, str], request: Request[Options]) -> Table:
    """Return some samples with the fields that are asked for. `aliases` is from `media_alternatives`."""
    where, options = samples.files[0].path, request.options
    merged = {field: name for name, fields in aliases.items() if ";" in fields for field in fields.split(";")}
    offered = list(dict.fromkeys(merged.get(field, field) for field in samples.fields))
    members = {name: _members_of(name, samples, aliases) for name in request.fields or offered if name != KEY}
    if not all(members.values()):
        # `open` then reports the unknown name, with these to choose from.
        known = [*samples.complete(samples.fields), *filter(members.get, members)]
        members = {name: _members_of(name, samples, aliases) for name in known}
    wanted = list(dict.fromkeys(map(";".join, members.values())))
    lengths, keys, spans = samples.select(wanted, options.missing == "drop")
    group = FileGroup(samples.files, lengths)
    text = columns_named(options.text, "text", samples.fields, where)
    columns: dict[str, Column] = {}
    for name, fields in members.items():
        stored = _Members(group, ";".join(fields), keys, spans[";".join(fields)])
        columns[name] = _column(stored, fields, request, name, name in text)
    return group.table({**with_given_classes(columns, options.classes, where), KEY: keys}, keys)
