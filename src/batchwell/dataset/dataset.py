"""Defines the Dataset, an immutable view of rows and fields, and the functions that combine several."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import html
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from batchwell._native.arrays import Array
from batchwell._native.threads import core_share
from batchwell.dataset import episodes, folds, keys, provenance, scanning, sequences, windows
from batchwell.dataset.alignment import checked_against
from batchwell.dataset.column import Column, read_decoded
from batchwell.dataset.episode_edges import TimeStep
from batchwell.dataset.field import Field, is_text, summary
from batchwell.dataset.folds import FoldSource
from batchwell.dataset.labels import RowLabels
from batchwell.dataset.lineage import Beside, lineage_of
from batchwell.dataset.matrices import with_origin_of_columns
from batchwell.dataset.memory import IndexColumn
from batchwell.dataset.packing import Long
from batchwell.dataset.rows import as_array, out_of_range, parse_rows
from batchwell.dataset.splits import select_split
from batchwell.dataset.table import Source, Table, join_tables
from batchwell.dataset.views import as_named
from batchwell.dataset.window_index import Pad, Padding
from batchwell.dataset.windows import Fill
from batchwell.errors import DataError, first_and_count, listing, printable, unknown
from batchwell.io.context import ReadContext

if TYPE_CHECKING:
    from batchwell.transforms.pipeline import Stages

_ITERATION_ROWS, _MOST_SHOWN_FIELDS = 64, 100


class Dataset:
    """Rows of named fields. `open`, `from_arrays`, `concat` and `zip` make one.

    It is immutable and picklable, cheap to derive, and safe across threads, fork and spawn.
    """

    def __init__(self, source: Source, table: Table | None = None) -> None:
        if table is None and len(source.splits) + (source.table is not None) == 1:
            table = source.tables()[0].checked(source.name)
        self._source = source
        self._chosen = table

    @property
    def _table(self) -> Table:
        if self._chosen is None:
            raise DataError(
                f"{self._source.name} has the splits {listing(self.splits)}. "
                f"Choose with split={self.splits[0]!r} or .split({self.splits[0]!r}); 'all' takes every row."
            )
        return self._chosen

    def _view(self, table: Table) -> Dataset:
        return Dataset(Source(self._source.name, self._source.format, table))

    def _column(self, name: str) -> Column:
        if not isinstance(name, str):
            raise TypeError(f"Expected the name of one field, not {name!r:.60}.")
        if name not in self._table.columns:
            raise ValueError(f"{self._source.name}: {unknown('field', name, self._table.columns)}")
        return self._table.columns[name]

    @functools.cached_property
    def _length(self) -> int:
        return len(self._table)

    def __len__(self) -> int:
        return self._length

    @property
    def fields(self) -> Mapping[str, Field]:
        """Each field's description, by name. Before a split is chosen, the fields of all the splits."""
        fields: dict[str, Field] = {}
        for table in self._source.tables() if self._chosen is None else [self._chosen]:
            for name, column in table.columns.items():
                fields.setdefault(name, column.field)
        return MappingProxyType(fields)

    @property
    def splits(self) -> tuple[str, ...]:
        """The names of the source's splits. A subset has none."""
        return tuple(self._source.splits)

    def __getitem__(self, rows: Any) -> dict[str, Any]:
        """Read one sample for an integer, or a batch, in the order asked, for a slice, list, array or mask."""
        table = self._table
        if isinstance(rows, str):
            raise TypeError(f"A dataset is indexed by row. For a field, write d.column({rows!r}).")
        if type(rows) is int or _is_integer(rows):
            row, length = int(rows), self._length
            if not -length <= row < length:
                raise out_of_range(row, length)
            wanted = np.array([row % length], np.int64)
            context = ReadContext()
            sample = {}
            for name, column in table.columns.items():
                sample[name] = read_decoded(column, wanted, context)[0]
            return sample
        wanted = as_array(parse_rows(rows, self._length))
        context = ReadContext(threads=core_share() if len(wanted) > 1 else 1)
        return {name: read_decoded(column, wanted, context) for name, column in table.columns.items()}

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Read several samples at once. torch's DataLoader calls this."""
        batch = self[rows]
        return [dict(builtins.zip(batch, sample, strict=True)) for sample in builtins.zip(*batch.values(), strict=True)]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _ITERATION_ROWS):
            yield from self.__getitems__(range(start, min(start + _ITERATION_ROWS, len(self))))

    def split(self, expression: str) -> Dataset:
        """Choose rows as TFDS does: "train", "train[:10%]+test", "train[-5:]", "train[1shard]" or "all"."""
        return Dataset(self._source, select_split(self._source, expression))

    def subset(self, rows: Any) -> Dataset:
        """Return a view of a slice, range, list, array or mask of rows, in that order."""
        return self._view(self._table.take(parse_rows(rows, len(self))))

    def select(self, *names: str) -> Dataset:
        """Return a view of these fields, in this order."""
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"select() takes one or more field names, such as select({next(iter(self.fields))!r}).")
        return self._view(self._table.with_columns({name: self._column(name) for name in names}))

    def rename(self, mapping: Mapping[str, str]) -> Dataset:
        """Return a view in which some fields have new names, as in `rename({"content": "text"})`."""
        if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
            raise TypeError(f"rename() takes a mapping of old name to new name, not {mapping!r:.60}.")
        renamed = {old: as_named(new, self._column(old)) for old, new in mapping.items()}
        columns = {mapping.get(name, name): renamed.get(name, column) for name, column in self._table.columns.items()}
        if len(columns) < len(self._table.columns):
            names = [mapping.get(name, name) for name in self._table.columns]
            raise ValueError(
                f"{self._source.name}: several fields would be called {max(names, key=names.count)!r}. Rename the "
                "other too, or leave it out with select()."
            )
        return self._view(self._table.with_columns(columns))

    def column(self, name: str) -> Any:
        """Read one field of all the rows: as an array, or as a list if it is text or its shape varies."""
        return scanning.read_column(name, self._column(name))

    def filter(self, fn: Callable[[dict[str, Any]], Any], fields: str | Sequence[str]) -> Dataset:
        """Return a view of the rows for which `fn` is true, as in `filter(lambda b: b["score"] > 0.5, "score")`.

        `fn` is called now, on batches that have only `fields`, and returns one bool for each row.
        """
        if not callable(fn):
            raise TypeError(f"filter() takes a function of a batch, not {fn!r:.60}. For a mask, use subset().")
        names = [fields] if isinstance(fields, str) else fields
        passes = scanning.passing_rows(table_of(self.select(*names)).columns, fn)
        if not passes.any():
            raise ValueError(f"{self._source.name}: filter() leaves none of the {len(self):,} rows.")
        return self.subset(slice(None) if passes.all() else passes)

    def map(self, transforms: Stages) -> Dataset:
        """Return a view whose rows go through `transforms` as they are read. Random transforms are refused.

        A few rows are transformed now, to learn the new fields. `cache` does the same for all the rows, once.
        """
        from batchwell.tools import mapping

        return self._transformed(mapping.mapped(self._table.columns, transforms))

    def _transformed(self, columns: Mapping[str, Column]) -> Dataset:
        return self._view(self._table.with_columns(with_origin_of_columns(columns, self._table.columns)))

    def _with_more(self, columns: Mapping[str, Column]) -> Dataset:
        for name in columns.keys() & self._table.columns.keys():
            raise ValueError(
                f"{self._source.name} already has a field {name!r}. Rename it with fields=, or leave it out."
            )
        return self._view(self._table.with_columns({**self._table.columns, **columns}))

    def with_index(self) -> Dataset:
        """Add the field `index`: each row's position in this dataset."""
        return self._with_more({"index": IndexColumn(len(self))})

    def with_source(self) -> Dataset:
        """Add the fields `file`, whose classes are the files' paths, and `file_row`: each row's place in its file."""
        return self._with_more(provenance.source_columns(self._table, self._source.name))

    def join(
        self, table: Dataset, on: str | tuple[str, str], *, missing: Literal["error", "drop"] = "error"
    ) -> Dataset:
        """Add the fields of `table` by key, as in `images.join(labels, on=("path", "id"))`.

        The rows keep their order, and several may share a key. A path matches by its stem. The table may not repeat
        a key; its spare rows are ignored, and its key is not added.

        Args:
            table: A dataset with a row for each key.
            on: The field that holds the keys in both, or `(ours, theirs)`.
            missing: "drop" leaves out the rows whose key the table lacks. By default they are an error.
        """
        if missing not in ("error", "drop"):
            raise ValueError(unknown("missing:", missing, ["error", "drop"]))
        (first, second), places, _ = _parts([self, table], "join")
        first, second = keys.joined(first, second, on, missing == "drop", (places[0], places[1]))
        # A joined picture links the rows that get it. A few joined numbers, such as a class's weight, do not.
        has_samples = any(len(column.field.shape) > 1 for column in second.columns.values())
        whole = _side_by_side(first, second, places[1])
        return self._view(whole if has_samples else dataclasses.replace(whole, lineage=first.lineage))

    def holdout(
        self, fraction: float, *, seed: int = 0, stratify: RowLabels | None = None, group: RowLabels | None = None
    ) -> tuple[Dataset, Dataset]:
        """Divide the rows into `(rest, held)`.

        `stratify` keeps the share of each class, and `group` keeps each group on one side. Each is a field's name or
        an array with a value for every row. Rows that share a file, a stored row or an episode stay together.
        """
        rest, held = folds.holdout(self._table, fraction, seed, stratify, group)
        return self.subset(rest), self.subset(held)

    def kfold(
        self, k: int, *, seed: int = 0, stratify: RowLabels | None = None, group: RowLabels | None = None
    ) -> list[tuple[Dataset, Dataset]]:
        """Return `k` pairs of `(train, val)`, in which every row is validated once. The options are `holdout`'s."""
        pairs = folds.kfold(self._table, k, seed, stratify, group)
        return [(self.subset(train), self.subset(val)) for train, val in pairs]

    def folds(
        self, source: FoldSource, *, stratify: RowLabels | None = None, group: RowLabels | None = None
    ) -> list[tuple[Dataset, Dataset]]:
        """Return pairs of `(train, val)` from a fold column's name, a scikit-learn splitter, or a fold file.

        A file (JSON, npz or pickle) holds `train_0`, `val_0`, ... as rows of the source, which must lie in this view.
        A splitter gets `stratify` as its `y`, and `group` as its `groups`.
        """
        pairs = folds.given_folds(self._table, source, stratify, group)
        return [(self.subset(train), self.subset(val)) for train, val in pairs]

    def episodes(
        self,
        by: RowLabels | None = None,
        *,
        ends: ArrayLike | None = None,
        start: int | None = None,
        end: int | None = None,
        step: TimeStep | None = None,
    ) -> Dataset:
        """Join flat rows into episodes, each of which is one row whose fields have a first axis of steps.

        With no argument, all the rows are one episode. That is refused if they lie along a time that has gaps.

        Args:
            by: A field's name, or a value for each row. Each run of equal values is an episode, and no value may
                come back. A field's values count anew in each dataset of a `concat`, and in each folder.
            ends: The row after each episode's last.
            start: The value with which each episode begins, such as a token. It is looked for once, in the field
                `by` or else the only one.
            end: The same for the value with which each episode closes.
            step: The difference between neighbouring values of `by`, such as "6h", "1month" or a number. Any other
                difference starts an episode.
        """
        ways = by, ends, start, end, step
        return self._view(episodes.episodes(self._table, self._source.name, *ways, provenance.seams))

    def windows(
        self,
        fields: Mapping[str, Any],
        *,
        stride: int | Sequence[int] = 1,
        pad: Pad | Padding = 0,
        fill: Fill | Mapping[str, Fill] = "edge",
        cover: bool = False,
        along: str | None = None,
    ) -> Dataset:
        """Cut each row into windows, slices or patches. They gain the fields `episode` and `step`, their anchor.

        Only the steps asked for are read. A row that is too short gives no window, with a warning.

        Args:
            fields: Maps each name to offsets from the anchor, or to `(source, offsets)`. A range or a list keeps the
                axis and a number drops it; "last" is the row's final step, and None the whole value. A patch has a
                tuple of those, one for each axis.
            stride: The steps between anchors, or that number for each axis.
            pad: How many steps may hang over each end, or `(before, after)`. "all" makes every real step an anchor.
                "fit" pads only the axes that are shorter than the window, equally at both ends.
                Each field that is cut then gains the bool `NAME_valid`, which is true at its real steps.
            fill: What padding shows: "edge", "reflect", "wrap" or a number, or a mapping of field to one of those.
            cover: Whether to add a last anchor flush with the end, where `stride` misses it.
            along: The letters of the axes to cut. By default they are the leading ones.
        """
        return self._view(windows.windows(self._table, fields, stride, pad, fill, cover, along))

    def sequences(
        self,
        fields: str | Sequence[str],
        length: int,
        *,
        whole: bool = False,
        long: Long = "split",
        overlap: int = 0,
        fill: float | Mapping[str, float] = 0,
        seed: int | None = 0,
    ) -> Dataset:
        """Pack documents, one to a row, into rows of `length` tokens. They gain the fields `position` and `segment`.

        `position` restarts at 0 with each piece of a document. `segment` counts a row's pieces from 1, and is 0 in
        padding. Only the tokens of a row are read, and other fields are left out.

        Args:
            fields: A name, or several whose lengths agree in each row, such as `["input_ids", "labels"]`.
            length: The tokens in a row.
            whole: False lays the documents end to end and cuts them, and leaves out a short tail. True fits whole
                documents into rows, longest first into the tightest gap, and pads the rest.
            long: With `whole`, what becomes of a document over `length`. "cut" and "drop" warn of the tokens lost.
            overlap: How many tokens each row gains from the next one's start. With 1 it holds inputs and targets.
            fill: What padding holds, or a mapping of field to that.
            seed: Keys the order of the documents, which is the same in every epoch. None keeps the stored order.
        """
        arguments = fields, length, whole, long, overlap, fill, seed
        return self._view(sequences.sequences(self._table, self._source.name, *arguments))

    def mean_std(self, field: str, *, transforms: Stages = None, skip_nan: bool = False) -> tuple[Array, Array]:
        """Measure each channel's mean and standard deviation after a list of `transforms`, streamed, in float64.

        The field may be one that the transforms make, as `Stack` does. NaN raises DataError, unless `skip_nan` leaves
        such values out.
        """
        from batchwell.tools import statistics

        return statistics.mean_std(field, *self._to_measure(field, transforms), skip_nan)

    def min_max(self, field: str, *, transforms: Stages = None, skip_nan: bool = False) -> tuple[Array, Array]:
        """Find each channel's least and greatest value, in float64. The options are those of `mean_std`."""
        from batchwell.tools import statistics

        return statistics.min_max(field, *self._to_measure(field, transforms), skip_nan)

    def _to_measure(self, field: str, transforms: Stages) -> tuple[Column, Stages]:
        """Return a field's column, and the transforms that it has yet to go through."""
        if transforms is not None and field not in list(self._table.columns):
            return table_of(self.map(transforms).select(field)).columns[field], None
        return self._column(field), transforms

    def cache(
        self, directory: str | os.PathLike[str] | None = None, *, transforms: Stages = None, key: str | None = None
    ) -> Dataset:
        """Decode and transform every row now, and keep the result in memory, or in `directory` across runs.

        Random transforms are refused. A file in `directory` is reused only for the same source, rows, options,
        transforms and `key`, and appears only when complete. `key` is your own word for whatever else the transforms
        depend on, such as a file that they read.
        """
        from batchwell.tools import caching

        return self._transformed(caching.cache(self._table.columns, directory, transforms, key))

    def close(self) -> None:
        """Release the files. They open again if this dataset, or another view of them, is read later."""
        for table in [*self._source.tables(), *filter(None, [self._chosen])]:
            for column in table.columns.values():
                column.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _size(self) -> str:
        return "no split chosen" if self._chosen is None else f"{len(self):,} rows"

    def _splits_lines(self) -> list[str]:
        sizes = [f"{name!r} ({len(table):,})" for name, table in self._source.splits.items()]
        return ["splits: " + ", ".join(sizes)] if sizes else []

    def __repr__(self) -> str:
        lines = [f"Dataset({self._source.name!r}, {self._source.format}, {self._size()})"]
        lines += [f"{name!r}: {summary(field)}" for name, field in self.fields.items()]
        return "\n  ".join([*lines, *self._splits_lines()])

    def _repr_html_(self) -> str:
        """Show the fields as a table, in a notebook. No row is read."""

        def row(tag: str, texts: Iterable[object]) -> str:
            cells = (f'<{tag} style="text-align: left">{_as_html(text)}</{tag}>' for text in texts)
            return f"<tr>{''.join(cells)}</tr>"

        rows = [row("th", ["field", "type", "shape", "axes", "kind", "classes"])]
        for name, field in itertools.islice(self.fields.items(), _MOST_SHOWN_FIELDS):
            classes = field.classes and f"{len(field.classes):,}: {listing(field.classes, 6)}"
            dtype = "text" if is_text(field) else field.dtype
            rows.append(row("td", [name, dtype, field.shape, field.axes, field.kind, classes]))
        if (more := len(self.fields) - _MOST_SHOWN_FIELDS) > 0:
            rows.append(row("td", [f"and {more:,} more"]))
        lines = [f"{self._source.name}: {self._source.format}, {self._size()}", *self._splits_lines()]
        # These classes keep a notebook from reading text between dollar signs as mathematics.
        heading = f'<div class="tex2jax_ignore mathjax_ignore"><p>{"<br>".join(map(_as_html, lines))}</p>'
        return f"{heading}<table>{''.join(rows)}</table></div>"


