"""Reads LeRobot datasets of versions 2 and 3: a row for each frame, with its cameras, its task and its split."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from batchwell._native.arrays import Array, Rows, offsets_of, part_at
from batchwell.codecs.decoding import MAX_PIXELS
from batchwell.dataset.column import Column
from batchwell.dataset.lineage import StoredRows
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.rows import rows_of_runs
from batchwell.dataset.scanning import read_column
from batchwell.dataset.table import Source, Table
from batchwell.dataset.views import RowView, with_field
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.api import LabelOptions, Location, MediaOptions, Request, option
from batchwell.formats.columns.images import with_size
from batchwell.formats.layout.names import is_left_by_tools, lone_entry, natural_key
from batchwell.formats.lerobot.metadata import INFO, Episode, Metadata, read_metadata
from batchwell.io import paths
from batchwell.io.context import ReadContext
from batchwell.io.store import Unlisted
from batchwell.io.urls import is_url

_DROP = "or pass missing='drop' to leave such episodes out"
# Datasets are looked for among this many entries of a folder.
_MOST_ENTRIES = 1024


@dataclass(frozen=True)
class Options(MediaOptions):
    """The options of LeRobot. Those of images apply to the cameras that are stored as images."""

    missing: Literal["error", "drop"] | None = option(
        "LeRobot: error, or drop the episodes whose files or rows are absent.", metavar="WAY"
    )


@dataclass(frozen=True)
class _ParquetOptions(LabelOptions):
    """What the columns of Parquet ask for."""

    text: None = None
    multilabel: None = None


def _is_dataset(folder: str) -> bool:
    if not paths.is_file(info := os.path.join(folder, INFO)):
        return False
    with paths.open_binary(info) as file:
        return b'"codebase_version"' in file.read(1 << 20)


def _subfolders(folder: str) -> Iterator[str]:
    entries = itertools.islice(paths.scan(folder), _MOST_ENTRIES)
    return (os.path.join(folder, name) for name, is_folder in entries if is_folder and not is_left_by_tools(name))


def recognises(location: Location) -> bool:
    """Tell whether this is a folder with LeRobot's `meta/info.json`, or a folder or an archive of such folders."""
    if location.path is None or not location.is_folder():
        return False
    # If the folder cannot be listed, another format says so.
    with contextlib.suppress(PermissionError, Unlisted):
        return _is_dataset(folder := str(location.path)) or _is_dataset(min(_subfolders(folder), default=folder))
    return False


def _root_of(folder: str) -> str:
    """Return the dataset that this folder is, or that is all it holds."""
    roots = [] if _is_dataset(folder) else sorted(filter(_is_dataset, _subfolders(folder)), key=natural_key)
    if roots and not lone_entry(folder):
        raise DataError(
            f"{folder}: it is not one LeRobot dataset, but has some among its entries: "
            f"{listing(map(os.path.basename, roots))}. Open one, or a list of those that have the same fields, as in "
            f"open({roots[:2]})."
        )
    return roots[0] if roots else folder


def _is_present(episode: Episode, cameras: Sequence[str], known: dict[str, bool], drops: bool) -> bool:
    """Tell whether an episode has all its files. Unless it is to be dropped, one that lacks any is an error."""
    for path in (episode.data_path, *(episode.takes[name].path for name in cameras)):
        if path not in known:
            known[path] = paths.is_file(path)
        if not (known[path] or drops):
            raise DataError(f"{path}: the file of episode {episode.number} is absent. Fetch it, {_DROP}.")
        if not known[path]:
            return False
    return True


def _list_feature(shape: tuple[int, ...]) -> dict[str, object]:
    """Declare nested lists of this shape, as `datasets` does."""
    return {"_type": "List", "length": shape[0], "feature": _list_feature(shape[1:])} if shape else {}


def _as_lerobot_gives(column: Column) -> Column:
    """Give a vector the axis of channels, and a camera that is stored as images the size of its first."""
    field = column.field
    if field.kind is None and field.axes is None and len(field.shape) == 1 and None not in field.shape:
        return with_field(column, dataclasses.replace(field, axes="c"))
    if field.kind == "image" and column.encoded and len(column):
        # Declared shapes are often in another order, or wrong. A bad first image is an error of its own row.
        with contextlib.suppress(DataError):
            return with_size(column, column.read_rows(np.zeros(1, np.int64), ReadContext())[0].size())
    return column


