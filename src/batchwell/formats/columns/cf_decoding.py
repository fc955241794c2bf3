"""Gives the values of netCDF's and xarray's arrays as xarray does: masked, scaled, and with times on one origin."""

from __future__ import annotations

import dataclasses
import datetime
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, DType, Rows, Values
from batchwell._native.hashing import digest
from batchwell.dataset.codes import coded
from batchwell.dataset.column import Column, Region
from batchwell.dataset.doubts import Choice, Doubt
from batchwell.dataset.views import Conversion
from batchwell.errors import DataError
from batchwell.io.context import ReadContext

_NANOSECONDS = {"nanosecond": 1, "microsecond": 10**3, "millisecond": 10**6, "second": 10**9}
_NANOSECONDS |= {"minute": 60 * 10**9, "hour": 3600 * 10**9, "day": 86400 * 10**9}
_TIME_UNITS = re.compile(
    r"(?P<unit>[a-z]+?)s? +since +(?P<year>\d{1,4})(?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?))?)?"
    r"(?:[ t]+(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d*))?)?)?)?"
    r" *(?:z|utc|gmt|(?P<sign>[-+])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?"
)
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
# Each of the models' calendars has its days in a year, and a real year that has the same months.
_MODEL_CALENDARS = {"noleap": (365, 2001), "365_day": (365, 2001), "all_leap": (366, 2000), "366_day": (366, 2000)}
_DATES = np.dtype("M8[ns]")


def _days_since_1970(calendar: str, year: int, month: int, day: int) -> int:
    if calendar == "360_day":
        return (year - 1970) * 360 + (month - 1) * 30 + day - 1
    if calendar in _MODEL_CALENDARS:
        length, like = _MODEL_CALENDARS[calendar]
        return (year - 1970) * length + datetime.date(like, month, day).timetuple().tm_yday - 1
    if calendar not in _REAL_CALENDARS:
        raise ValueError(f"the calendar {calendar!r} is not supported")
    days = (datetime.date(year, month, day) - datetime.date(1970, 1, 1)).days
    if calendar != "proleptic_gregorian" and (year, month, day) < (1582, 10, 15):
        # Until then the standard calendar is the Julian, in which every hundredth year has a leap day too.
        centuries = (year - (month < 3)) // 100
        days += centuries - centuries // 4 - 2
    return days


def _clock(units: str, calendar: str) -> tuple[int, int]:
    """Return the nanoseconds of one step, and those from 1970 to the origin, for units such as "days since 2000"."""
    match = _TIME_UNITS.fullmatch(units.strip().lower())
    if not match or match["unit"] not in _NANOSECONDS:
        raise ValueError(f"the units {units!r} are not days or less since a date")

    def number(name: str, default: int = 0) -> int:
        return int(match[name] or default)

    zone = (60 * number("zone_hour") + number("zone_minute")) * (-1 if match["sign"] == "-" else 1)
    days = _days_since_1970(calendar, number("year"), number("month", 1), number("day", 1))
    seconds = ((days * 24 + number("hour")) * 60 + number("minute") - zone) * 60 + number("second")
    return _NANOSECONDS[match["unit"]], seconds * 10**9 + int((match["fraction"] or "").ljust(9, "0")[:9])


def _word(value: Any) -> str:
    first = np.ravel(value)[0] if isinstance(value, np.ndarray) and value.size == 1 else value
    return first.decode(errors="replace") if isinstance(first, bytes) else first if isinstance(first, str) else ""


def _numbers(value: Any) -> Array:
    """Return the numbers in an attribute, of which anything else has none."""
    is_flat = not isinstance(value, list) or all(isinstance(item, int | float) for item in value)
    values = np.ravel(value if is_flat else [])
    return values if values.dtype.kind in "iuf" else np.empty(0)


