"""Draws the rates of the workloads, a panel each."""

from matplotlib.figure import Figure

from benchmarks.rows import ROWS

_OURS = {
    "batchwell": "Batchwell",
    "cached": "Batchwell, cache()",
    "in 48 MiB": "Batchwell, 48 MiB",
    "fast JPEG": "Batchwell, fast JPEG",
    "whole values in 48 MiB": "Batchwell, whole values, 48 MiB",
    "in 256 MiB": "Batchwell, 256 MiB",
    "with Stack": "Batchwell, Stack",
    "a deflated zip": "Batchwell, from a zip",
    "a full shuffle": "Batchwell, a full shuffle",
    "from local disk": "Batchwell, from local disk",
}
_DRAWN = (
    "fuel", "records", "gzip_rows", "gzip_auto", "zarr", "episodes", "tokens", "planet", "imagenet", "tfds",
    "classification", "segmentation", "detection", "dino",
    "parquet_images", "parquet_table", "tar", "s3_tar", "s3_hdf5",
)  # fmt: skip
_LEFT_OUT = ("1 worker", "floor", "codec floor")


def draw(results, path):
    panels = {
        row: {
            name: figures["rate"]
            for name, figures in found.items()
            if name in ROWS[row].contenders and name not in _LEFT_OUT
        }
        for row, found in results.items()
        if row in _DRAWN
    }
    heights = [len(rates) + 1 for rates in panels.values()]
    figure = Figure(figsize=(7.5, 0.24 * sum(heights) + 0.8), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (row, rates) in zip(grid[:, 0], panels.items(), strict=True):
        names = sorted(rates, key=rates.get)
        colors = ["#1f6fb2" if name in _OURS else "#b0b7bd" for name in names]
        bars = axes.barh([_OURS.get(name, name) for name in names], [rates[name] for name in names], color=colors)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set_title(row, loc="left", fontsize=10, fontweight="bold", pad=2)
        axes.set(xticks=[], xlim=(0, max(rates.values()) * 1.15))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Samples a second, with 2 workers. Each panel has its own scale.", fontsize=10)
    figure.savefig(path, dpi=110)
