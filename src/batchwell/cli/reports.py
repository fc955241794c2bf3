"""Prints the commands' reports, as text or as JSON.

Names come from users' files, so nothing that is printed is read as markup or sent as a control code.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from batchwell.cli.arguments import CommandInput, first_choice
from batchwell.cli.choices import arguments_of, command_for
from batchwell.dataset.column import Storage
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import is_text
from batchwell.errors import listing
from batchwell.formats.layout.refusal import Refusal, as_plain_data, as_python
from batchwell.io.fetching import Traffic, counting
from batchwell.io.urls import without_secrets
from batchwell.tools.advice import about_problems, about_speed
from batchwell.tools.batching_advice import about_batching
from batchwell.tools.checking import CheckReport
from batchwell.tools.demo import Demo
from batchwell.tools.inspection import FieldFacts, SourceFacts, inspect, size_text
from batchwell.tools.timing import Timing

# A report is plain data, which --json prints and from which the text is made.
_Report = dict[str, Any]

_WIDEST_PROSE = 100
_MOST_ERRORS = 100
_MOST_CLASSES = 30
_MORE = "--json lists them all"
_MOST_LINES = 40
_STORAGE_KEYS = ("layout", "chunks", "filters", "fallback", "amplification", "in_memory")


def _inert(text: str) -> str:
    """Spell out line breaks, escapes, direction marks and whatever else is not a visible character."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def say(text: str = "", style: str = "", *, error: bool = False) -> None:
    """Print one line. It is never broken, so that paths and commands can be pasted."""
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "ascii"
    text = _inert(text).encode(encoding, "backslashreplace").decode(encoding)
    if style:
        Console(file=stream, soft_wrap=True).print(Text(text, style))
    else:
        print(text, file=stream, flush=True)


def _heading(text: str) -> None:
    say()
    say(text, "bold")


def _paragraph(text: str) -> None:
    """Print indented prose, wrapped between words if it goes to a terminal."""
    console = Console(file=sys.stdout)
    width = min(console.width, _WIDEST_PROSE) - 2 if console.is_terminal else sys.maxsize
    for line in textwrap.wrap(_inert(text), max(20, width), break_long_words=False, break_on_hyphens=False):
        say(f"  {line}")


