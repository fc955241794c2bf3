"""The format "list": a line for each image, with its path and any labels, and no header."""

from __future__ import annotations

from collections.abc import Sequence

from batchwell.dataset.table import Source
from batchwell.formats.api import Location, Request
from batchwell.formats.layout.names import is_media_name
from batchwell.formats.tables.options import TextOptions
from batchwell.formats.tables.recognition import first_lines
from batchwell.formats.tables.text_file import split_line

Options = TextOptions


def recognises(location: Location) -> bool:
    """Tell whether `location` is text whose first line has an image's name."""
    lines = first_lines(location)
    if not lines or lines[0][0] in "#{[<":
        return False
    return is_media_name(split_line(lines[0])[0])


def describe(location: Location, request: Request[TextOptions]) -> Source:
    """Return the images that a list names, with its other columns."""
    return describe_together([location], request)


def describe_together(locations: Sequence[Location], request: Request[TextOptions]) -> Source:
    """Return the rows of several lists, in the order given."""
    from batchwell.formats.tables.lists import class_index
    from batchwell.formats.tables.reading import describe_files

    if request.options.classes is None and (names := class_index(str(locations[0].path))):
        request = request.with_options(classes=tuple(names.values()))
    return describe_files(locations, request, "list")
