"""Reads dataset_info.json, and opens the shards that it lists."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwell.errors import DataError, listing
from batchwell.formats.tfds.folders import INFO
from batchwell.formats.tfds.records.array_record import ArrayRecordShards
from batchwell.formats.tfds.records.shards import RESTORE, Shards
from batchwell.formats.tfds.records.tfrecord import FRAMING, TFRecordShards
from batchwell.io.local import local_file

_FILE_FORMATS = ("tfrecord", "array_record")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
# A TFRecord split up to this size is indexed when it is opened, which finds any wrong length at once.
_MOST_INDEXED_AT_OPEN = 32 << 20


@dataclass(frozen=True)
class SplitInfo:
    name: str
    lengths: tuple[int, ...] | None  # of each shard; the oldest metadata has none
    size: int  # of all the records, or 0 if that is not given
    template: str  # of a shard's name, with only the format and the shard's number left to fill in

    def path(self, folder: Path, file_format: str, shard: int) -> str:
        count = len(self.lengths or ())
        index, total = (str(number).zfill(max(5, len(str(count)))) for number in (shard, count))
        name = self.template.replace("{FILEFORMAT}", file_format).replace("{SHARD_X_OF_Y}", f"{index}-of-{total}")
        return os.path.join(folder, name.replace("{SHARD_INDEX}", index).replace("{NUM_SHARDS}", total))


def _count(value: Any) -> int:
    if isinstance(value, bool | float) or not 0 <= int(value) < 1 << 62:
        raise ValueError(f"{value!r} is not a count")
    return int(value)


def _split(dataset: str, entry: dict[str, Any]) -> SplitInfo:
    template = (entry.get("filepathTemplate") or _TEMPLATE).replace("{DATASET}", dataset)
    lengths = entry.get("shardLengths", None if _count(entry.get("numShards", 0)) else [])
    if not isinstance(lengths, list | None):
        raise ValueError("shardLengths is not a list")
    return SplitInfo(
        entry["name"],
        None if lengths is None else tuple(map(_count, lengths)),
        _count(entry.get("numBytes", 0)),
        template.replace("{SPLIT}", entry["name"]),
    )


def read_splits(folder: Path, info: dict[str, Any]) -> list[SplitInfo]:
    try:
        splits = [_split(info["name"], entry) for entry in info.get("splits", ())]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(
            f"{folder / INFO}: cannot read the splits: {cause}. Restore the file from its source."
        ) from error
    if not splits:
        raise DataError(f"{folder / INFO}: it lists no splits, so the dataset is not prepared. Prepare it with TFDS.")
    return splits


def find_file_format(folder: Path, info: dict[str, Any], splits: list[SplitInfo]) -> str:
    """The declared format, unless the shards are there only in the other. Old metadata declares none."""
    declared = info.get("fileFormat") or "tfrecord"
    for name in sorted(_FILE_FORMATS, key=lambda name: name != declared):
        if any(os.path.exists(split.path(folder, name, 0)) for split in splits):
            return name
    if declared not in _FILE_FORMATS:
        raise DataError(
            f"{folder / INFO}: the file format {declared!r} is not supported, only {listing(_FILE_FORMATS)}. "
            "Prepare the dataset with file_format='array_record'."
        )
    return str(declared)


def open_shards(folder: Path, split: SplitInfo, file_format: str) -> Shards:
    """Raises DataError for any fault that shows without reading the whole of a large split."""
    if split.lengths is None:
        raise DataError(f"{INFO} gives no shardLengths for it. Prepare the dataset again with a newer TFDS.")
    paths = [split.path(folder, file_format, shard) for shard in range(len(split.lengths))]
    missing = [path for path in paths if not os.path.isfile(path)]
    if missing:
        others = f", and so are {len(missing) - 1:,} more of the {len(paths):,}" if len(missing) > 1 else ""
        raise DataError(f"the shard {missing[0]} is missing{others}. {RESTORE}")
    if len(set(paths)) < len(paths):
        raise DataError(f"{INFO} gives all its shards the name {paths[0]}. Restore the file from its source.")
    files = list(map(local_file, paths))
    if file_format == "array_record":
        return ArrayRecordShards(files, split.lengths)
    shards = TFRecordShards(files, split.lengths)
    # Sizes that add up show that no shard is truncated. If they do not, indexing finds out which one is.
    adds_up = split.size in (0, shards.stored_bytes - FRAMING * len(shards), shards.stored_bytes)
    if shards.stored_bytes <= _MOST_INDEXED_AT_OPEN or not adds_up:
        shards.index(range(len(files)))
    return shards
