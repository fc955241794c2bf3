"""Gives a column of text the type that its cells spell: numbers, truths or dates. Any other stays text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell._native.arrays import Rows
from batchwell.formats.columns.labels import MISSING_MARKS, is_missing
from batchwell.formats.layout.refusal import Choice, Refusal
from batchwell.formats.tables.part import is_string, shown

SAMPLED_CELLS = 32
_GROUPING = "\u00a0\u202f\u2009'\u2019"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"(?i)^[-+]?((([1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?"
    r"|inf(inity)?)$"
    for mark, other in _OTHER_MARK.items()
}
_IS_NUMBER = {mark: re.compile(pattern, re.ASCII).match for mark, pattern in _NUMBER.items()}
# The number ends in a digit, so that a file's name such as 1.jpg has no unit.
_WITH_UNIT = r"^(?P<before>[$€£¥]?) ?-?\d(?:[\d.,]*\d)? ?(?P<after>[%°$€£¥]?[a-zA-Zµ]{0,4})$"
# The cells that make a column worth a closer look.
_TYPED = re.compile(r"[-+\u2212($€£¥]{0,2} ?[.,]?\d|true$|false$|-?inf", re.IGNORECASE)

_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{4}|[a-z]{3,9} \d\d?, \d{4})([ T]\d\d?:.*)?",
    re.IGNORECASE,
)
_ISO_TYPES = (pa.date32(), pa.timestamp("us"), pa.timestamp("ns"), pa.timestamp("us", "UTC"), pa.timestamp("ns", "UTC"))
_DAY_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y"),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", "T%H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class BadCell(Exception):
    """A cell does not fit its column. `problem` is the rest of a sentence of which the cell is the subject."""

    def __init__(self, is_bad: pa.Array, problem: str, choices: Sequence[Choice] = ()) -> None:
        self.row: int = pc.index(is_bad, True).as_py()
        self.problem, self.choices = problem, choices

    def refusal(self, where: str, name: str, cells: pa.Array, text: Sequence[str]) -> Refusal:
        """Return the error for the column `name`, which has `cells`. `text` is what the option of that name has."""
        choices: list[Choice] = [*self.choices, ({"text": [*text, name]}, "keeps it as written")]
        fix = "Correct it, or pass classes= or multilabel= if the column holds labels or tags."
        return Refusal(where, f"{shown(cells[self.row].as_py())} in {name!r} {self.problem} {fix}", choices)


def sampled_places(length: int) -> Rows:
    """Return a few places at even steps from the first to the last of `length` cells."""
    count = min(length, SAMPLED_CELLS)
    return np.arange(count) * (length - 1) // max(1, count - 1)


def sample_of(cells: pa.Array) -> list[str]:
    """Return a few cells from all over a column of text or whole numbers, without blanks. Any other gives none."""
    if not (is_string(cells.type) or pa.types.is_integer(cells.type)):
        return []
    rows = sampled_places(len(cells) - cells.null_count)
    if cells.null_count:
        rows = pc.indices_nonzero(cells.is_valid()).to_numpy()[rows]
    return [str(cell) for cell in cells.take(rows).to_pylist() if cell != ""]


def decimal_marks(samples: Iterable[list[str]], separator: str | None) -> dict[str, str]:
    """Return the decimal mark by which to read 1.234 (under ".") and 1,234 (under ","), as far as a table shows it."""
    evident: set[str] = set()
    for sample in samples:
        fitting = [mark for mark, is_number in _IS_NUMBER.items() if all(map(is_number, sample))]
        if len(fitting) == 1:
            evident.update(fitting)
    if evident == {","}:
        # In a file of commas "1,2" may be tags, and a workbook spells the numbers that it stores with a point.
        return {",": ","} if separator in (",", None) else {",": ",", ".": ","}
    if evident == {"."}:
        return {",": ".", ".": "."}
    # Semicolons come from countries where a point may group thousands.
    return {} if evident or separator == ";" else {".": "."}


def _plain_numbers(cells: pa.Array, sample: list[str]) -> pa.Array | None:
    """Return numbers as programs write them, by one cast. Return None if they need a closer look."""
    characters = "".join(sample)
    is_whole = characters.replace("-", "").isdigit()
    if not is_whole and "." not in characters:
        return None
    try:
        numbers = cells.cast(pa.int64() if is_whole else pa.float64())
    except pa.ArrowInvalid:
        return None
    if is_whole and any(cell != "0" for cell in cells.filter(pc.starts_with(cells, "0")).unique().to_pylist()):
        return None
    # Whatever lies under a blank can at worst send the column to the closer look.
    values = np.frombuffer(numbers.buffers()[1], np.int64 if is_whole else np.float64, len(numbers))
    return numbers if max(np.fmax.reduce(values), -float(np.fmin.reduce(values))) < 1 << 53 else None


def _check_is_text(cells: pa.Array, fits: pa.Array) -> None:
    """Raise BadCell if a column in which only the cells `fits` are numbers is one of measurements nonetheless."""
    others = cells.filter(pc.invert(fits))
    has_fractions = pc.match_substring_regex(cells.filter(fits), "[.,]").true_count > 0
    # Codes such as 113803 and PC 17599 are often mixed, and have many words among them.
    is_slip = has_fractions or len(others.unique()) <= 2 or fits.true_count >= 9 * len(others)
    if fits.true_count >= len(others) and is_slip:
        example = cells[pc.index(fits, True).as_py()].as_py()
        raise BadCell(pc.invert(fits), f"is not a number like the others, such as {example!r:.40}.")
    units = pc.extract_regex(cells.drop_null(), _WITH_UNIT)
    has_one_unit = not units.null_count and all(len(side.unique()) == 1 for side in units.flatten())
    if has_one_unit and any(units[0].as_py().values()) and len(others.unique()) > 1:
        raise BadCell(cells.is_valid(), "is a number with a unit.")


def _mark_by_table(cells: pa.Array, marks: dict[str, str]) -> str:
    """Return the decimal mark of a column that reads as numbers with either, from the table's `marks`."""
    mark = "."
    for written in ".,":
        if (is_marked := pc.match_substring(cells, written)).true_count:
            if written not in marks:
                choices: list[Choice] = [({"decimal": mark}, f"{mark!r} starts the decimals") for mark in ",."]
                raise BadCell(is_marked, "is ambiguous: its mark may start the decimals or group thousands.", choices)
            mark = marks[written]
    return mark


