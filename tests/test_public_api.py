"""Pins what programs may rely on. A line may be added to the record, but none may change."""

import importlib
import inspect
import re

import pytest

import batchwell as bw
from tests.support import DATA, run_python

RECORD = DATA / "public_api.txt"
MODULES = {
    "batchwell": None,
    "batchwell.ext": None,
    "batchwell.samplers": None,
    "batchwell.transforms": None,
    "batchwell.compat.deepcorr": None,
    "batchwell.compat.fuel": None,
    "batchwell.compat.records": "torch",
    "batchwell.compat.fob": "lightning",
    "batchwell.accelerate": "accelerate",
    "batchwell.keras": "keras",
    "batchwell.lightning": "lightning",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [one.replace(annotation=one.empty) for one in parameters if one.name not in ("self", "cls")]
    return re.sub(r"<class '(\w+\.)*(\w+)'>", r"\2", str(inspect.Signature(plain)))


def surface(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module_name}:{name}"
        # Users get a Dataset or a Recipe from functions; they do not make one.
        made = callable(value) and value not in (bw.Dataset, bw.Recipe, bw.DataError, bw.LayoutWarning)
        yield path + (signature(value) if made else "")
        own = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("batchwell")]
        for member in sorted({member for base in own for member in vars(base) if not member.startswith("_")}):
            # What every transform has from the protocol is recorded once, under batchwell.ext.
            if module_name == "batchwell.transforms" and hasattr(bw.ext.Transform, member):
                continue
            found = getattr(value, member)
            yield f"{path}.{member}" + (signature(found) if callable(found) else "")


def commands():
    import typer

    from batchwell.cli.commands import app

    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for flag in sorted(
            flag for parameter in command.params for flag in [*parameter.opts, *parameter.secondary_opts]
        ):
            yield f"command:{name} {flag}"


def recorded(prefix):
    return [line for line in RECORD.read_text().splitlines() if line.startswith(f"{prefix}:")]


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures_are_as_recorded(module):
    if MODULES[module]:
        pytest.importorskip(MODULES[module])
    assert list(surface(module)) == recorded(module)


def test_flags_are_as_recorded():
    assert list(commands()) == recorded("command")


def test_importing_loads_nothing_heavy():
    code = "import sys; from batchwell import Loader, open, transforms; print(*sys.modules)"
    heavy = {"numba", "PIL", "imagecodecs", "sklearn", "torch", "jax", "yaml", "rich", "typer", "h5py"}
    assert not heavy & set(run_python(code).split())
