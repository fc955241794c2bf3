"""Builds the workloads, runs Batchwell and the installed peers in alternation, and prints rates and ratios."""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.catalog import ROWS
from benchmarks.ours import CACHE, FILES
from benchmarks.workloads import fuel

HERE = Path(__file__).parent
BASELINE = "baseline: "
_TRAFFIC = ("requests", "bytes")
_LEGEND = """\
Batchwell "from files" reads and decodes in every epoch. "From the cache" has default settings, and is timed from its
second epoch on. "First epoch" is a new default loader for each epoch. Names that mention no cache are from files.
FFCV reads its own converted copy (not timed), with a crop and a resize that are not quite torchvision's.
DALI runs on the CPU. Peak memory is that of the main process alone."""


def installed(module):
    with contextlib.suppress(ImportError):
        return module is None or importlib.util.find_spec(module) is not None
    return False


@contextlib.contextmanager
def started(data, row, name, source=None):
    """Yield a function that runs one of the contender's trials."""
    command = [sys.executable, "-m", "benchmarks.contender", str(data), row, name]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    if source:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source.absolute()), env.get("PYTHONPATH")]))
    options = {"cwd": HERE.parent, "env": env, "text": True, "bufsize": 1}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, **options) as process,
    ):

        def answer():
            line = process.stdout.readline()
            if not line:
                log.seek(0)
                sys.exit(f"{row}: {name} failed:\n{log.read()[-3000:]}")
            return line

        def trial():
            print(file=process.stdin)
            return json.loads(answer())

        answer()
        yield trial


def measure(data, row, rounds, only, baseline):
    """Each contender's medians over the rounds."""
    contenders = ROWS[row].contenders
    wanted = {*only, FILES, CACHE} if only and "batchwell" in only else only or contenders
    names = [name for name, contender in contenders.items() if name in wanted and installed(contender.needs)]
    for name in names:
        ROWS[row].data_of(name).build(data)
    with contextlib.ExitStack() as stack:
        trials = {name: stack.enter_context(started(data, row, name)) for name in names}
        for name in names if baseline and ROWS[row].has_baseline else ():
            if contenders[name].is_ours:
                trials[BASELINE + name] = stack.enter_context(started(data, row, name, baseline))
        runs = [{name: trial() for name, trial in trials.items()} for _ in range(rounds)]
    return {
        name: {
            "rate": statistics.median(run[name]["samples"] / run[name]["seconds"] for run in runs),
            "cpu": statistics.median(run[name]["cpu_seconds"] / run[name]["samples"] for run in runs),
            **{key: statistics.median(run[name][key] / run[name]["samples"] for run in runs) for key in _TRAFFIC},
            "peak_memory": runs[-1][name]["peak_memory"],
        }
        for name in trials
    }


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


def report(title, results):
    print(f"\n{title}")
    row, rates = ROWS[title], {name: figures["rate"] for name, figures in results.items()}
    for name in row.contenders:
        figures = results.get(name)
        print(f"  {name:26} {describe(row, name, figures, rates) if figures else 'not run'}")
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
    arguments = parser.parse_args()
    for row in set(arguments.rows) - set(ROWS):
        parser.error(f"unknown row {row!r}")
    print(_LEGEND)
    results = {}
    for row in arguments.rows or ROWS:
        results[row] = measure(arguments.data.absolute(), row, arguments.rounds, arguments.only, arguments.baseline)
        report(row, results[row])
    if arguments.chart:
        from benchmarks.chart import draw

        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
