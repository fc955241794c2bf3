"""Finds a dataset's version folder, and reads the splits and the features that its JSON files describe."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from batchwell._native.arrays import DType
from batchwell.dataset.field import TEXT
from batchwell.errors import DataError, listing
from batchwell.formats.columns.records import LARGEST_RECORD
from batchwell.io.paths import exists, is_file, is_folder, read_small, scan

INFO = "dataset_info.json"
_LARGEST_METADATA = 256 << 20

_VERSION = re.compile(r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}")
_SHARD = re.compile(r".+\.(tfrecord|array_record)-[0-9]+-of-[0-9]+")
# These levels may lie above a version folder: data_dir, dataset and config.
_LEVELS = 3
# Every folder of images is asked about too, so recognising looks at only so many names on each level.
_GLANCE = (256, 32, 8)
_GLANCED_FOLDERS = 64
# TFDS keeps this folder beside the datasets, and it can hold millions of files.
_DOWNLOADS = "downloads"
_FILE_FORMATS = ("tfrecord", "array_record")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"

_DEEPEST_NESTING = 16
_MOST_AXES = 16
# Blank and empty samples take memory that no record's size accounts for.
_MOST_UNSTORED_ITEMS = 1 << 20
_PACKAGE = "tensorflow_datasets.core.features."
_NUMBERS = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_STRINGS = ("string", "str", "str_", "object", "object_")
# A string tensor may hold text, an image file or any other bytes.
STRING: DType = np.dtype(bytes)

Shape: TypeAlias = tuple[int | None, ...]
# Its values are unchecked: the readers catch what a wrong type raises.
_Json: TypeAlias = dict[str, Any]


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


def read_json(path: Path) -> _Json:
    """Return the JSON object in a file of metadata."""
    try:
        if not is_file(path):
            raise DataError(
                f"{path}: the file is missing. Copy the whole version folder, or prepare the dataset again."
            )
        content = json.loads(read_small(path, _LARGEST_METADATA))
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
    found = [max(versions, key=lambda one: tuple(map(int, one.name.split("."))))] if versions else []
    if levels > 1:
        found += [one for child in children if child not in versions for one in _newest_versions(child, levels - 1)]
    return found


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


@dataclass(frozen=True)
class SplitInfo:
    """This is what dataset_info.json says of one split."""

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


def _split(dataset: str, entry: _Json) -> SplitInfo:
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


def read_splits(folder: Path, info: _Json) -> list[SplitInfo]:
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


def find_file_format(folder: Path, info: _Json, splits: list[SplitInfo]) -> str:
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


@dataclass(frozen=True)
class Leaf:
    """A leaf is a feature that holds values, and not other features."""

    name: str  # the path of keys, joined by "/"
    lengths: Shape  # of the sequences around it, outermost first
    dtype: DType = STRING
    shape: Shape = ()  # of one item of the innermost sequence
    encoding: str = "none"  # or "bytes", "zlib", "image"
    kind: str | None = None
    classes: tuple[str, ...] | None = None
    optional: bool = False  # whether a record may lack it
    unsupported: str | None = None  # what it is, if it cannot be read
    # Whether only the first records say what it is. The `repr` of a leaf is part of its column's cache key.
    is_inferred: bool = field(default=False, repr=False)


class _UnsupportedError(Exception):
    """A feature is sound, but is of a kind that cannot be read."""


def _class_and_content(node: _Json) -> tuple[str, _Json]:
    if "type" in node:
        name, content = node["type"], node.get("content", {})
    else:
        name = node["pythonClassName"]
        content = next((value for value in node.values() if isinstance(value, dict)), {})
        content = content["json"] if "jsonFeature" in node else content
    # A class from elsewhere keeps its full name: it may decode its values in any way.
    short = name.rpartition(".")[2] if name.startswith(_PACKAGE) else name
    return short, json.loads(content) if isinstance(content, str) else content


def _size(value: int | str | None) -> int | None:
    if value is not None and (isinstance(value, bool | float) or int(value) < -1):
        raise ValueError(f"{value!r} is not a size")
    return None if value is None or int(value) == -1 else int(value)


def _shape(content: _Json, default: Shape = ()) -> Shape:
    shape = content.get("shape", default)
    return tuple(map(_size, shape.get("dimensions", ()) if isinstance(shape, dict) else shape))


def _class_names(folder: Path, file_stem: str, count: int | None) -> tuple[str, ...] | None:
    path = folder / f"{file_stem}.labels.txt"
    if not is_file(path):
        return None
    text = read_small(path, _LARGEST_METADATA).decode("utf-8", "replace")
    names = tuple(filter(None, map(str.strip, re.split("[\r\n]", text))))
    if count and len(names) != count:
        raise DataError(f"{path}: there are {len(names):,} names for {count:,} classes. Restore or remove the file.")
    return names or None


def _tensor(name: str, lengths: Shape, content: _Json) -> Leaf:
    dtype, shape = content["dtype"], _shape(content)
    encoding = (content.get("encoding") or "none").lower()
    if dtype not in _NUMBERS + _STRINGS:
        raise _UnsupportedError(f"a Tensor of {dtype}")
    if encoding not in ("none", "bytes", "zlib") or (dtype in _STRINGS and encoding != "none"):
        raise _UnsupportedError(f"a Tensor with the encoding {encoding!r}")
    if encoding == "none" and None in shape and ((lengths + shape).count(None) > 1 or len(lengths) > 1):
        raise _UnsupportedError("a Tensor with several unknown dimensions and no encoding")
    optional = bool(content.get("optional")) and encoding == "none" and not lengths and None not in shape
    return Leaf(name, lengths, STRING if dtype in _STRINGS else np.dtype(dtype), shape, encoding, optional=optional)


def _image(name: str, lengths: Shape, content: _Json, kind: str) -> Leaf:
    dtype, shape = content.get("dtype", "uint8"), _shape(content, (None, None, 3))
    if dtype not in ("uint8", "uint16", "float32") or len(shape) not in (2, 3):
        raise _UnsupportedError(f"an Image of {dtype} with the shape {shape}")
    if dtype == "float32" and shape[2:] not in ((), (1,)):
        raise _UnsupportedError("an Image of float32 with several channels")
    return Leaf(name, lengths, np.dtype(dtype), shape, "image", kind)


def _leaves(folder: Path, node: _Json, keys: tuple[str, ...], lengths: Shape) -> Iterator[Leaf]:
    if len(keys) + len(lengths) > _DEEPEST_NESTING:
        raise ValueError(f"features are nested more than {_DEEPEST_NESTING} deep")
    name, (feature, content) = "/".join(keys), _class_and_content(node)
    file_stem = "-".join(key.replace("/", ".") for key in keys)
    try:
        if feature == "FeaturesDict":
            # The oldest form has the children directly, and one of them may be called "features".
            children = content if "type" in node and "proto_cls" not in node else content.get("features", {})
            for key, child in children.items():
                yield from _leaves(folder, child, (*keys, key), lengths)
        elif feature in ("Sequence", "Dataset"):
            yield from _leaves(folder, content["feature"], keys, (*lengths, _size(content.get("length"))))
        elif feature in ("Tensor", "Scalar"):
            yield _tensor(name, lengths, content)
        elif feature in ("Image", "LabeledImage"):
            yield _image(name, lengths, content, "image" if feature == "Image" else "mask")
        elif feature == "ClassLabel":
            count = _size(content.get("numClasses", content.get("num_classes")))
            yield Leaf(name, lengths, np.dtype(np.int64), classes=_class_names(folder, file_stem, count))
        elif feature == "BBoxFeature":
            yield Leaf(name, lengths, np.dtype(np.float32), (4,))
        elif feature == "Text" and not content.get("use_encoder"):
            yield Leaf(name, lengths, TEXT)
        elif feature == "Translation":
            yield from (Leaf("/".join((*keys, language)), lengths, TEXT) for language in content["languages"])
        else:
            raise _UnsupportedError("Text with an encoder" if feature == "Text" else f"of the type {feature}")
    except _UnsupportedError as what:
        yield Leaf(name, lengths, unsupported=str(what))


def read_features(folder: Path, info: _Json) -> list[Leaf]:
    """Return the leaves of features.json in the order listed, from any of the forms that TFDS has written."""
    path = folder / "features.json"
    root = info["features"] if "features" in info and not exists(path) else read_json(path)
    try:
        leaves = list(_leaves(folder, root, (), ()))
        if not leaves or len({leaf.name for leaf in leaves}) < len(leaves):
            raise ValueError("there are none, or two have the same name")
        for leaf in leaves:
            sizes = leaf.lengths + leaf.shape
            most = _MOST_UNSTORED_ITEMS if leaf.optional or 0 in sizes else LARGEST_RECORD << 10
            if len(sizes) > _MOST_AXES or math.prod(size or 1 for size in sizes) > most:
                raise ValueError(f"{leaf.name!r} has the shape {sizes}, which is over the limit")
    except DataError:
        raise
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(f"{path}: cannot read the features: {cause}. Restore the file from its source.") from error
    return leaves
