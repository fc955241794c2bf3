"""Finds the version folder in `data_dir/dataset/[config/]version`, from any level of it."""

from __future__ import annotations

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from batchwell.errors import DataError, listing

INFO = "dataset_info.json"
LARGEST_METADATA = 256 << 20

_VERSION = re.compile(r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}")
_SHARD = re.compile(r".+\.(tfrecord|array_record)-[0-9]+-of-[0-9]+")
# data_dir, dataset and config: the levels that may lie above a version folder.
_LEVELS = 3
# Every folder of images is asked about too, so recognising looks at only so many names on each level.
_GLANCE = (256, 32, 8)
_GLANCED_FOLDERS = 64
# What TFDS keeps in a data_dir besides datasets; it can hold millions of files.
_DOWNLOADS = "downloads"


def _subfolders(folder: Path, most: int | None = None) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in itertools.islice(entries, most) if entry.is_dir()]
    except OSError:
        return []
    return [folder / name for name in sorted(names) if not name.startswith(".") and name != _DOWNLOADS]


def _is_version(folder: Path) -> bool:
    """Unfinished runs of TFDS leave folders such as `1.0.0.incompleteX7`, which do not count."""
    return bool(_VERSION.fullmatch(folder.name)) and os.path.isfile(folder / INFO)


def holds_dataset(path: Path) -> bool:
    """Whether there is a prepared dataset at or under `path`, in a time that does not grow with the folder."""
    if not path.is_dir():
        return path.name == INFO or bool(_SHARD.fullmatch(path.name))
    # Other tools write a dataset_info.json as well, beside images.
    if (path / INFO).is_file():
        with os.scandir(path) as entries:
            names = [entry.name for entry in itertools.islice(entries, _GLANCE[0])]
        return (path / "features.json").is_file() or any(map(_SHARD.fullmatch, names))
    level = [path]
    for most in _GLANCE:
        level = [child for folder in level[:_GLANCED_FOLDERS] for child in _subfolders(folder, most)]
        if any(map(_is_version, level)):
            return True
    return False


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise DataError(
                f"{path}: the file is missing. Copy the whole version folder, or prepare the dataset again."
            )
        if path.stat().st_size > LARGEST_METADATA:
            raise ValueError(f"it is over the limit of {LARGEST_METADATA >> 20} MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    except DataError:
        raise
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: cannot read the metadata: {error}. Restore the file from its source.") from error
    return content


def _newest_versions(folder: Path, levels: int) -> list[Path]:
    """The newest version folder of each dataset and config under `folder`."""
    children = _subfolders(folder)
    versions = list(filter(_is_version, children))
    found = [max(versions, key=lambda one: tuple(map(int, one.name.split("."))))] if versions else []
    if levels > 1:
        found += [one for child in children if child not in versions for one in _newest_versions(child, levels - 1)]
    return found


def _is_default(version: Path, dataset: Path) -> bool:
    settings = dataset / ".config" / "metadata.json"
    return settings.is_file() and read_json(settings).get("default_config_name") == version.parent.name


def version_folder(path: Path) -> Path:
    """The one version folder that `path` stands for: of the default or only config, the newest."""
    if not path.is_dir():
        if path.name == INFO:
            return path.parent
        raise DataError(
            f"{path}: a TFDS shard cannot be read without the {INFO} and features.json that describe it. "
            f"Open their folder, such as {str(path.parent)!r}, and choose shards with split='train[0shard]'."
        )
    if (path / INFO).is_file():
        return path
    found = _newest_versions(path, _LEVELS)
    if not found:
        raise DataError(f"{path}: there is no {INFO} here or below. Pass a folder that TFDS has finished preparing.")
    datasets = {version.parent.parent for version in found}
    if len(found) > 1 and len(datasets) == 1:
        dataset = datasets.pop()
        found = [version for version in found if _is_default(version, dataset)] or found
    if len(found) > 1:
        raise DataError(
            f"{path} holds several TFDS datasets or configs, and no default one: "
            f"{listing([version.relative_to(path).as_posix() for version in found], 40)}. "
            f"Open one of them, such as {str(found[0])!r}."
        )
    return found[0]
