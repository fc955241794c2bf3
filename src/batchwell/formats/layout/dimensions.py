"""Lets the names of dimensions, as netCDF and xarray give them, decide which arrays have rows, and on which axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from batchwell.dataset.doubts import Choice, Doubt
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.api import Request, VariableOptions
from batchwell.formats.layout.array_layout import MEANINGLESS_AXES, ArrayInfo, ArrayLayout, Tables
from batchwell.formats.layout.left_out import is_metadata, present_reading
from batchwell.formats.layout.names import NodePath, find_splits
from batchwell.formats.layout.sparse import Unreadable

_AXIS_LETTERS = {"channel": "c", "channels": "c", "height": "h", "width": "w"}


def axes_of(labels: tuple[str, ...]) -> str | None:
    """Return the letters for a sample's axis labels, if each axis has a label and some letter has a meaning."""
    letters = "".join(_AXIS_LETTERS.get(label.lower(), "x") for label in labels)
    meant = letters.replace("x", "")
    return letters if all(labels) and meant and len(set(meant)) == len(meant) else None


def _is_named(info: ArrayInfo) -> bool:
    return bool(info.dimensions) and all(info.dimensions)


def _check_known(where: str, infos: Collection[ArrayInfo], along: str | None) -> None:
    known = dict.fromkeys(name for info in infos for name in info.dimensions if name)
    if along is not None and along not in known:
        cause = unknown("dimension", along, known) if known else "the arrays' dimensions have no names."
        raise ValueError(f"{where}: {cause} Correct along=, or mark the axis of rows with an n in axes=.")


def _row_dimension(infos: Collection[ArrayInfo], request: Request[VariableOptions]) -> str | None:
    """Return the dimension that the user named, or else the first of the largest array. An n in `axes` settles all."""
    if request.options.along is not None or any("n" in letters for letters in request.axes.values()):
        return request.options.along
    largest = max(filter(_is_named, infos), key=lambda info: info.size, default=None)
    return largest.dimensions[largest.row_axis or 0] if largest else None


def _along(info: ArrayInfo, dimension: str | None) -> ArrayInfo:
    return (
        dataclasses.replace(info, row_axis=info.dimensions.index(dimension)) if dimension in info.dimensions else info
    )


def _lacks(info: ArrayInfo, dimension: str | None) -> bool:
    return dimension is not None and _is_named(info) and dimension not in info.dimensions


def asked_along(
    where: str, fields: Mapping[str, ArrayInfo], request: Request[VariableOptions], doubts: list[Doubt]
) -> dict[str, ArrayInfo]:
    """Put the rows of the fields that the user chose on one dimension. Add a doubt if some only agree in length."""
    _check_known(where, fields.values(), request.options.along)
    dimension = _row_dimension(fields.values(), request)
    found = {name: _along(info, dimension) for name, info in fields.items()}
    lacking = [n for n, info in fields.items() if _lacks(info, dimension) and "n" not in request.axes.get(n, "")]
    if not lacking:
        return found
    cause = f"the rows lie along {dimension!r}, but {lacking[0]!r} has the dimensions {fields[lacking[0]].dimensions}."
    if request.options.along is not None:
        raise DataError(f"{where}: {cause} Leave it out of fields=, and open it by itself.")
    if len({info.shape[info.row_axis or 0] for info in found.values()}) == 1:
        axes = {}
        for name, info in found.items():
            letters, axis = request.axes.get(name, MEANINGLESS_AXES[: len(info.shape) - 1]), info.row_axis or 0
            axes[name] = f"{letters[:axis]}n{letters[axis:]}"
        others: Choice = {"fields": [name for name in fields if name not in lacking]}, "the arrays that have rows"
        doubts.append(Doubt(f"{cause} Only their lengths agree.", [others, ({"axes": axes}, "as it is read now")]))
    return found


class DimensionLayout(ArrayLayout):
    """This layout leaves out the arrays whose named dimensions do not include that of the rows."""

    def __init__(
        self,
        where: str,
        infos: Sequence[ArrayInfo],
        request: Request[VariableOptions],
        whole_path: Callable[[NodePath], str],
        unreadable: Sequence[Unreadable],
    ) -> None:
        self._chosen = request
        self._found: list[Doubt] = []
        self._rowless: list[ArrayInfo] = []
        self._dimensions: list[str | None] = []
        if request.fields is None and (request.options.along is not None or any(map(_is_named, infos))):
            _check_known(where, infos, request.options.along)
            # Each split may have a dimension of its own, such as "n_train".
            splits = {path: split for path, (split, _) in find_splits({info.array_path for info in infos}).items()}
            groups: dict[str | None, list[ArrayInfo]] = {}
            for info in infos:
                groups.setdefault(splits.get(info.array_path), []).append(info)
            by_split = {split: _row_dimension(own, request) for split, own in groups.items()}
            self._dimensions = list(dict.fromkeys(by_split.values()))
            pairs = [(info, by_split[splits.get(info.array_path)]) for info in infos]
            self._rowless = [
                info for info, one in pairs if _lacks(info, one) and not is_metadata(info.path, info.shape)
            ]
            infos = [_along(info, one) for info, one in pairs if not _lacks(info, one)]
        super().__init__(where, infos, request, whole_path, unreadable)

    def _asked(self, wanted: Sequence[str]) -> dict[str | None, dict[str, ArrayInfo]]:
        splits = super()._asked(wanted).items()
        return {split: own and asked_along(self._where, own, self._chosen, self._found) for split, own in splits}

    def doubts(self, tables: Tables, skipped: Sequence[str] = ()) -> list[Doubt]:
        found = [*self._found, *super().doubts(tables, skipped)]
        if not self._rowless or self._chosen.options.along is not None:
            return found
        now = list(filter(None, self._dimensions))
        choices: list[Choice] = [({"along": now[0]}, "as it is read now")] if len(now) == 1 else present_reading(tables)
        others = dict.fromkeys(info.dimensions[0] for info in self._rowless)
        choices += [({"along": other}, "the arrays that have this dimension") for other in others]
        names = listing(self._whole_path(info.path) for info in self._rowless)
        cause = f"the rows lie along the dimension {listing(now)}, so the arrays that lack it are left out: {names}."
        return [*found, Doubt(cause, choices, left_out=True)]
