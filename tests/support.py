"""Helpers that tests share."""

import os
import subprocess
import sys
import textwrap
import threading
import types
from pathlib import Path

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell.dataset.dataset import table_of

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
# For `run_python`: the same as `python -m batchwell`.
COMMAND = "import runpy; runpy.run_module('batchwell', run_name='__main__')"


def corpus_files(folder):
    """The files under one folder of the corpus, for `parametrize`; none without BATCHWELL_CORPUS."""
    root = os.environ.get("BATCHWELL_CORPUS")
    return sorted(path for path in Path(root, folder).rglob("*") if path.is_file()) if root else []


def run_python(code, *arguments, env=None, cwd=None, timeout=240):
    """Run `code` in a new interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}", **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def column_behind(dataset, name):
    """The `ext.Column` of a field, for tests of that class's contract. No public name leads to it from a dataset."""
    return table_of(dataset).columns[name]


def calls_of(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call of another library's function."""
    calls, function = [], getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(arguments)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def assert_same(found, expected):
    """Equal structure, types and values, through any nesting of batches."""
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    else:
        np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)


def write_hdf5(path, arrays, **options):
    """A file of arrays. `options` go to the first, such as its chunks."""
    with h5py.File(path, "w") as file:
        for index, (name, values) in enumerate(arrays.items()):
            file.create_dataset(name, data=values, **({} if index else options))
    return path


def numbered_images(count, shape=(8, 8, 3)):
    """Noise whose first two values give the row."""
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    images.reshape(count, -1)[:, :2] = np.stack(np.divmod(np.arange(count), 256), axis=1)
    return images


def resources():
    """This process's threads and open descriptors."""
    return threading.active_count(), len(os.listdir("/dev/fd"))


def resident_bytes(which="VmRSS"):
    """Memory in use, or with "VmHWM" its peak. Linux only."""
    return int(Path("/proc/self/status").read_text().split(f"{which}:")[1].split()[0]) * 1024


def advice_in(message):
    """The arguments of `open` on each line that a message offers, read as if pasted. A whole call has a "source"."""
    lines = [line.strip() for line in str(message).splitlines()[1:] if "  # " in line]
    names = {"bw": types.SimpleNamespace(open=lambda source, **arguments: {"source": source, **arguments})}
    return [eval(line if line.startswith("bw.open(") else f"dict({line}\n)", names) for line in lines]


def following(message, source, **arguments):
    """Open each reading that a message offers for `open(source, **arguments)`."""
    choices = advice_in(message)
    assert choices, f"Nothing is offered: {message}"
    return [bw.open(**(one if "source" in one else {"source": source, **arguments, **one})) for one in choices]


def refused(source, match=None, **arguments):
    """Open a source that is refused, and return each reading that the error offers."""
    with pytest.raises(bw.DataError, match=match) as caught:
        bw.open(source, **arguments)
    return following(caught.value, source, **arguments)
