"""Finds where episodes start: from given ends, from runs of a label, from a marker such as a token, or from gaps."""

from __future__ import annotations

import datetime
import re
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from batchwell._native.arrays import Array, Rows
from batchwell._native.threads import core_share
from batchwell.dataset.column import Column
from batchwell.dataset.field import summary
from batchwell.errors import DataError
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.progress import progress

TimeStep: TypeAlias = str | float | datetime.timedelta | np.timedelta64

_SEARCHED_AT_ONCE = 1 << 22
# NumPy's unit for each way to spell one, from the longest unit to the shortest.
_UNITS = {
    "Y": "y|years?",
    "M": "mo|months?",
    "W": "w|weeks?",
    "D": "d|days?",
    "h": "h|hr|hours?",
    "m": "min|minutes?",
    "s": "s|sec|seconds?",
    "ms": "ms",
    "us": "us",
    "ns": "ns",
}
# Times that are stored as fractions are off by a little.
_STEP_TOLERANCE = 0.01
_DAY, _MEAN_DAYS_IN_MONTH = np.timedelta64(1, "D"), 30.4


def given_edges(ends: ArrayLike, length: int, where: str) -> Rows:
    """Return the edges of episodes with these ends. An end that repeats gives an empty episode."""
    given = np.asarray(ends)
    if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
        fix = " For flags, pass np.flatnonzero(flags) + 1." if given.dtype.kind in "bf" else ""
        raise TypeError(f"ends must be whole numbers, each the row after an episode's last, not {ends!r:.60}.{fix}")
    edges = np.concatenate([[0], given.astype(np.int64)])
    if len(wrong := np.flatnonzero((np.diff(edges) < 0) | (edges[1:] > length))):
        episode, end = int(wrong[0]), int(given[wrong[0]])
        cause = f"past the {length:,} rows" if end > length else f"which is before its start at {edges[episode]:,}"
        raise DataError(
            f"{where}: episode {episode} ends at {end:,}, {cause}. ends must rise, each the row after an episode's "
            "last, and count through all the files. For lengths, pass np.cumsum(lengths)."
        )
    if edges[-1] < length:
        raise DataError(
            f"{where}: the last {length - edges[-1]:,} rows lie after the end of the last episode. If ends has each "
            "episode's last row, add 1 to each; for lengths, pass np.cumsum(lengths). If those rows are an unfinished "
            f"episode, add {length} to ends, or leave them out with subset(slice({edges[-1]}))."
        )
    return edges


def _edges(is_first: Array, seams: Array | None) -> Rows:
    """Return the edges of episodes, given marks on the rows from 1 on that start one, or start another source."""
    return np.flatnonzero(np.concatenate([[True], is_first if seams is None else is_first | seams, [True]]))


def _refuse_blanks(values: Array, what: str, where: str) -> None:
    if values.dtype.kind in "fmM" and (is_blank := np.isnan(values).reshape(len(values), -1).any(axis=1)).any():
        raise DataError(
            f"{where}, row {is_blank.argmax()}: the {what} is NaN. Fill it in, or leave the row out with subset()."
        )


def edges_of_labels(labels: Array, seams: Array | None, where: str) -> Rows:
    """Return the edges of the runs of equal labels. Refuse one that starts two runs, which may be one episode."""
    labels = labels.reshape(len(labels), -1)
    _refuse_blanks(labels, "episode", where)
    edges = _edges((labels[1:] != labels[:-1]).any(axis=1), seams)
    firsts, first_rows = edges[:-1], dict[tuple[object, ...], int]()
    parts = np.searchsorted([] if seams is None else np.flatnonzero(seams), firsts)
    for row, part, label in zip(firsts.tolist(), parts.tolist(), labels[firsts].tolist(), strict=True):
        if (earlier := first_rows.setdefault((part, *label), row)) != row:
            raise DataError(
                f"{where}, row {row}: the episode {', '.join(map(repr, label))} of row {earlier} comes back after "
                "another. If its rows are one series, sort them first, with subset(np.argsort(values, kind='stable')). "
                "If each run is an episode, pass ends=; or, if each file counts its own, open the files one by one "
                "and join them with batchwell.concat."
            )
    return edges


def _search(column: Column, marker: int) -> Rows:
    def places_from(start: int) -> Rows:
        count = min(_SEARCHED_AT_ONCE, len(column) - start)
        values = column.read_runs(np.array([start]), np.array([count]), ReadContext()).values
        return start + np.flatnonzero(values == marker)

    starts, places = range(0, len(column), _SEARCHED_AT_ONCE), []
    with ThreadPoolExecutor(core_share(), "batchwell-scan") as pool, progress("Finding episodes", len(starts)) as done:
        for part in pool.map(places_from, starts):
            places.append(part)
            done(1)
    return np.concatenate(places)


