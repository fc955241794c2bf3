"""Folders that TensorFlow Datasets prepared, in ArrayRecord or TFRecord form."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from batchwell.dataset.table import Source
from batchwell.formats.request import Request
from batchwell.formats.tfds.folders import holds_dataset


def recognises(source: Any) -> bool:
    return isinstance(source, Path) and holds_dataset(source)


def describe(source: Any, request: Request) -> Source:
    if not isinstance(source, Path):
        raise TypeError(f"The format 'tfds' takes the path of a folder, not a {type(source).__name__}.")
    from batchwell.formats.tfds.source import describe_folder

    return describe_folder(source, request)
