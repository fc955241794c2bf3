"""The format "table": CSV, TSV, JSON, xlsx, a pandas DataFrame, or a folder of images with metadata."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request
from batchwell.formats.layout.corpora import corpus_tables
from batchwell.formats.layout.metadata_files import described_folder
from batchwell.formats.layout.names import is_media_name, wrapper_in_archive
from batchwell.formats.layout.words import is_path_heading
from batchwell.formats.tables.options import TextOptions
from batchwell.formats.tables.recognition import first_lines, is_frame, is_json, is_workbook, key_of_rows
from batchwell.formats.tables.text_file import DELIMITED_SUFFIXES, find_separator
from batchwell.io.urls import as_path

Options = TextOptions


def recognises(location: Location) -> bool:
    """Tell whether `location` is a DataFrame, a workbook, text in columns, JSON rows, or a folder with metadata."""
    if is_frame(location.value) or is_workbook(location):
        return True
    name = str(location.path)
    if location.is_folder():
        return described_folder(name) is not None or bool(corpus_tables(name))
    if (lines := first_lines(location)) is None:
        return False
    if name.lower().endswith(DELIMITED_SUFFIXES) or is_json(name, lines) or key_of_rows(name, lines):
        return True
    if not lines or lines[0][0] in "{[<":  # JSON, XML and HTML have commas too
        return False
    if any(map(is_media_name, re.split(r"[^\w.]", lines[-1]))) or any(map(is_path_heading, lines[0].split(","))):
        return True
    return len(lines) > 1 and find_separator(lines) is not None


def describe(location: Location, request: Request[TextOptions]) -> Source:
    """Return the columns of a table, and any images that it names."""
    if location.is_folder() and not is_workbook(location) and (folder := described_folder(str(location.path))):
        from batchwell.formats.tables.metadata import describe_folder

        return describe_folder(str(location.path), folder, request)
    if location.is_folder() and (tables := corpus_tables(str(location.path))):
        root = request.options.root or wrapper_in_archive(str(location.path)) or location.path
        source = describe_together([Location(as_path(table)) for table in tables], request.with_options(root=root))
        # Common Voice's users know its split as "dev".
        splits = {"dev" if split == "validation" else split: table for split, table in source.splits.items()}
        return dataclasses.replace(source, name=str(location.path), splits=splits)
    return describe_together([location], request)


def _is_json(location: Location) -> bool:
    return location.is_file() and is_json(str(location.path), first_lines(location) or [])


def _refuse_wrapped_rows(location: Location) -> None:
    path = str(location.path)
    if key := key_of_rows(path, first_lines(location) or []):
        raise DataError(
            f"{path}: the file is one JSON object, and its rows seem to lie under the key {key!r}. Save them as a list "
            f"of their own, and open that: `Path('rows.json').write_text(json.dumps(json.loads(Path({path!r})"
            f".read_bytes())[{key!r}]))`."
        )


def describe_together(locations: Sequence[Location], request: Request[TextOptions]) -> Source:
    """Return the rows of several tables, in the order given, with one type for each column."""
    # Shards are named alike, and to look into each might take a request.
    examples = {re.sub("[0-9]+", "", str(location.path)): location for location in reversed(locations)}
    if all(map(_is_json, examples.values())):
        from batchwell.formats.tables.json_tables import describe_json

        return describe_json(locations, request)
    from batchwell.formats.tables.reading import describe_files

    for location in examples.values():
        _refuse_wrapped_rows(location)
    return describe_files(locations, request, "table")
