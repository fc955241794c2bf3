"""The commands and their own flags."""

import dataclasses
from typing import Annotated

import typer

from batchwell._version import __version__
from batchwell.cli.terminal import say, say_json, table
from batchwell.tools.demo import run_demo

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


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
def demo(as_json: Json = False) -> None:
    """Train a small classifier on handwritten digits from an HDF5 file. Needs no network."""
    if as_json:
        say_json(dataclasses.asdict(run_demo()))
        return
    say("Writing scikit-learn's handwritten digits to HDF5, and training on shuffled, randomly shifted batches.")
    say("The first run also compiles Batchwell's kernels.", "dim")
    found = run_demo()
    rate, plain = found.samples_per_second, found.h5py_samples_per_second
    say()
    table(
        [
            ("Trained on", f"{found.train_rows:,} digits, for {found.epochs} epochs"),
            ("Held-out accuracy", f"{found.accuracy:.1%} of {found.test_rows} digits"),
            ("Batchwell", f"{rate:,.0f} samples/s ({rate / plain:.1f}x)"),
            ("Plain h5py loop", f"{plain:,.0f} samples/s, for the same work"),
        ]
    )
    say()
    say("Next, try it on your own data: batchwell info PATH")
