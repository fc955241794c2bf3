"""The index of a file's records is cached, and never outlives a change."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import groups, targets, write
from tests.support import assert_same, calls_of, run_python

# The fewest records whose index is cached.
COUNT = 256


@pytest.fixture(scope="module")
def large_original(tmp_path_factory):
    return write(tmp_path_factory.mktemp("large") / "large.h5", groups(map(str, range(COUNT))))


@pytest.fixture
def large(large_original, path):
    return shutil.copy(large_original, path)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_index_is_built_once(large, saved_indexes, monkeypatch):
    opened_objects = calls_of(monkeypatch, h5py.h5o, "open")
    first, saved = bw.open(large)[:], saved_indexes()
    in_first_survey = len(opened_objects)
    opened_objects.clear()
    assert_same(bw.open(large)[:], first)
    assert targets(bw.open(large, fields=["target"])) == list(range(COUNT))
    # Looking through the groups again would open as many as the first time.
    assert len(opened_objects) < in_first_survey
    assert saved_indexes() == saved


def test_a_changed_file_replaces_its_index(large, cache):
    bw.open(large)
    entries, before = sorted(cache.rglob("*.index")), os.stat(large)
    with h5py.File(large, "r+") as file:
        file.move("0", "999")
    os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert targets(bw.open(large)) == [*range(1, COUNT), 0]
    assert sorted(cache.rglob("*.index")) == entries


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:300] + bytes([b[300] ^ 1]) + b[301:]])
def test_a_damaged_index_is_built_again(large, cache, damage):
    first = bw.open(large)[:]
    entries = {entry: entry.read_bytes() for entry in cache.rglob("*.index")}
    assert len(entries) == 3
    for entry, content in entries.items():
        entry.write_bytes(damage(content))
    assert_same(bw.open(large)[:], first)
    assert all(entry.read_bytes() != damage(content) for entry, content in entries.items())


def test_an_unwritable_cache_is_no_error(large, cache):
    cache.write_text("a file where the folder should be")
    assert targets(bw.open(large)) == list(range(COUNT))


def test_processes_may_build_at_once_and_on_a_full_disk(large, cache):
    pytest.importorskip("resource")
    code = """
        import resource, signal, sys, batchwell as bw
        if sys.argv[2] == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(len(bw.open(sys.argv[1])))
    """
    with ThreadPoolExecutor() as pool:
        lengths = pool.map(lambda disk: int(run_python(code, large, disk)), ["full", "free", "free"])
    assert list(lengths) == [COUNT] * 3
    assert targets(bw.open(large)) == list(range(COUNT))
    assert not list(cache.rglob("*.partial"))


def test_records_in_other_files_are_not_cached(large, cache, tmp_path):
    links = {str(row): h5py.ExternalLink(os.path.basename(large), f"/{row}") for row in range(COUNT)}
    assert targets(bw.open(write(tmp_path / "links.h5", links))) == list(range(COUNT))
    assert not list(cache.rglob("*.index"))
