"""The results of `bench`, `check` and `demo`, as text."""

from __future__ import annotations

from batchwell.cli.terminal import heading, paragraph, say, table
from batchwell.errors import listing
from batchwell.tools.checking import Findings, Unreadable
from batchwell.tools.demo import Demo
from batchwell.tools.inspection import size_text
from batchwell.tools.timing import Timing

_MOST_ERRORS = 100
_MOST_CLASSES = 30
_MORE = "--json lists them all"


def show_demo(demo: Demo) -> None:
    rate, plain = demo.samples_per_second, demo.h5py_samples_per_second
    say()
    table(
        [
            ("Trained on", f"{demo.train_rows:,} digits, for {demo.epochs} epochs"),
            ("Held-out accuracy", f"{demo.accuracy:.1%} of {demo.test_rows} digits"),
            ("Batchwell", f"{rate:,.0f} samples/s ({rate / plain:.1f}x)"),
            ("Plain h5py loop", f"{plain:,.0f} samples/s, for the same work"),
        ]
    )
    say()
    say("Next, try it on your own data: batchwell info PATH")


def show_timing(split: str, timing: Timing) -> None:
    say(f"{split}: batches of {timing.batch_size}, {timing.num_workers} workers, shuffle: {timing.shuffle}", "bold")
    peak = timing.peak_memory_bytes
    table(
        [
            ("Rate", f"{timing.samples_per_second:,.0f} samples/s, over {timing.seconds:.1f} s"),
            ("First batch", f"{timing.first_batch_seconds:.2f} s, with loading or compiling the kernels"),
            ("Peak memory", "not known" if peak is None else size_text(peak)),
        ]
    )
    heading("Time per stage")
    total = sum(timing.stage_seconds.values()) or 1.0
    stages = timing.stage_seconds.items()
    table((name, f"{1e6 * time / timing.samples:,.2f} us a sample", f"{time / total:.0%}") for name, time in stages)
    heading(f"Bottleneck: {timing.bottleneck}")
    for text in timing.advice:
        paragraph(text)


def _rows(rows: list[int]) -> str:
    if len(rows) > 2 and rows == list(range(rows[0], rows[0] + len(rows))):
        return f"rows {rows[0]} to {rows[-1]}"
    return f"row{'s' * (len(rows) > 1)} {listing(rows, 10)}"


def _error_line(bad: Unreadable) -> str:
    return f"  {bad.split}, {bad.field!r}, {_rows(bad.rows)}: {bad.error}" if bad.rows else f"  {bad.error}"


def _show_classes(name: str, by_split: dict[str, dict[str, int]]) -> None:
    heading(f"Class counts of {name!r}")
    labels = list(dict.fromkeys(label for counts in by_split.values() for label in counts))
    if len(labels) > _MOST_CLASSES:
        say(f"  The most and the least common of {len(labels):,}; {_MORE}.")
        labels.sort(key=lambda label: -sum(counts.get(label, 0) for counts in by_split.values()))
        labels = labels[:5] + labels[-5:]
    lines = [(label, *(f"{counts.get(label, 0):,}" for counts in by_split.values())) for label in labels]
    table(lines, ("class", *by_split))


def show_findings(findings: Findings) -> None:
    sizes = ", ".join(f"{split} {rows:,}" for split, rows in findings.rows.items())
    say(f"Checked {sum(findings.rows.values()):,} rows ({sizes or 'no split can be read'})", "bold")
    for name, by_split in findings.class_counts.items():
        _show_classes(name, by_split)
    heading("NaN and infinity" if findings.not_finite else "No NaN or infinity")
    for odd in findings.not_finite:
        say(f"  {odd.split}, {odd.field!r}: {odd.nan:,} NaN and {odd.infinite:,} infinite values, in {_rows(odd.rows)}")
    if len(findings.rows) > 1:
        heading("Identical samples shared between splits" if findings.shared else "No samples shared between splits")
    for shared in findings.shared:
        first, second = shared.splits
        pairs = ", ".join(f"{first}[{one}] = {second}[{other}]" for one, other in shared.examples[:5])
        say(f"  {shared.count:,} in {second} with the same {listing(shared.fields, 4)} as one in {first}: {pairs}")
    count = len({(bad.split, row) for bad in findings.unreadable for row in bad.rows})
    heading(
        f"Unreadable: {count:,} rows" if count else "Unreadable" if findings.unreadable else "Every row is readable"
    )
    for bad in findings.unreadable[:_MOST_ERRORS]:
        say(_error_line(bad), "red")
    if len(findings.unreadable) > _MOST_ERRORS:
        say(f"  and {len(findings.unreadable) - _MOST_ERRORS:,} more errors; {_MORE}.")
