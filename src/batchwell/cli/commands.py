"""Defines the commands and their own flags."""

import dataclasses
import enum
import math
import os
from collections import UserDict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from batchwell._version import __version__
from batchwell.cli.arguments import CommandInput, SourceCommand
from batchwell.cli.info import show_info
from batchwell.cli.printing import say, say_json
from batchwell.cli.reports import show_check, show_demo, show_timing
from batchwell.errors import listing, size_text
from batchwell.io.atomic import atomic_file
from batchwell.tools import checking
from batchwell.tools import preview as previews
from batchwell.tools.demo import run_demo
from batchwell.tools.timing import time_loader
from batchwell.tools.writing import check_destination, refuse_own_source, write

_SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": "rich",
    "context_settings": {"help_option_names": ["-h", "--help"]},
}


class _Commands(UserDict[str, Any]):
    """The commands by name. Each is built when it is asked for, since its flags come from every format."""

    def add(self, function: Callable[..., None]) -> None:
        self[function.__name__] = function

    def __getitem__(self, name: str) -> Any:
        single = typer.Typer(**_SETTINGS)
        single.command()(self.data[name])
        return typer.main.get_command(single)


class _Group(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _commands

    def list_commands(self, ctx: object) -> list[str]:
        return list(_commands)


_commands = _Commands()
app = typer.Typer(cls=_Group, no_args_is_help=True, **_SETTINGS)

_PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
_Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The loader's memory, such as 512MiB.", show_default="2GiB")
]


class _Compression(enum.StrEnum):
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


@_commands.add
@SourceCommand
def info(inputs: CommandInput, memory: _Memory = None, as_json: _Json = False) -> None:
    """Show what a sample is, what was skipped, the splits, fields and storage. Reads only metadata."""
    show_info(inputs, memory, as_json)


@_commands.add
@SourceCommand
def preview(
    inputs: CommandInput,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The picture to write.")] = Path(
        "preview.png"
    ),
    count: Annotated[int, typer.Option(metavar="N", help="How many samples to draw.")] = 16,
    tokenizer: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A tokenizer.json, to show token ids as text.")
    ] = None,
) -> None:
    """Draw a few samples with their labels, after a recipe's augmentation."""
    if output.suffix.lower() not in _PICTURE_FORMATS:
        raise ValueError(f"{output}: the picture's name must end in one of {listing(_PICTURE_FORMATS)}.")
    check_destination(output)
    name, dataset = inputs.dataset()
    refuse_own_source(output, [dataset], inputs.files())
    data = inputs.loader(name, dataset, to="numpy", device=None, pin_memory=False) if inputs.recipe else dataset
    picture = previews.preview(data, count=count, tokenizer=tokenizer or inputs.tokenizer(name))
    with atomic_file(output) as file:
        picture.save(file, _PICTURE_FORMATS[output.suffix.lower()])
    say(f"Wrote {output}, with samples of {name}")


@_commands.add
@SourceCommand
def bench(
    inputs: CommandInput,
    seconds: Annotated[float, typer.Option(metavar="N", help="How long to take batches for.")] = 3.0,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Rows in a batch.", show_default="256; 32 for image files")
    ] = None,
    num_workers: Annotated[
        int | None, typer.Option(metavar="N", help="Worker threads.", show_default="one for each core")
    ] = None,
    memory: _Memory = None,
    as_json: _Json = False,
) -> None:
    """Time a shuffled loader, or a recipe's, and name its bottleneck."""
    if not 0 < seconds < math.inf:
        raise ValueError(f"--seconds must be above 0, not {seconds}.")
    name, dataset = inputs.dataset()
    flags = {"batch_size": batch_size, "num_workers": num_workers, "memory": memory}
    loader = inputs.loader(name, dataset, **{key: value for key, value in flags.items() if value is not None})
    timing = time_loader(loader, seconds)
    if as_json:
        say_json({"split": name, **dataclasses.asdict(timing)})
    else:
        show_timing(name, timing)


@_commands.add
@SourceCommand
def check(inputs: CommandInput, as_json: _Json = False) -> None:
    """Read every sample: report unreadable and unwritten ones, NaNs, class counts, and samples shared between splits.

    The exit status is 1 if any data is unreadable.
    """
    datasets = inputs.datasets()
    report = checking.check(datasets)
    if as_json:
        say_json({"ok": not report.unreadable, **dataclasses.asdict(report)})
    else:
        show_check(report)
    if report.unreadable:
        raise typer.Exit(1)


@_commands.add
@SourceCommand
def pack(
    inputs: CommandInput,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The HDF5 file to write.")],
    compression: Annotated[_Compression | None, typer.Option(help="Compress each row by itself.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
    as_json: _Json = False,
) -> None:
    """Rewrite the data as one HDF5 file, laid out for fast shuffled reads. Images stay encoded."""
    datasets, out = inputs.datasets(), out.expanduser()
    refuse_own_source(out, [], inputs.files())
    write(out, datasets, compression=compression.value if compression else None, overwrite=overwrite)
    rows = {name: len(dataset) for name, dataset in datasets.items()}
    size = os.path.getsize(out)
    if as_json:
        say_json({"path": str(out), "bytes": size, "rows": rows})
    else:
        say(f"Wrote {out}: {size_text(size)}, {', '.join(f'{name} {count:,} rows' for name, count in rows.items())}")


@_commands.add
def demo(as_json: _Json = False) -> None:
    """Train a small classifier on handwritten digits from an HDF5 file. Needs no network."""
    if as_json:
        say_json(dataclasses.asdict(run_demo()))
        return
    say("Writing scikit-learn's handwritten digits to HDF5, and training on shuffled, randomly shifted batches.")
    say("The first run also compiles Batchwell's kernels.", "dim")
    show_demo(run_demo())
