"""Divides rows into training and validation sets, as scikit-learn's splitters do."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell.dataset.fold_files import read_folds
from batchwell.dataset.labels import RowLabels, class_numbers, is_multilabel, read_labels
from batchwell.dataset.lineage import share_data, sharing_groups
from batchwell.dataset.provenance import episode_numbers
from batchwell.dataset.rows import as_array, parse_rows
from batchwell.dataset.table import Table
from batchwell.errors import DataError, listing, whole_number

Fold: TypeAlias = tuple[Rows, Rows]


class Splitter(Protocol):
    """One of scikit-learn's splitters, or anything that divides rows as they do."""

    def split(self, rows: Array, labels: Array | None, groups: Rows | None, /) -> Iterable[Fold]: ...


FoldSource: TypeAlias = str | os.PathLike[str] | Splitter


def _strata(table: Table, stratify: RowLabels | None) -> Rows | None:
    if stratify is None:
        return None
    labels = read_labels(table, stratify, "stratify")
    if is_multilabel(labels, "stratify"):
        # A row stands for its rarest tag, which is the one most easily missing from a fold.
        by_rarity = labels[:, np.argsort(labels.sum(axis=0, dtype=np.int64), kind="stable")]
        labels = np.where(labels.any(axis=1), by_rarity.argmax(axis=1), -1)
    return _without_singles(class_numbers(labels, "stratify", whole=True))


def _without_singles(strata: Rows) -> Rows:
    """Move each class of a single row, which cannot be shared out, into the largest class."""
    counts = np.bincount(strata, minlength=1)
    return np.where(counts[strata] == 1, counts.argmax(), strata)


def _group_strata(strata: Rows, groups: Rows) -> Rows:
    """Return for each group the class of whose rows it holds the greatest share."""
    classes = int(strata.max()) + 1
    pairs, sizes = np.unique(groups * classes + strata, return_counts=True)
    owners, pair_classes = np.divmod(pairs, classes)
    order = np.lexsort((-sizes / np.bincount(strata)[pair_classes], owners))
    return _without_singles(pair_classes[order][np.unique(owners[order], return_index=True)[1]])


def _groups(table: Table, group: RowLabels | None) -> Rows | None:
    """Number the rows alike where they must stay together. Return None if none need to."""
    if group is not None:
        return sharing_groups(table, class_numbers(read_labels(table, group, "group"), "group"))
    groups = sharing_groups(table, episode_numbers(table.episodes) if table.episodes else None, by_episode=True)
    # A lone episode can still be divided wherever its windows do not overlap.
    return groups if groups is None or groups.any() else sharing_groups(table)


def _divisible_groups(table: Table, group: RowLabels | None) -> Rows | None:
    groups = _groups(table, group)
    if groups is not None and len(groups) > 1 and not groups.any() and sharing_groups(table) is not None:
        raise ValueError(
            f"These {len(table):,} rows are all linked by {'' if group is None else 'their groups, or by '}the files, "
            "episodes or steps that they share, so any division would put the same data on both sides. To divide one "
            "episode, slice the rows before episodes() and windows(), as in data.subset(slice(0, n)) and "
            "data.subset(slice(n, None)). For sequences, divide the documents and then pack each side. If the sharing "
            "is meant, choose each side's rows with subset()."
        )
    return groups


def _without_leaks(table: Table, folds: list[Fold], group: RowLabels | None = None) -> list[Fold]:
    """Return the folds, unless they part shared data or, without `group`, one of several episodes."""
    episodes = sharing_groups(table, by_episode=True)
    if episodes is None:
        return folds
    for number, (train, val) in enumerate(folds):
        if share_data(table.take(train), table.take(val), by_episode=group is None and bool(episodes.any())):
            raise ValueError(
                f"Fold {number} puts the same data on both sides: its rows share a file, or are parts of one "
                "episode. Use kfold() or a splitter of groups, which keep such rows together; or "
                "divide the episodes, and call windows() on each side."
            )
    return folds


