"""Gives a leaf one type in all the shards of a split, as pyarrow's permissive unification does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchwell.dataset.field import shared_shape
from batchwell.formats.columnar.schema import Leaf, content_of


def _path(leaf: Leaf) -> tuple[str | None, ...]:
    """Return the steps without the lengths of lists."""
    return tuple(step if isinstance(step, str) else None for step in leaf.steps)


def with_nulls_typed(schemas: Sequence[Mapping[str, Leaf]]) -> list[dict[str, Leaf]]:
    """Replace each leaf of the null type by the leaves that other schemas have at or below its place."""
    typed_below: dict[tuple[str | None, ...], dict[str, Leaf]] = {}
    for leaf in (leaf for leaves in schemas for leaf in leaves.values() if not pa.types.is_null(leaf.type)):
        for depth in range(1, len(leaf.steps) + 1):
            typed_below.setdefault(_path(leaf)[:depth], {}).setdefault(leaf.name, leaf)

    def typed(leaf: Leaf) -> list[Leaf]:
        if not pa.types.is_null(leaf.type):
            return [leaf]
        others = typed_below.get(_path(leaf), {leaf.name: leaf}).values()
        return [replace(other, number=leaf.number, is_converted=True) for other in others]

    return [{leaf.name: leaf for stored in leaves.values() for leaf in typed(stored)} for leaves in schemas]


def _form(leaf: Leaf) -> tuple[object, ...]:
    """Return what no conversion changes."""
    is_tensor = len(leaf.shape) > len(leaf.list_lengths)
    return leaf.shape if is_tensor else _path(leaf), leaf.classes is None, leaf.content == "unreadable"


def unified(leaves: Sequence[Leaf]) -> list[Leaf] | None:
    """Return the leaves, converted so that they give one field, or None if they cannot agree.

    Classes are joined by name, in the order in which they first appear.
    """
    # Thousands of shards may share one leaf, which is slow to hash.
    by_identity = {id(leaf): leaf for leaf in leaves}
    distinct = list({(leaf.content, leaf.field): leaf for leaf in by_identity.values()}.values())
    if len(distinct) == 1:
        return list(leaves)
    if len(set(map(_form, distinct))) > 1:
        return None
    try:
        schemas = [pa.schema({"values": leaf.type}) for leaf in distinct]
        content, dtype = content_of(pa.unify_schemas(schemas, promote_options="permissive").field(0).type)
    except pa.ArrowException:
        return None
    classes = tuple(dict.fromkeys(name for leaf in distinct for name in leaf.classes or ())) or None
    dtype = np.dtype(np.int64) if classes and content == "numbers" else dtype
    shape = shared_shape(leaf.shape for leaf in distinct)

    def converted(leaf: Leaf) -> Leaf:
        stored_classes = leaf.classes if leaf.classes != classes else None
        changed = replace(leaf, content=content, dtype=dtype, classes=classes, stored_classes=stored_classes)
        if shape != leaf.shape:
            changed = changed.with_shape(shape)
        return leaf if changed == leaf else replace(changed, is_converted=True)

    return list(map(converted, leaves))
