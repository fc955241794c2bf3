"""Tests that a store which is damaged, incomplete or unsafe never gives wrong values."""

import json
import os
import shutil
import zipfile

import numcodecs
import pytest
import zarr

import batchwell as bw
from tests.formats.zarr.support import ramp, write, zipped
from tests.support import assert_same, refused

X = ramp(8, 3)
STORAGE = {"small": {}, "large": {}, "sharded": {"shards": (2, 3)}}


@pytest.fixture(params=STORAGE)
def store(request, tmp_path, monkeypatch):
    """Four files, x/c/0/0 to x/c/3/0, each of two rows. There are three ways to read such files."""
    if request.param == "large":
        monkeypatch.setattr("batchwell.formats.zarr.chunk_files._SMALL_CHUNK_BYTES", 0)
    return write(tmp_path / "a.zarr", {"x": X}, chunks=(2, 3), fill_value=-1, **STORAGE[request.param])


def change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("what", ["x/c/1", ""])
def test_what_vanishes_after_opening_is_not_the_fill_value(store, what):
    data = bw.open(store, missing="fill")
    shutil.rmtree(store / what)
    with pytest.raises(bw.DataError, match=r"after .* opened"):
        data[2]


def test_an_array_that_was_rewritten_is_refused(store):
    data = bw.open(store)
    zarr.create_array(store / "x", data=X.astype("f4"), chunks=(2, 3), overwrite=True)
    with pytest.raises(bw.DataError, match=r"x/zarr.json: the file was changed|x/c/1/0"):
        data[2]


@pytest.mark.parametrize("harm", ["empty", "cut", "long", "folder", "loop", "dangling"])
def test_only_a_file_that_is_not_found_is_absent(store, harm):
    path = store / "x/c/1/0"
    sound = path.read_bytes()
    path.unlink()
    if harm == "folder":
        path.mkdir()
    elif harm in ("loop", "dangling"):
        path.symlink_to(path if harm == "loop" else store / "nowhere")
    else:
        path.write_bytes({"empty": b"", "cut": sound[:-3], "long": sound + bytes(3000)}[harm])
    with pytest.raises(bw.DataError, match="x/c/1/0"):
        bw.open(store)[:]


@pytest.mark.parametrize("size", [23, 25])
def test_a_plain_chunk_of_the_wrong_size(store, size):
    write(store, {"y": X}, chunks=(2, 3), compressors=None)
    (store / "y/c/1/0").write_bytes(bytes(size))
    with pytest.raises(bw.DataError, match=r"y/c/1/0.* is damaged"):
        bw.open(store)[2]


def test_a_failed_shard_checksum_spares_the_other_shards(tmp_path):
    path = write(tmp_path, {"x": X}, chunks=(1, 3), shards=(4, 3)) / "x/c/1/0"
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)
    data = bw.open(tmp_path)
    assert_same(data[:4]["x"], X[:4])
    with pytest.raises(bw.DataError, match="x/c/1/0: the shard's index is damaged: its crc32c checksum"):
        data[4]


@pytest.mark.parametrize("options", [{}, {"dtype": str}, {"compressors": numcodecs.BZ2()}, {"order": "F"}])
def test_a_damaged_chunk_names_its_row_and_key(tmp_path, options):
    values = X.astype(options.get("dtype", "i4"))
    (write(tmp_path, {"x": values}, 2, chunks=(2, 3), **options) / "x/2.0").write_bytes(b"nonsense" * 4)
    with pytest.raises(bw.DataError, match=r"/x, row 5: the chunk 'x/2.0' is damaged"):
        bw.open(tmp_path)[[0, 5]]


@pytest.mark.parametrize(
    "changes",
    [
        *[{"shape": "8"}, {"shape": [8, -3]}, {"shape": [2**40, 2**40]}, {"chunks": [2]}],
        *[{"dtype": "<q9"}, {"dtype": "|S0"}, {"fill_value": "seven"}, {"fill_value": [1, 2]}, {"order": "Z"}],
        *[{"dimension_separator": "/../"}, {"compressor": {"level": 1}}, {"zarr_format": 4}],
    ],
)
def test_bad_metadata_is_named(tmp_path, changes):
    change(write(tmp_path, {"x": X}, 2) / "x/.zarray", **changes)
    with pytest.raises(bw.DataError, match=r"x/\.zarray: this is not valid|x' holds data that zarr-python cannot open"):
        bw.open(tmp_path)


def test_a_chunk_length_of_zero_is_refused(tmp_path):
    change(write(tmp_path, {"x": X}, 2) / "x/.zarray", chunks=[0, 3])
    # Recent releases of zarr-python read the 0 as 1, and the chunks of that shape are then absent.
    with pytest.raises(bw.DataError, match=r"x/\.zarray: this is not valid|7 of the 8 rows of 'x' were never written"):
        bw.open(tmp_path)


