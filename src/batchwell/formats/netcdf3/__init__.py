"""Reads netCDF-3 files, classic and with 64-bit offsets, by the same rules as netCDF-4.

`header` finds the variables, `columns` reads one, and `layout` presents them to the layout rules. The package imports
`formats.columns`, `formats.layout` and the core, but no other format.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from batchwell.dataset.table import Source
from batchwell.formats.api import FieldLabelOptions, Location, MatrixOptions, Request, VariableOptions, option


@dataclass(frozen=True)
class Options(MatrixOptions, FieldLabelOptions, VariableOptions):
    """The options of netCDF-3 files. They are those of netCDF-4, since one glob may match both."""

    records: str | None = option("netCDF-3: '/' if each file is one record.", metavar="PATTERN")
    missing: Literal["error", "fill", "drop"] | None = option("error, fill or drop, as for netCDF-4.", metavar="WHAT")


def recognises(location: Location) -> bool:
    """Tell whether this is a netCDF-3 file of a version that SciPy parses."""
    return location.starts_with(b"CDF") and any(map(location.starts_with, (b"CDF\x01", b"CDF\x02")))


def describe(location: Location, request: Request[Options]) -> Source:
    """Return the file's columns and splits."""
    from batchwell.formats.columns.categories import with_categories_in_order
    from batchwell.formats.netcdf3.layout import describe_file

    return with_categories_in_order(describe_file(location.file(), request), request.options.classes)
