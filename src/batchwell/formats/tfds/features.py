"""Reads `features.json`, in any form that TFDS has written, as a flat list of leaves."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np

from batchwell._native.arrays import DType
from batchwell.dataset.field import TEXT
from batchwell.errors import DataError
from batchwell.formats.columns.records import LARGEST_RECORD
from batchwell.formats.tfds.metadata import LARGEST_METADATA, Json, read_json
from batchwell.io.paths import exists, is_file, read_small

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


@dataclass(frozen=True)
class Leaf:
    """A feature that holds values, and not other features."""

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
    """A feature is valid, but is of a kind that cannot be read."""


def _class_and_content(node: Json) -> tuple[str, Json]:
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


def _shape(content: Json, default: Shape = ()) -> Shape:
    shape = content.get("shape", default)
    return tuple(map(_size, shape.get("dimensions", ()) if isinstance(shape, dict) else shape))


def _class_names(folder: Path, file_stem: str, count: int | None) -> tuple[str, ...] | None:
    path = folder / f"{file_stem}.labels.txt"
    if not is_file(path):
        return None
    text = read_small(path, LARGEST_METADATA).decode("utf-8", "replace")
    names = tuple(filter(None, map(str.strip, re.split("[\r\n]", text))))
    if count and len(names) != count:
        raise DataError(f"{path}: there are {len(names):,} names for {count:,} classes. Restore or remove the file.")
    return names or None


def _tensor(name: str, lengths: Shape, content: Json) -> Leaf:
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


def _image(name: str, lengths: Shape, content: Json, kind: str) -> Leaf:
    dtype = content.get("dtype", "uint8")
    shape = _shape(content, (None, None, 3))
    if dtype not in ("uint8", "uint16", "float32") or len(shape) not in (2, 3):
        raise _UnsupportedError(f"an Image of {dtype} with the shape {shape}")
    if dtype == "float32" and shape[2:] not in ((), (1,)):
        raise _UnsupportedError("an Image of float32 with several channels")
    return Leaf(name, lengths, np.dtype(dtype), shape, "image", kind)


def _leaves(folder: Path, node: Json, keys: tuple[str, ...], lengths: Shape) -> Iterator[Leaf]:
    if len(keys) + len(lengths) > _DEEPEST_NESTING:
        raise ValueError(f"features are nested more than {_DEEPEST_NESTING} deep")
    name = "/".join(keys)
    feature, content = _class_and_content(node)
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
    except _UnsupportedError as description:
        yield Leaf(name, lengths, unsupported=str(description))


def read_features(folder: Path, info: Json) -> list[Leaf]:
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
