"""Damages Parquet, Arrow, tar and zip files. Each is refused, or gives what the original library gives."""

import contextlib
import functools
import io
import os
import tarfile
import warnings
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", "300"))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", "0"))
TABLE = pa.table(
    {
        "blob": [b"ab", None, b"", b"cde", b"ab", b"fghi"] * 2,
        "text": ["one", "two", "", "three", "é", "two"] * 2,
        "tokens": [[1, 2], [], [3], [4, 5, 6], [7], [8]] * 2,
        "n": range(12),
    }
)


def mutants(content, path):
    rng = np.random.default_rng(SEED)
    used = [place for place in range(len(content)) if any(content[max(0, place - 4) : place + 4])]
    for _ in range(ROUNDS):
        changed = bytearray(content)
        for place in rng.choice(used, rng.integers(1, 4)):
            changed[place] = rng.choice([rng.integers(256), changed[place] ^ 1 << rng.integers(8), 0, 0xFF, 0x7F])
        path.unlink(missing_ok=True)
        path.write_bytes(changed[: rng.integers(len(changed))] if rng.random() < 0.1 else changed)
        yield path


def readable_fields(path, **options):
    """Return each field that is read without a DataError."""
    found = {}
    quiet = warnings.catch_warnings(action="ignore", category=bw.LayoutWarning)
    with contextlib.suppress(bw.DataError), quiet, bw.open(path, **options) as data:
        for name in data.fields:
            with contextlib.suppress(bw.DataError):
                found[name] = data.select(name)[:1000][name]
    return found


def assert_as_pyarrow(found, read):
    """Compare the fields that our own indexers find with pyarrow's, where it reads them too."""
    plain = {"blob": lambda one: one.tobytes(), "text": str, "tokens": lambda one: one.tolist()}
    for name in plain.keys() & found.keys():
        try:
            column = read(name)
            column.validate(full=True)
        except (pa.ArrowException, OSError, ValueError):
            continue
        # pyarrow may come up short without a word.
        if column.type == TABLE[name].type and len(column) >= len(found[name]):
            assert [plain[name](one) or None for one in found[name]] == [one or None for one in column.to_pylist()][
                :1000
            ]


def by_group(path, name):
    """Read a column so that a damaged group's surplus of rows does not move those of the next."""
    with pq.ParquetFile(path) as file:
        groups = [file.read_row_group(group, [name], use_threads=False) for group in range(file.num_row_groups)]
    return pa.concat_tables(groups)[name]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [False, True])
def test_parquet(tmp_path, version, dictionary):
    options = {"data_page_version": version, "use_dictionary": dictionary, "store_schema": False}
    pq.write_table(TABLE, file := io.BytesIO(), 8, compression="none", **options)
    counts = set()
    for path in mutants(file.getvalue(), tmp_path / "a"):
        counts.add(len(found := readable_fields(path, format="parquet")))
        assert_as_pyarrow(found, functools.partial(by_group, path))
    assert {0, 3, 4} <= counts


@pytest.mark.parametrize("kind", ["file", "stream"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_arrow(tmp_path, kind, compression):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with getattr(pa.ipc, f"new_{kind}")(file := io.BytesIO(), TABLE.schema, options=options) as writer:
        writer.write_table(TABLE, 8)
    counts = set()
    for path in mutants(file.getvalue(), tmp_path / "a"):
        counts.add(len(found := readable_fields(path, format="arrow")))
        if not compression:
            assert_as_pyarrow(
                found, lambda name, path=path: getattr(pa.ipc, f"open_{kind}")(path.read_bytes()).read_all()[name]
            )
    assert {0, 3, 4} <= counts


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_no_length_in_an_arrow_header_aborts_the_process(tmp_path, compression):
    table = pa.table({"s": [{"blob": b"ab", "tokens": [1, 2], "n": 1}] * 3})
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_table(table)
    content = file.getvalue()
    for place in range(table.schema.serialize().size, len(content), 8):
        for number in (-1, 1 << 40):
            word = number.to_bytes(8, "little", signed=True)
            (path := tmp_path / f"{place}_{number}").write_bytes(content[:place] + word + content[place + 8 :])
            readable_fields(path, format="arrow")


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_tar(tmp_path, form):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for name in (f"{key}.{kind}" for key in ("a", "é" * 60, "c") for kind in ("bin", "raw")):
            info = tarfile.TarInfo(name)
            info.size = 5
            archive.addfile(info, io.BytesIO(b"hello"))
    counts = set()
    for path in mutants(file.getvalue(), tmp_path / "a"):
        counts.add(len(found := readable_fields(path, format="tar")))
        if "bin" in found:
            with tarfile.open(path) as archive:
                theirs = [archive.extractfile(one).read() for one in archive if one.name.lower().endswith(".bin")]
                assert len(archive.getmembers()) == 6
            assert [one.tobytes() for one in found["bin"]] == theirs
    assert counts == {0, 3}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_zip(tmp_path, method):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name in ("cat/1.png", "cat/2.png", "dog/é.png"):
            archive.writestr(name, b"pixels" * 9)
    counts = set()
    for path in mutants(file.getvalue(), tmp_path / "a.zip"):
        counts.add(len(found := readable_fields(path, format="folder", decode=False)))
        assert {one.tobytes() for one in found.get("image", ())} <= {b"pixels" * 9}
    assert {0, 2, 3} <= counts
