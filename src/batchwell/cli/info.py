"""The report of `batchwell info`: first as plain data, which --json prints, then as text."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
from pathlib import Path
from typing import Any

import h5py

from batchwell.cli.failures import cause_of
from batchwell.cli.flags import as_flags
from batchwell.cli.target import Target, first_choice
from batchwell.cli.terminal import heading, paragraph, say, table
from batchwell.dataset.field import is_text
from batchwell.errors import DataError, listing
from batchwell.formats.shared.ambiguity import Ambiguous
from batchwell.tools.advice import advise
from batchwell.tools.inspection import FieldFacts, hdf5_tree, inspect, size_text

Report = dict[str, Any]

_MOST_LINES = 40


def _open_line(target: Target, arguments: dict[str, Any]) -> str:
    words = [repr(target.source), *(f"{name}={value!r}" for name, value in arguments.items() if value is not None)]
    return f"bw.open({', '.join(words)})"


def _command(name: str, target: Target, arguments: dict[str, Any], *more: str) -> str:
    split = [] if target.split is None else ["--split", shlex.quote(target.split)]
    paths = [f"./{path}" if path.startswith("-") else path for path in (*target.sources, *more)]
    return " ".join(["batchwell", name, *map(shlex.quote, paths), *split, *as_flags(arguments)])


def _packed_name(target: Target) -> str:
    """A name that is free, in the working folder: the source's own may be read-only, or match its glob."""
    stem = re.sub(r"[^\w-]+", "", Path(os.path.abspath(target.sources[0])).stem) or "data"
    names = (f"{stem}-packed{number if number > 1 else ''}.h5" for number in range(1, 10_000))
    return next(name for name in names if not os.path.lexists(name))


def _field_report(facts: FieldFacts) -> Report:
    field = facts.field
    return {
        "dtype": "text" if is_text(field) else str(field.dtype),
        "shape": field.shape,
        "axes": field.axes,
        "kind": field.kind,
        "classes": field.classes,
        "splits": facts.splits,
        "row_bytes": facts.row_bytes,
        "storage": dataclasses.asdict(facts.storage) | {"direct": facts.storage.fallback is None},
    }


def _opened(target: Target, memory: str | None) -> Report:
    datasets = target.datasets()
    budgets = {name: target.memory(name, memory) for name in datasets}
    facts = inspect(datasets, budgets)
    advice = advise(facts)
    usable = [name for name, split in facts.splits.items() if not split.problem]
    name = first_choice(usable or list(datasets))
    if target.recipe:
        line = f"bw.Recipe.load({target.source!r}).loader({name!r})"
    else:
        line = _open_line(target, {"split": target.split or (name if len(datasets) > 1 else None), **target.arguments})
    repack = any(one.repack for one in advice)
    return {
        "source": facts.source,
        "format": facts.format,
        "splits": {name: dataclasses.asdict(split) | {"memory": budgets[name]} for name, split in facts.splits.items()},
        "fields": {name: _field_report(one) for name, one in facts.fields.items()},
        "amplification": facts.amplification,
        "advice": [one.text for one in advice],
        "pack": _command("pack", target, target.arguments, _packed_name(target)) if repack else None,
        "open": line,
    }


def _unopened(target: Target, error: DataError) -> Report:
    """What can still be said of an HDF5 file. Raises `error` for anything else."""
    files = target.files()
    is_hdf5 = bool(files) and os.path.isfile(files[0]) and os.access(files[0], os.R_OK) and h5py.is_hdf5(files[0])
    choices = [target.arguments | choice for choice in error.choices] if isinstance(error, Ambiguous) else []
    if not choices and (not is_hdf5 or target.arguments or target.split or len(files) > 1):
        raise error
    nodes, complete = hdf5_tree(Path(files[0])) if is_hdf5 else ([], True)
    return {
        "source": os.path.abspath(files[0]),
        "format": "hdf5" if is_hdf5 else None,
        "problem": cause_of(error),
        "tree": list(map(dataclasses.asdict, nodes)),
        "tree_is_complete": complete,
        "choices": [
            {"arguments": choice, "open": _open_line(target, choice), "info": _command("info", target, choice)}
            for choice in choices
        ],
    }


def info_report(target: Target, memory: str | None) -> Report:
    try:
        return _opened(target, memory)
    except DataError as error:
        return _unopened(target, error)


def _layout(storage: Report) -> str:
    return " ".join(filter(None, [storage["layout"], str(storage["chunks"] or ""), "+".join(storage["filters"])]))


def _reader(storage: Report, format_name: str) -> str:
    library = "array-record" if format_name == "tfds" else "h5py"
    return f"through {library}" if storage["fallback"] else "in memory" if storage["in_memory"] else "direct"


def _shuffle(split: Report) -> str:
    if split["problem"]:
        return "(cannot be read)"
    if split["blocks_in_window"]:
        return f"blocks, mixing {split['blocks_in_window']:,.1f} at a time in {size_text(split['memory'])}"
    kept = f", keeping {size_text(split['chunk_bytes'])} of decoded chunks" if split["chunk_bytes"] else ""
    return f"full{kept}" if split["shuffle"] else "not known"


def _show_opened(report: Report) -> None:
    fields, splits = report["fields"], report["splits"]
    heading("Splits")
    table([(name, f"{one['rows']:,}", _shuffle(one)) for name, one in splits.items()], ("name", "rows", "shuffle"))
    heading("Fields")
    lines = []
    for name, field in fields.items():
        notes = [field["axes"], field["kind"]]
        if field["classes"]:
            notes.append(f"{len(field['classes']):,} classes: {listing(field['classes'], 4)}")
        if len(field["splits"]) < len(splits):
            notes.append(f"(only in {', '.join(field['splits'])})")
        lines.append((name, field["dtype"], str(field["shape"]), " ".join(filter(None, notes))))
    table(lines, ("name", "type", "shape", ""), _MOST_LINES)
    heading("Storage")
    storages = {name: field["storage"] for name, field in fields.items()}
    lines = [
        (name, _layout(one), _reader(one, report["format"]), f"{one['amplification']:,.1f}")
        for name, one in storages.items()
    ]
    table(lines, ("name", "layout", "read", "bytes decoded per byte of a shuffled read"), _MOST_LINES)
    heading("Advice")
    for text in report["advice"]:
        paragraph(text)
    if report["pack"]:
        paragraph("Rewritten with this command, any row can be read directly and alone:")
        say(f"    {report['pack']}", "cyan")
    heading("In Python")
    say(f"  {report['open']}", "cyan")


def _node_line(node: Report) -> tuple[str, str, str]:
    if node["children"] is not None:
        return node["path"], f"group of {node['children']:,}", ""
    shape = "" if node["shape"] is None else str(node["shape"] or "scalar")
    return node["path"], f"{node['dtype']} {shape}", _layout(node["storage"]) if node["storage"] else ""


def _show_unopened(report: Report) -> None:
    if report["format"]:
        heading("Tree" if report["tree_is_complete"] else "Tree (the top of it)")
        table(map(_node_line, report["tree"]) if report["tree"] else [["(no groups or arrays)"]])
    heading("Ambiguous" if report["choices"] else "Not a dataset as it stands")
    paragraph(report["problem"])
    if report["choices"]:
        heading("Choices, in Python and here")
    for choice in report["choices"]:
        say(f"  {choice['open']}", "cyan")
        say(f"    {choice['info']}", "dim")


def show_info(report: Report) -> None:
    say(f"{report['source']}: {report['format']}" if report["format"] else report["source"], "bold")
    (_show_unopened if "problem" in report else _show_opened)(report)
