"""Works out a file's fields and splits from the paths and shapes of its arrays, or refuses to guess."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from batchwell._native.arrays import DType
from batchwell.dataset.table import Table
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.api import Request
from batchwell.formats.layout import dimensions, evidence
from batchwell.formats.layout.evidence import ArrayInfo
from batchwell.formats.layout.names import NodePath, absolute, find_splits, in_split_order, is_split_name
from batchwell.formats.layout.refusal import Choice, Refusal

# The field of arrays that have no name but their split's.
UNNAMED = "data"
WHOLE_FILE = "/"
EACH_FILE: Choice = {"records": WHOLE_FILE}, "each file is one sample"
_MOST_OFFERED_FIELDS, _MOST_OFFERED_LENGTHS = 40, 3
_MEANINGLESS_AXES = "abdefgijklmopqrstuvxyz" * 2

# Each of these is keyed by split. The one key is None in a file without splits.
Tables: TypeAlias = dict[str | None, Table]
Fields: TypeAlias = dict[str | None, dict[str, ArrayInfo]]
_Paths: TypeAlias = dict[str | None, dict[NodePath, ArrayInfo]]


def _members(dtype: DType) -> Iterator[tuple[NodePath, tuple[int, ...]]]:
    if not dtype.base.names:
        yield (), dtype.shape
    for name in dtype.base.names or ():
        for path, shape in _members(dtype.base[name]):
            yield (name, *path), dtype.shape + shape


def array_infos(path: NodePath, shape: tuple[int, ...], dtype: DType, row_axis: int | None = 0) -> list[ArrayInfo]:
    """Describe a plain array, or each innermost member of a compound one."""
    return [
        ArrayInfo(path, shape, row_axis, *member, dtype=None if dtype.names else dtype) for member in _members(dtype)
    ]


def short_names(paths: Collection[NodePath]) -> dict[str, NodePath]:
    """Name each path by its part below the group that all share."""
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    return {"/".join(path[shared:]) or UNNAMED: path for path in paths}


def resolve(name: str, names: Mapping[str, NodePath]) -> NodePath | None:
    """Return the path that `name` means: a field's own name, its whole path, or an end that only one path has."""
    parts = tuple(name.split("/"))
    if name in names or parts in names.values():
        return names.get(name, parts)
    matches = [path for path in names.values() if path[-len(parts) :] == parts]
    return matches[0] if len(matches) == 1 else None


def _without_splits(arrays: Iterable[ArrayInfo]) -> _Paths:
    return {None: {array.path: array for array in arrays}}


def _field_names(layout: _Paths) -> dict[str, NodePath]:
    return short_names(dict.fromkeys(path for arrays in layout.values() for path in arrays))


def _with_names(layout: _Paths) -> Fields:
    names = _field_names(layout)
    return {
        split: {name: arrays[path] for name, path in names.items() if path in arrays}
        for split, arrays in layout.items()
    }


def fields_by_length(fields: Mapping[str, ArrayInfo], *, by_path: bool = False) -> list[Choice]:
    """Return a choice of `fields` for the arrays of each length, the most data first."""
    by_length: dict[int, dict[str, ArrayInfo]] = {}
    for name, array in fields.items():
        if not array.unusable:
            by_length.setdefault(array.length, {})[name] = array
    choices: list[Choice] = []
    for length, arrays in sorted(by_length.items(), key=lambda item: -sum(array.size for array in item[1].values())):
        names = list(arrays)[:_MOST_OFFERED_FIELDS]
        more = f", as have {len(arrays) - len(names):,} more arrays" if len(arrays) > len(names) else ""
        chosen = {name: absolute(arrays[name].path) for name in names} if by_path else names
        choices.append(({"fields": chosen}, f"{length:,} rows{more}"))
    return choices[:_MOST_OFFERED_LENGTHS]


