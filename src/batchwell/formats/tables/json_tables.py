"""Opens JSON Lines and JSON lists, whose rows stay in their files, and gives them the meaning of any other table."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwell.dataset.field import Field
from batchwell.dataset.memory import MemoryColumn
from batchwell.dataset.table import Source
from batchwell.formats.api import Location, Request
from batchwell.formats.columnar.fields import Fields
from batchwell.formats.tables import cell_types
from batchwell.formats.tables.finder import ImageFinder, root_of
from batchwell.formats.tables.json_columns import JsonShard
from batchwell.formats.tables.json_types import Summary, summarise, too_many_keys
from batchwell.formats.tables.meaning import Meaning, Piece
from batchwell.formats.tables.options import TextOptions
from batchwell.formats.tables.part import leaf_names
from batchwell.formats.tables.placing import by_split, name_of
from batchwell.formats.tables.records import Records, open_files
from batchwell.formats.tables.roles import Roles
from batchwell.formats.tables.text_file import NoRows
from batchwell.io.context import ReadContext

_SAMPLED_CELLS = 32


def _with_dates(name: str, pieces: Sequence[Piece], sample: list[str], roles: Roles, order: str | None) -> None:
    """Read a column whole if it has dates such as 1/2/2024, since only all of them may tell the day from the month."""
    pieces = [piece for piece in pieces if name in piece.columns]
    texts = [piece.columns[name].read(np.arange(len(piece.table)), ReadContext()) for piece in pieces]
    cells, starts = pa.array(itertools.chain(*texts), pa.string()), np.cumsum([0, *map(len, texts)])
    try:
        dates = cell_types.as_dates(cells, sample, order)
    except cell_types.BadCell as error:
        place = int(np.searchsorted(starts, error.row, side="right")) - 1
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
    summary, keys = Summary(), {}
    for path, file in files.items():
        summary.merge(own := Summary.from_json(file.summary))
        keys[path], file.summary = set(own.row.members), None
    if summary.row.is_too_large:
        raise too_many_keys(name)
    kinds = {key: place.type() for key, place in summary.row.members.items()}

    def sample(key: str) -> list[str]:
        cells = summary.samples.get(key, []) if kinds.get(key) in (pa.string(), pa.int64()) else []
        return cells[:: 1 + (len(cells) - 1) // _SAMPLED_CELLS or 1]

    # A table's images are looked for from its own folder.
    finder_at = functools.cache(lambda folder: ImageFinder(root_of(folder, options.root)))
    finders = {str(location.path): finder_at(str(location.path.parent)) for location in locations if location.path}
    splits = {split: [path for path in some if keys[path]] or some for split, some in by_split(paths).items()}
    if empty := next((some[0] for some in splits.values() if not keys[some[0]]), None):
        raise NoRows(empty)
    roles = Roles(name, [leaf for key, kind in kinds.items() for leaf in leaf_names(key, kind)], sample, request)
    roles.find_images(finders[next(iter(splits.values()))[0]], kinds)
    roles.find_lone_label()
    as_written = {roles.path, roles.split, *roles.text, *roles.tags, *roles.files}
    texts = [key for key, kind in kinds.items() if kind == pa.string() and key not in (*as_written, *roles.classes)]
    kinds |= {key: pa.string() for key in as_written if key and kinds.get(key) == pa.null()}
    kinds |= {key: kind for key in texts if (kind := cell_types.iso_type(sample(key)))}
    placed = []
    for split, split_paths in splits.items():
        present = set().union(*(keys[path] for path in split_paths))
        split_kinds = {key: kind for key, kind in kinds.items() if key in present}
        has_images = roles.path is not None or bool(roles.files)
        for _, run in itertools.groupby(split_paths, lambda path: has_images and finders[path]):  # noqa: B023
            run_paths = list(run)
            shard = JsonShard(Records([files[path] for path in run_paths]), summary, split_kinds, roles.text)
            placed.append((shard, split, finders[run_paths[0]]))
    plain_request = dataclasses.replace(request.with_options(text=roles.text), fields=roles.needed())
    fields = Fields(plain_request, [shard for shard, _, _ in placed], {}, None)
    pieces = [
        Piece(
            shard.name, split, shard.records.table(fields.columns([shard], shard.records)), finder, shard.records.locate
        )
        for shard, split, finder in placed
    ]
    for key in texts:
        if (
            kinds[key] == pa.string()
            and any(key in piece.columns for piece in pieces)
            and cell_types.seem_dates(sample(key))
        ):
            _with_dates(key, pieces, sample(key), roles, options.date_order)
    return Meaning(pieces, roles, request).source(name, "table")
