"""Works out a file's fields and splits from the paths and shapes of its arrays, or offers the readings that fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from batchwell._native.arrays import DType
from batchwell.dataset.column import Column
from batchwell.dataset.doubts import Choice, Doubt, ambiguous, offer
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.api import Request
from batchwell.formats.layout.array_samples import sample_patterns
from batchwell.formats.layout.left_out import is_metadata, left_out_cause, present_reading, reading_instead
from batchwell.formats.layout.names import NodePath, find_splits, in_split_order
from batchwell.formats.layout.sparse import Unreadable, unreadable_note

# This is the field of arrays that have no name but their split's.
UNNAMED = "data"
_MOST_OFFERED_FIELDS = 40
MEANINGLESS_AXES = "abdefgijklmopqrstuvxyz"


@dataclass(frozen=True)
class ArrayInfo:
    """This describes an array, or a member of one, that could be a field."""

    array_path: NodePath
    shape: tuple[int, ...]  # of the array
    row_axis: int | None = 0  # None where only the user can say
    member: NodePath = ()  # in a compound array
    member_shape: tuple[int, ...] = ()
    unusable: str | None = None  # what it holds, if that cannot be part of a batch
    dtype: DType | None = None  # of a plain array
    dimensions: tuple[str, ...] = ()  # the names of the axes, if any has one

    @property
    def path(self) -> NodePath:
        return self.array_path + self.member

    @property
    def size(self) -> int:
        return math.prod(self.shape + self.member_shape)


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


# These are a file's tables by split. The one key is None in a file without splits.
Tables: TypeAlias = dict[str | None, Table]
_Layout: TypeAlias = dict[str | None, dict[NodePath, ArrayInfo]]
_Named: TypeAlias = dict[str | None, dict[str, ArrayInfo]]


def source_of_tables(where: str, format_name: str, tables: Tables, doubts: Sequence[Doubt] = ()) -> Source:
    """Return the source that has these tables."""
    splits = {name: table for name, table in tables.items() if name is not None}
    return Source(where, format_name, tables.get(None), splits, doubts)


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


def row_axis(where: str, name: str, info: ArrayInfo, request: Request[object]) -> int:
    """Return the stored axis that holds the rows of the field `name`."""
    letters = request.axes.get(name, "")
    if "n" in letters:
        # MATLAB stores even a vector with two axes, so a lone n would pick the wrong one.
        if letters.index("n") >= len(info.shape) or (info.row_axis is None and len(letters) < len(info.shape)):
            raise ValueError(
                f"{where}: axes {letters!r} does not fit {name!r}, which is stored with the shape {info.shape}. "
                "Give one letter for each axis."
            )
        return letters.index("n")
    return info.row_axis or 0


def require_row_axes(where: str, named: Mapping[str, ArrayInfo], request: Request[object]) -> None:
    """Refuse arrays whose writer does not say which axis holds the rows, unless the user does."""
    unsaid = [name for name, e in named.items() if e.row_axis is None and "n" not in request.axes.get(name, "")]
    if not unsaid:
        return
    choices: list[Choice] = []
    # The length of the rows is most likely one that many arrays have.
    lengths = dict.fromkeys(length for info in named.values() for length in reversed(info.shape))
    for length in sorted(lengths, key=lambda n: (n == 1, -sum(n in info.shape for info in named.values()))):
        axes = {}
        for name, info in named.items():
            if length in info.shape:
                letters = list((MEANINGLESS_AXES * 2)[: len(info.shape)])
                letters[len(letters) - 1 - info.shape[::-1].index(length)] = "n"
                axes[name] = "".join(letters)
        if len(axes) == len(named) or request.fields is None:
            fields = {} if len(axes) == len(named) else {"fields": list(axes)}
            choices.append(({**fields, "axes": axes}, f"{length:,} rows"))
    shapes = ", ".join(f"{name!r} {named[name].shape}" for name in unsaid[:_MOST_OFFERED_FIELDS])
    cause = (
        "MATLAB stores an array with its axes reversed and does not say which holds the rows, so axes must give a "
        f"letter for each stored axis, with n for the rows. The stored shapes are {shapes}."
    )
    raise ambiguous(where, cause, choices) if choices else DataError(f"{where}: {cause}")


class ArrayLayout:
    """A layout decides which of `infos` form which fields and splits. Its errors spell paths with `whole_path`."""

    def __init__(
        self,
        where: str,
        infos: Sequence[ArrayInfo],
        request: Request[object],
        whole_path: Callable[[NodePath], str] = "/".join,
        unreadable: Sequence[Unreadable] = (),
    ) -> None:
        self._unreadable = {path for one in unreadable for path in one.arrays}
        self._note = unreadable_note(unreadable)
        self._where, self._request, self._whole_path = where, request, whole_path
        self._plain: _Layout = {None: {info.path: info for info in infos}}
        found = find_splits(dict.fromkeys(info.array_path for info in infos))
        self._split: _Layout = {name: {} for name in in_split_order({split for split, _ in found.values()})}
        self._outside = [info for info in infos if info.array_path not in found]
        for info in infos:
            if info.array_path in found:
                split, rest = found[info.array_path]
                self._split[split][rest + info.member] = info
        if sum(map(len, self._split.values())) + len(self._outside) < len(infos):  # two arrays claim one field
            self._split = {}

    def tables(self, column: Callable[[ArrayInfo, str, int], Column]) -> Tables:
        """Return the tables, of which `column(info, name, row_axis)` makes each column."""
        named = self._unasked() if self._request.fields is None else self._asked(self._request.fields)
        for fields in named.values():
            require_row_axes(self._where, fields, self._request)
        for split in named:
            self._refuse_unusable(named, split)
        uneven = [split for split, fields in named.items() if not self._even(fields)]
        if self._request.fields is None and len(uneven) == len(named):
            choices = self._as_samples()[1] + self._choices(named, uneven[0])
            raise ambiguous(self._where, self._lengths(named[uneven[0]]), choices)
        tables: Tables = {}
        for split, fields in named.items():
            problem = None
            if self._request.fields is None and split in uneven:
                problem = offer(self._lengths(fields), self._choices(named, split))
            columns = {name: column(info, name, self._axis(name, info)) for name, info in fields.items()}
            tables[split] = Table(columns, problem=problem)
        return tables

    def source(self, format_name: str, column: Callable[[ArrayInfo, str, int], Column]) -> Source:
        """Return the source that has the tables, with the doubts about them."""
        tables = self.tables(column)
        return source_of_tables(self._where, format_name, tables, self.doubts(tables))

    def doubts(self, tables: Tables, skipped: Sequence[str] = ()) -> list[Doubt]:
        """Return the one doubt about `tables`, if any. `skipped` names what the format could not make into arrays."""
        if self._request.fields is not None:
            return []
        has_splits = self._has_splits()
        beside = [info for info in self._outside if has_splits and not is_metadata(info.path, info.shape)]
        names = [*(self._whole_path(info.path) for info in beside), *skipped]
        second, choices = ("", []) if any("n" in one for one in self._request.axes.values()) else self._as_samples()
        if not (names or second or self._note):
            return []
        present = present_reading(tables)
        first_name, first = next(iter(next(iter(self._unasked().values())).items()))
        if not (names or self._note or self._request.axes) and len(present) == 1:
            # Naming one array's axis of rows says as much as listing thousands of fields.
            letters = MEANINGLESS_AXES[: len(first.shape) - 1]
            axis = first.row_axis or 0
            present = [({"axes": {first_name: f"{letters[:axis]}n{letters[axis:]}"}}, "as it is read now")]
        read = (info.path for info in self._plain[None].values() if not (has_splits and info in self._outside))
        if any(path in self._unreadable and path[-1].endswith("data") for path in read):
            # The stored values of a sparse matrix are never offered as rows.
            present = self.plain_choices()
        usable = (
            i for i in beside if i.row_axis is not None and not i.unusable and i.array_path not in self._unreadable
        )
        others = reading_instead(((i.path, i.shape[i.row_axis or 0]) for i in usable), self._whole_path, True)
        cause = (
            " ".join(filter(None, [second, left_out_cause(names) if names else ""]))
            or "the arrays are read as they are stored."
        )
        return [Doubt(cause + self._note, choices + present + others, left_out=bool(names))]

    def _as_samples(self) -> tuple[str, list[Choice]]:
        """Return the cause and the choices if arrays that would be fields look like samples."""
        infos = (info for info in self._plain[None].values() if not info.member and not info.unusable)
        found = list(sample_patterns({i.path: (i.shape, i.dtype) for i in infos if i.path not in self._unreadable}))
        if not found:
            return "", []
        cause = f"the arrays of {listing(found[0][1], 3)} are read as fields, but each name could be one sample."
        return cause, [({"records": pattern}, f"a row for each of {len(names):,} names") for pattern, names in found]

    def has_fields(self, wanted: Sequence[str]) -> bool:
        """Tell whether all the names are fields, either with splits or without."""
        spellings = map(_field_names, (self._plain, self._split))
        return any(all(resolve(name, names) is not None for name in wanted) for names in spellings)

    def plain_choices(self) -> list[Choice]:
        """Return the ways to read the arrays with no splits."""
        return self._choices(_with_names(self._plain), None)

    def _refuse_unusable(self, named: _Named, split: str | None) -> None:
        for name, info in named[split].items():
            if info.unusable:
                cause = f"the array {name!r} holds {info.unusable}, which cannot be part of a batch."
                if self._request.fields is None and (choices := self._choices(named, split)):
                    raise ambiguous(self._where, cause + self._note, choices)
                raise DataError(f"{self._where}: {cause} Leave it out of the fields, or save it as numbers or text.")

    def _axis(self, name: str, info: ArrayInfo) -> int:
        return row_axis(self._where, name, info, self._request)

    def _length(self, name: str, info: ArrayInfo) -> int:
        return info.shape[self._axis(name, info)]

    def _even(self, fields: Mapping[str, ArrayInfo]) -> bool:
        return len({self._length(name, info) for name, info in fields.items()}) <= 1

    def _has_splits(self) -> bool | None:
        """Tell whether the arrays form splits, or return None if in doubt.

        Names such as "is_valid" and "max_val" look like affixes, so the shapes must agree.
        """
        paths = [path for fields in self._split.values() for path in fields]
        # One word is too little to go by: an array "val", or "TestArray".
        if not paths or (len(paths) == len(self._plain[None]) == 1 and "/".join(*self._plain[None]).isalnum()):
            return False
        repeated = len(set(paths)) < len(paths)
        if not self._outside and (repeated or len(self._split) == 1):
            return True
        largest = max(info.size for fields in self._split.values() for info in fields.values())
        leaves = {path[-1:] for path in paths}
        # Class names and means lie beside the splits; anything larger, or named like a field, may be more rows.
        minor = all(info.size < largest and info.path[-1:] not in leaves for info in self._outside)
        minor = minor and not self._has_unnamed_split()
        if repeated and minor:
            return True
        if self._even(_with_names(self._plain)[None]):
            return False
        lengths = {info.shape[0] for fields in self._split.values() for info in fields.values()}
        return True if minor and len(paths) > 1 and not any(e.shape[0] in lengths for e in self._outside) else None

    def _has_unnamed_split(self) -> bool:
        """Tell whether arrays outside the splits, such as "x_extra" and "y_extra", are shaped like a whole split."""
        samples: dict[int, list[tuple[int, ...]]] = {}
        for info in self._outside:
            samples.setdefault(info.shape[0], []).append(info.shape[1:])
        usual = [sorted(info.shape[1:] for info in fields.values()) for fields in self._split.values()]
        return any(length > 1 and len(shapes) > 1 and sorted(shapes) in usual for length, shapes in samples.items())

    def _unasked(self) -> _Named:
        has_splits = self._has_splits()
        if has_splits is None:
            named = _with_names(self._split)
            cause = (
                f"the arrays named for the splits {listing(named)} do not match the others "
                f"({listing('/'.join(info.path) for info in self._outside)}).{self._note}"
            )
            plain = self.plain_choices()
            raise ambiguous(self._where, cause, plain[:1] + self._choices(named, next(iter(named)))[:3] + plain[1:])
        return _with_names(self._split if has_splits else self._plain)

    def _asked(self, wanted: Sequence[str]) -> _Named:
        layouts = [self._plain, self._split] if self._has_splits() is False else [self._split, self._plain]
        for layout in layouts:
            names = _field_names(layout)
            paths = {name: resolve(name, names) for name in wanted}
            if None not in paths.values():
                return {
                    split: {name: fields[path] for name, path in paths.items() if path is not None and path in fields}
                    for split, fields in layout.items()
                }
        names = max(map(_field_names, layouts), key=lambda own: sum(resolve(n, own) is not None for n in wanted))
        missing = next(name for name in wanted if resolve(name, names) is None)
        raise ValueError(f"{self._where}: {unknown('field', missing, names)}")

    def _lengths(self, fields: Mapping[str, ArrayInfo]) -> str:
        shown = [f"{name!r} has {self._length(name, info):,}" for name, info in fields.items()][:12]
        rest = f" and {len(fields) - len(shown):,} more" if len(fields) > len(shown) else ""
        return (
            f"the arrays differ in length, so it is unclear which are the fields: {', '.join(shown)}{rest}.{self._note}"
        )

    def _choices(self, named: _Named, split: str | None) -> list[Choice]:
        """Return a choice for each set of fields that match in length in `split`, the most data first."""
        sets: dict[int, dict[str, ArrayInfo]] = {}
        for name, info in named[split].items():
            if not info.unusable and info.array_path not in self._unreadable:
                sets.setdefault(self._length(name, info), {})[name] = info
        choices: list[Choice] = []
        for length, fields in sorted(sets.items(), key=lambda item: -sum(info.size for info in item[1].values())):
            largest = max(fields, key=lambda name: fields[name].size)
            kept = [
                name
                for name in fields
                if all(self._even({n: other[n] for n in (name, largest) if n in other}) for other in named.values())
            ]
            result = f"{length:,} rows" + ("" if split is None else f" in {split!r}")
            if len(kept) > _MOST_OFFERED_FIELDS:
                result += f", as have {len(kept) - _MOST_OFFERED_FIELDS:,} more arrays"
            kept = kept[:_MOST_OFFERED_FIELDS]
            argument: list[str] | dict[str, str] = kept
            if split is None and not self._request.axes and not self._at_top(kept, fields):
                paths = short_names([fields[name].path for name in kept])
                argument = {name: self._whole_path(path) for name, path in paths.items()}
            choices.append(({"fields": argument}, result))
        return choices

    def _at_top(self, names: Sequence[str], fields: Mapping[str, ArrayInfo]) -> bool:
        """Tell whether these names are as short as can be, and cannot be taken for the fields of a split."""
        return not self._split and all(len(fields[name].path) == 1 for name in names)


def _field_names(layout: _Layout) -> dict[str, NodePath]:
    return short_names(dict.fromkeys(path for fields in layout.values() for path in fields))


def _with_names(layout: _Layout) -> _Named:
    names = _field_names(layout)
    return {
        split: {name: fields[path] for name, path in names.items() if path in fields}
        for split, fields in layout.items()
    }
