"""Prints the reports of `demo`, `bench` and `check`."""

from __future__ import annotations

import dataclasses

from batchwell.cli.printing import MORE_IN_JSON, Report, say, say_heading, say_paragraph, say_table
from batchwell.errors import listing, size_text
from batchwell.tools.checking import CheckReport
from batchwell.tools.demo import Demo
from batchwell.tools.timing import Timing

_MOST_ERRORS = 100
_MOST_CLASSES = 30


def show_demo(demo: Demo) -> None:
    """Print the demo's accuracy and speeds."""
    rate, plain = demo.samples_per_second, demo.h5py_samples_per_second
    say()
    say_table(
        [
            ("Trained on", f"{demo.train_rows:,} digits, for {demo.epochs} epochs"),
            ("Held-out accuracy", f"{demo.accuracy:.1%} of {demo.test_rows} digits"),
            ("Batchwell", f"{rate:,.0f} samples/s ({rate / plain:.1f}x)"),
            ("Plain h5py loop", f"{plain:,.0f} samples/s, for the same work"),
        ]
    )
    say()
    say("Next, try it on your own data: batchwell info PATH")


def traffic_lines(traffic: Report | None) -> list[tuple[str, str]]:
    """Return a line for the requests and bytes of a sample, and one for those of an epoch."""
    if traffic is None:
        return []
    requests, size = traffic["requests_per_sample"], traffic["bytes_per_sample"]
    return [
        ("Each sample", f"{requests:.3g} requests, {size_text(size)}"),
        ("Each epoch", f"{traffic['requests_per_epoch']:,} requests, {size_text(traffic['bytes_per_epoch'])}"),
    ]


def show_timing(split: str, timing: Timing) -> None:
    """Print a loader's speed, the time of each stage, and advice."""
    say(f"{split}: batches of {timing.batch_size}, {timing.num_workers} workers, shuffle: {timing.shuffle}", "bold")
    peak = timing.peak_memory_bytes
    say_table(
        [
            ("Rate", f"{timing.samples_per_second:,.0f} samples/s, over {timing.seconds:.1f} s"),
            ("First batch", f"{timing.first_batch_seconds:.2f} s, with loading or compiling the kernels"),
            ("Peak memory", "not known" if peak is None else size_text(peak)),
            *traffic_lines(dataclasses.asdict(timing)["traffic"]),
        ]
    )
    say_heading("Time per stage")
    total = sum(timing.stage_seconds.values()) or 1.0
    stages = timing.stage_seconds.items()
    say_table((name, f"{1e6 * time / timing.samples:,.2f} us a sample", f"{time / total:.0%}") for name, time in stages)
    say_heading(f"Bottleneck: {timing.bottleneck}")
    for text in timing.advice:
        say_paragraph(text)


def _rows(rows: list[int]) -> str:
    if len(rows) > 2 and rows == list(range(rows[0], rows[0] + len(rows))):
        return f"rows {rows[0]} to {rows[-1]}"
    return f"{'rows' if len(rows) > 1 else 'row'} {listing(rows, 10)}"


def _show_classes(name: str, by_split: dict[str, dict[str, int]]) -> None:
    say_heading(f"Class counts of {name!r}")
    labels = list(dict.fromkeys(label for counts in by_split.values() for label in counts))
    if len(labels) > _MOST_CLASSES:
        say(f"  The most and the least common of {len(labels):,}; {MORE_IN_JSON}.")
        labels.sort(key=lambda label: -sum(counts.get(label, 0) for counts in by_split.values()))
        labels = labels[:5] + labels[-5:]
    lines = [(label, *(f"{counts.get(label, 0):,}" for counts in by_split.values())) for label in labels]
    say_table(lines, ("class", *by_split))


def show_check(report: CheckReport) -> None:
    """Print the findings of a check."""
    sizes = ", ".join(f"{split} {rows:,}" for split, rows in report.rows.items())
    say(f"Checked {sum(report.rows.values()):,} rows ({sizes or 'no split can be read'})", "bold")
    for name, by_split in report.class_counts.items():
        _show_classes(name, by_split)
    say_heading("NaN and infinity" if report.not_finite else "No NaN or infinity")
    for finding in report.not_finite:
        counts = f"{finding.nan:,} NaN and {finding.infinite:,} infinite values"
        say(f"  {finding.split}, {finding.field!r}: {counts}, in {_rows(finding.rows)}")
    if report.compared:
        say_heading("Identical samples shared between splits" if report.shared else "No samples shared between splits")
    for shared in report.shared:
        first, second = shared.splits
        pairs = ", ".join(f"{first}[{row}] = {second}[{twin}]" for row, twin in shared.examples[:5])
        say(f"  {shared.count:,} in {second} with the same {listing(shared.fields, 4)} as one in {first}: {pairs}")
    if report.unwritten:
        say_heading("Never written, so read as the fill value")
    for blank in report.unwritten:
        share = f"{len(blank.rows):,} of {report.rows[blank.split]:,}"
        say(f"  {blank.split}, {blank.field!r}: {share}, {_rows(blank.rows)}")
    count = len({(bad.split, row) for bad in report.unreadable for row in bad.rows})
    if count:
        say_heading(f"Unreadable: {count:,} rows")
    else:
        say_heading("Unreadable" if report.unreadable else "Every row is readable")
    for bad in report.unreadable[:_MOST_ERRORS]:
        where = f"{bad.split}, {bad.field!r}, {_rows(bad.rows)}: " if bad.rows else ""
        say(f"  {where}{bad.error}", "red")
    if len(report.unreadable) > _MOST_ERRORS:
        say(f"  and {len(report.unreadable) - _MOST_ERRORS:,} more errors; {MORE_IN_JSON}.")
