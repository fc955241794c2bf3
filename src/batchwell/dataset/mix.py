"""Defines `mix`, which has a loader draw from several datasets in set shares."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Rows, Values, offsets_of
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, ComputedColumn
from batchwell.dataset.dataset import Dataset, table_of
from batchwell.dataset.field import Field
from batchwell.dataset.table import Source, Table, join_tables, with_one_schema
from batchwell.dataset.views import ConcatColumn
from batchwell.errors import listing, whole_number
from batchwell.io.context import ReadContext

SOURCE = "source"
# Shares are exact fractions, so that 0.1 is a tenth, with denominators that two can be multiplied within 64 bits.
MOST_DENOMINATOR = 1 << 30


class _SourceColumn(ComputedColumn):
    """The number of each row's source."""

    def __init__(self, names: tuple[str, ...], starts: Rows) -> None:
        self.field, self._starts = Field(np.dtype(np.int64), (), classes=names), starts

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return np.searchsorted(self._starts, rows, side="right").astype(np.int64) - 1

    def fingerprint(self) -> str:
        return digest(self._starts, *self.field.classes or ())


def _shares(weights: object, sizes: Mapping[str, int], later: Collection[str] = ()) -> list[Fraction]:
    """Return each source's share. A mapping may leave out the `later` sources, which a later phase brings in."""
    if isinstance(weights, Mapping):
        if not sizes.keys() - later <= weights.keys() <= sizes.keys():
            raise ValueError(
                f"weights names {listing(weights)}, but the sources are {listing(sizes)}. Give each a weight."
            )
        weights = [weights.get(name, 0) for name in sizes]
    given = list(weights) if isinstance(weights, Iterable) else []
    if len(given) != len(sizes) or not all(isinstance(weight, numbers.Real) for weight in given):
        raise ValueError(f"weights must hold a number for each of the sources {listing(sizes)}, not {weights!r:.60}.")
    if not all(math.isfinite(weight) and weight >= 0 for weight in given) or not any(given):
        raise ValueError(f"weights must be finite and at least 0, and not all 0, but they are {given}.")
    for (name, size), weight in zip(sizes.items(), given, strict=True):
        if weight and not size:
            raise ValueError(f"The source {name!r} has no rows. Leave it out, or give it the weight 0.")
    exact = [Fraction(float(weight)) for weight in given]
    total = sum(exact)
    return [weight / total for weight in exact]


class Phase(NamedTuple):
    """Each source's share of the rows from the position `start` on, which counts through all the epochs."""

    start: int
    shares: Sequence[Fraction]


def _phases(weights: object, then: object, sizes: Mapping[str, int]) -> list[Phase]:
    if not isinstance(then, Mapping | None):
        raise TypeError(f"then must map a number of rows to weights, as in then={{50_000: [1, 3]}}, not {then!r:.60}.")
    given = {whole_number("A position in then", start, 1): value for start, value in (then or {}).items()}
    given[0] = list(sizes.values()) if weights is None else weights
    # A source comes in with the first phase that names it, and must be named from then on.
    phases, later = [], set(sizes)
    for start in sorted(given):
        later -= set(given[start] if isinstance(given[start], Mapping) else sizes)
        phases.append(Phase(start, _shares(given[start], sizes, () if start == max(given) else later)))
    return phases


class MixParts(NamedTuple):
    """The inside of a mix. `rows` has those of all the sources end to end, by whose numbers a loader knows them."""

    names: tuple[str, ...]
    tables: Sequence[Table]
    phases: Sequence[Phase]
    length: int
    rows: Table

    @property
    def shares(self) -> list[Fraction]:
        """The greatest share that each source has in any phase."""
        return [max(shares) for shares in zip(*(phase.shares for phase in self.phases), strict=True)]


def parts_of(mix: Mix) -> MixParts:
    """Return the inside of a mix. It is for use inside the package."""
    return mix._parts  # noqa: SLF001


def rows_of(mix: Mix) -> Dataset:
    """Return the rows of all a mix's sources, end to end."""
    return Dataset(Source(f"the mix of {listing(parts_of(mix).names)}", "mix", parts_of(mix).rows))


