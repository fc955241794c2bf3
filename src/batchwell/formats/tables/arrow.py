"""Reads Arrow: files and streams, the folders that `save_to_disk` writes, and tables that are in hand."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

from batchwell.dataset.table import Source
from batchwell.formats.api import Location, Request
from batchwell.formats.columnar import hub
from batchwell.formats.layout.shards import ARROW_SUFFIXES
from batchwell.formats.tables.options import HubOptions

Options = HubOptions

# A stream has no signature, but starts with a mark, the size of its schema and a small offset.
_START = re.compile(rb"ARROW1|\xff{4}...\0[\x04-\x20]\0\0\0", re.DOTALL)
_START_BYTES = 12
_IN_HAND = {"pyarrow": ("Table", "RecordBatch"), "datasets": ("Dataset", "DatasetDict")}


def _is_in_hand(value: object) -> bool:
    kinds = (getattr(sys.modules.get(module), name, None) for module, names in _IN_HAND.items() for name in names)
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in kinds)


def recognises(location: Location) -> bool:
    """Tell whether this is an Arrow file or table, or a folder of such files."""
    if location.path is None:
        return _is_in_hand(location.value)
    if (
        location.is_file()
        and (file := location.file()).size >= _START_BYTES
        and _START.match(file.read(0, _START_BYTES))
    ):
        return True
    return hub.is_saved(location) or hub.holds_tables(location, ARROW_SUFFIXES)


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the columns and splits of a file, a folder or a table."""
    if not _is_in_hand(location.value):
        return describe_together([location], request)
    from batchwell.formats.tables.stored import describe_in_hand

    return describe_in_hand(location.value, request)


def describe_together(locations: Sequence[Location], request: Request[Options]) -> Source:
    """Return the columns and splits of some files, in the order given."""
    from batchwell.formats.columnar.arrow_file import ArrowShard
    from batchwell.formats.tables.stored import describe_files

    layout = hub.read_layout(locations, ARROW_SUFFIXES, request.options.config)
    return describe_files(layout, "arrow", ArrowShard, request)
