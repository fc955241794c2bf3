"""Groups the members of tars into samples, by WebDataset's rules, and says what is wrong where they form none."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.doubts import Choice, ambiguous
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError, listing
from batchwell.formats.layout.names import is_image_name
from batchwell.io.store import File
from batchwell.io.tar_index import REGULAR, TarMembers, for_each_tar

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


def holds_samples(members: TarMembers) -> bool:
    """Tell whether most of the keys have a number, or the same two kinds of member."""
    pairs = {found for found in map(key_and_field, members.names) if found}
    # The images cat.1.jpg and cat.2.jpg are of one kind.
    counts = Counter(field for _, field in {(key, field.lstrip("0123456789.")) for key, field in pairs})
    keys = len({key for key, _ in pairs})
    usual = [field for field, count in counts.items() if 2 * count > keys]
    return not INTEGER_EXTENSIONS.isdisjoint(usual) or (len(usual) > 1 and keys > 1)


class _Shard(NamedTuple):
    """This has a tar's samples. For each field it has a row of offsets and one of sizes, which are -1 where absent."""

    file: File
    keys: TextColumn
    spans: dict[str, Rows]

    def having(self, field: str) -> Array:
        return self.spans[field][1] >= 0 if field in self.spans else np.zeros(len(self.keys), bool)


def _grouped(file: File, members: TarMembers) -> _Shard:
    keys: list[str] = []
    found: dict[str, tuple[list[int], list[int]]] = {}
    for place in np.flatnonzero(members.kinds == REGULAR).tolist():
        if (divided := key_and_field(members.names[place])) is None:
            continue
        key, field = divided
        if not keys or keys[-1] != key:
            keys.append(key)
        rows, places = found.get(field) or found.setdefault(field, ([], []))
        if rows and rows[-1] == len(keys) - 1:
            raise DataError(f"{file.path}: the sample {key!r} has two members for {field!r}. Keep one of them.")
        if len(found) > _MOST_FIELDS or field == KEY:
            raise ambiguous(
                file.path,
                f"a key ends at the first dot of a name, so {members.names[place]!r} gives the field {field!r}, which "
                f"is reserved or is over the limit of {_MOST_FIELDS} fields. Rename the members.",
                [({"format": "folder"}, "reads the tar as a folder")] * is_image_name(members.names[place]),
            )
        rows.append(len(keys) - 1)
        places.append(place)
    spans = {field: np.full((2, len(keys)), _ABSENT, np.int64) for field in found}
    for field, (rows, places) in found.items():
        spans[field][:, rows] = members.offsets[places], members.sizes[places]
    return _Shard(file, TextColumn(keys), spans)


def _refuse_if_apart(shard: _Shard, wanted: Collection[str], whole: Array, drops: bool) -> None:
    """Raise DataError if a sample lacks only what lies elsewhere in its tar."""
    having = np.column_stack([shard.having(field) for field in wanted])
    rows_of: dict[str, list[int]] = {}
    for row in range(len(shard.keys)):
        rows_of.setdefault(shard.keys.at(row), []).append(row)
    for key, rows in rows_of.items():
        if len(rows) > 1 and not whole[rows].any() and (not drops or having[rows].any(axis=0).all()):
            path = shlex.quote(shard.file.path)
            raise DataError(
                f"{shard.file.path}: the members of the sample {key!r} lie apart, and only neighbours form a sample. "
                f"Write the tar again in order: `mkdir members && tar -xf {path} -C members && "
                "tar --sort=name -cf sorted.tar -C members .`. To read its images as a folder, pass format='folder'."
            )


class Samples:
    """These are the samples of some tars, end to end."""

    def __init__(self, files: Sequence[File]) -> None:
        self._shards: list[_Shard] = []
        for_each_tar(files, lambda file, members: self._shards.append(_grouped(file, members)))
        self.fields = list(dict.fromkeys(field for shard in self._shards for field in shard.spans))
        if not self.fields:
            raise DataError(f"{files[0].path}: no member is named KEY.EXTENSION, as those of a sample are.")

    def complete_fields(self) -> list[str]:
        """Return the fields that every sample has."""
        return [field for field in self.fields if all(shard.having(field).all() for shard in self._shards)]

    def _lack(self, shard: _Shard, wanted: Collection[str], masks: Sequence[Array]) -> DataError:
        row = int(np.argmin(masks[self._shards.index(shard)]))
        lacking = [field for field in wanted if not shard.having(field)[row]]
        kept, total = sum(int(mask.sum()) for mask in masks), sum(map(len, masks))
        shared = [field for field in self.complete_fields() if field in wanted]
        choices: list[Choice] = [({"missing": "drop"}, f"the {kept:,} samples that have every member")] * bool(kept)
        choices += [({"fields": [*shared, KEY]}, "every sample, with what they all have")] * bool(shared)
        return ambiguous(
            shard.file.path,
            f"the sample {shard.keys.at(row)!r} has no member for {listing(lacking)}; {total - kept:,} of {total:,} "
            "samples lack one. A key ends at the first dot of a name. Add the members, or choose some with fields=.",
            choices,
        )

    def select(self, wanted: Collection[str], drops: bool) -> tuple[list[int], TextColumn, dict[str, Rows]]:
        """Return each tar's number of samples, their keys, and the spans of the `wanted` fields.

        A sample that lacks one of those is an error, or is left out if `drops`.
        """
        masks = [np.ones(len(shard.keys), bool) for shard in self._shards]
        for shard, mask in zip(self._shards, masks, strict=True):
            for field in wanted:
                mask &= shard.having(field)
        lacking = [(shard, mask) for shard, mask in zip(self._shards, masks, strict=True) if not mask.all()]
        for shard, mask in lacking:
            _refuse_if_apart(shard, wanted, mask, drops)
        if lacking and not (drops and any(mask.any() for mask in masks)):
            raise self._lack(lacking[0][0], wanted, masks)
        kept = [(shard, np.flatnonzero(mask)) for shard, mask in zip(self._shards, masks, strict=True)]
        keys = TextColumn(shard.keys.at(row) for shard, rows in kept for row in rows.tolist())
        spans = {
            field: np.concatenate([shard.spans[field][:, rows] for shard, rows in kept if len(rows)], axis=1)
            for field in wanted
        }
        return [len(rows) for _, rows in kept], keys, spans
