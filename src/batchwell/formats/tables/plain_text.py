"""The format "text": a row for each line of some files. Only `format=` chooses it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from batchwell.dataset.table import Source
from batchwell.errors import DataError
from batchwell.formats.api import Location, Request, paths_of
from batchwell.formats.layout.shards import folder_files
from batchwell.formats.tables.options import PlainTextOptions
from batchwell.formats.tables.placing import name_of
from batchwell.formats.tables.text_bytes import COMPRESSED_SUFFIX

Options = PlainTextOptions

_TEXT_FILE = re.compile(rf".*\.(txt|text|raw|tokens){COMPRESSED_SUFFIX}?", re.IGNORECASE)


def recognises(location: Location) -> bool:
    """Return False: lines of words may as well be a table, a list of images or a README."""
    return False


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the lines of a file, or of a folder's text files."""
    if not location.is_folder() or location.path is None:
        return describe_together([location], request)
    others = folder_files(str(location.path), despite_images=True).others
    names = list(filter(_TEXT_FILE.fullmatch, others))
    if not names:
        raise DataError(f"{location.path}: no file here ends in .txt. Pass a glob of the files.")
    source = describe_together([Location(location.path / name) for name in names], request)
    return dataclasses.replace(source, name=str(location.path), skipped=sorted(set(others) - set(names)))


def describe_together(locations: Sequence[Location], request: Request[Options]) -> Source:
    """Return the lines of several files, in the order given."""
    from batchwell.formats.tables.lines import describe_lines

    return describe_lines(name_of(locations), paths_of(locations), request.options)
