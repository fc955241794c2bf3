"""Which column of a table names the images."""

from __future__ import annotations

from collections.abc import Collection

from batchwell.errors import DataError, listing
from batchwell.formats.shared.cells import Cells, Sheet
from batchwell.formats.shared.file_names import is_image_name
from batchwell.formats.tables.finder import ImageFinder
from batchwell.formats.tables.header import is_path_heading

_SAMPLED_ROWS = 32


def _sample(cells: Cells) -> list[str]:
    return [text for text in cells.values[:: max(1, len(cells.values) // _SAMPLED_ROWS)] if text]


def image_columns(sheet: Sheet, finder: ImageFinder, excluded: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """The likeliest of the columns in which images were found, and the columns that only look as if they name some."""
    samples = {name: _sample(cells) for name, cells in sheet.columns.items() if name not in excluded}
    with_extension = [name for name, texts in samples.items() if any(map(is_image_name, texts))]
    usual = [name for name in samples if is_path_heading(name)]
    found = [name for name, texts in samples.items() if any(map(finder.has, texts))]
    # The labels 0 and 1 are not the images 0.png and 1.png, however many of the real ones are missing.
    named = [name for name in found if not (with_extension or usual) or not all(map(str.isdigit, samples[name]))]
    likeliest = [name for name in found if name in with_extension] or [name for name in found if name in usual] or named
    return likeliest, with_extension + usual


def find_path_column(sheet: Sheet, finder: ImageFinder, excluded: Collection[str]) -> str:
    found, seeming = image_columns(sheet, finder, excluded)
    if len(found) > 1:
        choices = " or ".join(f"path_column={name!r}" for name in found[:4])
        raise DataError(f"{sheet.source}: the columns {listing(found)} all name images. Choose with {choices}.")
    if not found and not seeming:
        first = next(iter(sheet.columns.values()))
        raise DataError(
            f"{sheet.source}: none of the columns {listing(sheet.columns)} names images under {finder.root}: "
            f"{first.shown(0)} on {first.line(0)}, for one, is missing there. If this is a label table, pass the "
            "images' folder as root=, and their column as path_column=."
        )
    return (found or seeming)[0]
