"""Reads folders that TensorFlow Datasets prepared, in ArrayRecord or TFRecord form."""

from __future__ import annotations

from batchwell.dataset.table import Source
from batchwell.formats.api import ImageOptions, Location, Request
from batchwell.formats.tfds.metadata import holds_dataset

Options = ImageOptions


def recognises(location: Location) -> bool:
    return location.path is not None and holds_dataset(location.path)


def describe(location: Location, request: Request[Options]) -> Source:
    from batchwell.formats.tfds.columns import describe_folder

    if location.path is None:
        raise TypeError(f"The format 'tfds' takes the path of a folder, not a {type(location.value).__name__}.")
    return describe_folder(location.path, request)
