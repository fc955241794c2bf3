"""Says what a dataset is, how it is stored, what that costs and what would help, all from its metadata."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Rows
from batchwell._native.symbols import DISABLE_VARIABLE
from batchwell.dataset.blocks import blocks_of
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.dataset import Dataset, source_of, table_of
from batchwell.dataset.episodes import flat_steps
from batchwell.dataset.field import PICTURE_KINDS, TIMED_KINDS, Field, channel_axis, is_text, summary
from batchwell.dataset.rows import as_array
from batchwell.dataset.sparse import SPARSE
from batchwell.dataset.table import Table
from batchwell.dataset.windows import window_columns
from batchwell.errors import DataError, listing
from batchwell.loader.budget import divide_memory
from batchwell.loader.ordering import shuffled_stream
from batchwell.order.block_streams import BlockShuffled, PoolShuffled
from batchwell.tools.recordings import RecordingFacts, recording_facts
from batchwell.tools.traffic import TrafficFigures, estimated_traffic

# This is the name of rows that are not one of a source's splits.
ALL = "all"
# Planning a shuffle takes memory for every row, and a small file can claim any number.
_MOST_PLANNED_ROWS = 50_000_000
_MARKED_ROWS = 1 << 22
_MOST_NAMED_FIELDS = 6
# A field that takes less than this share of a row, such as a label, is cheap to keep however it is stored.
_MINOR_SHARE = 0.05
_TOLERABLE_AMPLIFICATION = 2


def named_splits(dataset: Dataset) -> dict[str, Dataset]:
    """Return every split if none is chosen, and otherwise the chosen rows, without checking that they can be read."""
    source = source_of(dataset)
    try:
        chosen = table_of(dataset)
    except DataError:  # No split is chosen.
        tables = dict(source.splits)
        if source.table is not None:
            # Lists of rows need not cover them all, and the rest must not be lost.
            listed = [as_array(table.origin) for table in tables.values() if table.origin is not None]
            if not listed or len(np.unique(np.concatenate(listed))) < len(source.table):
                tables[ALL] = source.table
        return {name: Dataset(source, table) for name, table in tables.items()}
    return {next((name for name, table in source.splits.items() if table is chosen), ALL): dataset}


def checked_table(split: str, dataset: Dataset) -> Table:
    """Return the table of a split, or raise DataError if it cannot be read."""
    return table_of(dataset).checked(f"{source_of(dataset).name}, split {split!r}")


def read_together(columns: Mapping[str, Column]) -> list[dict[str, Column]]:
    """Group the columns whose rows form the same blocks, so that a scan of each group decodes every block once."""
    groups: dict[int | str, dict[str, Column]] = {}
    for name, column in columns.items():
        blocks = blocks_of(column)
        groups.setdefault(len(column) if blocks is None else blocks.digest(), {})[name] = column
    return list(groups.values())


def unwritten_rows(column: Column) -> Iterator[Rows]:
    """Yield, in order, the rows that the file's writer never wrote. Only metadata is read."""
    for start in range(0, len(column), _MARKED_ROWS):
        rows = np.arange(start, min(start + _MARKED_ROWS, len(column)))
        if (marks := column.unwritten_rows(rows)) is not None:
            yield rows[marks]


@dataclass(frozen=True)
class FieldFacts:
    """These are the facts of one field. Its storage is that of the split where it is slowest to read."""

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
    """These count some episodes, and their steps."""

    count: int
    steps: int
    shortest: int
    median: int
    longest: int


