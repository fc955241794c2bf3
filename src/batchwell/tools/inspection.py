"""Gathers the facts that `batchwell info` reports: what a sample is, how it is stored, and what a shuffle costs."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.dataset import Dataset, source_of, table_of
from batchwell.dataset.episodes import EpisodeColumn, flat_steps
from batchwell.dataset.field import TIMED_KINDS, Field, summary
from batchwell.dataset.matrices import leaves
from batchwell.dataset.table import Table
from batchwell.dataset.windows import window_columns
from batchwell.errors import DataError
from batchwell.loader.budget import divide_memory
from batchwell.loader.ordering import shuffled_stream
from batchwell.order.block_streams import BlockShuffled, PoolShuffled
from batchwell.tools.recordings import RecordingFacts, recording_facts
from batchwell.tools.roles import holds_edges, holds_tokens, is_packed, is_volume
from batchwell.tools.splits import checked_table, unwritten_rows
from batchwell.tools.traffic import TrafficFigures, estimated_traffic

# Planning a shuffle takes memory for every row, and a small file can claim any number.
_MOST_PLANNED_ROWS = 50_000_000
_MOST_NAMED_FIELDS = 6
_SAMPLE_OF_FORMAT = {
    "folder": "one image file",
    "lerobot": "one frame of an episode",
    "list": "one line of the list, with the image that it names",
    "table": "one row of the table, with any images that it names",
    "text": "one line",
    "parquet": "one row of the table",
    "arrow": "one row of the table",
    "tar": "the neighbouring members that share a key",
    "tfds": "one example",
    "tfrecord": "one record",
    "array_record": "one record",
    "mds": "one sample of a shard",
    "patterns": "one file for each pattern, paired by name",
    "hdf5": "one row of each array",
    "numpy": "one row of each array",
    "netcdf3": "one row of each array",
    "zarr": "one row of each array",
    "binary": "one row of the file",
    "coco": "one image, with its objects",
    "yolo": "one image, with its objects",
    "voc": "one image, with its objects",
}


class RowKind(enum.Enum):
    """What a row is, where its fields tell more than its format does. Each value completes "A sample is"."""

    PATCH = "one patch of a volume"
    WINDOW = "one window of an episode"
    SEQUENCE = "one sequence of packed documents"
    TOKEN = "one token"
    DOCUMENT = "one document"
    GRAPH = "one graph"
    EPISODE = "one episode"
    RUN = "one run of items, between two offsets"


@dataclass(frozen=True)
class FieldFacts:
    """The facts of one field. Its storage is that of the split where it is slowest to read."""

    field: Field
    storage: Storage
    row_bytes: int
    # Whether its rows can only be decoded together with others.
    in_blocks: bool
    splits: tuple[str, ...]
    # How many rows were never written, in all its splits, or None if there are too many rows to look.
    unwritten: int | None
    recordings: RecordingFacts | None


@dataclass(frozen=True)
class EpisodeFacts:
    """The number of a split's episodes, and their lengths in steps."""

    count: int
    steps: int
    shortest: int
    median: int
    longest: int


@dataclass(frozen=True)
class SplitFacts:
    """How a split would be shuffled, or the problem that keeps it from being read."""

    rows: int
    problem: str | None = None
    # What shuffle=True would pick, "full" or "blocks", or None if that is not known.
    shuffle: str | None = None
    # The bytes of decoded chunks that a full shuffle has to cache.
    chunk_bytes: int = 0
    blocks_in_window: float | None = None
    episodes: EpisodeFacts | None = None
    traffic: TrafficFigures | None = None


@dataclass(frozen=True)
class SourceFacts:
    """The facts of all the splits and fields of a source."""

    source: str
    format: str
    splits: dict[str, SplitFacts]
    fields: dict[str, FieldFacts]
    # A sentence that says what one sample is.
    sample: str
    row_kind: RowKind | None
    skipped: list[str]

    @property
    def amplification(self) -> float:
        """The bytes that are decoded for each byte of a row that is read alone."""
        sizes = [max(1, facts.row_bytes) for facts in self.fields.values()]
        return float(np.average([facts.storage.amplification for facts in self.fields.values()], weights=sizes))


def _row_kind(table: Table) -> RowKind | None:
    fields = {name: column.field for name, column in table.columns.items()}
    if table.episodes is not None:
        return RowKind.PATCH if any(map(is_volume, fields.values())) else RowKind.WINDOW
    if is_packed(fields):
        return RowKind.SEQUENCE
    token_shapes = [field.shape for name, field in fields.items() if holds_tokens(name, field)]
    if token_shapes == [()] and len(fields) == 1:
        return RowKind.TOKEN
    if any(holds_edges(name, field) for name, field in fields.items()):
        return RowKind.GRAPH
    ragged = list(filter(flat_steps, table.columns.values()))
    if not ragged:
        return None
    if any(token_shapes):
        return RowKind.DOCUMENT
    return RowKind.EPISODE if any(isinstance(leaf, EpisodeColumn) for leaf in leaves(ragged[0])) else RowKind.RUN


def _lengths_of_records(table: Table, columns: list[Column], lengths: list[Rows]) -> Rows | None:
    """Return the lengths of the rows, if they are records or files that look like episodes."""
    if table.stems is None and not any(column.storage().layout == "records" for column in columns):
        return None
    # Records are episodes if two of their arrays are equally long, give or take a last observation.
    for shorter, longer in itertools.combinations(sorted(lengths, key=np.sum), 2):
        if shorter.max() > 1 and np.abs(longer - shorter).max() <= 1:
            return shorter
    return next((sizes for sizes in lengths if sizes.min() < sizes.max()), None)