def test_groups_may_be_nested_only_so_deep(tmp_path):
    write(tmp_path / "a.zarr", {"g/" * 31 + "x": X})
    assert_same(bw.open(tmp_path / "a.zarr")[:]["x"], X)
    with pytest.raises(bw.DataError, match="nested more than 32 deep"):
        bw.open(write(tmp_path / "b.zarr", {"g/" * 32 + "x": X}))


def test_limits_come_before_memory(tmp_path):
    meta = write(tmp_path, {"x": X}, 2, compressors=numcodecs.Zlib()) / "x/.zarray"
    (tmp_path / "x/0.0").write_bytes(numcodecs.Zlib().encode(bytes(100_000)))
    with pytest.raises(bw.DataError, match=r"'x/0.0' is damaged: .* too long"):
        bw.open(tmp_path)[0]
    change(meta, chunks=[2**20, 2**20])
    with pytest.raises(bw.DataError, match="a chunk decodes to 4,398,046,511,104 bytes, over the limit"):
        bw.open(tmp_path)
    change(meta, shape=[8, 2**40], chunks=[1, 2**10])
    with pytest.raises(bw.DataError, match="/x, row 0: one row takes 4,398,046,511,104 bytes"):
        bw.open(tmp_path, missing="fill")[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dtype": "|O", "filters": [{"id": "pickle"}]}, "pickled"),
        ({"compressor": {"id": "pickle"}}, "pickled"),
        ({"dtype": "|O", "filters": [{"id": "json2"}]}, "data that zarr-python cannot open"),
    ],
)
def test_nothing_is_unpickled(tmp_path, changes, cause):
    change(write(tmp_path, {"x": X, "y": X}, 2) / "x/.zarray", **changes)
    assert list(refused(tmp_path, f"'x' holds {cause}")[0].fields) == ["y"]
    for arguments in ({"fields": ["/x"]}, {"records": "/", "fields": ["x"]}):
        with pytest.raises(bw.DataError, match=cause):
            bw.open(tmp_path, **arguments)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "squeeze"}]}, "squeeze"),
        ({"storage_transformers": [{"name": "moved"}]}, "storage transformers"),
        ({"shifted": {"by": 3}}, "shifted"),
    ],
)
def test_what_zarr_python_does_not_know_is_named_and_spares_the_other_arrays(tmp_path, changes, cause):
    change(write(tmp_path, {"x": X, "y": X}) / "x/zarr.json", **changes)
    change(tmp_path / "y/zarr.json", note={"must_understand": False})
    with pytest.raises(bw.DataError, match=f"zarr-python cannot open.*{cause}"):
        bw.open(tmp_path)
    assert_same(bw.open(tmp_path, fields=["y"])[:]["y"], X)


def test_names_stay_inside_the_store(tmp_path):
    write(tmp_path / "secret.zarr", {"x": X})
    image = {"multiscales": [{"datasets": [{"path": "../secret.zarr/x"}]}]}
    path = write(tmp_path / "a.zarr", {"y": X}, attributes={"": image})
    assert list(bw.open(path, fields=["y"]).fields) == ["y"]
    with pytest.raises(ValueError, match="image"):
        bw.open(path, fields=["/image"])
    with pytest.raises(ValueError, match="Unknown array"):
        bw.open(path, fields=["/../secret.zarr/x"])
    archive = zipped(write(tmp_path / "b.zarr", {"y": X}))
    with zipfile.ZipFile(archive, "a") as opened:
        opened.writestr("../x/zarr.json", (path / "y/zarr.json").read_text())
    assert list(bw.open(archive).fields) == ["y"]


@pytest.mark.parametrize(
    ("at", "value", "cause"), [(8, 1, "is encrypted"), (10, 9, "compressed with Deflate64"), (16, 0, "its checksum")]
)
def test_members_that_cannot_be_read_are_named(store, at, value, cause):
    archive = zipped(store, zipfile.ZIP_DEFLATED)
    content = bytearray(archive.read_bytes())
    content[content.rindex(b"x/c/1/0") - 46 + at] = value  # in its entry of the central directory
    archive.write_bytes(content)
    with pytest.raises(bw.DataError, match=f"a.zarr.zip/x/c/1/0: .*{cause}"):
        bw.open(archive)[:]


def test_a_zip_that_is_cut_short(store):
    archive = zipped(store)
    data = bw.open(archive)
    os.truncate(archive, archive.stat().st_size - 30)
    with pytest.raises(bw.DataError, match="changed, truncated or replaced"):
        data[:]
    with pytest.raises(bw.DataError, match=r"a.zarr.zip: the archive cannot be read"):
        bw.open(archive)
