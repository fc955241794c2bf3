"""Groups the members of tars into samples, by WebDataset's rules, and says what is wrong where they form none."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError, listing
from batchwell.formats.layout.names import KIND_OF_EXTENSION, MEDIA_EXTENSIONS
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.io.store import File
from batchwell.io.tar_index import FOLDER, HARD_LINK, REGULAR, TarMembers, for_each_tar

KEY = "key"
INTEGER_EXTENSIONS = frozenset({"cls", "cls2", "class", "count", "index", "inx", "id"})

_MOST_FIELDS = 256
_NOT_DATA = re.compile(r"__[^/]*__(/|$)|(\./)?__MACOSX/")
_ABSENT = -1


def key_and_field(name: str) -> tuple[str, str] | None:
    """Divide a member's name at the first dot of its last part. Return None for a member that is skipped."""
    start = name.rfind("/") + 1
    dot = name.find(".", start)
    if dot <= start or ("__" in name[:4] and _NOT_DATA.match(name)):
        return None
    return name[:dot], name[dot + 1 :].lower()


def kind_of_field(field: str) -> str | None:
    """Return "image", "audio" or "video" if a field, such as "flac" or "seg.png", holds those."""
    return KIND_OF_EXTENSION.get(field.rpartition(".")[2])


class _Shard(NamedTuple):
    """A tar's samples. For each field it has a row of offsets and one of sizes, which are -1 where absent."""

    file: File
    keys: TextColumn
    spans: dict[str, Rows]
    # The names of members that belong to no sample.
    skipped: list[str]

    def spans_of(self, alternatives: str) -> Rows:
        """Return the span of the first member that each sample has of a field such as "jpg;png"."""
        spans = np.full((2, len(self.keys)), _ABSENT, np.int64)
        for field in alternatives.split(";"):
            if field in self.spans:
                spans = np.where(spans == _ABSENT, self.spans[field], spans)
        return spans

    def having(self, *fields: str) -> Array:
        """Mark the samples that have all of `fields`."""
        has_all = np.ones(len(self.keys), bool)
        for field in fields:
            has_all &= self.spans_of(field)[1] != _ABSENT
        return has_all


def _without_notes(file: File, keys: list[str], spans: dict[str, Rows], rows_with: dict[str, list[int]]) -> _Shard:
    """Leave out each key, such as that of README.md, that has no image and shares no field with another."""
    lone_rows = {field: rows[0] for field, rows in rows_with.items() if len(rows) == 1 and not kind_of_field(field)}
    if len({kind_of_field(field) or field for field in spans.keys() - lone_rows.keys()}) < 2:
        # A lone table or list may hold the only labels of such samples.
        lone_rows = {field: row for field, row in lone_rows.items() if field == "md"}
    is_sample = np.zeros(len(keys), bool)
    for field in spans.keys() - lone_rows.keys():
        is_sample[rows_with[field]] = True
    notes = {field: row for field, row in lone_rows.items() if not is_sample[row] and keys.count(keys[row]) == 1}
    rows = list(notes.values())
    sample_keys = (key for row, key in enumerate(keys) if row not in rows) if rows else keys
    sample_spans = {field: np.delete(spans[field], rows, axis=1) for field in spans if field not in notes}
    return _Shard(file, TextColumn(sample_keys), sample_spans, [f"{keys[row]}.{field}" for field, row in notes.items()])


def _grouped(file: File, members: TarMembers) -> _Shard:
    keys: list[str] = []
    by_field: dict[str, tuple[list[int], list[int]]] = {}
    for place in np.flatnonzero(members.kinds != FOLDER).tolist():
        if (divided := key_and_field(members.names[place])) is None:
            continue
        key, field = divided
        if not keys or keys[-1] != key:
            keys.append(key)
        rows, places = by_field.get(field) or by_field.setdefault(field, ([], []))
        if rows and rows[-1] == len(keys) - 1:
            raise DataError(f"{file.path}: the sample {key!r} has two members for {field!r}. Keep one of them.")
        if len(by_field) > _MOST_FIELDS or field == KEY:
            raise Refusal(
                file.path,
                f"a key ends at the first dot of a name, so {members.names[place]!r} gives the field {field!r}, which "
                f"is reserved or is over the limit of {_MOST_FIELDS} fields. Rename the members.",
                [({"format": "folder"}, "reads the tar as a folder")] if kind_of_field(field) else [],
            )
        rows.append(len(keys) - 1)
        places.append(place)
    # A symbolic link or a sparse file has no bytes to read, so its sample lacks that member.
    every_span = np.where(np.isin(members.kinds, (REGULAR, HARD_LINK)), [members.offsets, members.sizes], _ABSENT)
    spans = {field: np.full((2, len(keys)), _ABSENT, np.int64) for field in by_field}
    for field, (rows, places) in by_field.items():
        spans[field][:, rows] = every_span[:, places]
    return _without_notes(file, keys, spans, {field: rows for field, (rows, _) in by_field.items()})


