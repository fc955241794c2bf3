"""Shared draws pick the same pixels only in fields of the same size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.storage.encoded import Encoded
from batchwell.storage.types import Rows
from batchwell.transforms.base import Transform
from batchwell.transforms.chain import Chain
from batchwell.transforms.image import ImageTransform, image_axes, image_size, with_usual_axes
from batchwell.transforms.resize import Resize


def _needing_equal_sizes(chain: Chain, names: list[Any]) -> Transform | None:
    """The first transform that moves pixels, unless it makes the sizes equal. Only the first of the fields checks."""
    if len(names) < 2 or chain.name != names[0]:
        return None
    first = next((t for t in chain.transforms if isinstance(t, ImageTransform) and not t._changes_values), None)
    return None if isinstance(first, Resize) and len(first.size or ()) == 2 else first


def _misaligned(sizes: Mapping[Any, tuple[Any, ...]], transform: Transform) -> str:
    found = " and ".join(f"{name!r} has the size {size}" for name, size in sizes.items())
    return f"{found}, so {type(transform).__name__} cannot keep them aligned. Resize both to one (height, width)."


def check_fields(chain: Chain, fields: Mapping[Any, Field | None]) -> None:
    """Refuse sizes that are known to differ."""
    images = {name: with_usual_axes(field) for name in chain.partners if (field := fields.get(name))}
    sizes = {name: image_size(image) for name, image in images.items() if image and None not in image_size(image)}
    transform = _needing_equal_sizes(chain, list(sizes))
    if transform and len(set(sizes.values())) > 1:
        raise DataError(_misaligned(sizes, transform))


def _sizes(name: Any, values: Any, field: Field) -> list[tuple[int, ...]]:
    axes = image_axes(field, name)
    height, width = axes.index("h"), axes.index("w")
    return [s.size() if isinstance(s, Encoded) else (s.shape[height], s.shape[width]) for s in values]


def check_batch(chain: Chain, batch: Mapping[Any, Any], fields: Mapping[Any, Field], rows: Rows) -> None:
    names = [name for name in chain.partners if name in batch]
    transform = _needing_equal_sizes(chain, names)
    if transform:
        for row, *sizes in zip(rows, *(_sizes(name, batch[name], fields[name]) for name in names), strict=False):
            if len(set(sizes)) > 1:
                raise DataError(f"Row {row}: {_misaligned(dict(zip(names, sizes, strict=True)), transform)}")