def _stored_table(
    root: str, episodes: Sequence[Episode], shapes: Mapping[str, tuple[int, ...]], request: Request[Options]
) -> Table:
    """Return the rows of the episodes' Parquet files. Those may have lost the `shapes` of their lists."""
    from batchwell.formats.columnar.hub import HubLayout
    from batchwell.formats.columnar.parquet_file import ParquetShard
    from batchwell.formats.columnar.parquet_metadata import ChunkTables
    from batchwell.formats.columnar.source import describe_files

    files = list(dict.fromkeys(episode.data_path for episode in episodes))
    options = {field.name: getattr(request.options, field.name) for field in dataclasses.fields(MediaOptions)}
    of_parquet = Request(_ParquetOptions(**options), None, request.axes, request.kinds, request.new_names)
    chunks = ChunkTables(files)
    layout = HubLayout(root, root, {"": files}, {name: _list_feature(shape) for name, shape in shapes.items()})
    table = describe_files(layout, "lerobot", lambda file: ParquetShard(file, chunks), of_parquet).tables()[0]
    chunks.save()
    return table.with_columns({name: _as_lerobot_gives(column) for name, column in table.columns.items()})


def _numbers(table: Table, name: str, root: str) -> Array:
    column = table.columns.get(name)
    if column is None or column.field.shape not in ((), (1,)) or column.field.dtype.kind not in "iuf":
        raise DataError(f"{root}: its data files lack a number {name!r} for each row. Restore them from their source.")
    return np.ravel(read_column(name, column))


def _whole_episodes(table: Table, episodes: list[Episode], root: str, drops: bool) -> tuple[Table, list[Episode]]:
    """Return the rows of the episodes that have as many as the metadata says, and those episodes."""
    numbers = _numbers(table, "episode_index", root)
    order = np.argsort(numbers, kind="stable")
    wanted = [episode.number for episode in episodes]
    starts, stops = (np.searchsorted(numbers[order], wanted, side) for side in ("left", "right"))
    is_whole = stops - starts == [episode.length for episode in episodes]
    if not (drops or is_whole.all()):
        episode = episodes[is_whole.argmin()]
        count = (stops - starts)[is_whole.argmin()]
        raise DataError(
            f"{episode.data_path}: episode {episode.number} has {count:,} rows, but its length is {episode.length:,}. "
            f"Restore the file from its source, {_DROP}."
        )
    rows = order[rows_of_runs(starts[is_whole], (stops - starts)[is_whole])]
    if len(rows) < len(table) and not drops:
        row = int(np.setdiff1d(order, rows)[0])
        where = table.columns["episode_index"].locate(row)
        raise DataError(f"{where}: the metadata lacks episode {numbers[row]}. Restore it from its source, {_DROP}.")
    kept = table if np.array_equal(rows, np.arange(len(table))) else dataclasses.replace(table.take(rows), origin=None)
    return kept, [episode for episode, whole in zip(episodes, is_whole, strict=True) if whole]


def _timing_problems(table: Table, edges: Rows, fps: float, root: str) -> dict[int, str]:
    """Say why the rows of some episodes, by place, are not one for each frame."""
    steps = np.arange(len(table)) - edges[:-1].repeat(np.diff(edges))
    frames, times = (_numbers(table, name, root) for name in ("frame_index", "timestamp"))
    strays = np.flatnonzero((frames != steps) | ~(np.abs(times - steps / fps) < 0.5 / fps))
    places, firsts = np.unique(part_at(edges, strays), return_index=True)
    return {
        place: f"the episode's row {steps[row]:,} has frame_index {frames[row]:,} and the timestamp {times[row]:.3f}, "
        f"but its frame is at {steps[row] / fps:.3f} s."
        for place, row in zip(places.tolist(), strays[firsts].tolist(), strict=True)
    }


