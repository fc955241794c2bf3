"""Documented names, parameters and flags still exist. Additions need no line in the record."""

import functools
import importlib
import inspect

import pytest

from tests.support import DATA, run_python

RECORD = [line.split() for line in (DATA / "public_api.txt").read_text().splitlines() if line and line[0] != "#"]
EXTRAS = {
    "batchwell.compat.records": "torch",
    "batchwell.compat.fob": "lightning",
    "batchwell.accelerate": "accelerate",
    "batchwell.keras": "keras",
    "batchwell.lightning": "lightning",
    "batchwell.ray": "ray",
}


def recorded(owner):
    """Return the parameters or flags of each name that the record has for a module, or for "command"."""
    return {path.partition(":")[2]: rest for path, *rest in RECORD if path.startswith(f"{owner}:")}


@pytest.mark.parametrize("module", sorted({path.partition(":")[0] for path, *_ in RECORD} - {"command"}))
def test_names_and_parameters_still_exist(module):
    if module in EXTRAS:
        pytest.importorskip(EXTRAS[module])
    for name, expected in recorded(module).items():
        value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if not expected:
            continue
        parameters = inspect.signature(value).parameters
        star = expected.index("*") if "*" in expected else len(expected)
        positional = [key for key, parameter in parameters.items() if parameter.kind < parameter.KEYWORD_ONLY]
        assert [key for key in positional if key != "self"][:star] == expected[:star], name
        assert set(expected[star + 1 :]) <= set(parameters), name


def test_flags_still_exist():
    import typer

    from batchwell.cli.commands import app

    commands, expected = typer.main.get_command(app).commands, recorded("command")
    source_flags = expected.pop("SOURCE")
    for name, flags in expected.items():
        present = {flag for parameter in commands[name].params for flag in [*parameter.opts, *parameter.secondary_opts]}
        assert set(flags + source_flags if "source" in flags else flags) <= present, name


def test_importing_loads_nothing_heavy():
    code = "import sys; from batchwell import Loader, open, transforms; print(*sys.modules)"
    heavy = {"numba", "PIL", "imagecodecs", "sklearn", "torch", "jax", "yaml", "rich", "typer", "h5py"}
    assert not heavy & set(run_python(code).split())
