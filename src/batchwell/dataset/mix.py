"""Defines `mix`, which has a loader draw from several datasets in set shares."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

import numpy as np

from batchwell._native.arrays import Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, ComputedColumn
from batchwell.dataset.dataset import Dataset, concat
from batchwell.dataset.field import Field
from batchwell.dataset.table import Source, Table, with_one_schema
from batchwell.dataset.views import ConcatColumn
from batchwell.errors import listing, whole_number
from batchwell.io.context import ReadContext

SOURCE = "source"
# Shares are exact fractions, so that 0.1 is a tenth, with denominators that two can be multiplied within 64 bits.
MOST_DENOMINATOR = 1 << 30


class _SourceColumn(ComputedColumn):
    """This gives the number of each row's source."""

    def __init__(self, names: tuple[str, ...], starts: Rows) -> None:
        self.field, self._starts = Field(np.dtype(np.int64), (), classes=names), starts

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return np.searchsorted(self._starts, rows, side="right").astype(np.int64) - 1

    def fingerprint(self) -> str:
        return digest(self._starts, *self.field.classes or ())


def _shares(weights: object, sizes: Mapping[str, int]) -> list[Fraction]:
    if isinstance(weights, Mapping):
        if weights.keys() != sizes.keys():
            raise ValueError(f"weights names {listing(weights)}, but the sources are {listing(sizes)}.")
        weights = [weights[name] for name in sizes]
    given = list(weights) if isinstance(weights, Iterable) else []
    if len(given) != len(sizes) or not all(isinstance(one, numbers.Real) for one in given):
        raise ValueError(f"weights must hold a number for each of the sources {listing(sizes)}, not {weights!r:.60}.")
    if not all(math.isfinite(one) and one >= 0 for one in given) or not any(given):
        raise ValueError(f"weights must be finite and at least 0, and not all 0, but they are {given}.")
    for (name, size), weight in zip(sizes.items(), given, strict=True):
        if weight and not size:
            raise ValueError(f"The source {name!r} has no rows. Leave it out, or give it the weight 0.")
    exact = [Fraction(float(one)) for one in given]
    total = sum(exact)
    return [weight / total for weight in exact]


def _flattened(sources: Mapping[str, Dataset | Mix], shares: Sequence[Fraction]) -> dict[str, tuple[Dataset, Fraction]]:
    """Return each dataset with its share of the whole. Those of an inner mix are named as in "text/web"."""
    flat = []
    for (name, source), share in zip(sources.items(), shares, strict=True):
        if isinstance(source, Dataset):
            flat.append((name, (source, share)))
        else:
            inner = zip(source._sources.items(), source._shares, strict=True)
            flat += [(f"{name}/{part}", (data, share * fraction)) for (part, data), fraction in inner]
    if repeated := [name for name, count in Counter(name for name, _ in flat).items() if count > 1]:
        raise ValueError(f"Several sources come to be called {listing(repeated)}. Rename them.")
    return dict(flat)


class Mix:
    """A mix is data for a Loader, which draws from each source in turn. `batchwell.mix` makes one."""

    def __init__(self, given: Mapping[str, Dataset | Mix], weights: object, length: int | None) -> None:
        if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
            raise TypeError(
                "mix takes a mapping of name to Dataset, as in mix({'web': a, 'books': b}, weights=[3, 1])."
            )
        for name, source in given.items():
            if not isinstance(source, Dataset | Mix):
                raise TypeError(f"The source {name!r} must be a Dataset or a mix, not {type(source).__name__}.")
        sizes = {name: len(source) for name, source in given.items()}
        flat = _flattened(given, _shares(list(sizes.values()) if weights is None else weights, sizes))
        tables = with_one_schema([data._table for data, _ in flat.values()], [f"The source {name!r}" for name in flat])
        sources = {name: data._view(table) for (name, (data, _)), table in zip(flat.items(), tables, strict=True)}
        self._sources: dict[str, Dataset] = sources
        self._shares: list[Fraction] = [share for _, share in flat.values()]
        self._starts = np.cumsum([0, *map(len, tables)], dtype=np.int64)
        self._length = sum(sizes.values()) if length is None else whole_number("length", length, 1)
        # Joining no rows checks the fields. `concat` itself would list the rows of sources that are parts of one.
        joined = concat(source.subset(slice(0)) for source in sources.values())
        if SOURCE in joined.fields:
            raise ValueError(
                f"{joined._source.name} already has a field {SOURCE!r}. Rename it with fields=, or leave it out."
            )
        columns: dict[str, Column] = {
            name: ConcatColumn([source._column(name) for source in sources.values()], field)
            for name, field in joined.fields.items()
        }
        columns[SOURCE] = _SourceColumn(tuple(sources), self._starts)
        # These are the rows of all the sources, end to end, by whose numbers a loader knows them.
        self._rows = Dataset(Source(joined._source.name, "mix", Table(columns)))

    def __len__(self) -> int:
        """Return the number of rows in an epoch."""
        return self._length

    @property
    def fields(self) -> Mapping[str, Field]:
        """This describes the sources' fields, and `source`, whose classes are their names."""
        return self._rows.fields

    def __repr__(self) -> str:
        shares = zip(self._sources.items(), self._shares, strict=True)
        parts = ", ".join(f"{name!r}: {float(share):.1%} from {len(one):,}" for (name, one), share in shares)
        return f"Mix({parts}; {self._length:,} rows an epoch)"


def mix(
    sources: Mapping[str, Dataset | Mix],
    weights: Sequence[float] | Mapping[str, float] | None = None,
    length: int | None = None,
) -> Mix:
    """Return data for a Loader that draws from several datasets with the same fields. It adds the field `source`.

    Each source is walked in a shuffle of its own, which goes on across epochs and starts anew only when the source
    has ended. Any stretch of the order holds each source's share to within a few rows.

    Args:
        sources: A Dataset for each name, or a mix, whose sources then divide its share.
        weights: Each source's share of the rows, in any unit. By default they follow the sources' sizes.
        length: The number of rows in an epoch. By default it is the sources' total.
    """
    return Mix(sources, weights, length)
