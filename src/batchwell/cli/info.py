"""Makes and prints the report of `batchwell info`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path

from batchwell.cli.arguments import CommandInput, first_choice
from batchwell.cli.choices import arguments_of, command_for
from batchwell.cli.printing import Report, say, say_heading, say_json, say_paragraph, say_table
from batchwell.cli.reports import traffic_lines
from batchwell.dataset.column import Storage
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import is_text
from batchwell.errors import listing, size_text
from batchwell.formats.layout.refusal import Refusal, as_plain_data, as_python
from batchwell.io.fetching import Traffic, counting
from batchwell.io.urls import without_secrets
from batchwell.tools.advice import about_problems, about_speed
from batchwell.tools.batching_advice import about_batching
from batchwell.tools.inspection import FieldFacts, SourceFacts, inspect

_MOST_LINES = 40
_STORAGE_KEYS = ("layout", "chunks", "filters", "fallback", "amplification", "in_memory")


def _choice_report(inputs: CommandInput, choice: Mapping[str, object], result: str) -> Report:
    arguments = arguments_of(inputs, choice)
    changed = {name: value for name, value in arguments.items() if name in choice or name not in ("source", "split")}
    command = command_for("info", inputs, choice)
    return {"arguments": as_plain_data(changed), "open": as_python(arguments), "info": command, "result": result}


def _packed_name(inputs: CommandInput) -> str:
    """Return a free name in the working folder, since the source's own may be read-only or match its glob."""
    stem = re.sub(r"[^\w-]+", "", Path(os.path.abspath(without_secrets(inputs.sources[0]))).stem) or "data"
    names = (f"{stem}-packed{number if number > 1 else ''}.h5" for number in range(1, 10_000))
    return next(name for name in names if not os.path.lexists(name))


def _storage_report(storage: Storage) -> Report:
    return {key: getattr(storage, key) for key in _STORAGE_KEYS}


def _field_report(facts: FieldFacts) -> Report:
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
    inputs: CommandInput, datasets: Mapping[str, Dataset], facts: SourceFacts, budgets: dict[str, int], opening: Traffic
) -> Report:
    usable = [name for name, split in facts.splits.items() if not split.problem]
    name = first_choice(usable or list(facts.splits))
    if inputs.recipe:
        recipe = f"bw.Recipe.load({inputs.source!r})"
        line, data = f"{recipe}.loader({name!r})", f"{recipe}.dataset({name!r})"
    else:
        split = inputs.split or (name if len(facts.splits) > 1 else None)
        line = data = as_python(arguments_of(inputs, {"split": split}))
    advice = about_problems(facts)
    if usable and not inputs.has_transforms(name):
        advice += about_batching(data, datasets[name], facts.row_kind, facts.splits[name].episodes)
    advice += about_speed(facts)
    repack = any(item.repack for item in advice)
    return {
        "source": facts.source,
        "format": facts.format,
        "sample": facts.sample,
        "skipped": facts.skipped,
        "splits": {name: dataclasses.asdict(split) | {"memory": budgets[name]} for name, split in facts.splits.items()},
        "fields": {name: _field_report(field) for name, field in facts.fields.items()},
        "amplification": facts.amplification,
        "opening": vars(opening) if opening.requests else None,
        "advice": [item.text for item in advice],
        "code": [item.code for item in advice],
        "pack": command_for("pack", inputs, {}, _packed_name(inputs)) if repack else None,
        "open": line,
    }


def _refused(inputs: CommandInput, refusal: Refusal) -> Report:
    choices = [_choice_report(inputs, *choice) for choice in refusal.choices]
    return {"source": refusal.where, "problem": refusal.cause, "outline": refusal.outline, "choices": choices}


def _layout(storage: Report) -> str:
    return " ".join(filter(None, [storage["layout"], str(storage["chunks"] or ""), "+".join(storage["filters"])]))


def _reader(storage: Storage) -> str:
    if storage.fallback:
        return f"through {storage.library or 'another library'}"
    return "in memory" if storage.in_memory else "direct"


def _shuffle(split: Report) -> str:
    if split["problem"]:
        return "(cannot be read)"
    if split["blocks_in_window"]:
        return f"blocks, mixing {split['blocks_in_window']:,.1f} at a time in {size_text(split['memory'])}"
    cached = f", keeping {size_text(split['chunk_bytes'])} of decoded chunks" if split["chunk_bytes"] else ""
    return f"full{cached}" if split["shuffle"] else "not known"


