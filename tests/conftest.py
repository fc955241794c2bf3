import json
import os
import re
import runpy
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.object_server import confine_clients

# A shell starts a background job with SIGINT ignored, which the programs that the tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Set before any framework is imported: the tests need no accelerator and no network.
os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# `datasets` and cloud clients would otherwise look for their servers.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", NO_ALBUMENTATIONS_UPDATE="1")
confine_clients()
os.environ.update(HF_DATASETS_DISABLE_PROGRESS_BARS="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
# netCDF4 would point this at its own filters, which h5py's copy of HDF5 cannot use.
os.environ.setdefault("HDF5_PLUGIN_PATH", str(Path(__file__).parent / "no_plugins"))
# Tests of stderr must not depend on which of them is the first to compile a kernel.
os.environ["BATCHWELL_QUIET"] = "1"

# These come with the extras, or are references that write the tests' files.
OPTIONAL = "cftime|datasets|google_crc32c|nibabel|numcodecs|pandas|psutil|tables|webdataset|xarray|zarr"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skip a file of tests that imports an optional package which is not installed."""
    report = yield
    if report.failed and (absent := re.search(f"No module named '({OPTIONAL})'", str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"{absent[1]} is not installed")
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_cache_folder(tmp_path_factory):
    os.environ["BATCHWELL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus():
    """Public files from many writers, which the repository does not hold."""
    if not os.environ.get("BATCHWELL_CORPUS"):
        pytest.skip("BATCHWELL_CORPUS is not set")
    return Path(os.environ["BATCHWELL_CORPUS"])


@pytest.fixture
def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def batchwell(tmp_path, monkeypatch, capsys):
    """Run `python -m batchwell` in this process, with `tmp_path` as the working folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("BATCHWELL_TRACEBACK", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["batchwell", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as stopped:
            runpy.run_module("batchwell", run_name="__main__")
        outcome = Outcome(stopped.value.code or 0, *capsys.readouterr())
        assert status in (None, outcome.status), outcome
        return outcome

    return run


@pytest.fixture
def store_reads(monkeypatch):
    """The bytes that each call of `Store.read_many` has fetched from local files."""
    from batchwell import ext

    store_class, sizes = type(ext.Location(Path(__file__)).file().store), []
    read_many = store_class.read_many

    def counted(store, keys, owners, offsets, range_sizes, out):
        sizes.append(len(out))
        read_many(store, keys, owners, offsets, range_sizes, out)

    monkeypatch.setattr(store_class, "read_many", counted)
    return sizes


@pytest.fixture
def saved_indexes(tmp_path_factory, monkeypatch):
    """Start with an empty index cache, and list it. An index that is built again replaces its file, and so differs."""
    folder = tmp_path_factory.mktemp("indexes")
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(folder))
    return lambda: {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*.index")}
