"""The commands and their own flags."""

import dataclasses
import enum
import math
import os
from pathlib import Path
from typing import Annotated

import typer

from batchwell._version import __version__
from batchwell.cli.flags import takes_source
from batchwell.cli.info import info_report, show_info
from batchwell.cli.reports import show_demo, show_findings, show_timing
from batchwell.cli.target import Target
from batchwell.cli.terminal import say, say_json
from batchwell.tools import checking
from batchwell.tools import preview as previews
from batchwell.tools.demo import run_demo
from batchwell.tools.inspection import size_text
from batchwell.tools.parts import check_destination, refuse_own_source
from batchwell.tools.timing import time_loader
from batchwell.tools.writing import write

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The loader's memory, such as 512MiB.", show_default="2GiB")
]


class Compression(enum.StrEnum):
    gzip = enum.auto()
    lzf = enum.auto()


def _show_version(asked: bool) -> None:
    if asked:
        say(f"batchwell {__version__}")
        raise typer.Exit


@app.callback()
def batchwell(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """See, check, time and repack training data."""


@app.command()
@takes_source
def info(target: Target, memory: Memory = None, as_json: Json = False) -> None:
    """Show the splits, fields and storage, and what makes reading slow. Reads only metadata."""
    (say_json if as_json else show_info)(info_report(target, memory))


@app.command()
@takes_source
def preview(
    target: Target,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The picture to write.")] = Path(
        "preview.png"
    ),
    count: Annotated[int, typer.Option(metavar="N", help="How many samples to draw.")] = 16,
) -> None:
    """Draw a few samples with their labels, after a recipe's augmentation."""
    previews.picture_format(output)
    check_destination(output)
    name, dataset = target.dataset()
    refuse_own_source(output, [dataset], target.files())
    data = target.loader(name, dataset, to="numpy", device=None, pin_memory=False) if target.recipe else dataset
    previews.save_picture(previews.preview(data, count=count), output)
    say(f"Wrote {output}, with samples of {name}")


@app.command()
@takes_source
def bench(
    target: Target,
    seconds: Annotated[float, typer.Option(metavar="N", help="How long to take batches for.")] = 3.0,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Rows in a batch.", show_default="256; 32 for image files")
    ] = None,
    num_workers: Annotated[
        int | None, typer.Option(metavar="N", help="Worker threads.", show_default="one for each core")
    ] = None,
    memory: Memory = None,
    as_json: Json = False,
) -> None:
    """Time a shuffled loader, or a recipe's, and name its bottleneck."""
    if not 0 < seconds < math.inf:
        raise ValueError(f"--seconds must be above 0, not {seconds}.")
    name, dataset = target.dataset()
    given = {"batch_size": batch_size, "num_workers": num_workers, "memory": memory}
    loader = target.loader(name, dataset, **{key: value for key, value in given.items() if value is not None})
    timing = time_loader(loader, seconds)
    if as_json:
        say_json({"split": name, **dataclasses.asdict(timing)})
    else:
        show_timing(name, timing)


@app.command()
@takes_source
def check(target: Target, as_json: Json = False) -> None:
    """Read every sample: report unreadable ones, NaNs, class counts, and samples shared between splits.

    The exit status is 1 if any data is unreadable.
    """
    findings = checking.check(target.datasets())
    if as_json:
        say_json({"ok": not findings.unreadable, **dataclasses.asdict(findings)})
    else:
        show_findings(findings)
    if findings.unreadable:
        raise typer.Exit(1)


@app.command()
@takes_source
def pack(
    target: Target,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The HDF5 file to write.")],
    compression: Annotated[Compression | None, typer.Option(help="Compress each row by itself.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Rewrite the data as one HDF5 file, laid out for fast shuffled reads. Images stay encoded."""
    datasets, out = target.datasets(), out.expanduser()
    refuse_own_source(out, [], target.files())
    write(out, datasets, compression=compression.value if compression else None, overwrite=overwrite)
    rows, size = {name: len(dataset) for name, dataset in datasets.items()}, os.path.getsize(out)
    if as_json:
        say_json({"path": str(out), "bytes": size, "rows": rows})
    else:
        say(f"Wrote {out}: {size_text(size)}, {', '.join(f'{name} {count:,} rows' for name, count in rows.items())}")


@app.command()
def demo(as_json: Json = False) -> None:
    """Train a small classifier on handwritten digits from an HDF5 file. Needs no network."""
    if as_json:
        say_json(dataclasses.asdict(run_demo()))
        return
    say("Writing scikit-learn's handwritten digits to HDF5, and training on shuffled, randomly shifted batches.")
    say("The first run also compiles Batchwell's kernels.", "dim")
    show_demo(run_demo())
