"""Measures the share of CPU time that holds the GIL. Its inverse is about the most cores that a workload can use.

It samples with a profiling timer, and needs Linux and gcc.
"""

import argparse
import ctypes
import itertools
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.ours import CACHE, FILES, NO_CACHE
from benchmarks.timing import warm
from benchmarks.workloads import fuel, gzip_auto, records, tfds

# Each workload, the options of its loader, and the largest share that it should have.
TARGETS = ((fuel, {}, 0.08), (records, {}, 0.08), (gzip_auto, {}, 0.08), (tfds, NO_CACHE, 0.05))
SAMPLER = """
#include <signal.h>
#include <sys/time.h>
extern int PyGILState_Check(void);
long held, total;
static void tick(int unused) { __sync_fetch_and_add(&total, 1); __sync_fetch_and_add(&held, PyGILState_Check()); }
void every(int microseconds) {
    struct sigaction action = {.sa_handler = tick, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    sigaction(SIGPROF, &action, 0);
    setitimer(ITIMER_PROF, &timer, 0);
}
"""


def load_sampler():
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/sampler.so"]
        subprocess.run(command, input=SAMPLER, text=True, check=True)
        return ctypes.PyDLL(f"{folder}/sampler.so")


def share(sampler, epoch, seconds):
    batches = (count for _ in itertools.count() for count in epoch())

    def run(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            next(batches)

    sum(epoch())
    run(1)
    held, total = (ctypes.c_long.in_dll(sampler, name) for name in ("held", "total"))
    held.value = total.value = 0
    sampler.every(1000)
    run(seconds)
    sampler.every(0)
    return held.value / total.value


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gil", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data", help="where workloads are kept")
    data, sampler = parser.parse_args().data.absolute(), load_sampler()
    for workload, options, target in TARGETS:
        root = workload.data.build(data)
        warm(root)
        held = share(sampler, workload.task(root).epoch(**options), 5)
        source, verdict = FILES if options else CACHE, "met" if held <= target else "MISSED"
        print(f"{root.name:10} {source:15} {held:5.1%}   target {target:.0%}: {verdict}", flush=True)


if __name__ == "__main__":
    main()
