"""Reads Parquet: files, and folders as Hugging Face lays them out."""

from __future__ import annotations

from collections.abc import Sequence

from batchwell.dataset.table import Source
from batchwell.formats.api import Location, Request
from batchwell.formats.columnar import hub
from batchwell.formats.layout.shards import PARQUET_SUFFIXES
from batchwell.formats.tables.options import HubOptions

Options = HubOptions


def recognises(location: Location) -> bool:
    """Tell whether this is a Parquet file, or a folder of them."""
    if location.path is None:
        return False
    is_named = location.path.suffix == ".parquet" and location.is_file()
    return is_named or location.starts_with(b"PAR1") or hub.holds_tables(location, PARQUET_SUFFIXES)


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the columns and splits of a file or a folder."""
    return describe_together([location], request)


def describe_together(locations: Sequence[Location], request: Request[Options]) -> Source:
    """Return the columns and splits of some files, in the order given."""
    from batchwell.formats.columnar.parquet_file import ParquetShard
    from batchwell.formats.columnar.parquet_metadata import ChunkTables
    from batchwell.formats.tables.stored import describe_files

    layout = hub.read_layout(locations, PARQUET_SUFFIXES, request.options.config)
    tables = ChunkTables([path for paths in layout.splits.values() for path in paths])
    source = describe_files(layout, "parquet", lambda file: ParquetShard(file, tables), request)
    tables.save()
    return source