def _episode_lengths(table: Table) -> Rows | None:
    """Return the lengths of the episodes that the rows are, or are cut from, if metadata shows that there are any."""
    columns = list(table.columns.values())
    if cut := next((parts for parts in map(window_columns, columns) if parts and parts[0].cuts), None):
        return np.concatenate([one.sizes[:, one.cuts[0].axis] for one in cut if one.cuts])
    if any(one.field.kind == "boxes" for one in columns):
        return None
    fits = [one for one in columns if one.field.shape and (one.field.axes or "t")[0] == "t" and not one.encoded]
    lengths = [own for one in fits if (own := one.sizes_on_axis(0)) is not None and len(own)]
    if any(map(flat_steps, fits)):
        return min(lengths, key=np.sum, default=None)
    if not any(one.storage().layout == "records" or table.stems is not None for one in fits):
        return None
    # Records are episodes if two of their arrays are equally long, give or take a last observation.
    for one, other in itertools.combinations(sorted(lengths, key=np.sum), 2):
        if one.max() > 1 and np.abs(other - one).max() <= 1:
            return one
    return next((one for one in lengths if one.min() < one.max()), None)


def _episodes(table: Table) -> EpisodeFacts | None:
    lengths = _episode_lengths(table) if len(table) <= _MOST_PLANNED_ROWS or table.episodes else None
    if lengths is None:
        return None
    return EpisodeFacts(len(lengths), *map(int, (lengths.sum(), lengths.min(), np.median(lengths), lengths.max())))


@dataclass(frozen=True)
class SplitFacts:
    """These say how a split would be shuffled, or what problem keeps it from being read."""

    rows: int
    problem: str | None = None
    # This is what shuffle=True would pick, "full" or "blocks", or None if that is not known.
    shuffle: str | None = None
    # A full shuffle has to keep this many bytes of decoded chunks.
    chunk_bytes: int = 0
    blocks_in_window: float | None = None
    episodes: EpisodeFacts | None = None
    traffic: TrafficFigures | None = None


@dataclass(frozen=True)
class SourceFacts:
    """These are the facts of all the splits and fields of a source."""

    source: str
    format: str
    splits: dict[str, SplitFacts]
    fields: dict[str, FieldFacts]
    # This says in plain words what one sample is.
    sample: str
    are_windows: bool
    skipped: list[str]

    @property
    def amplification(self) -> float:
        """This is how many bytes are decoded for each byte of a row that is read alone."""
        sizes = [max(1, facts.row_bytes) for facts in self.fields.values()]
        return float(np.average([facts.storage.amplification for facts in self.fields.values()], weights=sizes))


def _in_blocks(column: Column) -> bool:
    return len(column) > 1 and column.blocks(np.array([0, len(column) - 1])) is not None


def _shuffled(table: Table, memory: int) -> SplitFacts:
    length = len(table)
    chunk_bytes = length * sum(column.row_bytes() for column in table.columns.values() if _in_blocks(column))
    if length > _MOST_PLANNED_ROWS and table.episodes is None:
        return SplitFacts(length, None, "full" if chunk_bytes <= memory else None, chunk_bytes)
    stream = shuffled_stream(budget := divide_memory(table.columns, length, memory), True, 0)
    mixed = stream.blocks_at_once if isinstance(stream, BlockShuffled | PoolShuffled) else None
    return SplitFacts(length, None, stream.mode, chunk_bytes, mixed, traffic=estimated_traffic(table.columns, budget))


def _field_facts(columns: Mapping[str, Column]) -> FieldFacts:
    """Describe a field, given its column in each split."""
    slowest = max(
        columns.values(), key=lambda one: (one.storage().amplification, bool(one.storage().fallback), len(one))
    )
    unwritten = None
    if sum(map(len, columns.values())) <= _MOST_PLANNED_ROWS:
        unwritten = sum(len(rows) for column in columns.values() for rows in unwritten_rows(column))
    recordings = recording_facts(slowest)
    return FieldFacts(
        slowest.field,
        slowest.storage(),
        slowest.row_bytes(),
        _in_blocks(slowest),
        tuple(columns),
        unwritten,
        recordings,
    )


