"""Builds the workloads, runs Batchwell and the installed peers in alternation, and prints rates and ratios."""

import argparse
import contextlib
import importlib.util
import json
import statistics
import sys
from pathlib import Path

from benchmarks.catalog import ROWS
from benchmarks.ours import CACHE, FILES
from benchmarks.process import ContenderError, started
from benchmarks.workloads import fuel

HERE = Path(__file__).parent
BASELINE = "baseline: "
_TRAFFIC = ("requests", "bytes")
_LEGEND = """\
Batchwell "from files" reads and decodes in every epoch. "From the cache" has default settings, and is timed from its
second epoch on. "First epoch" is a new default loader for each epoch. Names that mention no cache are from files.
FFCV reads its own converted copy (not timed), with a crop and a resize that are not quite torchvision's.
LitData and annbatch also read converted copies. DALI runs on the CPU. Peak memory is that of the main process alone."""


def installed(module):
    with contextlib.suppress(ImportError):
        return module is None or importlib.util.find_spec(module) is not None
    return False


def medians(runs):
    """Return a contender's figures from the measurements of its trials."""
    return {
        "rate": statistics.median(run["samples"] / run["seconds"] for run in runs),
        "cpu": statistics.median(run["cpu_seconds"] / run["samples"] for run in runs),
        **{key: statistics.median(run[key] / run["samples"] for run in runs) for key in _TRAFFIC},
        "peak_memory": runs[-1]["peak_memory"],
    }


def measure(data, row, rounds, only, baseline):
    """Return each contender's figures, and the names of those that failed. A failure is printed, and the rest go on."""
    contenders = ROWS[row].contenders
    wanted = {*only, FILES, CACHE} if only and "batchwell" in only else only or contenders
    names = [name for name, contender in contenders.items() if name in wanted and installed(contender.needs)]
    for name in names:
        ROWS[row].data_of(name).build(data)
    entrants = {name: (name, None) for name in names}
    if baseline and ROWS[row].has_baseline:
        entrants |= {BASELINE + name: (name, baseline) for name in names if contenders[name].is_ours}
    trials, runs = {}, {label: [] for label in entrants}

    @contextlib.contextmanager
    def dropped_on_failure(label):
        try:
            yield
        except ContenderError as error:
            print(f"\n{row}: {label} FAILED: {error}", flush=True)
            del runs[label]

    with contextlib.ExitStack() as stack:
        for label, (name, source) in entrants.items():
            with dropped_on_failure(label):
                trials[label] = stack.enter_context(started(data, row, name, source))
        for _ in range(rounds):
            for label in list(runs):
                with dropped_on_failure(label):
                    runs[label].append(trials[label]())
    return {label: medians(runs[label]) for label in runs}, [label for label in entrants if label not in runs]


def verdict(met):
    return "met" if met else "MISSED"


def describe(row, name, figures, rates):
    """Return a contender's line of the table, after its name."""
    if row.time_limits is not None:
        seconds, limit = 1 / figures["rate"], row.time_limits.get(name)
        goal = f"   target under {limit} s: {verdict(seconds < limit)}" if limit else ""
        return f"{seconds:10.3f} s {figures['cpu']:10.3f} CPU s{goal}"
    best_peer = row.contenders[name].is_ours and row.fastest(rates)
    ratio = f" {figures['rate'] / rates[best_peer]:9,.2f}x {best_peer}" if best_peer else ""
    return (
        f"{figures['rate']:10,.0f} samples/s {figures['cpu'] * 1e6:10,.1f} CPU s per million"
        f" {figures['peak_memory'] / 2**20:8,.1f} MiB peak{ratio}"
    )


def report(title, results, failed):
    print(f"\n{title}")
    row, rates = ROWS[title], {name: figures["rate"] for name, figures in results.items()}
    for name in row.contenders:
        figures, absence = results.get(name), "FAILED" if name in failed else "not run"
        print(f"  {name:26} {describe(row, name, figures, rates) if figures else absence}")
        if figures and figures["requests"]:
            print(f"  {'':26} {figures['requests']:10.4g} requests and {figures['bytes'] / 1000:,.1f} kB for each")
    speeds = {name: 1 / figures["cpu"] for name, figures in results.items()} if row.by_cpu_time else rates
    for target in row.targets:
        if target.name in rates and (best := row.fastest(speeds, target.against)):
            ratio, unit = speeds[target.name] / speeds[best], " in CPU time" * row.by_cpu_time
            goal = f"   target {target.ratio:.4g}x: {verdict(ratio >= target.ratio)}" if target.ratio else ""
            print(f"  {target.name} / {best}: {ratio:,.2f}x{unit}{goal}")
    for name in rates:
        if BASELINE + name in rates:
            print(f"  {name} / its baseline: {rates[name] / rates[BASELINE + name]:,.2f}x")
    if title == "ten_times" and results.keys() >= row.contenders.keys():
        small, large = (results[name]["peak_memory"] for name in row.contenders)
        growth = (large - small) / (fuel.LARGE_LENGTH - fuel.LENGTH)
        print(f"  peak memory grows by {growth:.0f} bytes a row   target 64: {verdict(growth <= 64)}")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--data", type=Path, default=HERE / "data", help="where the workloads are kept (4 GB)")
    parser.add_argument("--rounds", type=int, default=3, help="trials of each contender; the median is shown")
    parser.add_argument("--only", action="append", metavar="CONTENDER", help="run only this one; may be repeated")
    parser.add_argument("--baseline", type=Path, metavar="SRC", help="also run the Batchwell in this src folder")
    parser.add_argument("--chart", type=Path, help="also draw the rates to this image file")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the figures as JSON, after each row")
    arguments = parser.parse_args()
    for row in set(arguments.rows) - set(ROWS):
        parser.error(f"unknown row {row!r}")
    print(_LEGEND)
    data, results, failures = arguments.data.absolute(), {}, []
    for row in arguments.rows or ROWS:
        results[row], failed = measure(data, row, arguments.rounds, arguments.only, arguments.baseline)
        failures += [f"{row}: {name}" for name in failed]
        report(row, results[row], failed)
        if arguments.save:
            arguments.save.write_text(json.dumps(results, indent=1))
    if arguments.chart:
        from benchmarks.chart import draw

        draw(results, arguments.chart)
    if failures:
        sys.exit("\n  ".join(["\nThese failed, and no ratio counts them:", *failures]))


if __name__ == "__main__":
    main()
