"""All that this layer knows of transforms."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any, Protocol

from batchwell.dataset.field import Field
from batchwell.storage.context import ReadContext
from batchwell.storage.types import Rows, Values


class Pipeline(Protocol):
    """Transforms, checked against the fields that they will meet."""

    @property
    def runs_users_code(self) -> bool: ...

    def random_transforms(self) -> list[str]:
        """The names of the transforms that draw random numbers."""

    def cache_key(self) -> str:
        """Text that differs whenever the results might."""

    def apply(
        self, batch: dict[str, Values], rows: Rows, context: ReadContext
    ) -> tuple[dict[str, Values], dict[str, Field]]:
        """Decode and transform a batch as read, drawing by row. Also describes the result."""


def build(transforms: Any, fields: Mapping[str, Field]) -> Pipeline:
    """The one call upwards. It is made by name, so that this layer loads without the transforms."""
    pipeline: Pipeline = importlib.import_module("batchwell.transforms.pipeline").Pipeline(transforms, fields)
    return pipeline