def _episode_lengths(table: Table) -> Rows | None:
    """Return the lengths of the episodes that the rows are, or are cut from, if metadata shows that there are any."""
    columns, row_kind = table.columns.values(), _row_kind(table)
    if row_kind not in (None, RowKind.WINDOW, RowKind.EPISODE):
        return None
    for parts in map(window_columns, columns):
        if parts and parts[0].cuts:
            return np.concatenate([part.sizes[:, part.cuts[0].axis] for part in parts if part.cuts])
    if any(column.field.kind == "boxes" for column in columns):
        return None
    with_steps = [column for column in columns if has_steps(column.field) and not column.encoded]
    all_sizes = (column.sizes_on_axis(0) for column in with_steps)
    lengths = [sizes for sizes in all_sizes if sizes is not None and len(sizes)]
    if row_kind is RowKind.EPISODE:
        return min(lengths, key=np.sum, default=None)
    return _lengths_of_records(table, with_steps, lengths)


def has_steps(field: Field) -> bool:
    """Tell whether the first axis of a sample may be time."""
    return bool(field.shape) and (field.axes or "t")[0] == "t"


def _episode_facts(table: Table) -> EpisodeFacts | None:
    if len(table) > _MOST_PLANNED_ROWS and not table.episodes:
        return None
    lengths = _episode_lengths(table)
    if lengths is None:
        return None
    return EpisodeFacts(len(lengths), *map(int, (lengths.sum(), lengths.min(), np.median(lengths), lengths.max())))


def _in_blocks(column: Column) -> bool:
    return len(column) > 1 and column.blocks(np.array([0, len(column) - 1])) is not None


def _shuffle_facts(table: Table, memory: int) -> SplitFacts:
    length = len(table)
    chunk_bytes = length * sum(column.row_bytes() for column in table.columns.values() if _in_blocks(column))
    if length > _MOST_PLANNED_ROWS and table.episodes is None:
        return SplitFacts(length, None, "full" if chunk_bytes <= memory else None, chunk_bytes)
    budget = divide_memory(table.columns, length, memory)
    stream = shuffled_stream(budget, True, 0)
    mixed = stream.blocks_at_once if isinstance(stream, BlockShuffled | PoolShuffled) else None
    return SplitFacts(length, None, stream.mode, chunk_bytes, mixed, traffic=estimated_traffic(table.columns, budget))


def _slowness(column: Column) -> tuple[float, bool, int]:
    storage = column.storage()
    return storage.amplification, bool(storage.fallback), len(column)


def _field_facts(columns: Mapping[str, Column]) -> FieldFacts:
    """Describe a field, given its column in each split."""
    slowest = max(columns.values(), key=_slowness)
    unwritten = None
    if sum(map(len, columns.values())) <= _MOST_PLANNED_ROWS:
        unwritten = sum(len(rows) for column in columns.values() for rows in unwritten_rows(column))
    return FieldFacts(
        field=slowest.field,
        storage=slowest.storage(),
        row_bytes=slowest.row_bytes(),
        in_blocks=_in_blocks(slowest),
        splits=tuple(columns),
        unwritten=unwritten,
        recordings=recording_facts(slowest),
    )


def _sample_sentence(format_name: str, table: Table, fields: Mapping[str, FieldFacts]) -> str:
    """Say what one sample is, and what its first few fields hold."""
    if row_kind := _row_kind(table):
        sample = row_kind.value
    elif any(facts.storage.layout == "records" for facts in fields.values()):
        sample = "one record, which has a name of its own"
    elif format_name == "folder" and any(facts.field.kind in TIMED_KINDS for facts in fields.values()):
        sample = "one recording"
    elif format_name in ("hdf5", "netcdf3", "numpy", "zarr") and table.stems is not None:
        sample = "one whole file, group or array"
    else:
        sample = _SAMPLE_OF_FORMAT.get(format_name, "one row")
    clauses = [f"{name!r} is {summary(facts.field)}" for name, facts in fields.items()][:_MOST_NAMED_FIELDS]
    if len(fields) > len(clauses):
        clauses.append(f"and there are {len(fields) - len(clauses):,} more fields")
    return f"A sample is {sample}: {'; '.join(clauses)}."


def inspect(datasets: Mapping[str, Dataset], memory: Mapping[str, int]) -> SourceFacts:
    """Describe the splits of one source. `memory` maps each split to the memory limit of its loader."""
    splits = {}
    columns_by_field: dict[str, dict[str, Column]] = {}
    for split, dataset in datasets.items():
        for name, column in table_of(dataset).columns.items():
            columns_by_field.setdefault(name, {})[split] = column
        try:
            table = checked_table(split, dataset)
            splits[split] = dataclasses.replace(_shuffle_facts(table, memory[split]), episodes=_episode_facts(table))
        except DataError as error:
            splits[split] = SplitFacts(len(dataset), str(error))
    first = next(iter(datasets.values()))
    source, table = source_of(first), table_of(first)
    if not columns_by_field:
        raise DataError(f"{source.name}: there are no fields to read.")
    fields = {name: _field_facts(columns) for name, columns in columns_by_field.items()}
    sample = _sample_sentence(source.format, table, fields)
    return SourceFacts(source.name, source.format, splits, fields, sample, _row_kind(table), list(source.skipped))
