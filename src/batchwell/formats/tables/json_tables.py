"""Opens JSON Lines and JSON lists, whose rows stay in their files, and gives them the meaning of any other table."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from batchwell._native.arrays import ceil_div, offsets_of, part_at
from batchwell.dataset.field import Field
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.table import Source
from batchwell.formats.api import Location, Request
from batchwell.formats.columnar.fields import Fields
from batchwell.formats.tables.cell_types import SAMPLED_CELLS, BadCell, as_dates, iso_type, seem_dates
from batchwell.formats.tables.finder import ImageFinder, root_of
from batchwell.formats.tables.json_columns import JsonShard
from batchwell.formats.tables.json_types import Summary, summarise, too_many_keys
from batchwell.formats.tables.meaning import Meaning
from batchwell.formats.tables.options import TextOptions
from batchwell.formats.tables.part import leaf_names
from batchwell.formats.tables.piece import Piece
from batchwell.formats.tables.placing import by_split, name_of
from batchwell.formats.tables.records import RecordFile, Records, open_files, without_bad_rows
from batchwell.formats.tables.roles import Roles
from batchwell.formats.tables.text_file import NoRows
from batchwell.io.context import ReadContext


def _merged_summary(name: str, files: Mapping[str, RecordFile]) -> tuple[Summary, dict[str, set[str]]]:
    """Return what all the files have shown, and the keys of each. The files give up their summaries to save memory."""
    summary, keys = Summary(), {}
    for path, file in files.items():
        file_summary = Summary.from_json(file.summary)
        summary.merge(file_summary)
        keys[path], file.summary = set(file_summary.row.members), None
    if summary.row.is_too_large:
        raise too_many_keys(name)
    return summary, keys


def _splits(keys: Mapping[str, set[str]]) -> dict[str | None, list[str]]:
    """Return the paths of each split, without the files that have no keys. Each split needs a file that has some."""
    splits = {}
    for split, paths in by_split(list(keys)).items():
        splits[split] = [path for path in paths if keys[path]]
        if not splits[split]:
            raise NoRows(paths[0])
    return splits


def _read_dates(name: str, pieces: Sequence[Piece], sample: list[str], roles: Roles, order: str | None) -> None:
    """Read a column of dates such as 1/2/2024 whole, since only all of them may tell the day from the month."""
    texts = [piece.columns[name].read(np.arange(len(piece.table)), ReadContext()) for piece in pieces]
    cells, starts = pa.array(itertools.chain(*texts), pa.string()), offsets_of(list(map(len, texts)))
    try:
        dates = as_dates(cells, sample, order)
    except BadCell as error:
        place = int(part_at(starts, error.row))
        raise error.refusal(pieces[place].locate(error.row - starts[place]), name, cells, roles.text) from None
    if dates is not None:
        for piece, values in zip(pieces, np.split(dates.to_numpy(zero_copy_only=False), starts[1:-1]), strict=True):
            piece.columns[name] = MemoryColumn(values, Field(values.dtype, ()))


def describe_json(locations: Sequence[Location], request: Request[TextOptions]) -> Source:
    """Return the source that some JSON files make together. All of them have one type for each key."""
    options, name = request.options, name_of(locations)
    options.refuse(("separator", "header", "sheet"), "JSON")
    paths = [str(location.path) for location in locations]
    files = dict(zip(paths, open_files(paths, options.encoding, summarise), strict=True))
    summary, keys = _merged_summary(name, files)
    kinds = {key: node.type() for key, node in summary.row.members.items()}
    splits = _splits(keys)

    def sample(key: str) -> list[str]:
        cells = summary.samples.get(key, []) if kinds.get(key) in (pa.string(), pa.int64()) else []
        return cells[:: max(1, ceil_div(len(cells), SAMPLED_CELLS))]

    # A table's images are looked for from its own folder.
    finder_at = functools.cache(lambda folder: ImageFinder(root_of(folder, options.root)))
    finders = {str(location.path): finder_at(str(location.path.parent)) for location in locations if location.path}
    roles = Roles(name, [leaf for key, kind in kinds.items() for leaf in leaf_names(key, kind)], sample, request)
    roles.find_images(finders[next(iter(splits.values()))[0]], kinds)
    roles.find_lone_label()
    untyped = [key for key in kinds if kinds[key] == pa.string() and key not in {*roles.as_written, *roles.classes}]
    kinds |= {key: kind for key in untyped if (kind := iso_type(sample(key)))}
    kinds |= {key: pa.string() for key in roles.as_written if kinds.get(key) == pa.null()}

    # Neighbouring files of a split are one shard, unless they name images from different folders.
    has_images = roles.path is not None or bool(roles.files)
    shards: dict[JsonShard, str | None] = {}
    for split, split_paths in splits.items():
        split_keys = set().union(*(keys[path] for path in split_paths))
        split_kinds = {key: kind for key, kind in kinds.items() if key in split_keys}
        for _, run in itertools.groupby(split_paths, lambda path: finders[path] if has_images else None):
            shards[JsonShard(Records([files[path] for path in run]), summary, split_kinds, roles.text)] = split

    plain_request = dataclasses.replace(request.with_options(text=roles.text), fields=roles.needed())
    fields = Fields(plain_request, list(shards), {}, None)
    pieces, dropped = [], []
    for shard, split in shards.items():
        table = shard.records.table(fields.columns([shard], shard.records))
        locate: Callable[[int], str] = shard.records.locate
        if options.missing == "drop":
            table, locate, counts = without_bad_rows(table, shard.records, shard.columns_in_use())
            dropped += counts
        pieces.append(Piece(shard.name, split, table, finders[shard.name], locate))
    for key in untyped:
        having = [piece for piece in pieces if key in piece.columns]
        if having and kinds[key] == pa.string() and seem_dates(sample(key)):
            _read_dates(key, having, sample(key), roles, options.date_order)
    source = Meaning(pieces, roles, request).source(name, "table")
    return dataclasses.replace(source, dropped=[*dropped, *source.dropped])