def _split(splitter: Splitter, length: int, strata: Array | None, groups: Rows | None) -> list[Fold]:
    try:
        return list(splitter.split(np.empty((length, 0)), strata, groups))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{type(splitter).__name__} cannot divide these {length:,} rows: {error} Check stratify= and group=."
        ) from error


def _both_sides(is_validated: Array) -> Fold:
    return np.flatnonzero(~is_validated), np.flatnonzero(is_validated)


def _units(table: Table, groups: Rows | None) -> tuple[int, str]:
    """Return how many things there are to divide, and what they are."""
    return (len(table), "rows") if groups is None else (int(groups.max(initial=-1)) + 1, "groups")


def _fold_numbers(length: int, k: int, seed: int, strata: Rows | None, groups: Rows | None) -> Array:
    """Return the fold in which each row is validated."""
    from sklearn import model_selection

    name = f"{'' if strata is None else 'Stratified'}{'' if groups is None else 'Group'}KFold"
    splitter = getattr(model_selection, name)(k, shuffle=True, random_state=seed)
    numbers = np.empty(length, np.min_scalar_type(k))
    for number, (_, val) in enumerate(_split(splitter, length, strata, groups)):
        numbers[val] = number
    return numbers


def kfold(table: Table, k: int, seed: int, stratify: RowLabels | None, group: RowLabels | None) -> list[Fold]:
    k, seed = whole_number("k", k, 2), whole_number("seed", seed)
    strata = _strata(table, stratify)
    groups = _divisible_groups(table, group)
    units, noun = _units(table, groups)
    if k > units:
        raise ValueError(f"There are more folds ({k}) than {noun} ({units:,}). Ask for fewer folds.")
    if groups is not None and strata is None:
        # GroupKFold deals out the groups whatever their sizes, so one row of each will do.
        numbers = _fold_numbers(units, k, seed, None, np.arange(units))[groups]
    elif groups is not None and strata is not None and group is None and not table.episodes:
        # Repeated files make a great many small groups, over which StratifiedGroupKFold would take minutes.
        numbers = _fold_numbers(units, k, seed, _group_strata(strata, groups), None)[groups]
    else:
        numbers = _fold_numbers(len(table), k, seed, strata, groups)
    return [_both_sides(numbers == number) for number in range(k)]


