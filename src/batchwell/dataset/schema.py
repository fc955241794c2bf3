"""Gives the parts of a field one meaning: the same number for each class and column, one type, and the same units."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import cast

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values, part_at
from batchwell._native.hashing import digest
from batchwell.dataset.column import Column, Read, Region, read_decoded
from batchwell.dataset.field import LARGEST_EXACT_INTEGER, Field, summary
from batchwell.dataset.matrices import is_sparse, leaves, with_leaves, with_same_columns
from batchwell.dataset.sparse import SparseColumn
from batchwell.dataset.views import Conversion, require_same_sample_rate, shared_concat, with_field, with_meaning
from batchwell.errors import DataError, listing
from batchwell.io.context import ReadContext

BLANK = -1
# The key in `Column.meaning` of the (code, name) pairs of an enumeration that does not count from 0.
_ENUMERATION = "enumeration"


class _Elementwise(Conversion):
    """Converts each value by itself, so that a part of a sample can still be read alone."""

    def convert(self, values: Array, rows: Rows) -> Array:
        """Convert the samples at `rows`, which lie along the first axis."""
        raise NotImplementedError

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        values = self.base.read(rows, context, region)
        if isinstance(values, np.ndarray):
            return self.convert(values, rows)
        return [self.convert(sample[None], rows[place : place + 1])[0] for place, sample in enumerate(values)]

    def row_bytes(self) -> int:
        return self.base.row_bytes() * self.field.dtype.itemsize // self.base.field.dtype.itemsize

    def cache_key(self) -> str:
        return digest(super().cache_key(), repr(self._settings))


class _Widened(_Elementwise):
    """The same numbers in a wider type."""

    def __init__(self, base: Column, dtype: DType) -> None:
        super().__init__(base, dataclasses.replace(base.field, dtype=dtype))

    def convert(self, values: Array, rows: Rows) -> Array:
        widened = values.astype(self.field.dtype)
        if values.dtype.kind in "iu" and widened.dtype.kind == "f":
            rounded = np.argwhere(np.abs(widened) > LARGEST_EXACT_INTEGER)
            if len(rounded):
                raise DataError(
                    f"{self.locate(int(rows[rounded[0][0]]))}: {values[tuple(rounded[0])]} would be rounded, as the "
                    "field holds fractions or blanks in another part. Save it as text, or open this part by itself."
                )
        return widened


class _Relabelled(_Elementwise):
    """Gives each code its new label. A blank stays a blank."""

    def __init__(self, base: Column, labels: Mapping[int, int], classes: tuple[str, ...]) -> None:
        pairs = tuple(sorted({BLANK: BLANK, **labels}.items()))
        super().__init__(base, dataclasses.replace(base.field, dtype=np.dtype(np.int64), classes=classes), pairs)
        self.codes, self.labels = np.array(pairs, np.int64).T
        self.meaning = {key: value for key, value in base.meaning.items() if key != _ENUMERATION}

    def convert(self, values: Array, rows: Rows) -> Array:
        places = np.minimum(np.searchsorted(self.codes, values), len(self.codes) - 1)
        if (is_unnamed := self.codes[places] != values).any():
            raise _unnamed_code(self, values, is_unnamed, rows)
        return np.asarray(self.labels[places])

    def merge_key(self) -> Hashable | None:
        # Codes that count from 0 index a table, so files are read together even if their categories differ.
        counts_from_0 = self.codes[0] == BLANK and self.codes[-1] == len(self.codes) - 2
        if counts_from_0 and not self.field.shape and self.base.field.dtype.kind == "i":
            return _Relabelled, self.base.field.dtype
        return super().merge_key()

    def merge(self, parts: Sequence[Column]) -> Read:
        if self.merge_key() == super().merge_key():
            return super().merge(parts)
        relabelled_parts = cast("Sequence[_Relabelled]", parts)
        codes = shared_concat([part.base for part in relabelled_parts])
        tables = [part.labels for part in relabelled_parts]
        labels = np.concatenate(tables)
        counts = np.array([len(table) - 1 for table in tables])
        places_of_0 = np.cumsum(counts + 1) - counts

        def read(rows: Rows, context: ReadContext, region: Region | None) -> Values:
            values, owners = np.asarray(codes.read(rows, context)), part_at(codes.starts, rows)
            if (is_unnamed := (values < BLANK) | (values >= counts[owners])).any():
                raise _unnamed_code(codes, values, is_unnamed, rows)
            return np.asarray(labels[places_of_0[owners] + values])

        return read


def _unnamed_code(column: Column, codes: Array, is_unnamed: Array, rows: Rows) -> DataError:
    place = np.argwhere(is_unnamed)[0]
    where = column.locate(int(rows[place[0]]))
    return DataError(f"{where}: the code {codes[tuple(place)]} has no name. Correct the file.")


class _RelabelledTags(Conversion):
    """Moves each place of a multi-hot vector to that of its class in a longer list."""

    def __init__(self, base: Column, places: tuple[int, ...], classes: tuple[str, ...]) -> None:
        super().__init__(base, dataclasses.replace(base.field, shape=(len(classes),), classes=classes), places)
        self._places = list(places)

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        tags = np.zeros((len(rows), len(self.field.classes or ())), self.field.dtype)
        tags[:, self._places] = self.base.read(rows, context)
        return tags

    def row_bytes(self) -> int:
        return Column.row_bytes(self)

    def cache_key(self) -> str:
        return digest(super().cache_key(), *self._places)


def with_code_names(column: Column, names: Mapping[int, str]) -> Column:
    """Return a column of codes with their names, which are its classes if the codes count from 0."""
    pairs = tuple(sorted(names.items()))
    if [code for code, _ in pairs] != list(range(len(pairs))):
        return with_meaning(column, {_ENUMERATION: pairs})
    return with_field(column, dataclasses.replace(column.field, classes=tuple(name for _, name in pairs)))


def as_labels(codes: Column, classes: tuple[str, ...]) -> Column:
    """Return codes that count from 0 as int64 labels. Reading one that is neither a class nor a blank is an error."""
    return _Relabelled(codes, {code: code for code in range(len(classes))}, classes)


def code_names(column: Column) -> dict[int, str]:
    """Return the name of each of a column's codes. Plain numbers have none."""
    pairs = cast("tuple[tuple[int, str], ...] | None", column.meaning.get(_ENUMERATION))
    return dict(pairs or enumerate(column.field.classes or ()))


