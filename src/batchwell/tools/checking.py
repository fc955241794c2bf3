"""Reads every sample, and reports those that are unreadable, never written, not finite, or in more than one split."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.encoded import Encoded
from batchwell.codecs.video.recording import EncodedVideo
from batchwell.dataset.blocks import bad_rows, scan
from batchwell.dataset.column import Column
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import PICTURE_KINDS, Field, decoded, fixed_shape, is_text
from batchwell.dataset.sequences import POSITION, SEGMENT
from batchwell.dataset.table import Table
from batchwell.errors import DataError
from batchwell.io.context import ReadContext
from batchwell.tools.roles import class_name, holds_tokens, is_packed
from batchwell.tools.splits import checked_table, read_together, unwritten_rows

# If this many rows spread over one block all fail, the block is bad. Trying each row would decode it for each.
_PROBED_ROWS = 8
_PIXELS_AT_ONCE = 1 << 20
_MOST_EXAMPLES = 10
_MOST_LABEL_VALUES = 16
_LEAST_IDENTIFIERS = 11
# With more values than this, a field with no class list holds measurements or identifiers.
_MOST_UNNAMED_CLASSES = 1000


@dataclass(frozen=True)
class Unreadable:
    """The rows that one error spoils. A split that cannot be opened has no field and no rows."""

    split: str
    field: str | None
    rows: list[int]
    error: str


@dataclass(frozen=True)
class Unwritten:
    """The rows of one field in one split that were never written, and so read as the fill value."""

    split: str
    field: str
    rows: list[int]


@dataclass
class NotFinite:
    """The numbers of NaNs and infinities in one field of one split, and the rows that have them."""

    split: str
    field: str
    nan: int = 0
    infinite: int = 0
    rows: list[int] = dataclasses.field(default_factory=list)

    def add(self, rows: Rows, places: Rows, counts: Array) -> None:
        """Count the NaNs and infinities of the samples at `places` among `rows`."""
        self.nan += int(counts[:, 0].sum())
        self.infinite += int(counts[:, 1].sum())
        self.rows += rows[places].tolist()


@dataclass(frozen=True)
class Shared:
    """The `count` rows of the second split that are also in the first. Each example is a row of either."""

    splits: tuple[str, str]
    fields: list[str]
    count: int
    examples: list[tuple[int, int]]


@dataclass
class CheckReport:
    """The findings of a check."""

    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    unreadable: list[Unreadable] = dataclasses.field(default_factory=list)
    not_finite: list[NotFinite] = dataclasses.field(default_factory=list)
    # Keyed by field, split and class.
    class_counts: dict[str, dict[str, dict[str, int]]] = dataclasses.field(default_factory=dict)
    shared: list[Shared] = dataclasses.field(default_factory=list)
    unwritten: list[Unwritten] = dataclasses.field(default_factory=list)
    # The fields by which the samples of different splits were compared.
    compared: list[str] = dataclasses.field(default_factory=list)


def _not_finite_in(sample: Values) -> Array:
    if isinstance(sample, list):
        return sum(map(_not_finite_in, sample), np.zeros(2, np.int64))
    if sample.dtype.names:
        return _not_finite_in([sample[name] for name in sample.dtype.names])
    if sample.dtype.kind not in "fc":
        return np.zeros(2, np.int64)
    return np.array([np.isnan(sample).sum(), np.isinf(sample).sum()], np.int64)


def _count_not_finite(field: Field, values: Values) -> tuple[Rows, Array]:
    """Return the places of the samples that have NaNs or infinities, and a row for each with how many of either."""
    nothing = np.empty(0, np.int64), np.empty((0, 2), np.int64)
    if not len(values) or not (field.dtype.kind in "fc" or field.dtype.names):
        return nothing
    if isinstance(values, np.ndarray) and not field.dtype.names:
        is_finite = np.isfinite(values)
        if is_finite.all():
            return nothing
        places = np.flatnonzero(~is_finite.all(axis=tuple(range(1, values.ndim))))
        rows = values[places].reshape(len(places), values[0].size)
        return places, np.column_stack([np.isnan(rows).sum(axis=1), np.isinf(rows).sum(axis=1)])
    counts = np.array(list(map(_not_finite_in, values)))
    places = np.flatnonzero(counts.any(axis=1))
    return places, counts[places]


def _numbers(values: Values) -> Array:
    if isinstance(values, list):
        return np.concatenate([np.empty(0, np.int8), *map(_numbers, values)])
    return np.ravel(values)


def _count_classes(field: Field, values: Values) -> Counter[int] | None:
    """Return how often each label or tag occurs, or None if these values are not labels."""
    shape = fixed_shape(field)
    if field.dtype.kind not in "biuf" or field.kind or sum(size != 1 for size in field.shape) > 1:
        return None
    numbers = _numbers(values)
    width = None if shape is None else math.prod(shape)
    if width is not None and width > 1:
        could_be_tags = width == len(field.classes) if field.classes else width <= _MOST_UNNAMED_CLASSES
        if could_be_tags and ((numbers == 0) | (numbers == 1)).all():
            return Counter(dict(enumerate(np.count_nonzero(numbers.reshape(-1, width), axis=0).tolist())))
    if not field.classes and width != 1:
        return None
    if numbers.dtype.kind == "f":
        # The first few mostly settle it.
        if any((np.floor(part) < part).any() for part in (numbers[:_PROBED_ROWS], numbers)):
            return None
        numbers = numbers[np.isfinite(numbers)]
    labels, counts = np.unique(numbers, return_counts=True)
    return Counter(dict(zip(map(int, labels.tolist()), counts.tolist(), strict=True)))


def _feed(state: hashlib._Hash, sample: object) -> None:
    if isinstance(sample, str):
        state.update(f"{len(sample)}:{sample}".encode("utf-8", "surrogatepass"))
    elif isinstance(sample, list):
        state.update(b"[%d" % len(sample))
        for item in sample:
            _feed(state, item)
    elif (sample := np.asarray(sample)).dtype.names:
        # The padding between members holds anything.
        _feed(state, [sample[name] for name in sample.dtype.names])
    elif sample.dtype.hasobject:
        _feed(state, sample.ravel().tolist() if sample.ndim else repr(sample.item()))
    else:
        state.update(repr(sample.shape).encode())
        state.update(sample.tobytes())


def _sample_hashes(name: str, values: Values) -> Array:
    """Return a uint64 for each sample. Those of a row's fields can be added in any order."""
    start, hashes = hashlib.sha256(), []
    _feed(start, name)
    for sample in values:
        state = start.copy()
        _feed(state, sample)
        hashes.append(state.digest()[:8])
    return np.frombuffer(b"".join(hashes), np.uint64)


