"""Finds a dataset's version folder, and reads the splits that its `dataset_info.json` lists."""

from __future__ import annotations

import itertools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from batchwell.errors import DataError, listing
from batchwell.io.paths import exists, is_file, is_folder, read_small, scan

INFO = "dataset_info.json"
LARGEST_METADATA = 256 << 20

_VERSION = re.compile(r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}")
_SHARD = re.compile(r".+\.(tfrecord|array_record)-[0-9]+-of-[0-9]+")
# The levels that may lie above a version folder: data_dir, dataset and config.
_LEVELS = 3
# Every folder of images is asked about too, so recognising looks at only so many names on each level.
_GLANCE = (256, 32, 8)
_GLANCED_FOLDERS = 64
# TFDS keeps this folder beside the datasets, and it can hold millions of files.
_DOWNLOADS = "downloads"
_FILE_FORMATS = ("tfrecord", "array_record")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"

# Its values are unchecked: the readers catch what a wrong type raises.
Json: TypeAlias = dict[str, Any]


def _subfolders(folder: Path, most: int | None = None) -> list[Path]:
    try:
        names = [name for name, has_entries in itertools.islice(scan(folder), most) if has_entries]
    except OSError:
        return []
    return [folder / name for name in sorted(names) if not name.startswith(".") and name != _DOWNLOADS]


def _is_version(folder: Path) -> bool:
    """Tell whether this is a version folder. An unfinished run's, such as `1.0.0.incompleteX7`, is not."""
    return bool(_VERSION.fullmatch(folder.name)) and is_file(folder / INFO)


def holds_dataset(path: Path) -> bool:
    """Tell whether a prepared dataset lies at or under `path`, in a time that does not grow with the folder."""
    if not is_folder(path):
        return path.name == INFO or bool(_SHARD.fullmatch(path.name) and is_file(path.parent / INFO))
    # Other tools write a dataset_info.json as well, beside images.
    if is_file(path / INFO):
        if is_file(path / "features.json"):
            return True
        return any(_SHARD.fullmatch(name) for name, _ in itertools.islice(scan(path), _GLANCE[0]))
    level = [path]
    for most in _GLANCE:
        level = [child for folder in level[:_GLANCED_FOLDERS] for child in _subfolders(folder, most)]
        if any(map(_is_version, level)):
            return True
    return False


def read_json(path: Path) -> Json:
    """Return the JSON object in a file of metadata."""
    try:
        if not is_file(path):
            raise DataError(
                f"{path}: the file is missing. Copy the whole version folder, or prepare the dataset again."
            )
        content = json.loads(read_small(path, LARGEST_METADATA))
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except DataError:
        raise
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: cannot read the metadata: {error}. Restore the file from its source.") from error
    return content


def _newest_versions(folder: Path, levels: int) -> list[Path]:
    """Return the newest version folder of each dataset and config under `folder`."""
    children = _subfolders(folder)
    versions = list(filter(_is_version, children))
    newest = [max(versions, key=lambda version: tuple(map(int, version.name.split("."))))] if versions else []
    for child in children:
        if levels > 1 and child not in versions:
            newest += _newest_versions(child, levels - 1)
    return newest


def _is_default(version: Path, dataset: Path) -> bool:
    settings = dataset / ".config" / "metadata.json"
    return is_file(settings) and read_json(settings).get("default_config_name") == version.parent.name


def version_folder(path: Path) -> Path:
    """Return the folder of the newest version of the default or only config, from any level above it."""
    if not is_folder(path):
        if path.name == INFO:
            return path.parent
        raise DataError(
            f"{path}: a TFDS shard cannot be read without the {INFO} and features.json that describe it. "
            f"Open their folder, such as {str(path.parent)!r}, and choose shards with split='train[0shard]'. For "
            "its records as they are stored, pass format='tfrecord' or format='array_record'."
        )
    if is_file(path / INFO):
        return path
    versions = _newest_versions(path, _LEVELS)
    if not versions:
        raise DataError(f"{path}: there is no {INFO} here or below. Pass a folder that TFDS has finished preparing.")
    datasets = {version.parent.parent for version in versions}
    if len(versions) > 1 and len(datasets) == 1:
        dataset = datasets.pop()
        versions = [version for version in versions if _is_default(version, dataset)] or versions
    if len(versions) > 1:
        raise DataError(
            f"{path} holds several TFDS datasets or configs, and no default one: "
            f"{listing([version.relative_to(path).as_posix() for version in versions], 40)}. "
            f"Open one of them, such as {str(versions[0])!r}."
        )
    return versions[0]


@dataclass(frozen=True)
class SplitInfo:
    """What dataset_info.json says of one split."""

    name: str
    lengths: tuple[int, ...] | None  # of each shard; the oldest metadata has none
    size: int  # of all the records, or 0 if that is not given
    template: str  # of a shard's name, with only the format and the shard's number left to fill in

    def path(self, folder: Path, file_format: str, shard: int) -> str:
        """Return the path of one shard."""
        count = len(self.lengths or ())
        index, total = (str(number).zfill(max(5, len(str(count)))) for number in (shard, count))
        name = self.template.replace("{FILEFORMAT}", file_format).replace("{SHARD_X_OF_Y}", f"{index}-of-{total}")
        return os.path.join(folder, name.replace("{SHARD_INDEX}", index).replace("{NUM_SHARDS}", total))


def _count(value: int | str) -> int:
    if isinstance(value, bool | float) or not 0 <= int(value) < 1 << 62:
        raise ValueError(f"{value!r} is not a count")
    return int(value)


def _split(dataset: str, entry: Json) -> SplitInfo:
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


def read_splits(folder: Path, info: Json) -> list[SplitInfo]:
    """Return the splits that dataset_info.json lists."""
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


def find_file_format(folder: Path, info: Json, splits: list[SplitInfo]) -> str:
    """Return the declared format, unless the shards are there only in the other. Old metadata declares none."""
    declared = info.get("fileFormat") or "tfrecord"
    for name in sorted(_FILE_FORMATS, key=lambda name: name != declared):
        if any(exists(split.path(folder, name, 0)) for split in splits):
            return name
    if declared not in _FILE_FORMATS:
        raise DataError(
            f"{folder / INFO}: the file format {declared!r} is not supported, only {listing(_FILE_FORMATS)}. "
            "Prepare the dataset with file_format='array_record'."
        )
    return str(declared)
