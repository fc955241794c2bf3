"""Compares imagenet on one Ray actor for each core with a local loader on those cores. Neither caches anything.

Run it as `python -m benchmarks.local_ray -m benchmarks.ray_actors`. The actors have a node of their own, so each batch
goes through Ray's transport between nodes.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.local_ray import local_cluster
from benchmarks.ours import NO_CACHE
from benchmarks.timing import WORKERS, warm, whole_epochs
from benchmarks.workloads import imagenet

TARGET = 0.7
# This holds many more batches than are ever under way.
STORE = {"object_store_memory": 1 << 30}


def trial_of(loader, seconds):
    return whole_epochs(lambda: (len(labels) for _, labels in loader), seconds)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ray_actors", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data", help="where workloads are kept")
    parser.add_argument("--cores", type=int, default=WORKERS, help="how many actors, and how many local workers")
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="of each trial, at least")
    options = parser.parse_args()
    root = imagenet.data.build(options.data.absolute())
    task = imagenet.task(root)
    with local_cluster(num_cpus=0, **STORE) as cluster:
        import batchwell.ray

        cluster.add_node(num_cpus=options.cores, **STORE)
        on_actors = task.arguments | NO_CACHE | {"num_workers": 1, "actors": options.cores}
        loaders = {
            "local": task.loader(num_workers=options.cores, **NO_CACHE),
            "actors": batchwell.ray.Loader(task.dataset, **on_actors),
        }
        trials = {name: trial_of(loader, options.seconds) for name, loader in loaders.items()}
        rates = {name: [] for name in trials}
        for _ in range(options.trials):
            for name, trial in trials.items():
                warm(root)
                measured = trial()
                rates[name].append(measured.samples / measured.seconds)
    for name, values in rates.items():
        print(f"{name:7} {statistics.median(values):7,.0f} images/s   ({min(values):,.0f} to {max(values):,.0f})")
    ratio = statistics.median(rates["actors"]) / statistics.median(rates["local"])
    print(f"actors / local {ratio:.0%}   target {TARGET:.0%}: {'met' if ratio >= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
