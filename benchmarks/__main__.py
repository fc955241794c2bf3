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

from benchmarks.rows import ROWS
from benchmarks.workloads import build

HERE = Path(__file__).parent
BASELINE = "baseline: "
_TRAFFIC = ("requests", "bytes")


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
    names = [name for name, one in contenders.items() if installed(one.needs) and (not only or name in only)]
    for name in names:
        build(data, contenders[name].workload or ROWS[row].workload)
    with contextlib.ExitStack() as stack:
        trials = {name: stack.enter_context(started(data, row, name)) for name in names}
        for name in names if baseline else ():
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


def report(row, found):
    print(f"\n{row}")
    limits = ROWS[row].seconds
    for name in ROWS[row].contenders:
        figures = found.get(name)
        if figures is None:
            print(f"  {name:24} not run")
        elif limits:
            seconds, most = 1 / figures["rate"], limits[name]
            goal = f"   target under {most} s: {verdict(seconds < most)}" if most else ""
            print(f"  {name:24} {seconds:10.3f} s {figures['cpu']:10.3f} CPU s{goal}")
        else:
            print(
                f"  {name:24} {figures['rate']:10,.0f} samples/s {figures['cpu'] * 1e6:10,.1f} CPU s per million"
                f" {figures['peak_memory'] / 2**20:8,.1f} MiB peak"
            )
        if figures and figures["requests"]:
            print(f"  {'':24} {figures['requests']:10.4g} requests and {figures['bytes'] / 1000:,.1f} kB for each")
    for target in ROWS[row].targets:
        against = [name for name in target.against if name in found]
        if target.ours in found and against:
            best = max(against, key=lambda name: found[name]["rate"])
            ratio = found[target.ours]["rate"] / found[best]["rate"]
            goal = f"   target {target.ratio:.4g}x: {verdict(ratio >= target.ratio)}" if target.ratio else ""
            print(f"  {target.ours} / {best}: {ratio:,.2f}x{goal}", flush=True)
    for name in found:
        if BASELINE + name in found:
            print(f"  {name} / its baseline: {found[name]['rate'] / found[BASELINE + name]['rate']:,.2f}x", flush=True)
    if row == "ten_times" and found.keys() >= ROWS[row].contenders.keys():
        small, large = (found[name]["peak_memory"] for name in ROWS[row].contenders)
        growth = (large - small) / 450_000
        print(f"  peak memory grows by {growth:.0f} bytes a row   target 64: {verdict(growth <= 64)}")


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
    print("FFCV reads its own converted copy (not timed), with a crop and a resize that are not quite torchvision's.")
    print("DALI runs on the CPU. Peak memory is that of the main process alone.")
    results = {}
    for row in arguments.rows or ROWS:
        results[row] = measure(arguments.data.absolute(), row, arguments.rounds, arguments.only, arguments.baseline)
        report(row, results[row])
    if arguments.chart:
        from benchmarks.chart import draw

        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