def _text_column(table: Table, name: str, texts: dict[int, str], root: str) -> Column:
    numbers, places = np.unique(_numbers(table, f"{name}_index", root), return_inverse=True)
    if absent := set(numbers.tolist()) - texts.keys():
        raise DataError(f"{root}: the metadata has no text for {name}_index {min(absent)}. Restore it from its source.")
    column = TextColumn(texts[number] for number in numbers.tolist())
    return RowView(column, places.astype(np.int64), column.field)


def _cameras(
    table: Table, names: list[str], episodes: list[Episode], fps: float, root: str, options: Options
) -> dict[str, Column]:
    if not names:
        return {}
    from batchwell.formats.lerobot.camera import Camera

    if not options.decodes or options.mode == "L":
        raise ValueError(
            f"{root}: the frames of {names[0]!r} lie in videos, and come only decoded and as they are. Leave out "
            "decode= and mode=, or leave the cameras out with fields=."
        )
    edges = offsets_of([episode.length for episode in episodes])
    timing = edges, fps, _timing_problems(table, edges, fps, root)
    return {
        name: Camera(root, [episode.takes[name] for episode in episodes], *timing, options.max_pixels or MAX_PIXELS)
        for name in names
    }


def _lineage(metadata: Metadata, episodes: list[Episode], root: str) -> Column:
    """Trace each row to its episode, so that no split parts the rows of one."""
    every_number, numbers = ([episode.number for episode in some] for some in (metadata.episodes, episodes))
    places = np.searchsorted(every_number, numbers).repeat([episode.length for episode in episodes])
    return RowView(StoredRows((root, "episodes"), len(every_number)), places, StoredRows.field)


def _with_splits(table: Table, metadata: Metadata, episodes: list[Episode], root: str) -> Source:
    """Return the source in which each split has the rows of its episodes."""
    numbers = [episode.number for episode in episodes]
    edges = offsets_of([episode.length for episode in episodes])
    spans = {
        name: range(*edges[np.searchsorted(numbers, [span.start, span.stop])].tolist())
        for name, span in metadata.splits.items()
    }
    if list(spans.values()) == [range(len(table))]:
        return Source(root, "lerobot", splits=dict.fromkeys(spans, table))
    return Source(root, "lerobot", table, {name: table.take(rows) for name, rows in spans.items()})


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the frames of a dataset. Of its videos, only the first of each camera is read."""
    root = _root_of(os.fspath(location.path or ""))
    drops = request.options.missing == "drop"
    if request.options.fps is not None:
        raise TypeError("fps= has no meaning for LeRobot, whose rows are its frames. Space the offsets of windows().")
    metadata, known = read_metadata(root), dict[str, bool]()
    cameras = list(filter(request.wants, metadata.cameras))
    if is_url(root):
        paths.survey(list({episode.takes[name].path for episode in metadata.episodes for name in cameras}))
    if episodes := [episode for episode in metadata.episodes if _is_present(episode, cameras, known, drops)]:
        table = _stored_table(root, episodes, metadata.array_shapes, request)
        table, episodes = _whole_episodes(table, episodes, root, drops)
    if not episodes:
        raise DataError(f"{root}: none of its episodes is whole. Fetch its files.")
    columns = {**table.columns, **_cameras(table, cameras, episodes, metadata.fps, root, request.options)}
    for name, texts in metadata.texts.items():
        if request.wants(name) and f"{name}_index" in columns:
            columns[name] = _text_column(table, name, texts, root)
    if absent := set(request.fields or ()) - columns.keys():
        choices = dict.fromkeys([*metadata.cameras, *columns, *metadata.texts])
        raise ValueError(f"{root}: {unknown('field', min(absent), choices)}")
    in_order = {name: columns[name] for name in [*metadata.features, *columns] if name in columns}
    table = dataclasses.replace(table, columns=in_order, lineage=_lineage(metadata, episodes, root))
    source = _with_splits(table, metadata, episodes, root)
    if count := len(metadata.episodes) - len(episodes):
        return dataclasses.replace(source, dropped=[f"{count:,} episodes lack files or rows, and are left out."])
    return source