def _spread(figures: list[float]) -> str:
    """Spell the least, the median and the most of some figures."""
    spelt = [f"{round(figure, 2):,g}" for figure in figures]
    if len(set(spelt)) < 2:
        return "".join(spelt[:1])
    return f"{spelt[0]} to {spelt[2]}, median {spelt[1]}"


def _show_recordings(recordings: Mapping[str, Report]) -> None:
    if not recordings:
        return
    say_heading("Recordings")
    lines = []
    for name, facts in recordings.items():
        rates, seconds, distances = (_spread(facts[key]) for key in ("rates", "seconds", "key_distances"))
        lines.append((name, f"{facts['measured']:,}", rates or "varies", seconds, distances))
    say_table(lines, ("name", "measured", "rate", "seconds", "frames between key frames"), _MOST_LINES)


def _show_opened(report: Report, facts: SourceFacts) -> None:
    fields, splits = report["fields"], report["splits"]
    say_paragraph(report["sample"])
    if report["skipped"]:
        say_heading("Skipped, as no part of the samples")
        say_table([[name] for name in report["skipped"]], most=_MOST_LINES)
    say_heading("Splits")
    sizes = [(name, f"{split['rows']:,}", _shuffle(split)) for name, split in splits.items()]
    say_table(sizes, ("name", "rows", "shuffle"))
    if episodes := {name: split["episodes"] for name, split in splits.items() if split["episodes"]}:
        say_heading("Episodes")
        counts = [(name, *(f"{number:,}" for number in figures.values())) for name, figures in episodes.items()]
        say_table(counts, ("split", "episodes", "steps", "shortest", "median", "longest"))
    say_heading("Fields")
    lines = []
    for name, field in fields.items():
        notes = [field["axes"], field["kind"]]
        if field["classes"]:
            notes.append(f"{len(field['classes']):,} classes: {listing(field['classes'], 4)}")
        if len(field["splits"]) < len(splits):
            notes.append(f"(only in {', '.join(field['splits'])})")
        lines.append((name, field["dtype"], str(field["shape"]), " ".join(filter(None, notes))))
    say_table(lines, ("name", "type", "shape", ""), _MOST_LINES)
    _show_recordings({name: field["recordings"] for name, field in fields.items() if field["recordings"]})
    say_heading("Storage")
    lines = [
        (name, _layout(fields[name]["storage"]), _reader(field.storage), f"{field.storage.amplification:,.1f}")
        for name, field in facts.fields.items()
    ]
    say_table(lines, ("name", "layout", "read", "bytes decoded per byte of a shuffled read"), _MOST_LINES)
    if report["opening"]:
        say_heading("Requests")
        opening = f"{report['opening']['requests']:,} requests, {size_text(report['opening']['bytes'])}"
        costs = [(name, *line) for name, split in splits.items() for line in traffic_lines(split["traffic"])]
        say_table([("", "Opening", opening), *costs])
        say_paragraph("The figures for samples and epochs are estimates, for a shuffled first epoch on one rank.")
    say_heading("In Python")
    say(f"  {report['open']}", "cyan")
    say_heading("Advice")
    for text, code in zip(report["advice"], report["code"], strict=True):
        say_paragraph(text)
        if code:
            say(f"    {code}", "cyan")
    if report["pack"]:
        say_paragraph("Rewritten with this command, any row can be read directly and alone:")
        say(f"    {report['pack']}", "cyan")


def _show_refused(report: Report) -> None:
    if report["outline"]:
        say_heading("It holds")
        say_table([line] for line in report["outline"])
    say_heading("Not a dataset as it stands")
    say_paragraph(report["problem"][:1].upper() + report["problem"][1:])
    if report["choices"]:
        say_heading("Choices, in Python and here")
    for choice in report["choices"]:
        say(f"  {choice['open']}  # {choice['result']}", "cyan")
        if choice["info"]:
            say(f"    {choice['info']}", "dim")


def show_info(inputs: CommandInput, memory: str | None, as_json: bool) -> None:
    """Print what the source is or, if it is refused, what it holds and how to settle that."""
    try:
        with counting(opening := Traffic()):
            datasets = inputs.datasets()
        budgets = {name: inputs.memory(name, memory) for name in datasets}
        facts = inspect(datasets, budgets)
        report = _opened(inputs, datasets, facts, budgets, opening)
    except Refusal as refusal:
        facts, report = None, _refused(inputs, refusal)
    if as_json:
        say_json(report)
    elif facts is None:
        say(report["source"], "bold")
        _show_refused(report)
    else:
        say(f"{report['source']}: {report['format']}", "bold")
        _show_opened(report, facts)
