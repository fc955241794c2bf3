"""Tests that arrays read as zarr-python reads them, however they are stored."""

import json
import pickle
import sys
import warnings
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from PIL import Image
from zarr import codecs

import batchwell as bw
from tests.formats.hdf5.column_support import either_path
from tests.formats.zarr.support import FIXTURES, ramp, read_boxes, write, zipped
from tests.support import assert_same, column_behind, resources

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.ZarrFutureWarning")


def native(values):
    return values.astype(values.dtype.newbyteorder("="))


@pytest.mark.parametrize("version", [2, 3])
def test_the_recorded_stores(version):
    actual = bw.open(FIXTURES / f"zarr_v{version}.zarr", missing="fill")[:]
    assert actual.pop("name") == [f"naïve {row}" for row in range(11)]
    expected = np.load(FIXTURES / f"zarr_v{version}.expected.npz")
    assert_same(dict(sorted(actual.items())), {name: native(expected[name]) for name in sorted(expected)})


def test_a_replay_buffer_in_a_zip():
    path = FIXTURES / "diffusion_policy.zarr.zip"
    assert bw.open(path, fields=["episode_ends"])[:]["episode_ends"].tolist() == [7, 9, 21, 22, 27, 36]
    with zarr.storage.ZipStore(path) as store:
        expected = {name: zarr.open_group(store, mode="r")[f"data/{name}"][:] for name in ("img", "action")}
    assert_same(bw.open(path, fields=["img", "action"])[:], expected)


OWN = {
    2: [
        None,
        numcodecs.Zlib(),
        numcodecs.GZip(),
        numcodecs.Zstd(),
        numcodecs.LZ4(),
        numcodecs.Blosc("zstd", shuffle=2),
    ],
    3: [None, codecs.ZstdCodec(checksum=True), codecs.BloscCodec(), [codecs.GzipCodec(), codecs.Crc32cCodec()]],
}


def random_options(rng, shape, dtype, version):
    chunks = tuple(int(rng.integers(1, size + 3)) for size in shape)
    options = {"chunks": chunks, "compressors": OWN[version][rng.integers(len(OWN[version]))], "fill_value": 1}
    separator = str(rng.choice([".", "/"]))
    if version == 2:
        filters = [None, None, [numcodecs.Shuffle(dtype.itemsize)], [numcodecs.Fletcher32()]][rng.integers(4)]
        options |= {"order": str(rng.choice(["C", "C", "F"])), "filters": filters}
        options["compressors"] = numcodecs.BZ2() if rng.random() < 0.1 else options["compressors"]
        return options | {"chunk_key_encoding": {"name": "v2", "separator": separator}}
    options["chunk_key_encoding"] = {"name": str(rng.choice(["default", "v2"])), "separator": separator}
    options["serializer"] = codecs.BytesCodec(endian=str(rng.choice(["little", "big"])))
    orders = [rng.permutation(len(shape)).tolist() for _ in range(rng.choice([0, 0, 1, 2]))]
    options["filters"] = [codecs.TransposeCodec(order=order) for order in orders]
    if rng.random() < 0.5:
        shards = tuple(size * int(rng.integers(1, 4)) for size in chunks)
        options["shards"] = {"shape": shards, "index_location": str(rng.choice(["start", "end"]))}
    return options


@pytest.mark.parametrize("seed", range(100))
def test_any_array_reads_as_in_zarr_python(tmp_path, monkeypatch, seed):
    rng, version = np.random.default_rng(seed), 2 + seed % 2
    if rng.random() < 0.4:
        monkeypatch.setattr("batchwell.formats.zarr.chunk_files._SMALL_CHUNK_BYTES", 0)
    shape = tuple(rng.integers(1, 8, rng.integers(1, 5)).tolist())
    dtype = np.dtype(rng.choice(["?", "u1", "<i2", ">i4", "<f2", ">f4", "<f8", "<c8", "<u8"]))
    path = tmp_path / "a.zarr"
    options = random_options(rng, shape, dtype, version)
    array = zarr.create_array(path, shape=shape, dtype=dtype, zarr_format=version, **options)
    written = tuple(slice(int(rng.integers(size)) if rng.random() < 0.3 else 0, size) for size in shape)
    array[written] = rng.integers(0, 100, shape).astype(dtype)[written]
    axis = int(rng.integers(len(shape)))
    expected = native(np.moveaxis(array[...], axis, 0))
    source = path if seed % 3 else zipped(path, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]).item())
    data = bw.open(source, missing="fill", axes={"data": "abde"[:axis] + "n" + "abde"[axis : len(shape) - 1]})
    rows = rng.integers(len(expected), size=9)
    assert_same(data[:]["data"], expected)
    for again in (data, pickle.loads(pickle.dumps(data))):
        assert_same(again[rows]["data"], expected[rows])
    whole = bw.open(source, missing="fill", records="/")
    for dataset, values, chosen in [(data, expected, rows), (whole, native(array[...])[None], [0, 0])]:
        if values.ndim > 1:
            sample = values.shape[1 : 1 + rng.integers(1, values.ndim)]
            box = tuple(int(rng.integers(1, size + 1)) for size in sample)
            corners = rng.integers(np.subtract(sample, box) + 1, size=(len(chosen), len(box)))
            boxes = [
                values[row][tuple(map(slice, corner, corner + box))]
                for row, corner in zip(chosen, corners, strict=True)
            ]
            assert_same(read_boxes(dataset, "data", chosen, corners, box)[0], np.stack(boxes))


