"""Reads Parquet and Arrow, with these options. `parquet` and `arrow` are the ways in, and import pyarrow late."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

from batchwell.formats.api import FieldLabelOptions, option


@dataclass(frozen=True)
class Options(FieldLabelOptions):
    """These are the options of Parquet and Arrow."""

    config: str | None = option("Hugging Face folders: the configuration to read.", metavar="NAME")
    text: str | Sequence[str] | None = option("Tables: columns to leave as text.", metavar="NAMES")

    def __post_init__(self) -> None:
        super().__post_init__()
        if importlib.util.find_spec("pyarrow") is None:
            raise ImportError("Parquet and Arrow need pyarrow. Install it with: pip install 'batchwell[parquet]'")
