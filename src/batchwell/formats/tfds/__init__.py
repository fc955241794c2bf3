"""Reads folders that TensorFlow Datasets prepared, and TFRecord and ArrayRecord files without metadata.

`metadata` and `features` read a folder's JSON, `shards` and `array_record` fetch records, and `examples` parses them.
`columns` makes fields of the features, and `inference` finds them where nothing declares them. Of the formats, this
package imports only `api`, `columns` and `layout`.
"""

from __future__ import annotations

from batchwell.dataset.table import Source
from batchwell.formats.api import Location, MediaOptions, Request
from batchwell.formats.tfds.metadata import holds_dataset

Options = MediaOptions


def recognises(location: Location) -> bool:
    """Tell whether a prepared dataset lies at or under `location`."""
    return location.path is not None and holds_dataset(location.path)


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the splits and features of a prepared dataset."""
    from batchwell.formats.tfds.columns import describe_folder

    return describe_folder(location.required_path(), request)