@either_path
@pytest.mark.parametrize("version", [2, 3])
def test_each_of_our_codecs_by_kernel_and_plainly(tmp_path, monkeypatch, choose_path, version):
    for number, codec in enumerate(OWN[version]):
        write(tmp_path, {f"x{'abcdef'[number]}": ramp(7, 50)}, version, chunks=(2, 30), compressors=codec)
    data = bw.open(tmp_path, fields=[f"x{letter}" for letter in "abcdef"[: len(OWN[version])]])
    choose_path(monkeypatch)
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert_same(list(data[:].values()), [ramp(7, 50)] * len(OWN[version]))


@pytest.mark.parametrize("version", [2, 3])
def test_text_times_and_members(tmp_path, version):
    words = np.array([["é" * row, "b", f"{row}c"] for row in range(5)])
    table = np.array([(row, row / 2) for row in range(5)], [("a", "<i2"), ("b", "<f4")])
    times = np.datetime64("2020-01-01", "s") + np.arange(5)
    write(tmp_path, {"fixed": words, "bytes": np.char.encode(words[:, 2]), "table": table, "times": times}, version)
    order = {"order": "F"} if version == 2 else {"shards": (4, 4)}
    write(tmp_path, {"words": words}, version, dtype=str, chunks=(2, 2), **order)
    expected = {"bytes": words[:, 2].tolist(), "fixed": words.tolist(), "table/a": table["a"], "table/b": table["b"]}
    assert_same(bw.open(tmp_path)[:], expected | {"times": times, "words": words.tolist()})
    assert bw.open(tmp_path, fields=["words"], axes={"words": "an"})[[2, 0]]["words"] == words.T[[2, 0]].tolist()


def test_strings_of_bytes_may_be_images(tmp_path):
    pictures, files = ramp(3, 9, 9, 3, dtype="u1"), np.empty(3, object)
    for row, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / "a.png")
        files[row] = (tmp_path / "a.png").read_bytes()
    path = write(tmp_path / "a.zarr", {"x": files}, dtype="variable_length_bytes", chunks=(2,))
    assert_same(bw.open(path)[:]["x"], list(pictures))
    assert [content.tobytes() for content in bw.open(path, decode=False)[:]["x"]] == files.tolist()


@pytest.mark.parametrize(
    ("version", "dtype", "fill"),
    [
        *[(2, ">f4", fill) for fill in ("NaN", "Infinity", "-Infinity", None, 1.5)],
        *[(3, "f4", "0x7fc00001"), (3, "f2", "0xc000"), (3, "c8", ["NaN", 2.0]), (2, ">c16", [1.0, "-Infinity"])],
        *[(3, "?", True), (2, "u8", 2**64 - 1), (2, "S3", "YWI="), (3, "U2", "é"), (3, str, "none"), (2, str, "a")],
        *[(3, "M8[s]", "NaT"), (2, "M8[s]", 5), (2, [("a", "u1"), ("b", "<i2")], "AQIA")],
    ],
)
def test_every_spelling_of_a_fill_value(tmp_path, version, dtype, fill):
    with warnings.catch_warnings(action="ignore"):
        zarr.create_array(tmp_path, shape=(3,), dtype=dtype if dtype is str else np.dtype(dtype), zarr_format=version)
        file = tmp_path / ("zarr.json" if version == 3 else ".zarray")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"fill_value": fill}))
        expected = zarr.open_array(tmp_path)[:]
    actual = bw.open(tmp_path, missing="fill")[:]
    for name, values in actual.items():
        expected_field = expected if name == "data" else expected[name.rpartition("/")[2]]
        expected_field = expected_field.astype(str) if expected_field.dtype.kind == "S" else expected_field
        assert_same(values, expected_field.tolist() if expected_field.dtype.kind in "UT" else native(expected_field))