_SAMPLES = {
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
    "llmc": "one token",
    "megatron": "one document",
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


def _sample(format_name: str, table: Table, fields: Mapping[str, FieldFacts]) -> str:
    """Say what one sample is, and what its first few fields hold."""
    what = _SAMPLES.get(format_name, "one row")
    if table.episodes is not None:
        what = "one window of an episode"
    elif any(map(flat_steps, table.columns.values())):
        what = "one episode"
    elif any(facts.storage.layout == "records" for facts in fields.values()):
        what = "one record, which has a name of its own"
    elif format_name == "folder" and any(facts.field.kind in TIMED_KINDS for facts in fields.values()):
        what = "one recording"
    elif format_name in ("hdf5", "netcdf3", "numpy", "zarr") and table.stems is not None:
        what = "one whole file, group or array"
    held = [f"{name!r} is {summary(one.field)}" for name, one in list(fields.items())[:_MOST_NAMED_FIELDS]]
    more = f"; and there are {len(fields) - len(held):,} more fields" if len(fields) > len(held) else ""
    return f"A sample is {what}: {'; '.join(held)}{more}."


def inspect(datasets: Mapping[str, Dataset], memory: Mapping[str, int]) -> SourceFacts:
    """Describe the splits of one source. `memory` maps each split to the memory limit of its loader."""
    splits = {}
    fields: dict[str, dict[str, Column]] = {}
    for split, dataset in datasets.items():
        for name, column in table_of(dataset).columns.items():
            fields.setdefault(name, {})[split] = column
        try:
            table = checked_table(split, dataset)
            splits[split] = dataclasses.replace(_shuffled(table, memory[split]), episodes=_episodes(table))
        except DataError as error:
            splits[split] = SplitFacts(len(dataset), str(error))
    first = next(iter(datasets.values()))
    source = source_of(first)
    if not fields:
        raise DataError(f"{source.name}: there are no fields to read.")
    facts = {name: _field_facts(found) for name, found in fields.items()}
    sample = _sample(source.format, table_of(first), facts)
    are_windows = table_of(first).episodes is not None
    return SourceFacts(source.name, source.format, splits, facts, sample, are_windows, list(source.skipped))


def size_text(size: float) -> str:
    """Spell a number of bytes, as in `57.2 MiB`."""
    power = min(4, int(math.log2(max(1, size)) // 10))
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB" if power else f"{size:,.0f} B"


@dataclass(frozen=True)
class Advice:
    """Advice says in plain words why a dataset is slow or awkward."""

    text: str
    # Whether writing the data anew is the remedy.
    repack: bool = False


def _grouping(name: str, facts: FieldFacts) -> str:
    storage = facts.storage
    if storage.layout == "chunked":
        cause = f"The chunk shape {storage.chunks} of {name!r} is the problem"
    else:
        cause = f"The rows of {name!r} are stored together ({' '.join([storage.layout, *storage.filters])})"
    if storage.amplification < _TOLERABLE_AMPLIFICATION:
        return f"{cause}: each row lies in many small pieces."
    return f"{cause}: reading one row decodes {storage.amplification:,.0f} times its size."


def _about_blocks(facts: SourceFacts) -> list[Advice]:
    total = sum(one.row_bytes for one in facts.fields.values())
    major = {name: one for name, one in facts.fields.items() if one.in_blocks and one.row_bytes >= _MINOR_SHARE * total}
    windowed = any(split.shuffle != "full" and not split.problem for split in facts.splits.values())
    if windowed and not major:
        major = {name: one for name, one in facts.fields.items() if one.in_blocks}
    if not major and windowed and any(split.episodes for split in facts.splits.values()):
        return [Advice("The decoded episodes do not fit in memory, so a loader shuffles blocks of their windows.")]
    if not major:
        return []
    worst = max(major, key=lambda name: major[name].row_bytes * major[name].storage.amplification)
    others = [name for name in major if name != worst]
    size = size_text(max(split.chunk_bytes for split in facts.splits.values()))
    if windowed:
        effect = f"The {size} of decoded rows do not fit in memory, so a loader can shuffle only blocks of them."
    else:
        effect = f"To shuffle fully, a loader decodes it all once and keeps {size} in memory."
    if major[worst].storage.layout == "video":
        return [Advice(f"The frames of {listing(major, 5)} are decoded in groups of pictures. {effect}")]
    also = f" The same goes for {listing(others, 5)}." if others else ""
    return [Advice(f"{_grouping(worst, major[worst])}{also} {effect}", repack=True)]


def _about_fallbacks(facts: SourceFacts) -> list[Advice]:
    by_reason: dict[str, list[str]] = {}
    for name, one in facts.fields.items():
        if one.storage.fallback:
            by_reason.setdefault(one.storage.fallback, []).append(name)
    return [
        Advice(f"Only one thread at a time can read {listing(names, 5)}: {reason}.", repack=True)
        for reason, names in by_reason.items()
    ]


def _about_platform(facts: SourceFacts) -> list[Advice]:
    """Name the fast paths that these fields would take, if the C functions that they need could be reached."""
    from batchwell.codecs import filter_kernels, jpeg_kernels, png_kernels
    from batchwell.io import local_kernels

    fields = facts.fields.values()
    has_filters = any(
        field.storage.layout in ("chunked", "records", SPARSE) and field.storage.filters for field in fields
    )
    has_pictures = any(field.field.kind in PICTURE_KINDS for field in fields)
    is_off = {
        "reading local files": not local_kernels.CAN_READ,
        "decompressing chunks": has_filters and not filter_kernels.HAS_C_FUNCTIONS,
        "decoding JPEG": has_pictures and not jpeg_kernels.CAN_DECODE,
        "decoding PNG": has_pictures and not png_kernels.CAN_DECODE,
    }
    tasks = ", ".join(task for task, off in is_off.items() if off)
    cause = f"{DISABLE_VARIABLE} is set" if os.environ.get(DISABLE_VARIABLE) else "this platform lacks its C functions"
    return [Advice(f"The fast path is off for {tasks}, because {cause}.")] if tasks else []


def _about_unwritten(facts: SourceFacts) -> list[Advice]:
    names = [name for name, one in facts.fields.items() if one.unwritten]
    if not names:
        return []
    counts = [f"{facts.fields[name].unwritten:,} of {name!r}" for name in names[:5]] + ["more"] * (len(names) > 5)
    return [
        Advice(f"Some rows were never written, and read as the fill value: {', '.join(counts)}. `check` lists them.")
    ]


def _about_field(name: str, facts: FieldFacts) -> list[Advice]:
    field, found = facts.field, []
    if None in field.shape and not is_text(field):
        remedy = "Resize or RandomResizedCrop" if field.kind in PICTURE_KINDS else "PadToLongest"
        if field.kind == "video":
            remedy = "RandomClip or SampleFrames" + (", and then a resize," if None in field.shape[1:] else "")
        found.append(Advice(f"The shape of {name!r} may vary, so a batch of it is a list. {remedy} makes it an array."))
    try:
        if len(field.shape) == 3 and not is_text(field):
            channel_axis(field, name)
    except ValueError:
        found.append(Advice(f"If {name!r} holds images, name its axes for the transforms: axes={{{name!r}: 'hwc'}}."))
    return found


def advise(facts: SourceFacts) -> list[Advice]:
    """Return the problems of the splits, then remarks on the fields, and then what makes reading slow."""
    slow = [*_about_blocks(facts), *_about_fallbacks(facts)]
    broken = [Advice(split.problem) for split in facts.splits.values() if split.problem]
    broken += _about_unwritten(facts)
    has_boxes = any(one.field.kind == "boxes" for one in facts.fields.values())
    # Detection models take a list for each field of the objects.
    advised = {name: one for name, one in facts.fields.items() if not has_boxes or one.field.kind == "image"}
    remarks = [advice for name, one in advised.items() for advice in _about_field(name, one)]
    if remarks and any(split.episodes for split in facts.splits.values()) and not facts.are_windows:
        remarks = [Advice("The rows look like episodes. To cut them into samples of one shape, use windows().")]
    slow = slow or [Advice("The storage suits shuffled reads: there is no need to repack.")]
    return [*broken, *remarks[:5], *_about_platform(facts), *slow]