def marked_rows(name: str, column: Column, marker: int) -> Rows:
    """Return the rows that hold `marker`, of which there must be some. A column in files is searched only once."""
    if column.field.shape not in ((), (1,)) or column.field.dtype.kind not in "biu":
        raise ValueError(f"start and end need a whole number in each row, but {name!r} is {summary(column.field)}.")
    if column.storage().in_memory:
        rows = _search(column, marker)
    else:
        entry = ["marked rows", marker, column.paths(), column.fingerprint()], column.cache_key()
        content = index_cache.load_or_build_bytes(*entry, lambda: _search(column, marker).tobytes())
        rows = np.frombuffer(content, np.int64)
    if not len(rows):
        raise DataError(
            f"{', '.join([*column.paths()[:1], repr(name)])}: no row holds {marker}. Pass the id that the tokenizer "
            "puts between documents, or call episodes() to take all the rows as one."
        )
    return rows


def _as_timedelta(step: TimeStep) -> np.timedelta64:
    if isinstance(step, datetime.timedelta | np.timedelta64):
        return np.timedelta64(step)
    for unit, spellings in _UNITS.items():
        if match := re.fullmatch(rf"\s*(-?[0-9]{{1,18}})?\s*(?:{spellings})\s*", str(step), re.IGNORECASE):
            return np.timedelta64(int(match[1] or 1), unit)  # type: ignore[call-overload, no-any-return]
    raise ValueError(f"A step between times must be one such as '15min', '6h', '1day' or '1month', not {step!r}.")


def _are_months(differences: Array, months: int) -> Array:
    """Mark the differences of so many months, in any calendar and from any day of the month."""
    days = differences / _DAY
    return np.asarray((29.5 * months - 2 <= days) & (days <= 31 * months + 0.5))


def _follows(times: Array, step: TimeStep) -> Array:
    """Mark the times from 1 on that come one `step` after the one before."""
    if times.dtype.kind in "mM":
        delta = _as_timedelta(step)
        if np.datetime_data(times.dtype)[0] in "YM":
            times = times.astype(f"{times.dtype.kind}8[D]")
        if np.datetime_data(delta.dtype)[0] in "YM":
            return _are_months(np.diff(times), int(delta / np.timedelta64(1, "M")))
        return np.asarray(np.abs(np.diff(times) - delta) / _DAY <= _STEP_TOLERANCE * abs(delta / _DAY))
    if not isinstance(step, Real) or isinstance(step, np.timedelta64):
        raise ValueError(f"These times are plain numbers, so step must be a number in their unit, not {step!r}.")
    if times.dtype.kind != "f":
        return np.asarray(np.diff(times.astype(np.int64)) == step)
    rounding = 2 * np.spacing(np.abs(times[1:])) + _STEP_TOLERANCE * abs(step)
    return np.asarray(np.abs(np.diff(times.astype(np.float64)) - step) <= rounding)


def _usual_step(times: Array) -> str | float:
    """Return the median difference between neighbouring times, as `step` spells it, in the longest unit that fits."""
    if times.dtype.kind in "mM" and np.datetime_data(times.dtype)[0] in "YM":
        times = times.astype(f"{times.dtype.kind}8[D]")
    usual = np.sort(np.diff(times))[(len(times) - 2) // 2]
    if times.dtype.kind not in "mM":
        return float(f"{usual:.6g}") if times.dtype.kind == "f" else int(usual)
    months = round(usual / _DAY / _MEAN_DAYS_IN_MONTH)
    if (
        months > 0
        and _are_months(usual, months)
        and _follows(times, f"{months}month").sum() > _follows(times, usual).sum()
    ):
        return f"{months}month"
    for unit, word in ("D", "day"), ("h", "h"), ("m", "min"), ("s", "s"), ("ms", "ms"), ("us", "us"):
        exact = usual / np.array(1, f"m8[{unit}]")
        if abs(exact - round(exact)) < _STEP_TOLERANCE * abs(exact) / 4:
            return f"{round(exact)}{word}"
    return f"{usual // np.timedelta64(1, 'ns')}ns"


def edges_at_gaps(times: Array, step: TimeStep, seams: Array | None, where: str) -> Rows:
    """Return the edges of the runs in which each time comes one `step` after the one before."""
    if times.ndim != 1 or times.dtype.kind not in "iufmM":
        raise ValueError(f"step needs a time or a number for each row, not {times.dtype} {times.shape[1:]}.")
    _refuse_blanks(times, "time", where)
    is_next = _follows(times, step)
    if len(is_next) and not is_next.any():
        raise DataError(
            f"{where}: no time comes {step!r} after the one before. The usual step is {_usual_step(times)!r}."
        )
    return _edges(~is_next, seams)


def refuse_gaps(times: Array, name: str, where: str) -> None:
    """Raise DataError unless the times are evenly spaced, since a window would reach across a gap."""
    if len(times) < 3 or (is_next := _follows(times, step := _usual_step(times))).all():
        return
    row = int(is_next.argmin()) + 1
    raise DataError(
        f"{where}, row {row}: {name!r} advances by {_usual_step(times[row - 1 : row + 1])!r}, but usually by {step!r}, "
        f"so windows of one episode would reach across gaps. Call episodes({name!r}, step={step!r}) to start an "
        f"episode after each gap or, if the rows do form one series, episodes(ends=[{len(times)}])."
    )