def test_other_codecs_go_through_zarr_python(tmp_path, monkeypatch):
    inner = codecs.ShardingCodec(chunk_shape=(1, 2))
    write(tmp_path, {"nested": ramp(9, 4)}, chunks=(2, 4), shards=(4, 4), serializer=inner, compressors=None)
    write(tmp_path, {"delta": ramp(9, 4)}, chunks=(2, 4), filters=codecs.numcodecs.Delta(dtype="i4"))
    write(tmp_path, {"text": list("abcdefghi")}, dtype=str, chunks=(4,), compressors=codecs.numcodecs.LZMA())
    with warnings.catch_warnings(action="error"):
        assert_same(bw.open(tmp_path)[:], {"delta": ramp(9, 4), "nested": ramp(9, 4), "text": list("abcdefghi")})
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError, match=r"pip install 'batchwell\[zarr\]'"):
        bw.open(tmp_path)


def test_the_codecs_of_imagecodecs_need_no_registering_even_in_a_worker(tmp_path):
    pictures = ramp(2, 4, 4, 3, dtype="u1")
    meta = write(tmp_path, {"x": pictures}, 2, chunks=(1, 4, 4, 3)) / "x/.zarray"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"compressor": {"id": "imagecodecs_png"}}))
    for row, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"x/{row}.0.0.0", "PNG")
    data = bw.open(tmp_path)
    assert_same(data[:]["x"], pictures)
    with bw.Loader(data, 2, processes=True, num_workers=1) as loader:
        assert_same(next(iter(loader))["x"], pictures)


def test_keys_that_are_nested_without_saying_so(tmp_path):
    write(tmp_path, {"x": ramp(4, 4)}, 2, chunks=(2, 2), chunk_key_encoding={"name": "v2", "separator": "/"})
    meta = json.loads((tmp_path / "x/.zarray").read_text())
    del meta["dimension_separator"]
    (tmp_path / "x/.zarray").write_text(json.dumps(meta))
    assert_same(bw.open(tmp_path)[:]["x"], ramp(4, 4))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_array(tmp_path, shape):
    assert_same(bw.open(write(tmp_path, {"x": ramp(*shape)}, chunks=(1, 1)))[:]["x"], ramp(*shape))


@pytest.mark.parametrize("storage", [{}, {"shards": (1, 32, 32)}])
def test_a_region_reads_only_its_chunks(tmp_path, storage):
    data = bw.open(write(tmp_path, {"x": ramp(2, 32, 32)}, chunks=(1, 8, 16), compressors=None, **storage))
    boxes, size = read_boxes(data, "x", [1], [[9, 17]], (3, 4))
    assert_same(boxes, ramp(2, 32, 32)[1:, 9:12, 17:21])
    assert size == 8 * 16 * 4


def test_blocks_are_chunks_or_deflated_shards(tmp_path):
    path = write(tmp_path / "a.zarr", {"x": ramp(8, 3)}, chunks=(2, 3), shards=(4, 3))
    for source, step in [(path, 2), (zipped(path, zipfile.ZIP_DEFLATED), 4)]:
        assert_same(column_behind(bw.open(source), "x").blocks(np.arange(8)), np.arange(8) // step)


def test_a_billion_chunks_are_never_listed_and_hold_no_descriptors(tmp_path):
    array = zarr.create_array(tmp_path, shape=(10**9, 2), chunks=(1, 2), dtype="i4", fill_value=-1)
    array[10**9 - 50 :] = ramp(50, 2)
    data = bw.open(tmp_path, missing="fill")
    before = resources()[1]
    assert_same(data[10**9 - 51 :]["data"], np.vstack([np.int32([-1, -1]), ramp(50, 2)]))
    assert resources()[1] <= before


@pytest.mark.parametrize("shards", [None, (20, 3)])
def test_processes_and_copies_give_the_same_stream(tmp_path, shards):
    path = write(tmp_path / "a.zarr", {"x": ramp(40, 3)}, chunks=(2, 3), shards=shards)
    first = bw.Loader(bw.open(path), 8, shuffle=True, seed=1)
    state, expected = first.state_dict(), list(first)
    with bw.Loader(bw.open(zipped(path)), 8, shuffle=True, seed=1, processes=bool(shards), num_workers=1) as second:
        second.load_state_dict(state)
        assert_same(list(second), expected)


def test_a_disk_cache_sees_a_rewritten_chunk(tmp_path):
    path = write(tmp_path / "a.zarr", {"x": ramp(4, 3)}, chunks=(1, 3))
    assert_same(bw.open(path).cache(tmp_path / "cache")[:]["x"], ramp(4, 3))
    zarr.open_array(path / "x")[1] = 77
    assert bw.open(path).cache(tmp_path / "cache")[1]["x"].tolist() == [77] * 3