def _table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), most: int | None = None) -> None:
    """Print aligned columns. Unlike Rich's tables, it neither cuts nor wraps a name to fit the width."""
    rows = list(rows)
    lines = [[_inert(cell) for cell in row] for row in ([header, *rows[:most]] if header else rows[:most])]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = [cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        say("  ".join(["", *cells]).rstrip(), "dim" if header and number == 0 else "")
    if most and len(rows) > most:
        say(f"  and {len(rows) - most:,} more; {_MORE}")


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say_json(report: _Report) -> None:
    """Print strict JSON, in ASCII."""
    print(json.dumps(_finite(report), indent=2, allow_nan=False), flush=True)


def show_demo(demo: Demo) -> None:
    rate, plain = demo.samples_per_second, demo.h5py_samples_per_second
    say()
    _table(
        [
            ("Trained on", f"{demo.train_rows:,} digits, for {demo.epochs} epochs"),
            ("Held-out accuracy", f"{demo.accuracy:.1%} of {demo.test_rows} digits"),
            ("Batchwell", f"{rate:,.0f} samples/s ({rate / plain:.1f}x)"),
            ("Plain h5py loop", f"{plain:,.0f} samples/s, for the same work"),
        ]
    )
    say()
    say("Next, try it on your own data: batchwell info PATH")


def _traffic_lines(traffic: _Report | None) -> list[tuple[str, str]]:
    """Return a line for the requests and bytes of a sample, and one for those of an epoch."""
    if traffic is None:
        return []
    requests, size = traffic["requests_per_sample"], traffic["bytes_per_sample"]
    return [
        ("Each sample", f"{requests:.3g} requests, {size_text(size)}"),
        ("Each epoch", f"{traffic['requests_per_epoch']:,} requests, {size_text(traffic['bytes_per_epoch'])}"),
    ]


def show_timing(split: str, timing: Timing) -> None:
    say(f"{split}: batches of {timing.batch_size}, {timing.num_workers} workers, shuffle: {timing.shuffle}", "bold")
    peak = timing.peak_memory_bytes
    _table(
        [
            ("Rate", f"{timing.samples_per_second:,.0f} samples/s, over {timing.seconds:.1f} s"),
            ("First batch", f"{timing.first_batch_seconds:.2f} s, with loading or compiling the kernels"),
            ("Peak memory", "not known" if peak is None else size_text(peak)),
            *_traffic_lines(dataclasses.asdict(timing)["traffic"]),
        ]
    )
    _heading("Time per stage")
    total = sum(timing.stage_seconds.values()) or 1.0
    stages = timing.stage_seconds.items()
    _table((name, f"{1e6 * time / timing.samples:,.2f} us a sample", f"{time / total:.0%}") for name, time in stages)
    _heading(f"Bottleneck: {timing.bottleneck}")
    for text in timing.advice:
        _paragraph(text)


def _rows(rows: list[int]) -> str:
    if len(rows) > 2 and rows == list(range(rows[0], rows[0] + len(rows))):
        return f"rows {rows[0]} to {rows[-1]}"
    return f"row{'s' * (len(rows) > 1)} {listing(rows, 10)}"


def _show_classes(name: str, by_split: dict[str, dict[str, int]]) -> None:
    _heading(f"Class counts of {name!r}")
    labels = list(dict.fromkeys(label for counts in by_split.values() for label in counts))
    if len(labels) > _MOST_CLASSES:
        say(f"  The most and the least common of {len(labels):,}; {_MORE}.")
        labels.sort(key=lambda label: -sum(counts.get(label, 0) for counts in by_split.values()))
        labels = labels[:5] + labels[-5:]
    lines = [(label, *(f"{counts.get(label, 0):,}" for counts in by_split.values())) for label in labels]
    _table(lines, ("class", *by_split))


def show_check(found: CheckReport) -> None:
    sizes = ", ".join(f"{split} {rows:,}" for split, rows in found.rows.items())
    say(f"Checked {sum(found.rows.values()):,} rows ({sizes or 'no split can be read'})", "bold")
    for name, by_split in found.class_counts.items():
        _show_classes(name, by_split)
    _heading("NaN and infinity" if found.not_finite else "No NaN or infinity")
    for odd in found.not_finite:
        say(f"  {odd.split}, {odd.field!r}: {odd.nan:,} NaN and {odd.infinite:,} infinite values, in {_rows(odd.rows)}")
    if found.compared:
        _heading("Identical samples shared between splits" if found.shared else "No samples shared between splits")
    for shared in found.shared:
        first, second = shared.splits
        pairs = ", ".join(f"{first}[{one}] = {second}[{other}]" for one, other in shared.examples[:5])
        say(f"  {shared.count:,} in {second} with the same {listing(shared.fields, 4)} as one in {first}: {pairs}")
    if found.unwritten:
        _heading("Never written, so read as the fill value")
    for blank in found.unwritten:
        say(
            f"  {blank.split}, {blank.field!r}: {len(blank.rows):,} of {found.rows[blank.split]:,}, {_rows(blank.rows)}"
        )
    count = len({(bad.split, row) for bad in found.unreadable for row in bad.rows})
    _heading(f"Unreadable: {count:,} rows" if count else "Unreadable" if found.unreadable else "Every row is readable")
    for bad in found.unreadable[:_MOST_ERRORS]:
        where = f"{bad.split}, {bad.field!r}, {_rows(bad.rows)}: " if bad.rows else ""
        say(f"  {where}{bad.error}", "red")
    if len(found.unreadable) > _MOST_ERRORS:
        say(f"  and {len(found.unreadable) - _MOST_ERRORS:,} more errors; {_MORE}.")


def _choice_report(given: CommandInput, choice: Mapping[str, object], result: str) -> _Report:
    arguments = arguments_of(given, choice)
    changed = {name: value for name, value in arguments.items() if name in choice or name not in ("source", "split")}
    command = command_for("info", given, choice)
    return {"arguments": as_plain_data(changed), "open": as_python(arguments), "info": command, "result": result}


def _packed_name(given: CommandInput) -> str:
    """Return a free name in the working folder, since the source's own may be read-only or match its glob."""
    stem = re.sub(r"[^\w-]+", "", Path(os.path.abspath(without_secrets(given.sources[0]))).stem) or "data"
    names = (f"{stem}-packed{number if number > 1 else ''}.h5" for number in range(1, 10_000))
    return next(name for name in names if not os.path.lexists(name))


def _storage_report(storage: Storage) -> _Report:
    return {key: getattr(storage, key) for key in _STORAGE_KEYS}


def _field_report(facts: FieldFacts) -> _Report:
    field = facts.field
    return {
        "dtype": "text" if is_text(field) else str(field.dtype),
        "shape": field.shape,
        "axes": field.axes,
        "kind": field.kind,
        "classes": field.classes,
        "rate": field.rate,
        "recordings": dataclasses.asdict(facts.recordings) if facts.recordings else None,
        "splits": facts.splits,
        "row_bytes": facts.row_bytes,
        "unwritten_rows": facts.unwritten,
        "storage": _storage_report(facts.storage) | {"direct": facts.storage.fallback is None},
    }


def _opened(
    given: CommandInput, datasets: Mapping[str, Dataset], facts: SourceFacts, budgets: dict[str, int], opening: Traffic
) -> _Report:
    usable = [name for name, split in facts.splits.items() if not split.problem]
    name = first_choice(usable or list(facts.splits))
    if given.recipe:
        recipe = f"bw.Recipe.load({given.source!r})"
        line, data = f"{recipe}.loader({name!r})", f"{recipe}.dataset({name!r})"
    else:
        split = given.split or (name if len(facts.splits) > 1 else None)
        line = data = as_python(arguments_of(given, {"split": split}))
    advice = about_problems(facts)
    if usable and not given.has_transforms(name):
        advice += about_batching(data, datasets[name], facts.row_kind, facts.splits[name].episodes)
    advice += about_speed(facts)
    repack = any(one.repack for one in advice)
    return {
        "source": facts.source,
        "format": facts.format,
        "sample": facts.sample,
        "skipped": facts.skipped,
        "splits": {name: dataclasses.asdict(split) | {"memory": budgets[name]} for name, split in facts.splits.items()},
        "fields": {name: _field_report(one) for name, one in facts.fields.items()},
        "amplification": facts.amplification,
        "opening": vars(opening) if opening.requests else None,
        "advice": [one.text for one in advice],
        "code": [one.code for one in advice],
        "pack": command_for("pack", given, {}, _packed_name(given)) if repack else None,
        "open": line,
    }


def _refused(given: CommandInput, refusal: Refusal) -> _Report:
    choices = [_choice_report(given, *choice) for choice in refusal.choices]
    return {"source": refusal.where, "problem": refusal.cause, "outline": refusal.outline, "choices": choices}


def _layout(storage: _Report) -> str:
    return " ".join(filter(None, [storage["layout"], str(storage["chunks"] or ""), "+".join(storage["filters"])]))


def _reader(storage: Storage) -> str:
    if storage.fallback:
        return f"through {storage.library or 'another library'}"
    return "in memory" if storage.in_memory else "direct"


def _shuffle(split: _Report) -> str:
    if split["problem"]:
        return "(cannot be read)"
    if split["blocks_in_window"]:
        return f"blocks, mixing {split['blocks_in_window']:,.1f} at a time in {size_text(split['memory'])}"
    kept = f", keeping {size_text(split['chunk_bytes'])} of decoded chunks" if split["chunk_bytes"] else ""
    return f"full{kept}" if split["shuffle"] else "not known"


def _spread(figures: list[float]) -> str:
    """Spell the least, the median and the most of some figures."""
    spelt = [f"{round(figure, 2):,g}" for figure in figures]
    if len(set(spelt)) < 2:
        return "".join(spelt[:1])
    return f"{spelt[0]} to {spelt[2]}, median {spelt[1]}"


def _show_recordings(recordings: Mapping[str, _Report]) -> None:
    if not recordings:
        return
    _heading("Recordings")
    lines = []
    for name, facts in recordings.items():
        rates, seconds, distances = (_spread(facts[key]) for key in ("rates", "seconds", "key_distances"))
        lines.append((name, f"{facts['measured']:,}", rates or "varies", seconds, distances))
    _table(lines, ("name", "measured", "rate", "seconds", "frames between key frames"), _MOST_LINES)


def _show_opened(report: _Report, facts: SourceFacts) -> None:
    fields, splits = report["fields"], report["splits"]
    _paragraph(report["sample"])
    if report["skipped"]:
        _heading("Skipped, as no part of the samples")
        _table([[name] for name in report["skipped"]], most=_MOST_LINES)
    _heading("Splits")
    _table([(name, f"{one['rows']:,}", _shuffle(one)) for name, one in splits.items()], ("name", "rows", "shuffle"))
    if episodes := {name: one["episodes"] for name, one in splits.items() if one["episodes"]}:
        _heading("Episodes")
        counts = [(name, *(f"{number:,}" for number in one.values())) for name, one in episodes.items()]
        _table(counts, ("split", "episodes", "steps", "shortest", "median", "longest"))
    _heading("Fields")
    lines = []
    for name, field in fields.items():
        notes = [field["axes"], field["kind"]]
        if field["classes"]:
            notes.append(f"{len(field['classes']):,} classes: {listing(field['classes'], 4)}")
        if len(field["splits"]) < len(splits):
            notes.append(f"(only in {', '.join(field['splits'])})")
        lines.append((name, field["dtype"], str(field["shape"]), " ".join(filter(None, notes))))
    _table(lines, ("name", "type", "shape", ""), _MOST_LINES)
    _show_recordings({name: field["recordings"] for name, field in fields.items() if field["recordings"]})
    _heading("Storage")
    lines = [
        (name, _layout(fields[name]["storage"]), _reader(one.storage), f"{one.storage.amplification:,.1f}")
        for name, one in facts.fields.items()
    ]
    _table(lines, ("name", "layout", "read", "bytes decoded per byte of a shuffled read"), _MOST_LINES)
    if report["opening"]:
        _heading("Requests")
        opening = f"{report['opening']['requests']:,} requests, {size_text(report['opening']['bytes'])}"
        costs = [(name, *line) for name, one in splits.items() for line in _traffic_lines(one["traffic"])]
        _table([("", "Opening", opening), *costs])
        _paragraph("The figures for samples and epochs are estimates, for a shuffled first epoch on one rank.")
    _heading("Advice")
    for text, code in zip(report["advice"], report["code"], strict=True):
        _paragraph(text)
        if code:
            say(f"    {code}", "cyan")
    if report["pack"]:
        _paragraph("Rewritten with this command, any row can be read directly and alone:")
        say(f"    {report['pack']}", "cyan")
    _heading("In Python")
    say(f"  {report['open']}", "cyan")


def _show_refused(report: _Report) -> None:
    if report["outline"]:
        _heading("It holds")
        _table([line] for line in report["outline"])
    _heading("Not a dataset as it stands")
    _paragraph(report["problem"][:1].upper() + report["problem"][1:])
    if report["choices"]:
        _heading("Choices, in Python and here")
    for choice in report["choices"]:
        say(f"  {choice['open']}  # {choice['result']}", "cyan")
        if choice["info"]:
            say(f"    {choice['info']}", "dim")


def show_info(given: CommandInput, memory: str | None, as_json: bool) -> None:
    """Print what the source is or, if it is refused, what it holds and how to settle that."""
    try:
        with counting(opening := Traffic()):
            datasets = given.datasets()
        budgets = {name: given.memory(name, memory) for name in datasets}
        facts = inspect(datasets, budgets)
        report = _opened(given, datasets, facts, budgets, opening)
    except Refusal as refusal:
        facts, report = None, _refused(given, refusal)
    if as_json:
        say_json(report)
    elif facts is None:
        say(report["source"], "bold")
        _show_refused(report)
    else:
        say(f"{report['source']}: {report['format']}", "bold")
        _show_opened(report, facts)
