"""Draws the rates of the workloads, a panel each."""

from matplotlib.figure import Figure

from benchmarks.catalog import ROWS

_DRAWN = (
    "fuel", "records", "gzip_rows", "gzip_auto", "zarr", "episodes", "tokens", "planet", "imagenet", "tfds",
    "classification", "segmentation", "detection", "dino", "timm",
    "parquet_images", "parquet_table", "tar", "s3_tar", "s3_hdf5",
)  # fmt: skip
_LEFT_OUT = ("1 worker", "floor", "codec floor")
_TITLE = """\
Samples a second with 2 workers, and Batchwell's ratio to the best peer. Each panel has its own scale.
Bars that mention the cache are from memory. Batchwell's others read and decode in every epoch."""


def _draw_panel(axes, title, rates):
    row, names = ROWS[title], sorted(rates, key=rates.get)
    best_peer = row.fastest(rates)
    for position, name in enumerate(names):
        is_ours = row.contenders[name].is_ours
        bar = axes.barh(position, rates[name], color="#1f6fb2" if is_ours else "#b0b7bd")
        ratio = f"  ({rates[name] / rates[best_peer]:,.2f}\N{MULTIPLICATION SIGN})" if is_ours and best_peer else ""
        axes.bar_label(bar, [f"{rates[name]:,.0f}{ratio}"], padding=3, fontsize=9)
    labels = [
        f"Batchwell, {name}".removesuffix(", batchwell") if row.contenders[name].is_ours else name for name in names
    ]
    axes.set_yticks(range(len(names)), labels)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", pad=2)
    axes.set(xticks=[], xlim=(0, max(rates.values()) * 1.35))
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results, path):
    panels = {
        row: {
            name: figures["rate"]
            for name, figures in results[row].items()
            if name in ROWS[row].contenders and name not in _LEFT_OUT
        }
        for row in results
        if row in _DRAWN
    }
    heights = [len(rates) + 1 for rates in panels.values()]
    figure = Figure(figsize=(8.5, 0.24 * sum(heights) + 1), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (row, rates) in zip(grid[:, 0], panels.items(), strict=True):
        _draw_panel(axes, row, rates)
    figure.suptitle(_TITLE, fontsize=10)
    figure.savefig(path, dpi=110)