def relabelled(column: Column, labels: Mapping[int, int], classes: tuple[str, ...]) -> Column:
    """Return `column` with `labels[code]`, which is a place in `classes`, for each of its codes."""
    if column.field.dtype.kind == "f" and column.field.shape == (len(labels),):
        places = tuple(labels[code] for code in range(len(labels)))
        if places != tuple(range(len(classes))):
            return _RelabelledTags(column, places, classes)
    elif isinstance(column, _Relabelled):
        pairs = zip(column.codes.tolist(), column.labels.tolist(), strict=True)
        return _Relabelled(column.base, {code: labels.get(label, BLANK) for code, label in pairs}, classes)
    elif any(code != label for code, label in labels.items()):
        return _Relabelled(column, labels, classes)
    return with_field(column, dataclasses.replace(column.field, classes=classes))


def _numbers_as_names(column: Column, known: set[str]) -> dict[int, str] | None:
    """Return the names that plain labels stand for: 1 and 2, beside the classes "1", "2" and "other"."""
    if column.field.dtype.kind != "i" or column.field.shape or not column.storage().in_memory:
        return None
    numbers = np.unique(read_decoded(column, np.arange(len(column)), ReadContext())).tolist()
    names = {number: str(number) for number in numbers if number != BLANK or str(BLANK) in known}
    return names if known.issuperset(names.values()) else None


def refuse_other_spellings(name: str, parts: Sequence[Mapping[int, str]], places: Sequence[str]) -> None:
    """Refuse a class that an earlier part has only in another case."""
    spellings: dict[str, set[str]] = {}
    for part, where in zip(parts, places, strict=True):
        for class_name in part.values():
            earlier = spellings.get(class_name.casefold(), {class_name})
            if class_name not in earlier:
                raise DataError(
                    f"{where}: {name!r} has the class {class_name!r}, which {places[0]} or another part spells "
                    f"{min(earlier)!r}. Spell them alike, or list the classes that you mean in classes=."
                )
        for class_name in part.values():
            spellings.setdefault(class_name.casefold(), set()).add(class_name)