def _numbers(cells: pa.Array, marks: dict[str, str], has_ids: bool) -> pa.Array | None:
    """Return numbers in any spelling, or None for a column of text."""
    if pc.string_is_ascii(cells).false_count:
        cells = pc.utf8_normalize(pc.replace_substring_regex(cells, f"[{_GROUPING}]", "'"), "NFKC")
        cells = pc.replace_substring(cells, "\u2212", "-")
    if has_ids and pc.match_substring_regex(cells, r"^[-+]?0\d+$").true_count:
        return None
    fits = {mark: pc.match_substring_regex(cells, pattern) for mark, pattern in _NUMBER.items()}
    fitting = [mark for mark in fits if not fits[mark].false_count]
    if not fitting:
        _check_is_text(cells, max(fits.values(), key=lambda fit: fit.true_count))
        return None
    mark = fitting[0] if len(fitting) == 1 else _mark_by_table(cells, marks)
    plain = pc.replace_substring_regex(cells, f"^[+]|[{_OTHER_MARK[mark]}']", "")
    plain = pc.replace_substring(plain, ",", ".")
    is_whole = pc.match_substring_regex(plain, r"^-?\d+$")
    if not is_whole.false_count and not plain.null_count:
        with contextlib.suppress(pa.ArrowInvalid):
            return plain.cast(pa.int64())
    numbers = plain.cast(pa.float64())
    is_rounded = pc.and_(is_whole, pc.greater_equal(pc.abs(numbers), float(1 << 53)))
    is_lost = pc.or_(is_rounded, pc.and_(pc.is_inf(numbers), pc.match_substring_regex(plain, r"\d")))
    if is_lost.true_count:
        raise BadCell(is_lost, "is too large to keep its value.")
    return numbers


def without_missing(cells: pa.Array) -> pa.Array:
    """Return text with a null for each mark of a blank, such as "NA"."""
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(sorted(MISSING_MARKS))), None, cells)


def _is_regular(times: pa.Array) -> bool:
    """Tell whether more dates than chance would line up follow at even steps, give or take the lengths of months."""
    steps = np.diff(np.unique(times.drop_null().to_numpy(zero_copy_only=False)))
    return len(steps) >= 5 and bool(steps.max() / steps.min() < 1.2)


