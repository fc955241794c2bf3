"""Times everyday uses beside the plain way. A ratio above 1 means that Batchwell is faster.

Both sides run with no workers, after a warm-up, and are measured in CPU seconds.
"""

import argparse
import math
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.survey import arrays, audio, images, loading, records, tables, tools, transforms, volumes  # noqa: F401
from benchmarks.survey.cases import CASES

TRIALS, MOST_SECONDS = 3, 6


def least_cpu_seconds(*contenders):
    """Return each contender's best time. They take turns, so that a busy machine slows all alike."""
    for work in contenders:
        work()
    best, spent = [math.inf] * len(contenders), 0.0
    for _ in range(TRIALS):
        for place, work in enumerate(contenders):
            start = time.process_time()
            work()
            seconds = time.process_time() - start
            best[place] = min(best[place], seconds)
            spent += seconds
        if spent > MOST_SECONDS:
            break
    return best


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default, all of: {', '.join(CASES)}")
    parser.add_argument("--seed", type=int, default=0, help="of the data")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    ratios = []
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as root:
            ours, plain = least_cpu_seconds(*CASES[name](Path(root), np.random.default_rng(arguments.seed)))
        ratios.append(plain / ours)
        print(f"{name:28} {plain / ours:7.2f}x   {ours * 1000:8.1f} ms against {plain * 1000:8.1f} ms", flush=True)
    print(f"{'geometric mean':28} {statistics.geometric_mean(ratios):7.2f}x")


if __name__ == "__main__":
    main()