def _with_shared_classes(name: str, columns: Sequence[Column], places: Sequence[str]) -> list[Column]:
    if len({(column.field.classes, column.meaning.get(_ENUMERATION)) for column in columns}) == 1:
        return list(columns)
    parts = list(map(code_names, columns))
    known = {class_name for part in parts for class_name in part.values()}
    for place, column in enumerate(columns):
        has_names = parts[place] or column.field.classes is not None
        names = parts[place] if has_names else _numbers_as_names(column, known)
        if names is None:
            raise DataError(
                f"{places[place]}: the field {name!r} has no classes, but another part has {listing(sorted(known))}. "
                "Open each with the same classes=."
            )
        parts[place] = names
    refuse_other_spellings(name, parts, places)
    classes = tuple(dict.fromkeys(class_name for part in parts for class_name in part.values()))
    label_of = {class_name: label for label, class_name in enumerate(classes)}
    return [
        relabelled(column, {code: label_of[class_name] for code, class_name in part.items()}, classes)
        for column, part in zip(columns, parts, strict=True)
    ]


def _common_type(fields: Sequence[Field]) -> DType | None:
    """Return the type that holds every part's values with their meaning, if there is one."""
    kinds = {field.dtype.kind for field in fields}
    # The type of a picture or a volume tells its range: 255 is white in one, and nearly black in another.
    are_pixels = any(len(field.shape) > 1 and not field.classes for field in fields)
    if kinds not in ({"f"}, {"M"}, {"m"}) and (are_pixels or not kinds <= set("biuf")):
        return None
    dtype = np.result_type(*{field.dtype for field in fields})
    # NumPy takes floats for uint64 beside a signed type.
    return dtype if dtype.kind in kinds else None


def _require_same_meaning(name: str, columns: Sequence[Column], places: Sequence[str]) -> None:
    first_seen: dict[str, tuple[Hashable, str]] = {}
    for column, where in zip(columns, places, strict=True):
        for aspect, value in column.meaning.items():
            earlier, elsewhere = first_seen.setdefault(aspect, (value, where))
            if value != earlier:
                workaround = "unpack=False" if aspect == "units" else "along=0"
                raise DataError(
                    f"{where}: the {aspect} of {name!r} are {value}, but {earlier} in {elsewhere}. Make them agree or, "
                    f"to take the stored values regardless, pass {workaround}."
                )


def _require_same_pixels(name: str, columns: Sequence[Column], places: Sequence[str]) -> None:
    """Refuse pictures whose range or, if they are files, whose number of channels differs from the first part's."""
    first = columns[0].field
    for column, where in zip(columns, places, strict=True):
        field = column.field
        are_files = column.decoder and columns[0].decoder and not is_sparse(column)
        is_decoded_apart = are_files and (field.dtype, field.shape[2:]) != (first.dtype, first.shape[2:])
        is_scaled_apart = len(field.shape) > 1 and {field.dtype.kind, first.dtype.kind} == {"u", "f"}
        if field.kind != "mask" and (is_decoded_apart or is_scaled_apart):
            fix = "Save the images alike, or pass mode='RGB' or mode='L'" if are_files else "Save them with one type"
            raise DataError(f"{where}: {name!r} is {summary(field)}, but {summary(first)} in {places[0]}. {fix}.")


def _widened(column: Column, dtype: DType) -> Column:
    if not is_sparse(column):
        return _Widened(column, dtype)
    field = dataclasses.replace(column.field, dtype=dtype)

    def widened(leaf: Column) -> Column:
        return SparseColumn(leaf.matrix, field, leaf.table) if isinstance(leaf, SparseColumn) else _Widened(leaf, dtype)

    return with_leaves(column, field, widened)


def _can_widen(column: Column) -> bool:
    return not column.encoded or all(isinstance(leaf, SparseColumn) or not leaf.encoded for leaf in leaves(column))


def settled(name: str, columns: Sequence[Column], places: Sequence[str]) -> list[Column]:
    """Return the parts of the field `name` with one type, and one order of classes and of columns, led by the first.

    `places` says where each part comes from. Types that cannot be united stay as they are.

    Raises:
        DataError: The parts differ in their units, coordinates, column names, sample rates or spelling of a class.
    """
    columns = with_same_columns(name, _with_shared_classes(name, columns, places), places)
    _require_same_meaning(name, columns, places)
    _require_same_pixels(name, columns, places)
    for column, where in zip(columns, places, strict=True):
        # Parts that are not joined may differ in whether their rate is known.
        if column.field.rate and columns[0].field.rate and column.field.kind == columns[0].field.kind:
            require_same_sample_rate(name, columns[0].field, column.field, where, f"in {places[0]}")
    if len({column.field.dtype for column in columns}) == 1 or not all(map(_can_widen, columns)):
        return columns
    dtype = _common_type([column.field for column in columns])
    return [column if dtype is None or column.field.dtype == dtype else _widened(column, dtype) for column in columns]
