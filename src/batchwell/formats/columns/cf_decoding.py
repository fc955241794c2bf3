"""Gives the values of netCDF's and xarray's arrays as xarray does: masked, scaled, and with times on one origin.

xarray settles each array's type and its origin of time, once. NumPy then decodes the batches, because a call of xarray
costs more than the reading of a small batch.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell._native.hashing import digest
from batchwell._native.threads import LIBRARY_LOCK
from batchwell.dataset.column import Column, Region
from batchwell.dataset.ragged import Ragged
from batchwell.dataset.schema import code_names
from batchwell.dataset.views import Conversion
from batchwell.errors import DataError
from batchwell.formats.layout.refusal import Refusal
from batchwell.io.context import ReadContext

# "seconds since the start" is only a remark.
_SINCE_A_DATE = re.compile(r"\s*\w+ +since +[-+]?\d")
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_NOT_A_TIME = np.int64(-(2**63))
# netCDF's default fill values. Its guide says to assume none for bytes, whose range is too small to spare one.
_NETCDF_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def netcdf_fill(dtype: DType) -> Any:
    """Return what netCDF writes for a gap in a variable that has no `_FillValue`, or None if that marks no gap."""
    fill = _NETCDF_FILLS.get(dtype.str[1:])
    return None if fill is None else dtype.type(fill)


def _text(attribute: Any) -> str:
    value = attribute.item() if isinstance(attribute, np.ndarray) and attribute.size == 1 else attribute
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""


def _numbers(attribute: Any) -> Array:
    """Return the numbers in an attribute, without NaN. Anything but a number or a list of them has none."""
    is_flat = not isinstance(attribute, list) or all(isinstance(item, int | float) for item in attribute)
    values = np.ravel(attribute if is_flat else [])
    return values[~np.isnan(values)] if values.dtype.kind in "iuf" else np.empty(0)


def _factor(attribute: Any) -> Any:
    """Return a scale or an offset as a float, which is NaN unless the attribute is one number. None stays None."""
    if attribute is None:
        return None
    numbers = _numbers(attribute)
    if len(numbers) != 1:
        return np.nan
    return numbers[0] if numbers.dtype.kind == "f" else np.float64(numbers[0])


@functools.lru_cache(1024, typed=True)
def _zero_and_one(stored: DType, **attributes: Any) -> Array:
    """Return what xarray makes of a stored 0 and 1."""
    import xarray

    variable = xarray.Variable("row", np.arange(2, dtype=stored), attributes)
    with LIBRARY_LOCK, warnings.catch_warnings(action="ignore"):
        return np.asarray(xarray.conventions.decode_cf_variable("values", variable).values)


@dataclass(frozen=True)
class _Clock:
    """The time of a stored 0 and the length of one step, in ticks of `dtype`, or in seconds if that is a float."""

    dtype: DType
    origin: int | float
    step: int | float

    @classmethod
    def of(cls, units: str, calendar: str, meant_type: str) -> _Clock:
        import cftime

        times = _zero_and_one(np.dtype(np.int64), units=units, calendar=calendar, dtype=meant_type)
        if not times.dtype.hasobject:
            origin, following = times.view(np.int64).tolist()
            return cls(times.dtype, origin, following - origin)
        # The calendar is a model's, or the origin lies beyond NumPy's dates.
        origin, following = cftime.date2num(times, "microseconds since 1970-01-01", calendar).tolist()
        if calendar in _REAL_CALENDARS:
            return cls(np.dtype("M8[ns]"), origin * 1000, (following - origin) * 1000)
        return cls(np.dtype(np.float64), origin / 1e6, (following - origin) / 1e6)

    def times(self, counts: Array, blank: Array) -> Array:
        rough = counts.astype(np.float64) * self.step + float(self.origin)
        if self.dtype.kind == "f":
            return np.where(blank, np.nan, rough)
        if not (blank | (np.abs(rough) < 0.999 * 2**63)).all():
            raise OverflowError
        counts = np.where(blank, 0, counts)
        whole = counts.astype(np.int64)
        rest = np.round((counts - whole) * float(self.step)).astype(np.int64) if counts.dtype.kind == "f" else 0
        # A far origin overflows by itself, but the sum is in range and so comes out right.
        ticks = whole * self.step + ((self.origin + 2**63) % 2**64 - 2**63) + rest
        return np.where(blank, _NOT_A_TIME, ticks).view(self.dtype)


@dataclass(frozen=True)
class CfEncoding:
    """How an array's attributes say that its values are stored, by the CF conventions.

    Its first use may import xarray, and raises ValueError if the attributes are invalid.
    """

    stored: DType  # as signed or unsigned as it is meant
    missing: tuple[Any, ...] = ()
    scale: Any = None
    offset: Any = None
    time: tuple[str, str, str] | None = None  # the attributes units, calendar and dtype
    is_boolean: bool = False

    @classmethod
    def of(cls, dtype: DType, attribute: Callable[[str], Any], default_fill: Any = None) -> CfEncoding:
        """Read the attributes of an array of `dtype`. `attribute(name)` gives one, or None.

        `default_fill` marks gaps where there is no `_FillValue`, unless that alone would turn integers into floats.
        """
        if dtype.kind not in "iuf":
            return cls(dtype)
        stored = dtype = dtype.newbyteorder("=")
        if (dtype.kind, _text(attribute("_Unsigned")).lower()) in (("i", "true"), ("u", "false")):
            stored = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
            default_fill = None
        scale, offset = _factor(attribute("scale_factor")), _factor(attribute("add_offset"))
        units = _text(attribute("units"))
        meant_type = _text(attribute("dtype"))
        time = None
        if _SINCE_A_DATE.match(units) or meant_type.startswith("timedelta64"):
            time = units, _text(attribute("calendar")).lower() or "standard", meant_type
        fill = attribute("_FillValue")
        marks = [*_numbers(fill), *_numbers(attribute("missing_value"))]
        holds_nan = dtype.kind == "f" or marks or time or scale is not None or offset is not None
        if fill is None and default_fill is not None and holds_nan:
            marks.append(default_fill)
        if time and dtype == np.int64:
            marks.append(_NOT_A_TIME)
        if stored != dtype or dtype.kind == "f":
            # A mark often has a wider type than the values, or their type before `_Unsigned`.
            with np.errstate(all="ignore"):
                marks = [mark.astype(stored) for mark in marks]
        is_boolean = dtype == np.int8 and meant_type == "bool"
        return cls(stored, tuple(dict.fromkeys(marks)), scale, offset, time, is_boolean)

    @functools.cached_property
    def _number_type(self) -> DType:
        """The type of the values once they are masked and scaled."""
        attributes = {"scale_factor": self.scale, "add_offset": self.offset}
        factors = {name: factor for name, factor in attributes.items() if factor is not None}
        for name, factor in factors.items():
            if np.isnan(factor):
                raise ValueError(f"its {name} is not one number")
        if not factors and (self.time or not self.missing or self.stored.kind == "f"):
            return np.dtype(bool) if self.is_boolean else self.stored
        # The type does not depend on the numbers, so one answer serves many files.
        ones = {name: type(factor)(1) for name, factor in factors.items()}
        return _zero_and_one(self.stored, _FillValue=0, **ones).dtype

    @functools.cached_property
    def _clock(self) -> _Clock | None:
        return self.time and _Clock.of(*self.time)

    @property
    def result(self) -> DType:
        """The type of the decoded values."""
        number_type = self._number_type
        return self._clock.dtype if self._clock else number_type

    def apply(self, values: Array) -> Array:
        """Decode values, whose memory may be reused. Raise OverflowError for a time that NumPy cannot hold."""
        values = values.astype(values.dtype.newbyteorder("="), copy=False).view(self.stored)
        blank = values == self.missing[0] if len(self.missing) == 1 else np.isin(values, self.missing)
        numbers = values.astype(self._number_type, copy=False)
        if self.scale is not None:
            numbers *= self.scale
        if self.offset is not None:
            numbers += self.offset
        if self._clock:
            return self._clock.times(numbers, blank | np.isnan(numbers))
        if self.missing:
            numbers[blank] = np.nan
        return numbers


class _CfDecoded(Conversion):
    """The values that the stored ones stand for."""

    def __init__(self, base: Column, encoding: CfEncoding) -> None:
        super().__init__(base, dataclasses.replace(base.field, dtype=encoding.result, classes=None), encoding)
        self._encoding = encoding

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        values = self.base.read(rows, context, region)
        if isinstance(values, list):
            return [self._decoded(sample, rows, context) for sample in values]
        return self._decoded(values, rows, context)

    def read_runs(self, starts: Rows, counts: Rows, context: ReadContext, region: Region | None = None) -> Ragged:
        runs = self.base.read_runs(starts, counts, context, region)
        return Ragged(self._decoded(runs.values, starts, context), runs.offsets)

    def _decoded(self, values: Array, rows: Rows, context: ReadContext) -> Array:
        try:
            with context.decoding():
                return self._encoding.apply(values)
        except OverflowError:
            raise DataError(
                f"{self.locate(int(rows[0]))} or another row of its batch: a time lies outside the years 1678 to 2261, "
                "which datetime64[ns] holds. Leave it out of fields=, or open it by itself with unpack=False."
            ) from None

    def row_bytes(self) -> int:
        return self.base.row_bytes() * self.field.dtype.itemsize // self.base.field.dtype.itemsize

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "unpacked")

    def cache_key(self) -> str:
        return digest(super().cache_key(), repr(self._encoding))


def cf_decoded(column: Column, where: str, path: str, encoding: CfEncoding, unpack: bool | None) -> Column:
    """Return `column`, which is the array at `path`, with its values decoded unless `unpack` is False."""
    wants_stored = unpack is not None and not unpack
    if wants_stored or encoding == CfEncoding(column.field.dtype) or code_names(column) or column.encoded:
        return column
    try:
        return _CfDecoded(column, encoding)
    except ImportError as error:
        raise ImportError(
            f"{where}: the array {path!r} has CF attributes, which xarray decodes. Install it with: pip install "
            "'batchwell[netcdf]'. For the stored numbers, pass unpack=False."
        ) from error
    except (ValueError, TypeError) as error:
        # What follows xarray's first sentence names its own arguments.
        cause = f"the array {path!r} cannot be decoded: {str(error).partition('. Try')[0]}."
        raise Refusal(where, cause, [({"unpack": False}, "the stored numbers of every array")]) from error