def _refuse_if_apart(shard: _Shard, wanted: Collection[str], is_complete: Array, drops: bool) -> None:
    """Raise DataError if a sample lacks only what lies elsewhere in its tar."""
    having = np.column_stack([shard.having(field) for field in wanted])
    rows_of: dict[str, list[int]] = {}
    for row in range(len(shard.keys)):
        rows_of.setdefault(shard.keys.at(row), []).append(row)
    for key, rows in rows_of.items():
        if len(rows) > 1 and not is_complete[rows].any() and (not drops or having[rows].any(axis=0).all()):
            path = shlex.quote(shard.file.path)
            raise DataError(
                f"{shard.file.path}: the members of the sample {key!r} lie apart, and only neighbours form a sample. "
                f"Write the tar again in order: `mkdir members && tar -xf {path} -C members && "
                "tar --sort=name -cf sorted.tar -C members .`. To read its images as a folder, pass format='folder'."
            )


class Samples:
    """The samples of some tars, end to end. A field may have alternatives, as "jpg;png" does."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self._shards: list[_Shard] = []
        for_each_tar(files, lambda file, members: self._shards.append(_grouped(file, members)))
        self.fields = list(dict.fromkeys(field for shard in self._shards for field in shard.spans))
        if not self.fields:
            raise DataError(f"{files[0].path}: no member is named KEY.EXTENSION, as those of a sample are.")
        self.skipped = [f"{shard.file.path}/{name}" for shard in self._shards for name in shard.skipped]

    def __len__(self) -> int:
        return sum(len(shard.keys) for shard in self._shards)

    def complete(self, fields: Iterable[str]) -> list[str]:
        """Return those of `fields` that every sample has."""
        return [field for field in fields if all(shard.having(field).all() for shard in self._shards)]

    def has_at_most_one_of(self, fields: Sequence[str]) -> bool:
        """Tell whether no sample has two of `fields`."""
        return all((np.sum([shard.having(field) for field in fields], axis=0) <= 1).all() for shard in self._shards)

    def _incomplete(self, shard: _Shard, is_complete: Array, wanted: Collection[str], complete_count: int) -> Refusal:
        row = int(np.argmin(is_complete))
        lacking = [field for field in wanted if not shard.having(field)[row]]
        choices: list[Choice] = []
        if complete_count:
            choices.append(({"missing": "drop"}, f"the {complete_count:,} samples that have every member"))
        if shared := self.complete(wanted):
            choices.append(({"fields": [*shared, KEY]}, "every sample, with what they all have"))
        for kind in MEDIA_EXTENSIONS:
            alike = ";".join(field for field in wanted if kind_of_field(field) == kind)
            if alike not in wanted and kind not in map(kind_of_field, shared) and self.complete([alike]):
                fields = {kind: alike, **{field: field for field in [*shared, KEY]}}
                choices.append(({"fields": fields}, f"every sample, with the first of these {kind} files that it has"))
        return Refusal(
            shard.file.path,
            f"the sample {shard.keys.at(row)!r} has no member for {listing(lacking)}; "
            f"{len(self) - complete_count:,} of {len(self):,} samples lack one. "
            "A key ends at the first dot of a name, and a symbolic link is no member.",
            choices,
        )

    def select(self, wanted: Collection[str], drops: bool) -> tuple[list[int], TextColumn, dict[str, Rows]]:
        """Return each tar's number of samples, their keys, and the spans of the `wanted` fields.

        A sample that lacks one of those is an error, or is left out if `drops`.
        """
        masks = [(shard, shard.having(*wanted)) for shard in self._shards]
        counts = [int(mask.sum()) for _, mask in masks]
        lacking = [(shard, mask) for shard, mask in masks if not mask.all()]
        for shard, mask in lacking:
            _refuse_if_apart(shard, wanted, mask, drops)
        if lacking and not (drops and any(counts)):
            raise self._incomplete(*lacking[0], wanted, sum(counts))
        keys = TextColumn(shard.keys.at(row) for shard, mask in masks for row in np.flatnonzero(mask).tolist())
        spans = {field: np.hstack([shard.spans_of(field)[:, mask] for shard, mask in masks]) for field in wanted}
        return counts, keys, spans


def media_alternatives(splits: Collection[Samples]) -> dict[str, str]:
    """Return names such as "audio" and "left.image", each for extensions of that kind of which no sample has two."""
    by_name: dict[str, list[str]] = {}
    fields = dict.fromkeys(field for samples in splits for field in samples.fields)
    for field in fields:
        if kind := kind_of_field(field):
            by_name.setdefault(field[: field.rfind(".") + 1] + kind, []).append(field)
    return {
        name: ";".join(alternatives)
        for name, alternatives in by_name.items()
        if name not in fields and all(samples.has_at_most_one_of(alternatives) for samples in splits)
    }