def _systematic_sample(strata: Rows, count: int, seed: int) -> Rows:
    """Draw `count` places, of which each class gets its share rounded up or down."""
    random = np.random.RandomState(seed)
    by_class = np.lexsort((random.permutation(len(strata)), random.permutation(strata.max() + 1)[strata]))
    places: Rows = by_class[(np.arange(count) * len(strata) + random.randint(len(strata))) // count]
    return places


def _apportioned(total: int, sizes: Rows, random: np.random.RandomState) -> Rows:
    """Share out `total` in proportion to `sizes`, by the method of largest remainders. Lots decide among equals."""
    remainders, shares = np.modf(sizes / sizes.sum() * total)
    for remainder in np.unique(remainders)[::-1]:
        if (left := total - int(shares.sum())) > 0:
            equals = np.flatnonzero(remainders == remainder)
            shares[random.choice(equals, min(left, len(equals)), replace=False)] += 1
    return np.asarray(shares, np.int64)


def _stratified_sample(strata: Rows, count: int, seed: int) -> Rows:
    """Draw the `count` places that scikit-learn's StratifiedShuffleSplit tests on, without its Python for each row."""
    random = np.random.RandomState(seed)
    sizes = np.bincount(strata)
    sizes = sizes[sizes > 0]
    kept = _apportioned(len(strata) - count, sizes, random)
    # This can only give the rest, but scikit-learn may draw lots for it.
    _apportioned(count, sizes - kept, random)
    # NumPy sorts narrow integers in linear time.
    by_class = np.argsort(strata.astype(np.min_scalar_type(strata.max())), kind="stable")
    classes = np.split(by_class, np.cumsum(sizes)[:-1])
    return np.concatenate([random.permutation(places)[start:] for places, start in zip(classes, kept, strict=True)])


def holdout(table: Table, fraction: float, seed: int, stratify: RowLabels | None, group: RowLabels | None) -> Fold:
    if not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise ValueError(f"fraction must be above 0 and below 1, not {fraction!r}.")
    seed = whole_number("seed", seed)
    strata = _strata(table, stratify)
    groups = _divisible_groups(table, group)
    units, noun = _units(table, groups)
    if units < 2:
        raise ValueError(f"Holding some {noun} out takes at least 2, and there are {units}.")
    count = min(max(1, round(fraction * units)), units - 1)
    if strata is not None and groups is not None:
        strata = _group_strata(strata, groups)
    if strata is None:
        # As scikit-learn's ShuffleSplit draws them.
        held_units = np.random.RandomState(seed).permutation(units)[:count]
    elif np.count_nonzero(np.bincount(strata)) > min(count, units - count):
        # A side is too small for every class.
        held_units = _systematic_sample(strata, count, seed)
    else:
        held_units = _stratified_sample(strata, count, seed)
    is_held = np.zeros(units, bool)
    is_held[held_units] = True
    return _both_sides(is_held if groups is None else is_held[groups])


def _from_column(table: Table, name: str) -> list[Fold]:
    labels = read_labels(table, name, "folds")
    numbers = class_numbers(labels, f"The fold column {name!r}", whole=True)
    # As in scikit-learn, fold -1 is always trained on.
    validated = np.unique(numbers[labels != -1] if labels.ndim == 1 and labels.dtype.kind in "if" else numbers)
    if labels.ndim > 1 or not len(validated) or not numbers.any():
        raise ValueError(f"The fold column {name!r} must hold one fold a row, and at least two different ones.")
    return [_both_sides(numbers == fold) for fold in validated]


def _from_file(table: Table, path: Path) -> list[Fold]:
    origin = as_array(range(len(table)) if table.origin is None else table.origin)
    order = np.argsort(origin, kind="stable")

    def positions(key: str, rows: Rows) -> Rows:
        outside = rows[~np.isin(rows, origin)]
        if len(outside):
            raise DataError(
                f"{path}: {key} names {len(outside):,} rows of the source that are not in this dataset (first: "
                f"{listing(outside.tolist(), 3)}). Open the split that the folds were made for."
            )
        return order[np.searchsorted(origin, rows, sorter=order)]

    folds = read_folds(path)
    return [(positions(f"train_{n}", train), positions(f"val_{n}", val)) for n, (train, val) in enumerate(folds)]


def given_folds(table: Table, source: FoldSource, stratify: RowLabels | None, group: RowLabels | None) -> list[Fold]:
    """Return the folds that a column, a file or a splitter gives."""
    if isinstance(source, str | os.PathLike):
        if stratify is not None or group is not None:
            raise ValueError("stratify= and group= are for a splitter. A column or a file already fixes the folds.")
        if isinstance(source, str) and source in table.columns:
            folds = _from_column(table, source)
        elif os.path.isfile(source):
            folds = _from_file(table, Path(source))
        else:
            raise DataError(f"{os.fspath(source)!r} is neither a file nor one of the fields {listing(table.columns)}.")
        # Rows that the user names are obeyed. Windows are checked, since their numbers do not show that they overlap.
        return _without_leaks(table, folds) if table.episodes else folds
    if not hasattr(source, "split"):
        raise TypeError(f"folds() takes a field's name, a file or a scikit-learn splitter, not {source!r:.60}.")
    labels = None if stratify is None else read_labels(table, stratify, "stratify")
    with warnings.catch_warnings():
        if group is None:
            # The user gave no groups, and a splitter that ignores ours is checked below.
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
        unsorted = _split(source, len(table), labels, _groups(table, group))
    folds = [(np.sort(train), np.sort(val)) for train, val in unsorted]
    for number, (train, val) in enumerate(folds):
        both = np.intersect1d(parse_rows(train, len(table)), parse_rows(val, len(table)))
        if len(both):
            raise ValueError(f"In fold {number} of the splitter, train and val overlap: {listing(both.tolist(), 3)}.")
    return _without_leaks(table, folds, group)