def _halves(column: Column, rows: Rows) -> list[Rows]:
    """Return the parts in which to look for the bad rows, or none if all of `rows` are bad."""
    if len(rows) == 1:
        return []
    blocks = column.blocks(rows)
    if blocks is not None and len(numbers := np.unique(blocks)) > 1:
        return [rows[blocks < numbers[len(numbers) // 2]], rows[blocks >= numbers[len(numbers) // 2]]]
    if blocks is not None and len(rows) > _PROBED_ROWS:
        probes = np.linspace(0, len(rows) - 1, _PROBED_ROWS, dtype=np.int64)
        if all(any(bad_rows(probe, lambda row: column.read(row, ReadContext()))) for probe in rows[probes, None]):
            return []
    return np.array_split(rows, 2)


@dataclass(frozen=True)
class _Tally:
    """What was counted in some rows of one field."""

    name: str
    rows: Rows
    not_finite: tuple[Rows, Array]
    classes: Counter[int] | None
    hashes: Array | None


def _decoded_at_once(samples: Values, field: Field) -> int:
    """Return how many encoded samples to decode together. A whole run of photographs would take gigabytes."""
    if field.kind in PICTURE_KINDS:
        with contextlib.suppress(DataError):
            pixels = (math.prod(sample.size()) for sample in samples if isinstance(sample, Encoded))
            return max(1, _PIXELS_AT_ONCE // max([1, *pixels]))
    return 1


def _verified(sample: object, is_compared: bool) -> object:
    """Decode every frame of a video, which may not fit in memory, and let its bytes stand for it. Others stay."""
    if not isinstance(sample, EncodedVideo):
        return sample
    sample.visit_frames(np.arange(len(sample.index)), lambda number, frame: None, ReadContext())
    return sample.data if is_compared else np.zeros(0, np.uint8)


def _examine_column(
    split: str, name: str, column: Column, is_compared: bool, run: Rows, context: ReadContext
) -> list[_Tally | Unreadable]:
    """Return the tallies of the rows that can be read, and the errors of the others."""
    results: list[_Tally | Unreadable] = []

    def tally(rows: Rows, values: Values) -> None:
        classes = None if holds_tokens(name, column.field) else _count_classes(column.field, values)
        hashes = _sample_hashes(name, values) if is_compared else None
        results.append(_Tally(name, rows, _count_not_finite(column.field, values), classes, hashes))

    def read(rows: Rows) -> None:
        values = column.read(rows, context if rows is run else ReadContext())
        if not column.encoded:
            tally(rows, values)
            return

        def decode(places: Rows) -> None:
            samples = [_verified(values[place], is_compared) for place in places]
            tally(rows[places], decoded(samples, column.field, ReadContext()))

        count = _decoded_at_once(values, column.field)
        for start in range(0, len(rows), count):
            for places, error in bad_rows(np.arange(start, min(start + count, len(rows))), decode):
                results.append(Unreadable(split, name, rows[places].tolist(), str(error)))

    for rows, error in bad_rows(run, read, functools.partial(_halves, column)):
        results.append(Unreadable(split, name, rows.tolist(), str(error)))
    return results


def _examine(
    split: str, columns: Mapping[str, Column], compared: Collection[str], run: Rows
) -> list[_Tally | Unreadable]:
    context = ReadContext()
    context.companions = columns.values()
    return [
        result
        for name, column in columns.items()
        for result in _examine_column(split, name, column, name in compared, run, context)
    ]


def _named_counts(counts: Counter[int], classes: tuple[str, ...]) -> dict[str, int]:
    named: dict[str, int] = {}
    for label in sorted({*range(len(classes)), *counts}):
        name = class_name(label, classes)
        named[f"{name} ({label})" if name in named else name] = counts[label]
    return named


def _check_split(split: str, table: Table, compared: Collection[str], report: CheckReport) -> tuple[Rows, Array]:
    """Add a split to `report`. Return the rows that could be compared, and their hashes."""
    not_finite = {name: NotFinite(split, name) for name in table.columns}
    fields = {name: column.field for name, column in table.columns.items()}
    classes = {name: Counter[int]() for name, field in fields.items() if not (field.shape and is_packed(fields))}
    hashes = np.zeros(len(table) if compared else 0, np.uint64)
    is_readable = np.ones(len(hashes), bool)
    for columns in read_together(table.columns):
        work = functools.partial(_examine, split, columns, compared)
        for _, results in scan(columns.values(), work, f"Checking {split}"):
            for result in results:
                if isinstance(result, Unreadable):
                    report.unreadable.append(result)
                    if result.field in compared:
                        is_readable[result.rows] = False
                    continue
                name = result.name
                if len(result.not_finite[0]):
                    not_finite[name].add(result.rows, *result.not_finite)
                if name in classes:
                    classes[name].update(result.classes)
                    too_many = len(classes[name]) > len(columns[name].field.classes or ()) + _MOST_UNNAMED_CLASSES
                    if result.classes is None or too_many:
                        del classes[name]
                if result.hashes is not None:
                    hashes[result.rows] += result.hashes
    for finding in not_finite.values():
        if finding.rows:
            report.not_finite.append(dataclasses.replace(finding, rows=sorted(finding.rows)))
    for name, counts in classes.items():
        if counts:
            named = _named_counts(counts, table.columns[name].field.classes or ())
            report.class_counts.setdefault(name, {})[split] = named
    return np.flatnonzero(is_readable), hashes[is_readable]


def _find_unwritten(split: str, table: Table, report: CheckReport) -> None:
    for name, column in table.columns.items():
        try:
            if rows := [row for run in unwritten_rows(column) for row in run.tolist()]:
                report.unwritten.append(Unwritten(split, name, rows))
        except DataError as error:
            report.unreadable.append(Unreadable(split, name, [], str(error)))


def _holds_labels(name: str, counts: Mapping[str, Mapping[str, int]], tables: Mapping[str, Table]) -> bool:
    """Tell whether a field has classes, or looks like labels in every split. Identifiers never repeat."""
    columns = {split: table.columns[name] for split, table in tables.items() if name in table.columns and len(table)}
    if any(column.field.classes for column in columns.values()):
        return True
    frequencies = [count for by_class in counts.values() for count in by_class.values()]
    return len(counts) == len(columns) and (max(frequencies) > 1 or len(frequencies) < _LEAST_IDENTIFIERS)


def _compared_fields(tables: Collection[Table]) -> list[str]:
    """Return the fields that identify a sample, whatever its path or label: its images, or else its arrays."""
    if len(tables) < 2:
        return []
    first, *others = tables
    shared = {name: column.field for name, column in first.columns.items()}
    shared = {name: field for name, field in shared.items() if all(name in other.columns for other in others)}
    if is_packed(shared):
        del shared[POSITION], shared[SEGMENT]
    # A single number, such as a token, comes up in every split.
    if len(shared) == 1 and all(field.dtype.kind in "biu" and not field.shape for field in shared.values()):
        return []

    def larger_than(field: Field, size: int) -> bool:
        values = math.prod(size + 1 if side is None else side for side in field.shape)
        return not is_text(field) and not field.classes and values > size

    return (
        [name for name, field in shared.items() if field.kind == "image"]
        or [name for name, field in shared.items() if larger_than(field, _MOST_LABEL_VALUES)]
        or [name for name, field in shared.items() if larger_than(field, 1)]
        or list(shared)
    )


def _shared(
    splits: tuple[str, str], fields: list[str], first: tuple[Rows, Array], second: tuple[Rows, Array]
) -> Shared:
    (first_rows, first_hashes), (second_rows, second_hashes) = first, second
    places = np.flatnonzero(np.isin(second_hashes, first_hashes))
    examples = [
        (int(first_rows[np.argmax(first_hashes == second_hashes[place])]), int(second_rows[place]))
        for place in places[:_MOST_EXAMPLES]
    ]
    return Shared(splits, fields, len(places), examples)


def check(datasets: Mapping[str, Dataset]) -> CheckReport:
    """Read every row of every split. Reads verify the format's checksums, so a failed one shows as unreadable."""
    report, tables = CheckReport(), {}
    for split, dataset in datasets.items():
        try:
            tables[split] = checked_table(split, dataset)
            report.rows[split] = len(dataset)
        except DataError as error:
            report.unreadable.append(Unreadable(split, None, [], str(error)))
    report.compared = compared = _compared_fields(tables.values())
    hashes = {split: _check_split(split, table, compared, report) for split, table in tables.items()}
    for split, table in tables.items():
        _find_unwritten(split, table, report)
    report.class_counts = {
        name: counts for name, counts in report.class_counts.items() if _holds_labels(name, counts, tables)
    }
    pairs = (_shared((a, b), compared, hashes[a], hashes[b]) for a, b in itertools.combinations(tables, 2))
    report.shared = [pair for pair in pairs if pair.count]
    return report
