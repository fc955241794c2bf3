"""Folders that TensorFlow Datasets prepared, in ArrayRecord or TFRecord form."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from batchwell.dataset.table import Source
from batchwell.formats.shared.format import ImageOptions, Location, Request
from batchwell.formats.tfds.folders import holds_dataset

Options = ImageOptions


def recognises(location: Location) -> bool:
    source: Any = location.value
    return isinstance(source, Path) and holds_dataset(source)


def describe(location: Location, request: Request) -> Source:
    source: Any = location.value
    if not isinstance(source, Path):
        raise TypeError(f"The format 'tfds' takes the path of a folder, not a {type(source).__name__}.")
    from batchwell.formats.tfds.source import describe_folder

    return describe_folder(source, request)
