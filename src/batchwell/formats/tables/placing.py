"""Names some text files as one source, and puts them in the splits that their names show."""

from __future__ import annotations

from collections.abc import Sequence

from batchwell.errors import first_and_count
from batchwell.formats.api import Location
from batchwell.formats.layout.shards import names_of_given, split_of_each, splits_of_given


def name_of(locations: Sequence[Location]) -> str:
    """Return what messages call some files."""
    return first_and_count(locations[0].path or "DataFrame", len(locations))


def by_split(paths: Sequence[str]) -> dict[str | None, list[str]]:
    """Return the paths of each split. A lone file, or several whose names show no split, are under None."""
    has_splits = len(paths) > 1 and split_of_each(names_of_given(paths), by_hub_names=True) is not None
    return {**splits_of_given(paths)} if has_splits else {None: list(paths)}  # type: ignore[dict-item]
