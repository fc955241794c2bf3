"""Applies `classes=` to the categories that an HDF5 file or a Zarr store names for its codes, and to its text."""

from __future__ import annotations

from collections.abc import Mapping

from batchwell.dataset.column import Column
from batchwell.dataset.field import is_text
from batchwell.dataset.schema import code_names, relabelled
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError, listing, unknown
from batchwell.formats.columns.class_names import with_classes
from batchwell.formats.columns.labels import class_indices, parse_classes


def with_categories_in_order(source: Source, option: object) -> Source:
    """Return the source with its categories numbered as `option`, the value of `classes=`, lists them."""
    if option is None:
        return source
    columns = [item for table in source.tables() for item in table.columns.items()]
    coded = list(dict.fromkeys(name for name, column in columns if code_names(column) or column.field.classes == ()))
    # AnnData stores a column as text in one file and as a categorical in another, by how often its values repeat.
    texts = list(dict.fromkeys(name for name, column in columns if is_text(column.field) and not column.field.shape))
    # So it does with whole numbers, which become labels only when they are named.
    numbers = [name for name, column in columns if column.field.dtype.kind in "iu" and not column.field.shape]
    if not coded and not texts and not (numbers and isinstance(option, Mapping)):
        raise ValueError(f"{source.name}: no field has named categories for classes= to number. Leave it out.")
    if not isinstance(option, Mapping):
        if len(candidates := coded or texts) > 1:
            cause = f"{listing(candidates)} have classes, so map each field to its own in classes=."
            raise ValueError(f"{source.name}: {cause}")
        option = {candidates[0]: option}
    if strays := option.keys() - {*coded, *texts, *numbers}:
        cause = unknown("field with categories in classes=:", strays.pop(), [*coded, *texts])
        raise ValueError(f"{source.name}: {cause}")
    wanted = {name: parse_classes(classes) for name, classes in option.items()}

    def renumbered(name: str, column: Column) -> Column:
        def error(text: str, rest: str) -> DataError:
            return DataError(f"{source.name}: the class {text!r} of the field {name!r} {rest}")

        if name not in coded:
            return with_classes(column, wanted[name])
        names = code_names(column)
        labels, _ = class_indices(list(names.values()), wanted[name], error)
        return relabelled(column, dict(zip(names, labels, strict=True)), wanted[name])

    def in_order(table: Table) -> Table:
        changed = {name: renumbered(name, column) for name, column in table.columns.items() if name in wanted}
        return table.with_columns({**table.columns, **changed})

    return source.with_tables(in_order)