def _flattened(sources: Mapping[str, Dataset | Mix], shares: Sequence[Fraction]) -> dict[str, tuple[Table, Fraction]]:
    """Return each dataset's table with its share of the whole. Those of an inner mix are named as in "text/web"."""
    flat = []
    for (name, source), share in zip(sources.items(), shares, strict=True):
        if isinstance(source, Dataset):
            flat.append((name, (table_of(source), share)))
        else:
            parts = parts_of(source)
            if len(parts.phases) > 1:
                raise ValueError(f"The source {name!r} is a mix with phases. Give then= to the outermost mix.")
            inner = zip(parts.names, parts.tables, parts.shares, strict=True)
            flat += [(f"{name}/{part}", (table, share * fraction)) for part, table, fraction in inner]
    if repeated := [name for name, count in Counter(name for name, _ in flat).items() if count > 1]:
        raise ValueError(f"Several sources come to be called {listing(repeated)}. Rename them.")
    return dict(flat)


class Mix:
    """Data for a Loader, which draws from each source in turn. `batchwell.mix` makes one."""

    def __init__(self, given: Mapping[str, Dataset | Mix], weights: object, length: int | None, then: object) -> None:
        if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
            raise TypeError(
                "mix takes a mapping of name to Dataset, as in mix({'web': a, 'books': b}, weights=[3, 1])."
            )
        for name, source in given.items():
            if not isinstance(source, Dataset | Mix):
                raise TypeError(f"The source {name!r} must be a Dataset or a mix, not {type(source).__name__}.")
        sizes = {name: len(source) for name, source in given.items()}
        phases = []
        for start, shares in _phases(weights, then, sizes):
            flat = _flattened(given, shares)
            phases.append(Phase(start, [share for _, share in flat.values()]))
        places = [f"The source {name!r}" for name in flat]
        tables = with_one_schema([table for table, _ in flat.values()], places)
        # Joining no rows checks the fields. Joining all would list the rows of sources that are parts of one.
        joined = join_tables([table.take(range(0)) for table in tables], places)
        if SOURCE in joined.columns:
            raise ValueError(f"{places[0]} already has a field {SOURCE!r}. Call rename(), or leave it out.")
        columns: dict[str, Column] = {
            name: ConcatColumn([table.columns[name] for table in tables], column.field)
            for name, column in joined.columns.items()
        }
        columns[SOURCE] = _SourceColumn(tuple(flat), offsets_of(list(map(len, tables))))
        length = sum(sizes.values()) if length is None else whole_number("length", length, 1)
        self._parts = MixParts(tuple(flat), tables, phases, length, Table(columns))

    def __len__(self) -> int:
        """Return the number of rows in an epoch."""
        return self._parts.length

    @property
    def fields(self) -> Mapping[str, Field]:
        """The sources' fields, and `source`, whose classes are their names."""
        return MappingProxyType({name: column.field for name, column in self._parts.rows.columns.items()})

    def __repr__(self) -> str:
        names, tables, (first, *later), *_ = self._parts
        sources = zip(names, tables, first.shares, strict=True)
        parts = ", ".join(f"{name!r}: {float(share):.1%} from {len(table):,}" for name, table, share in sources)
        changes = "".join(f"; other shares from row {phase.start:,}" for phase in later)
        return f"Mix({parts}; {len(self):,} rows an epoch{changes})"


def mix(
    sources: Mapping[str, Dataset | Mix],
    weights: Sequence[float] | Mapping[str, float] | None = None,
    length: int | None = None,
    then: Mapping[int, Sequence[float] | Mapping[str, float]] | None = None,
) -> Mix:
    """Return data for a Loader that draws from several datasets with the same fields. It adds the field `source`.

    Each source comes in a shuffle of its own, which goes on across epochs and starts anew only when the source
    has ended. Any stretch of the order holds each source's share to within a few rows.

    Args:
        sources: A Dataset for each name, or a mix, whose sources then divide its share.
        weights: Each source's share of the rows, in any unit. By default they follow the sources' sizes.
        length: The number of rows in an epoch. By default it is the sources' total.
        then: Other weights from some positions on, which count the rows of all epochs and ranks. A loader's state
            still fits once phases that begin after it are added, with any new sources that they draw from.
    """
    return Mix(sources, weights, length, then)