def seem_dates(sample: list[str]) -> bool:
    """Tell whether most of a few cells have the form of a date."""
    dates = list(filter(_DATE.fullmatch, sample))
    return bool(dates) and 2 * len(dates) > sum(not is_missing(cell) for cell in sample)


def iso_type(sample: list[str]) -> pa.DataType | None:
    """Return the type of a few cells, if they are dates or times as ISO 8601 spells them."""
    if seem_dates(sample):
        for kind in _ISO_TYPES:
            with contextlib.suppress(pa.ArrowInvalid):
                return pa.array(filter(_DATE.fullmatch, sample), pa.string()).cast(kind).type
    return None


def as_dates(cells: pa.Array, sample: list[str], order: str | None) -> pa.Array | None:
    """Return dates or times, or None unless most of `sample` has the form of one."""
    if not seem_dates(sample):
        return None
    dated = pa.array(filter(_DATE.fullmatch, sample), pa.string())
    cells = without_missing(cells)
    for kind in _ISO_TYPES:
        with contextlib.suppress(pa.ArrowInvalid):
            dated.cast(kind)  # A cast that fails is slow, so a few cells go first.
            return cells.cast(kind)
    readings = []
    for day in _DAY_FORMATS:
        forms = [day + time for time in _TIME_FORMATS]
        forms = [form for form in forms if pc.strptime(dated, form, "us", error_is_null=True).null_count < len(dated)]
        if forms:
            times = pc.coalesce(*(pc.strptime(cells, form, "us", error_is_null=True) for form in forms))
            readings.append(times.cast(pa.date32()) if forms == [day] else times)
    if not readings:
        return None
    best, *others = sorted(readings, key=lambda times: times.null_count)
    if best.null_count > cells.null_count:
        raise BadCell(pc.and_(best.is_null(), cells.is_valid()), "is not a date like the others.")
    if not others or others[0].null_count > best.null_count or others[0].equals(best):
        return best
    # The sort keeps the order of the formats, in which the day comes first.
    by_order = {"dmy": best, "mdy": others[0]}
    orders = [order] if order else [name for name, times in by_order.items() if _is_regular(times)]
    if len(orders) != 1:
        choices: list[Choice] = [({"date_order": name}, f"the first is {by_order[name][0]}") for name in by_order]
        raise BadCell(pc.not_equal(best, others[0]), "is ambiguous: day and month could be either way.", choices)
    return by_order[orders[0]]


def as_typed(cells: pa.Array, sample: list[str], marks: dict[str, str], is_list: bool) -> pa.Array:
    """Return a column as the numbers or truths that it spells, if any. `marks` is what `decimal_marks` gives.

    A leading zero makes a column one of ids, and so of text, except among the labels of a list.
    """
    if marks.get(".") == "." and (numbers := _plain_numbers(cells, sample)) is not None:
        return numbers
    filled = [cell for cell in sample if not is_missing(cell)]
    if 4 * sum(bool(_TYPED.match(cell)) for cell in filled) < len(filled):
        return cells
    values = without_missing(cells)
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.float64())
    if marks.get(".") == "." and (numbers := _plain_numbers(values, filled)) is not None:
        return numbers
    if not pc.match_substring_regex(values, "(?i)^(true|false)$").false_count:
        return pc.equal(pc.utf8_lower(values), "true")
    numbers = _numbers(values, marks, has_ids=not is_list)
    return cells if numbers is None else numbers


def as_vectors(cells: pa.Array, marks: dict[str, str]) -> pa.Array | None:
    """Return the labels of a list as vectors, or None unless some line has several numbers."""
    several = cells.filter(pc.match_substring_regex(cells, "[ \t]"))
    first = re.split(" +|\t", several[0].as_py()) if len(several) else []
    if not first or not all(_IS_NUMBER["."](word) or _IS_NUMBER[","](word) or is_missing(word) for word in first):
        return None
    words = pc.split_pattern(pc.replace_substring_regex(cells.fill_null(""), "  +|\t", " "), " ")
    if (is_uneven := pc.not_equal(words.value_lengths(), len(first))).true_count:
        raise BadCell(is_uneven, f"does not have {len(first)} numbers, as other lines do.")
    try:
        numbers = as_typed(words.flatten(), sample_of(words.flatten()), marks, is_list=True)
    except BadCell as error:
        error.row //= len(first)
        raise
    if pa.types.is_string(numbers.type):
        return None
    return pa.FixedSizeListArray.from_arrays(numbers.cast(pa.float64()) if numbers.null_count else numbers, len(first))