def _records_choice(arrays: Collection[ArrayInfo]) -> Choice:
    """Return the choice that makes a sample of each node in the group that the arrays share."""
    paths = [tuple("*" if is_split_name(part) else part for part in array.array_path) for array in arrays]
    name, path = next(iter(short_names(paths).items()))
    shared = path[: len(path) - len(name.split("/"))]
    return {"records": "/".join([*shared, "*"])}, "each name is one sample"


class ArrayLayout:
    """Decides which of a file's arrays form which fields and splits, and which of their axes holds the rows.

    With `fields=`, `named_fields` only resolves the names. Without it, `arrays_with_rows` drops the arrays that lack
    the dimension of the rows, and `default_fields` groups the others by the split words in their paths, skips those
    that merely describe the samples, and refuses unless the rest agree in length and `evidence` shows them to be rows.

    Args:
        where: The file, for messages.
        arrays: All of its arrays that have an axis.
        request: What the user asked for.
        along: The option of that name.
    """

    def __init__(
        self, where: str, arrays: Sequence[ArrayInfo], request: Request[object], along: str | int | None
    ) -> None:
        self._where, self._request, self._along = where, request, along
        self._has_marked_axes = any("n" in letters for letters in request.axes.values())
        self._arrays = arrays
        self.skipped: list[str] = []
        # Why a split cannot be used, while others can.
        self.problems: dict[str | None, str] = {}

    def _with_row_dimension(self, fields: Mapping[str, ArrayInfo]) -> tuple[dict[str, ArrayInfo], str | None]:
        """Put the rows of each array on the axis that the user or its dimensions name. Also return that dimension."""
        if self._along == 0:
            return {name: dataclasses.replace(array, row_axis=0, dimensions=()) for name, array in fields.items()}, None
        dimension = self._along if isinstance(self._along, str) else None
        if dimension is None and not self._has_marked_axes:
            dimension = dimensions.row_dimension(self._where, fields.values())
        return {name: dimensions.along_dimension(array, dimension) for name, array in fields.items()}, dimension

    def _with_marked_axes(self, fields: Mapping[str, ArrayInfo]) -> dict[str, ArrayInfo]:
        """Apply each "n" in `axes`, and refuse arrays whose writer does not say which axis holds the rows."""
        marked = dict(fields)
        for name, array in fields.items():
            letters = self._request.axes.get(name, "")
            if "n" not in letters:
                continue
            # MATLAB stores even a vector with two axes, so a lone n would pick the wrong one.
            if letters.index("n") >= len(array.shape) or (array.row_axis is None and len(letters) < len(array.shape)):
                raise ValueError(
                    f"{self._where}: axes {letters!r} does not fit {name!r}, which is stored with the shape "
                    f"{array.shape}. Give one letter for each axis."
                )
            marked[name] = dataclasses.replace(array, row_axis=letters.index("n"))
        if any(array.row_axis is None for array in marked.values()):
            axes = {name: _MEANINGLESS_AXES[: len(array.shape) - 1] + "n" for name, array in fields.items()}
            choices: list[Choice] = []
            if len({array.shape[-1] for array in fields.values()}) == 1:
                choices.append(({"axes": axes}, "MATLAB's first axis"))
            if len({array.shape[0] for array in fields.values()}) == 1:
                choices.append(({"along": 0}, "its last"))
            raise Refusal(
                self._where,
                "MATLAB stores an array with its axes reversed and does not say which holds the rows, so axes= must "
                "give a letter for each stored axis, with n for the rows.",
                choices,
            )
        return marked

    def checked_choice(self, fields: Mapping[str, ArrayInfo]) -> dict[str, ArrayInfo]:
        """Return arrays that the user named, each with its axis of rows."""
        if isinstance(self._along, str) and fields:
            dimensions.require_known(self._where, fields.values(), self._along)
        fields, dimension = self._with_row_dimension(fields)
        for name, array in fields.items():
            if dimensions.lacks(array, dimension) and "n" not in self._request.axes.get(name, ""):
                raise Refusal(
                    self._where,
                    f"the rows lie along {dimension!r}, but {name!r} has the dimensions {array.dimensions}. Leave it "
                    "out of fields=, and open it by itself.",
                )
            if array.unusable:
                raise DataError(
                    f"{self._where}: the array {name!r} holds {array.unusable}, which cannot be part of a batch. "
                    "Leave it out of the fields, or save it as numbers or text."
                )
        fields = self._with_marked_axes(fields)
        # The arrays that were not chosen are evidence too, if the whole file agrees in length.
        agrees = len({array.shape[:1] for array in (*self._arrays, *fields.values())}) == 1
        self._refuse_pictures([*fields.values(), *(self._arrays if agrees else ())])
        return fields

    def _by_split(self, arrays: Iterable[ArrayInfo]) -> tuple[_Paths, list[ArrayInfo]]:
        """Return the arrays that names put in splits, by their paths without the split, and then the others."""
        arrays = list(arrays)
        places = find_splits(dict.fromkeys(array.array_path for array in arrays))
        splits: _Paths = {name: {} for name in in_split_order({split for split, _ in places.values()})}
        outside = [array for array in arrays if array.array_path not in places]
        for array in arrays:
            if array.array_path in places:
                split, rest = places[array.array_path]
                splits[split][rest + array.member] = array
        if sum(map(len, splits.values())) + len(outside) < len(arrays):
            # Two arrays would be the same field of the same split, so the names are not those of splits.
            return {}, arrays
        return splits, outside

    def _are_splits(self, splits: _Paths, outside: Sequence[ArrayInfo]) -> bool | None:
        """Tell whether names that look like splits are, or return None if that is unclear.

        "is_valid" and "max_val" only look so, and are fields if they have the length of the other arrays.
        """
        paths = [path for arrays in splits.values() for path in arrays]
        inside = [array for arrays in splits.values() for array in arrays.values()]
        # One word is too little to go by: an array "val", or "TestArray".
        if not paths or (len(paths) == 1 and not outside and "/".join(inside[0].path).isalnum()):
            return False
        recurs = len(set(paths)) < len(paths)
        others = [array for array in outside if evidence.belongs_to_rows(array, inside)]
        if not others and (recurs or (len(splits) == 1 and not outside)):
            return True
        has_twin = not {array.path[-1:] for array in outside}.isdisjoint(path[-1:] for path in paths)
        if len({array.length for array in [*inside, *others]}) == 1 and (others or len(splits) > 1) and not has_twin:
            return False
        return None if others else True

    def _layouts(self, arrays: Sequence[ArrayInfo]) -> list[_Paths]:
        """Return the arrays by split and without splits, the likelier reading first."""
        splits, outside = self._by_split(arrays)
        layouts: list[_Paths] = [splits, _without_splits(arrays)]
        return layouts[::-1] if self._are_splits(splits, outside) is False else layouts

    def has_fields(self, wanted: Sequence[str]) -> bool:
        """Tell whether all the names are fields, either with splits or without."""
        spellings = map(_field_names, self._layouts(self._arrays))
        return any(all(resolve(name, names) is not None for name in wanted) for names in spellings)

    def named_fields(self, wanted: Sequence[str]) -> Fields:
        """Return the fields of these names."""
        layouts = self._layouts(self._arrays)
        for layout in layouts:
            names = _field_names(layout)
            paths = {name: resolve(name, names) for name in wanted}
            if None not in paths.values():
                return {
                    split: self.checked_choice({name: arrays[path] for name, path in paths.items() if path in arrays})
                    for split, arrays in layout.items()
                }
        # The error speaks of the reading that knows the most of the names.
        spellings = map(_field_names, layouts)
        names = max(spellings, key=lambda known: sum(resolve(name, known) is not None for name in wanted))
        missing = next(name for name in wanted if resolve(name, names) is None)
        raise ValueError(f"{self._where}: {unknown('field', missing, names)}")

    def _refuse_other_dimensions(self, others: Sequence[ArrayInfo], rows: Mapping[str, ArrayInfo]) -> None:
        """Refuse to skip an array that lacks the dimension of the rows, if it is named and shaped as their field."""
        shapes = {(array.length,) for array in rows.values()}
        for array in others:
            counted = list(filter(dimensions.counts_samples, array.dimensions))
            if evidence.may_be_field(array.path[-1:]) and (counted or array.shape in shapes):
                along: Choice = {"along": counted[0] if counted else 0}, "the rows lie along that"
                cause = f"{absolute(array.path)!r} may be a field, but has the other dimensions {array.dimensions}."
                raise Refusal(self._where, cause, [along, *fields_by_length(rows, by_path=True)])

    def arrays_with_rows(self) -> list[ArrayInfo]:
        """Return the arrays less those whose named dimensions lack that of the rows. Each split may have its own."""
        if isinstance(self._along, str):
            dimensions.require_known(self._where, self._arrays, self._along)
        splits, outside = self._by_split(self._arrays)
        groups = [list(arrays.values()) for arrays in splits.values()]
        has_splits = self._are_splits(splits, outside) is not False
        placed: dict[NodePath, ArrayInfo] = {}
        for group in [*groups, outside] if has_splits else [self._arrays]:
            fields, dimension = self._with_row_dimension({absolute(array.path): array for array in group})
            rows = {name: array for name, array in fields.items() if not dimensions.lacks(array, dimension)}
            placed |= {array.path: array for array in rows.values()}
            if self._along is None:
                self._refuse_other_dimensions([array for name, array in fields.items() if name not in rows], rows)
        self.skipped += [absolute(array.path) for array in self._arrays if array.path not in placed]
        return [placed[array.path] for array in self._arrays if array.path in placed]

    def default_fields(self, arrays: Sequence[ArrayInfo], *, has_one_label: bool) -> Fields:
        """Return the fields among `arrays`, which come from `arrays_with_rows`. Refuse to guess or to omit any.

        `has_one_label` says that the file as a whole has a label, as one sample would.
        """
        splits, outside = self._by_split(arrays)
        are_splits = self._are_splits(splits, outside)
        if are_splits is None:
            raise Refusal(
                self._where,
                f"{listing(absolute(array.path) for array in outside)} lie beside the splits {listing(splits)}, and "
                "may be more of their rows or fields.",
                fields_by_length(next(iter(_with_names(splits).values())))[:1]
                + fields_by_length(_with_names(_without_splits(outside))[None], by_path=True),
            )
        if are_splits:
            self.skipped += [absolute(array.path) for array in outside]
        else:
            splits = _without_splits(arrays)
        named = _with_names(splits)
        fields = self._without_descriptions({split: self._with_marked_axes(named[split]) for split in named})
        refusals = {split: self._refusal(fields[split]) for split in fields}
        if all(refusals.values()):
            raise next(filter(None, refusals.values()))
        self.problems = {split: str(error).partition(": ")[2] for split, error in refusals.items() if error}
        self._require_evidence(fields, has_one_label)
        return fields

    def _without_descriptions(self, fields: Fields) -> Fields:
        """Skip the arrays that have no row for each sample and do not belong to them. The first split decides."""
        is_field: dict[str, bool] = {}
        for arrays in fields.values():
            largest = max(arrays.values(), key=lambda array: (not evidence.is_description(array.path), array.size))
            main = [array for array in arrays.values() if array.length == largest.length]
            # Beside offsets, an array of any length may hold more items of the samples.
            has_items = any(array.offsets or evidence.is_named_as_offsets(array.path) for array in arrays.values())
            are_rows_evident = not has_items and (len(main) > 1 or evidence.may_be_field(largest.path))
            for name, array in arrays.items():
                is_ambiguous = not are_rows_evident and not evidence.is_description(array.path) and array.size > 1
                belongs = array.length == largest.length or is_ambiguous or evidence.belongs_to_rows(array, main)
                is_field.setdefault(name, belongs)
        remaining: Fields = {}
        for split, arrays in fields.items():
            remaining[split] = {name: array for name, array in arrays.items() if is_field[name]}
            self.skipped += [absolute(array.path) for name, array in arrays.items() if not is_field[name]]
        if None in fields and not self._request.axes:
            # What is skipped has no say in which group the fields share.
            return _with_names(_without_splits(remaining[None].values()))
        return remaining

    def _refusal(self, fields: Mapping[str, ArrayInfo]) -> Refusal | None:
        """Say why the arrays of one split are not its fields as they stand, if they are not."""
        choices = fields_by_length(fields)
        for name, array in fields.items():
            if array.unusable:
                cause = f"the array {name!r} holds {array.unusable}, which cannot be part of a batch."
                return Refusal(self._where, f"{cause} Save it as numbers or text, or leave it out.", choices)
        if len({array.length for array in fields.values()}) <= 1:
            return None
        shown = [f"{name!r} has {array.length:,}" for name, array in itertools.islice(fields.items(), 8)]
        are_alike = len({(len(array.shape), array.dtype) for array in fields.values()}) == 1
        if len(fields) > 2 and (are_alike or 2 * len(evidence.in_series(fields.values())) > len(fields)):
            choices.insert(0, _records_choice(fields.values()))
        cause = f"the arrays differ in length, so it is unclear which are the fields: {', '.join(shown)}."
        offsets = [name for name, array in fields.items() if evidence.is_named_as_offsets(array.path)]
        if offsets or any(array.offsets for array in fields.values()):
            longest = max(fields, key=lambda name: (name not in offsets, fields[name].length))
            example = f", as in offsets={{{longest!r}: {offsets[0]!r}}}" if len(offsets) == 1 else " in offsets="
            cause += f" If an array holds samples end to end, pair it with its offsets, counted from 0{example}."
        return Refusal(self._where, cause, [*choices, EACH_FILE])

    def _are_rows_stated(self, arrays: Collection[ArrayInfo]) -> bool:
        """Tell whether the user, or a dimension of time or of samples, says what a row is."""
        named = (array.dimensions[array.row_axis or 0] for array in arrays if array.dimensions)
        is_stated = self._along is not None or self._has_marked_axes or any(array.offsets for array in arrays)
        return is_stated or any(map(dimensions.counts_samples, named))

    def _one_sample_refusal(self, arrays: Collection[ArrayInfo], reason: str) -> Refusal:
        first = next(iter(arrays))
        cause = f"{reason}: {'/'.join(first.path)!r} has the shape {first.shape}, whose first axis need not be rows."
        return Refusal(self._where, cause, [EACH_FILE, ({"along": 0}, "the first axis holds the rows")])

    def _refuse_pictures(self, arrays: Collection[ArrayInfo]) -> None:
        if not arrays or self._are_rows_stated(arrays):
            return
        is_among_others = self._request.file_set in ("likely shards", "unnamed")
        if evidence.is_one_picture(arrays) or (is_among_others and evidence.could_be_one_sample(arrays)):
            raise self._one_sample_refusal(arrays, "the file may be one sample")

    def _require_evidence(self, fields: Fields, has_one_label: bool) -> None:
        arrays = list(next(iter(fields.values())).values())
        if self._are_rows_stated(arrays):
            return
        # Names that recur in every split are those of fields.
        names_recur = (
            len(fields) > 1 and len(set(map(frozenset, fields.values()))) == 1 and not evidence.in_series(arrays)
        )
        has_dimensions = all(array.dimensions for array in arrays)
        if len(arrays) > 1 and not (names_recur or has_dimensions or evidence.shows_rows(arrays)):
            all_arrays = [array for split_fields in fields.values() for array in split_fields.values()]
            raise Refusal(
                self._where,
                f"the arrays {listing(next(iter(fields.values())), 4)} are alike, so they may be samples or fields.",
                [_records_choice(all_arrays), ({"along": 0}, "each is a field, with its rows on the first axis")],
            )
        self._refuse_pictures(arrays)
        if self._request.file_set == "unnamed" and None in fields:
            is_named = len(arrays) > 1 or bool(arrays[0].member) or arrays[0].path != (UNNAMED,)
            if has_one_label or not (is_named and evidence.shows_rows(arrays)):
                raise self._one_sample_refusal(arrays, "it is one of several files, and may be one sample or many")