@dataclass(frozen=True)
class Packing:
    """This is how an array's attributes say that its values are stored, by the CF conventions."""

    stored: DType  # as signed or unsigned as it is meant
    result: DType
    missing: tuple[Any, ...] = ()
    scale: Any = None
    offset: Any = None
    clock: tuple[int, int] | None = None
    # These are for messages: the attributes that change the values, and why they cannot be applied.
    shown: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    problem: str | None = None

    @classmethod
    def of(cls, dtype: DType, attribute: Callable[[str], Any]) -> Packing:
        """Read the attributes of an array of `dtype`. `attribute(name)` gives one, or None."""
        if dtype.kind not in "iuf":
            return cls(dtype, dtype)
        shown: list[str] = []
        stored, problem, clock = dtype, None, None
        factors: list[Any] = []
        for name, neutral in (("scale_factor", 1), ("add_offset", 0)):
            numbers = _numbers(value := attribute(name))
            factors.append(numbers[0] if len(numbers) == 1 else None)
            if value is not None and factors[-1] != neutral:
                shown.append(f"{name}={_word(value) or (value if factors[-1] is None else factors[-1])!s}")
                problem = f"its {name} is not one number" if factors[-1] is None else problem
        sign = _word(attribute("_Unsigned")).lower()
        if (dtype.kind, sign) in (("i", "true"), ("u", "false")):
            stored = np.dtype(f"{'u' if sign == 'true' else 'i'}{dtype.itemsize}")
            shown.append(f"_Unsigned={sign}")
        marks = [(name, v) for name in ("_FillValue", "missing_value") for v in _numbers(attribute(name)) if v == v]
        shown += [f"{name}={value!s}" for name, value in marks]
        # A mark often has a wider type than the values, or their type before `_Unsigned`.
        with np.errstate(all="ignore"):
            missing = [v.astype(stored) if stored != dtype or stored.kind == "f" else v for _, v in marks]
        result = _unpacked_type(stored, bool(missing), *factors)
        if " since " in (units := _word(attribute("units"))):
            shown.append(f"units={units!r}")
            calendar = _word(attribute("calendar")).lower() or "standard"
            result = _DATES if calendar in _REAL_CALENDARS else np.dtype(np.float64)
            try:
                clock = _clock(units, calendar)
            except ValueError as error:
                problem = str(error)
        elif dtype == np.int8 and _word(attribute("dtype")) == "bool":
            result = np.dtype(bool)
        return cls(stored, result, tuple(missing), factors[0], factors[1], clock, tuple(shown), problem)

    def apply(self, values: Array) -> Array:
        """Unpack values, whose memory may be reused. Raise OverflowError for a time that NumPy cannot hold."""
        values = values.view(self.stored)
        blank = np.isin(values, self.missing) if len(self.missing) != 1 else values == self.missing[0]
        is_scaled = self.scale is not None or self.offset is not None
        out = values.astype(self.result if self.clock is None else np.float64 if is_scaled else self.stored, copy=False)
        if self.scale is not None:
            out *= self.scale
        if self.offset is not None:
            out += self.offset
        if self.clock is not None:
            blank |= np.isnan(out)
            out = _times(out, blank, *self.clock, self.result)
        if self.missing or self.clock:
            out[blank] = np.array("NaT" if self.result == _DATES else np.nan, self.result)
        return out


def _unpacked_type(stored: DType, is_masked: bool, scale: Any, offset: Any) -> DType:
    """Return the type that xarray gives."""
    types = {factor.dtype.newbyteorder("=") for factor in (scale, offset) if factor is not None}
    if not types:
        return np.dtype("f4" if stored.itemsize <= 2 else "f8") if is_masked and stored.kind != "f" else stored
    is_wide = offset is not None and (scale is None or (stored.kind != "f" and stored.itemsize == 4))
    return np.dtype("f4" if types == {np.dtype("f4")} and not is_wide else "f8")


def _times(counts: Array, blank: Array, step: int, origin: int, result: DType) -> Array:
    """Return `counts` of steps from the origin as dates, or else as seconds since 1970."""
    nanoseconds = counts.astype(np.float64) * step + float(origin)
    if result != _DATES:
        return counts.astype(np.float64) * (step / 1e9) + origin / 10**9
    if not (blank | (np.abs(nanoseconds) < 0.999 * 2**63)).all():
        raise OverflowError
    counts = np.where(blank, 0, counts)
    whole = counts.astype(np.int64)
    rest = np.round((counts - whole) * float(step)).astype(np.int64) if counts.dtype.kind == "f" else 0
    # A far origin overflows by itself, but the sum is in range and so comes out right.
    return np.asarray(whole * step + ((origin + 2**63) % 2**64 - 2**63) + rest).view(_DATES)


class _Unpacked(Conversion):
    """This gives the values that the stored ones stand for."""

    def __init__(self, base: Column, packing: Packing) -> None:
        super().__init__(base, dataclasses.replace(base.field, dtype=packing.result, classes=None), packing)
        self._packing = packing

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        return self.read_region(rows, context, None)

    def read_region(self, rows: Rows, context: ReadContext, region: Region | None) -> Values:
        values = self.base.read(rows, context, region)
        try:
            with context.decoding():
                return (
                    list(map(self._packing.apply, values)) if isinstance(values, list) else self._packing.apply(values)
                )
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
        return digest(super().cache_key(), repr(self._packing))


class _StillPacked(Conversion):
    """This gives the stored values, and has the doubt that says so."""

    def __init__(self, base: Column, doubt: Doubt) -> None:
        super().__init__(base, base.field)
        self._doubt = doubt

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        return self.base.read_region(rows, context, region)

    def _doubts(self) -> list[Doubt]:
        return [self._doubt, *self.base._doubts()]

    def cache_key(self) -> str:
        return self.base.cache_key()


def with_packing(column: Column, where: str, path: str, packing: Packing, unpack: bool | None) -> Column:
    """Return `column`, which is the array at `path`, as `unpack` asks. If the user did not say, it has a doubt."""
    if coded(column):
        return column
    if unpack is None and packing.shown:
        cause = f"the array {path!r} holds packed values ({', '.join(packing.shown)}), which are read as stored."
        unpacked: list[Choice] = (
            [] if packing.problem else [({"unpack": True}, "as xarray gives them, with NaN where missing")]
        )
        return _StillPacked(column, Doubt(cause, [*unpacked, ({"unpack": False}, "as they are read now")]))
    if not unpack or not (packing.shown or packing.result != column.field.dtype):
        return column
    if packing.problem:
        raise DataError(
            f"{where}: the array {path!r} cannot be unpacked: {packing.problem}. Leave it out of fields=, or open it "
            "by itself with unpack=False."
        )
    return _Unpacked(column, packing)
