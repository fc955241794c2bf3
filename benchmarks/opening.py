"""Times `open` on as many files in class folders as are paired by two patterns, each in a new process."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

PER_FOLDER = 1000
# Each layout has the names of a folder's files, from their numbers, and the arguments of `open`.
LAYOUTS = {
    "class folders": (lambda label, n: f"{label}/{label}_{n}.png", "root"),
    "patterns, two folders": (
        lambda label, n: f"{('images', 'masks')[n % 2]}/{label}/{label}_{n // 2}.png",
        "{'image': 'images/{label}/{id}.png', 'mask': 'masks/{label}/{id}.png'}, root=root, kinds={'mask': 'mask'}",
    ),
    "patterns, side by side": (
        lambda label, n: f"{label}/{label}_{n // 2}{('', '_mask')[n % 2]}.png",
        "{'image': '{label}/{id}.png', 'mask': '{label}/{id}_mask.png'}, root=root, kinds={'mask': 'mask'}",
    ),
}
TRIAL = """
import sys, time, PIL.Image, batchwell as bw
from pathlib import Path
def peak(): return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
def opened(root): return bw.open({})
opened(sys.argv[1])
before, start = peak(), time.perf_counter()
opened(sys.argv[2])
print(time.perf_counter() - start, peak() - before)
"""


def write(root, name_of, folders):
    """The files of a class are links to one picture, so that a million take little room."""
    for label in range(folders):
        paths = [root / name_of(f"class{label}", number) for number in range(PER_FOLDER)]
        for path in paths[:2]:
            path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(paths[0])
        for path in paths[1:]:
            os.link(paths[0], path)
    return root


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.opening", description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000, help="the most files; a quarter is timed too")
    most = parser.parse_args().files
    with tempfile.TemporaryDirectory() as folder:
        for count in (most // 4, most):
            trials = {}
            for layout, (name_of, arguments) in LAYOUTS.items():
                roots = [write(Path(folder, f"{layout} {count} {n}"), name_of, n) for n in (2, count // PER_FOLDER)]
                trials[layout] = [sys.executable, "-c", TRIAL.format(arguments), *roots]
            rounds = [{name: subprocess.check_output(one).split() for name, one in trials.items()} for _ in range(3)]
            figures = {
                name: [statistics.median(float(one[name][place]) for one in rounds) for place in range(2)]
                for name in LAYOUTS
            }
            for name, (seconds, memory) in figures.items():
                ratios = (own / plain for own, plain in zip(figures[name], figures["class folders"], strict=True))
                print(f"{count:10,} {name:24} {seconds:6.2f} s {memory:6.0f} MiB", *map("{:6.2f}x".format, ratios))


if __name__ == "__main__":
    main()
