"""Finds the fields in an Arrow schema: one for each column, and for each member of a nested one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchwell._native.arrays import DType
from batchwell.dataset.collate import OBJECTS
from batchwell.dataset.field import TEXT, Field, summary
from batchwell.errors import DataError
from batchwell.formats.columns.spans import BYTES

# A step leads into a member of a struct, by its name, or into a list, by its length if that is fixed.
Step: TypeAlias = str | int | None
Shape: TypeAlias = tuple[int | None, ...]
Content: TypeAlias = Literal["numbers", "text", "bytes", "objects", "unreadable"]

MOST_DEPTH = 32
# The features of `datasets` that are structs of `bytes` and `path`, and the kind of each.
DECLARED_KINDS = {"Image": "image", "Audio": "audio", "Video": "video"}
# The type that stands in a schema for values which share none, and so are read as Python's objects.
ANY_VALUE = pa.struct([])


@dataclass(frozen=True)
class Leaf:
    """The values at the end of some steps from a row, and how they are to be read. The first step names a column."""

    steps: tuple[Step, ...]
    # Its place among the schema's leaves, which is its column's number in a Parquet file.
    number: int
    # The type of the values as they are stored, and what they are read as.
    type: pa.DataType
    content: Content
    dtype: DType
    shape: Shape
    classes: tuple[str, ...] | None = None
    # Whether its text is kept in a dictionary, as that of a Categorical is.
    is_categorical: bool = False
    # What `datasets` declares of the struct that it is a member of, such as "Image", and a mode or a rate.
    declared: str | None = None
    image_mode: str | None = None
    sample_rate: int | None = None
    as_text: bool = False
    # Whether the stored values are not those of the field, and the classes that they stand for if those differ.
    is_converted: bool = False
    stored_classes: tuple[str, ...] | None = None
    # How many of the stored leaves it is made of, from `number` on. Only a nested value that is read whole has several.
    width: int = 1

    @functools.cached_property
    def name(self) -> str:
        return "/".join(step for step in self.steps if isinstance(step, str))

    @functools.cached_property
    def is_plain_number(self) -> bool:
        """Whether it is a column of single numbers that are read as they are stored."""
        is_number = types.is_integer(self.type) or types.is_floating(self.type)
        is_changed = self.as_text or self.is_converted or self.stored_classes or self.dtype != content_of(self.type)[1]
        return len(self.steps) == 1 and is_number and not is_changed

    @property
    def list_lengths(self) -> list[int | None]:
        """The length of each level of lists. This is the shape, unless a list is a tensor of several axes."""
        return [step for step in self.steps if not isinstance(step, str)]

    @property
    def outer_list(self) -> str:
        """The name of the outermost list that it lies in, or else its own."""
        return "/".join(map(str, itertools.takewhile(lambda step: isinstance(step, str), self.steps)))

    @functools.cached_property
    def field(self) -> Field:
        if self.as_text:
            return Field(TEXT, ())
        if self.content == "objects" or (self.content == "bytes" and self.shape):
            return OBJECTS
        return BYTES if self.content == "bytes" else Field(self.dtype, self.shape, classes=self.classes)

    def with_shape(self, shape: Shape) -> Leaf:
        """Return the leaf with another length for each level of lists."""
        lengths = iter(shape)
        steps = tuple(step if isinstance(step, str) else next(lengths) for step in self.steps)
        return replace(self, steps=steps, shape=shape)

    def describe(self) -> str:
        return "list of " * len(self.shape) + str(self.type) if self.content == "unreadable" else summary(self.field)


def storage_type(kind: pa.DataType) -> pa.DataType:
    """Return the type that an extension type is stored as, or any other type as it is."""
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: pa.DataType) -> bool:
    checks = types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view, types.is_large_list_view
    return types.is_map(kind) or any(check(kind) for check in checks)


def content_of(kind: pa.DataType) -> tuple[Content, DType]:
    """Return what the values of a type that is not nested are read as."""
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return "text", TEXT
    if kind == ANY_VALUE:
        return "objects", OBJECTS.dtype
    binaries = (types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary)
    if any(check(kind) for check in binaries):
        return "bytes", BYTES.dtype
    if types.is_timestamp(kind) or types.is_date(kind):
        return "numbers", np.dtype(f"M8[{kind.unit if types.is_timestamp(kind) else 'D'}]")
    if types.is_duration(kind) or types.is_time(kind):
        return "numbers", np.dtype(f"m8[{kind.unit}]")
    if types.is_decimal(kind) or types.is_null(kind):
        return "numbers", np.dtype(np.float64)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return "numbers", np.dtype(kind.to_pandas_dtype())
    return "unreadable", BYTES.dtype


def _type_of(feature: Any) -> str | None:
    kind = feature.get("_type") if isinstance(feature, dict) else None
    return kind if isinstance(kind, str) else None


def _member_feature(feature: Any, name: str) -> Any:
    # The older Sequence of a dict is stored as a struct of lists.
    if _type_of(feature) == "Sequence" and isinstance(feature.get("feature"), dict):
        return {**feature, "feature": feature["feature"].get(name)}
    return feature.get(name) if isinstance(feature, dict) and _type_of(feature) is None else None


def _item_feature(feature: Any) -> tuple[Any, int | None]:
    """Return the feature of a list's items, and the list's length if it is declared."""
    item: Any
    if isinstance(feature, list):
        return next(iter(feature), None), None
    shape = feature.get("shape") if (_type_of(feature) or "").startswith("Array") else None
    if isinstance(shape, list | tuple) and shape:
        item, length = {**feature, "shape": shape[1:]}, shape[0]
    elif isinstance(feature, dict):
        item, length = feature.get("feature"), feature.get("length")
    else:
        return None, None
    return item, length if type(length) is int and 0 < length < 1 << 31 else None


def _add_leaves(
    leaves: list[Leaf], kind: pa.DataType, feature: Any, steps: tuple[Step, ...], shape: Shape, parent: Any = None
) -> None:
    """Append the leaves of a type. `parent` is the feature of the struct that it is a member of."""
    if len(steps) > MOST_DEPTH:
        raise ValueError(f"the column {steps[0]!r} is nested over {MOST_DEPTH} deep")
    tensor = tuple(kind.shape) if isinstance(kind, pa.FixedShapeTensorType) else None
    is_in_order = tensor and list(kind.permutation or ()) == sorted(kind.permutation or ())
    kind = storage_type(kind)
    if types.is_struct(kind) and kind.num_fields:
        for member in kind:
            member_feature = _member_feature(feature, member.name)
            _add_leaves(leaves, member.type, member_feature, (*steps, member.name), shape, feature)
    elif is_list(kind):
        item, length = _item_feature(feature)
        length = kind.list_size if types.is_fixed_size_list(kind) else length
        sizes = tensor if tensor and is_in_order else (length,)
        _add_leaves(leaves, kind.field(0).type, item, (*steps, length), (*shape, *sizes))
    else:
        value_type = kind.value_type if types.is_dictionary(kind) else kind
        content, dtype = content_of(value_type)
        names = feature.get("names") if _type_of(feature) == "ClassLabel" else None
        is_label = isinstance(names, list) and names and (dtype.kind in "iu" or (content == "text" and not shape))
        mode = parent.get("mode") if _type_of(parent) == "Image" else None
        rate = parent.get("sampling_rate") if _type_of(parent) == "Audio" else None
        leaf = Leaf(
            steps,
            leaves[-1].number + leaves[-1].width if leaves else 0,
            value_type,
            content,
            dtype,
            shape,
            classes=tuple(map(str, names or ())) if is_label else None,
            is_categorical=types.is_dictionary(kind) and content == "text" and not shape,
            declared=_type_of(parent),
            image_mode=mode if isinstance(mode, str) else None,
            sample_rate=rate if type(rate) is int else None,
            width=0 if content == "objects" else 1,
        )
        leaves.append(leaf)


def _stored_features(schema: pa.Schema) -> dict[str, Any]:
    # They only add meaning to the types, which serve by themselves.
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def leaves_of(schema: pa.Schema, given_features: Mapping[str, Any], where: str) -> dict[str, Leaf]:
    """Return the leaves by name. `given_features` count before those that `datasets` wrote into the schema."""
    features = _stored_features(schema) | dict(given_features)
    leaves: list[Leaf] = []
    try:
        for column in schema:
            _add_leaves(leaves, column.type, features.get(column.name), (column.name,), ())
    except ValueError as error:
        raise DataError(f"{where}: the schema cannot be read: {error}. Write the table again.") from error
    for names in (schema.names, [leaf.name for leaf in leaves]):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise DataError(f"{where}: several columns are named {repeated[0]!r}. Write the table with distinct names.")
    return {leaf.name: leaf for leaf in leaves}


def whole_values(leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """Return, by the name of each nested value at any level, the leaf that reads it as Python's lists and dicts."""
    wholes: dict[str, Leaf] = {}
    for leaf in leaves.values():
        for depth in (depth for depth, step in enumerate(leaf.steps[:-1], 1) if isinstance(step, str)):
            whole = Leaf(leaf.steps[:depth], leaf.number, ANY_VALUE, "objects", OBJECTS.dtype, ())
            first = wholes.get(whole.name, whole)
            wholes[whole.name] = replace(first, width=leaf.number + leaf.width - first.number)
    return wholes


def media_of(leaf: Leaf, leaves: Mapping[str, Leaf]) -> str | None:
    """Return the name of the struct of `bytes` and `path` that a leaf belongs to, if that may be a media file."""
    parent, _, member = leaf.name.rpartition("/")
    stored, path = leaves.get(f"{parent}/bytes"), leaves.get(f"{parent}/path")
    is_pair = stored and path and stored.content == "bytes" and len(stored.shape) < 2 and member in ("bytes", "path")
    return parent if is_pair and leaf.declared in (*DECLARED_KINDS, None) else None
