"""Draws the rates of the workloads, a panel each, from the files that `python -m benchmarks --save` wrote."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.catalog import ROWS

_DRAWN = (
    "fuel", "records", "gzip_rows", "gzip_auto", "zarr", "episodes", "tokens", "planet", "imagenet", "tfds",
    "classification", "segmentation", "detection", "dino", "timm",
    "parquet_images", "parquet_table", "tar", "s3_tar", "s3_hdf5",
    "packing", "packing_whole", "cells", "cells_gzip", "graphs", "patches",
    "speech", "crops_wav", "crops_flac", "crops_mp3", "robot_av1", "robot_h264", "kinetics",
)  # fmt: skip
_LEFT_OUT = ("1 worker", "floor", "codec floor")
_TITLE = """\
Samples a second with 2 workers, and Batchwell's ratio to the best peer. Each panel has its own scale.
Bars that mention the cache are from memory. Batchwell's others read and decode in every epoch."""
# A panel's heading takes the height of this many bars.
_HEADING = 1.5


def _rates(row, results):
    """Return the rates of a row's bars. They are in CPU time if its targets are."""
    return {
        name: 1 / figures["cpu"] if row.by_cpu_time else figures["rate"]
        for name, figures in results.items()
        if name in row.contenders and name not in _LEFT_OUT
    }


def _draw_panel(axes, top, title, rates):
    """Draw a heading and its bars downwards from `top`. The longest bar has a length of 1."""
    row = ROWS[title]
    best_peer = row.fastest(rates)
    axes.text(0, top + _HEADING - 0.6, title + ", per CPU second" * row.by_cpu_time, va="bottom", fontweight="bold")
    for place, name in enumerate(sorted(rates, key=rates.get, reverse=True)):
        position, is_ours = top + _HEADING + place, row.contenders[name].is_ours
        bar = axes.barh(position, rates[name] / max(rates.values()), color="#1f6fb2" if is_ours else "#b0b7bd")
        ratio = f"  ({rates[name] / rates[best_peer]:,.2f}\N{MULTIPLICATION SIGN})" if is_ours and best_peer else ""
        axes.bar_label(bar, [f"{rates[name]:,.0f}{ratio}"], padding=3, fontsize=9)
        label = f"Batchwell, {name}".removesuffix(", batchwell") if is_ours else name
        axes.text(-0.03, position, label, ha="right", va="center", fontsize=9)


def draw(results, path):
    """Save the panels in two columns of about the same height."""
    panels = {row: rates for row in _DRAWN if (rates := _rates(ROWS[row], results.get(row, {})))}
    heights = np.array([len(rates) + _HEADING for rates in panels.values()])
    columns = (heights.cumsum() - heights / 2 > heights.sum() / 2).astype(int)
    figure, tops = Figure(layout="constrained"), [0, 0]
    grid = figure.subplots(1, 2)
    for (row, rates), height, column in zip(panels.items(), heights, columns, strict=True):
        _draw_panel(grid[column], tops[column], row, rates)
        tops[column] += height
    for axes in grid:
        # The margins hold the names and the figures.
        axes.set(xlim=(-1.6, 1.9), ylim=(max(tops), -0.5))
        axes.set_axis_off()
    figure.set_size_inches(11, 0.19 * max(tops) + 0.6)
    figure.suptitle(_TITLE, fontsize=10)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("image", type=Path, help="the file to draw")
    parser.add_argument("saved", type=Path, nargs="+", help="if several have a contender of a row, the last one counts")
    arguments = parser.parse_args()
    results = {}
    for path in arguments.saved:
        for row, figures in json.loads(path.read_text()).items():
            results.setdefault(row, {}).update(figures)
    draw(results, arguments.image)


if __name__ == "__main__":
    main()