def table_of(dataset: Dataset) -> Table:
    """Return a dataset's columns, or raise DataError if no split is chosen. It is for use inside the package."""
    return dataset._table  # noqa: SLF001, RUF100


def source_of(dataset: Dataset) -> Source:
    """Return what a dataset was opened from, with all its splits. It is for use inside the package."""
    return dataset._source  # noqa: SLF001, RUF100


def _is_integer(value: Any) -> bool:
    """Tell whether `value` is one whole number, such as NumPy's or a tensor without axes, and not a bool."""
    return isinstance(value, np.integer) or (
        hasattr(value, "__index__") and np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuO"
    )


def _as_html(value: object) -> str:
    return "" if value is None else html.escape(printable(str(value)))


def _parts(datasets: Sequence[Dataset], verb: str) -> tuple[list[Table], list[str], str]:
    """Return the tables, where each comes from, and a name for the whole."""
    if not datasets:
        raise ValueError(f"{verb} needs at least one dataset.")
    for dataset in datasets:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"{verb} takes Datasets, not {type(dataset).__name__}. Open each with batchwell.open.")
    places = [source_of(dataset).name for dataset in datasets]
    name = places[0] if len(set(places)) == 1 else first_and_count(places[0], len(places))
    return [table_of(dataset) for dataset in datasets], places, name


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Join the rows of all the datasets, in order. They must have the same fields.

    Classes are joined by name, with the first dataset's in the lead. Numbers take the type that holds them all, and
    an axis whose size differs comes to vary.
    """
    if isinstance(datasets, Dataset):
        raise TypeError("concat takes a list of Datasets, as in concat([first, second]).")
    tables, places, name = _parts(list(datasets), "concat")
    tables = [dataclasses.replace(table, datasets=table.datasets or IndexColumn(len(table))) for table in tables]
    return Dataset(Source(name, "concat", join_tables(tables, places)))


def _side_by_side(first: Table, second: Table, where: str) -> Table:
    """Return one table with the fields of both, whose rows are paired already. `where` names the second."""
    clashes = [name for name in second.columns if name in first.columns and not keys.is_shared_key(first, second, name)]
    if clashes:
        raise ValueError(
            f"{where}: an earlier dataset already has the fields {listing(clashes)}. "
            f"Rename or leave them out when opening, as in fields={{'other': {clashes[0]!r}}}."
        )
    columns = checked_against(first.columns, second.columns) | checked_against(second.columns, first.columns)
    hidden = second.hidden | first.hidden
    hidden["lineage"] = Beside([lineage_of(first), lineage_of(second)])
    return dataclasses.replace(first, columns=columns, **hidden)


def zip(*datasets: Dataset, by: Literal["name", "position"] | None = None) -> Dataset:
    """Put the fields of all the datasets side by side.

    Rows pair by file stem, record name or a field such as `id` or `filename`, which must match. Only a dataset that
    has none of those pairs by position. `by` asks for one way for all.
    """
    if by not in (None, "name", "position"):
        raise ValueError(unknown("by:", by, ["name", "position"]))
    (whole, *others), places, name = _parts(datasets, "zip")
    keyed_place = places[0]
    for table, where in builtins.zip(others, places[1:], strict=True):
        if by == "name" or (by is None and keys.has_keys(whole) and keys.has_keys(table)):
            table = keys.paired(whole, table, (keyed_place, where))
        elif not keys.has_keys(whole):
            keyed_place = where
        if len(table) != len(whole):
            raise DataError(
                f"{where} has {len(table):,} rows, but {places[0]} has {len(whole):,}. zip needs equal lengths."
            )
        whole = _side_by_side(whole, table, where)
    return Dataset(Source(name, "zip", whole))
