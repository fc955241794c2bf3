"""Declares the options of tables: those that say what columns mean, and those that say how a file is written."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal

import numpy as np

from batchwell.formats.api import FieldLabelOptions, option

_ENCODING_HELP = "Tables, lists and text: the encoding, such as cp1251."
_MISSING_HELP = "Tables, lists and text: error, or drop bad lines, rows that have no image and images that have no row."


@dataclass(frozen=True)
class TableOptions(FieldLabelOptions):
    """The options of a table in any format."""

    root: str | os.PathLike[str] | None = option("Tables and lists: the folder of the images.", metavar="FOLDER")
    path_column: str | None = option("Tables: the column that names the images.", metavar="NAME")
    split_column: str | None = option("Tables: the column that names each row's split.", metavar="NAME")
    text: str | Sequence[str] | None = option("Tables: columns to leave as text.", metavar="NAMES")
    multilabel: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = option(
        "Tables: columns of tags.", metavar="NAMES"
    )
    missing: Literal["error", "drop"] | None = option(_MISSING_HELP, metavar="WAY")


@dataclass(frozen=True)
class HubOptions(TableOptions):
    """The options of Parquet and Arrow."""

    config: str | None = option("Hugging Face folders: the configuration to read.", metavar="NAME")


def _check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, TypeError):
        raise ValueError(f"encoding must name one, such as 'utf-8' or 'cp1251', not {encoding!r}.") from None


@dataclass(frozen=True)
class PlainTextOptions:
    """The options of plain text."""

    encoding: str | None = option(_ENCODING_HELP, metavar="NAME")
    missing: Literal["error", "drop"] | None = option(_MISSING_HELP, metavar="WAY")

    def __post_init__(self) -> None:
        _check_encoding(self.encoding)


@dataclass(frozen=True)
class TextOptions(TableOptions):
    """The options of text files, workbooks and DataFrames."""

    decimal: Literal[".", ","] | None = option("Tables: the decimal mark.", metavar="MARK")
    date_order: Literal["dmy", "mdy"] | None = option("Tables: dmy or mdy, for 1/2/2024.", metavar="ORDER")
    encoding: str | None = option(_ENCODING_HELP, metavar="NAME")
    separator: str | None = option("Tables and lists: the character between cells.", metavar="MARK")
    header: int | bool | Sequence[str] | None = option(
        "Tables and lists: the header's line from 1, false if there is none, or names for the columns.", metavar="LINE"
    )
    sheet: str | int | None = option("Workbooks: the sheet's name, or its number from 1.", metavar="NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_encoding(self.encoding)
        if self.separator == "\\t":  # as a shell passes it
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and not re.fullmatch(r'[^"\r\n\0]', str(self.separator)):
            raise ValueError(f"separator must be one character, such as ';' or ' ' for spaces, not {self.separator!r}.")
        object.__setattr__(self, "header", _parse_header(self.header))

    def refuse(self, names: Iterable[str], what: str) -> None:
        """Raise TypeError if one of these options was given for a source to which it does not apply."""
        for name in names:
            if getattr(self, name) is not None:
                raise TypeError(f"{name}= has no meaning for {what}. Leave it out.")


def _parse_header(header: object) -> int | list[str] | None:
    if header is None or header is False:
        return header
    if isinstance(header, int | np.integer) and header is not True and header > 0:
        return int(header)
    names = list(header) if isinstance(header, Iterable) and not isinstance(header, str | Mapping | Set) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(
            "header must be a line's number (header=1 is the first), False if there is no header, or a list of names "
            f"for the columns of a file that has none, not {header!r}."
        )
    return names
