"""Refuses the options of sounds and videos where they have had no effect."""

from __future__ import annotations

from collections.abc import Mapping

from batchwell.dataset.table import Source
from batchwell.formats.layout.names import PLURALS
from batchwell.formats.layout.refusal import Refusal

_KIND_OF_OPTION = {"sample_rate": "audio", "channels": "audio", "fps": "video"}


def refuse_unused(source: Source, options: Mapping[str, object]) -> None:
    """Refuse such an option if no field is of its kind. `source` must have all its fields."""
    names = [name for name in _KIND_OF_OPTION if options.get(name) is not None]
    if not names or options.get("decode") is False:
        return
    kinds = {column.field.kind for table in source.tables() for column in table.columns.values()}
    for name in names:
        if (kind := _KIND_OF_OPTION[name]) not in kinds:
            cause = f"{name}= applies to {PLURALS[kind]}, but no field holds any."
            raise Refusal(source.name, cause, [({name: None}, "opens the data as it is")])
