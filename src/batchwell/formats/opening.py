"""`batchwell.open`: from a path, a glob or a list of files to a Dataset."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from batchwell.dataset.dataset import Dataset
from batchwell.dataset.splits import select_split
from batchwell.dataset.table import Source, Table, join_tables
from batchwell.errors import DataError, listing
from batchwell.formats.naming import Naming
from batchwell.formats.natural import natural_key
from batchwell.formats.registry import find_format


def _expand(source: Any) -> list[Any]:
    """The paths or open objects that `source` stands for."""
    if isinstance(source, list | tuple):
        if not source:
            raise ValueError("The list of sources is empty.")
        found = [item for entry in source for item in _expand(entry)]
        return (
            sorted(found, key=lambda path: natural_key(str(path))) if all(isinstance(p, Path) for p in found) else found
        )
    if not isinstance(source, str | os.PathLike):
        return [source]
    text = os.path.expanduser(os.fspath(source))
    if "://" in text:
        raise ValueError(f"{text}: sources with :// are not supported. Copy or mount the data, and pass its path.")
    if os.path.exists(text):
        return [Path(text).absolute()]
    matches = sorted(glob.glob(text, recursive=True), key=natural_key)
    if not matches:
        cause = "no file matches this pattern" if glob.has_magic(text) else "no such file or folder"
        raise DataError(f"{text}: {cause}. Check the path; a relative one starts at {os.getcwd()}.")
    return [Path(match).absolute() for match in matches]


def _join(sources: Sequence[Source]) -> Source:
    """Several files as one source, split by split."""
    first = sources[0]
    if len(sources) == 1:
        return first
    for source in sources:
        if bool(source.splits) != bool(first.splits):
            raise DataError(
                f"{source.name} has the splits {listing(source.splits)}, but {first.name} has {listing(first.splits)}. "
                "Open them one by one, and join them with batchwell.concat."
            )
    name = f"{first.name} and {len(sources) - 1:,} more"
    if not first.splits:
        return Source(name, first.format, join_tables([s.tables()[0] for s in sources], [s.name for s in sources]))
    splits = {}
    for split in dict.fromkeys(split for source in sources for split in source.splits):
        having = [source for source in sources if split in source.splits]
        try:
            joined = join_tables([source.splits[split] for source in having], [source.name for source in having])
            splits[split] = Table(joined.columns, None, joined.shards, joined.stems, joined.problem)
        except DataError as error:
            splits[split] = Table(having[0].splits[split].columns, problem=str(error))
    return Source(name, first.format, splits=splits)


def open(
    source: Any,
    *,
    split: str | None = None,
    fields: Sequence[str] | Mapping[str, str] | None = None,
    format: str | None = None,
    axes: Mapping[str, str] | None = None,
    kinds: Mapping[str, str] | None = None,
    **options: Any,
) -> Dataset:
    """Open data where it lies. Files are only read, never changed or executed.

    Args:
        source: A path, an open h5py.File, a DataFrame, or a glob or list of files, which join in natural order.
        split: A split expression, such as "train[:10%]+test". A source with several splits needs one before it is read.
        fields: The names to keep, or a mapping of new name to name or path in the source. Sets the fields' order.
        format: Overrides the format found from the content.
        axes: Letters for the axes of a field's samples, such as {"x": "hwc"}. An "n" marks the stored axis of rows.
        kinds: What a field is, "image" or "mask".
        options: Those of the format, such as `records`, `root`, `classes` or `mode`.

    Raises:
        DataError: The data is bad, or ambiguous; the message then gives the argument that settles it.
    """
    naming = Naming(fields, axes, kinds)
    request = naming.request(options)
    sources = []
    for item in _expand(source):
        try:
            sources.append(naming.apply(find_format(item, format).describe(item, request)))
        except PermissionError as error:
            raise DataError(f"{error.filename or item}: permission denied. Make it readable.") from error
    found = _join(sources)
    return Dataset(found, None if split is None else select_split(found, split))
