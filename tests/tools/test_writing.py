import json
import tracemalloc

import h5py
import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell.dataset.dataset import table_of
from batchwell.formats.columns.arrays import ChunkedColumn
from batchwell.io.context import ReadContext
from tests.support import DATA, advice_in, corpus_files
from tests.tools.samples import (
    FIXTURES,
    OPTIONS,
    assert_holds,
    assert_identical,
    fixture_id,
    hdf5_file,
    image_folder,
    noise,
    png,
    splits_of,
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.h5"


def assert_h5py_reads(path, splits):
    with h5py.File(path) as file:
        names = {source: entry["name"] for source, entry in json.loads(file.attrs["batchwell_fields"]).items()}
        for line in file.attrs["split"][file.attrs["split"]["available"]]:
            split, source = splits[line["split"].decode()], line["source"].decode()
            stored, expected = file[source][line["start"] : line["stop"]], split[:][names[source]]
            assert len(stored) == len(split)
            if not stored.dtype.hasobject:
                assert_identical(stored, expected)


@pytest.mark.parametrize("source", FIXTURES, ids=fixture_id)
def test_every_fixture_round_trips_and_h5py_reads_it(source, out):
    if "blosc" in source.name:
        pytest.importorskip("hdf5plugin")
    dataset = bw.open(source, **OPTIONS.get(source.name, {}))
    bw.write(out, dataset)
    assert_holds(out, splits_of(dataset))
    assert_h5py_reads(out, splits_of(dataset))


@pytest.mark.parametrize("source", corpus_files("hdf5"), ids=lambda path: path.name)
def test_whatever_can_be_read_of_the_corpus_round_trips(source, out):
    try:
        try:
            dataset = bw.open(source, missing="fill")
        except bw.DataError as error:
            dataset = bw.open(source, missing="fill", **[*advice_in(error), {}][0])
        splits = {name: one.subset(slice(200)) for name, one in splits_of(dataset).items()}
        for one in splits.values():
            one[:]
    except bw.DataError as error:
        pytest.skip(str(error))
    bw.write(out, splits, compression="gzip")
    assert_holds(out, splits)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "u8", "f2", "f4", ">f8", "g", "c8", "M8[s]", "m8[ms]"])
def test_every_type_round_trips_at_fixed_and_varying_shapes(dtype, out):
    values = np.arange(24).reshape(4, 2, 3).astype(dtype)
    native = values.astype(values.dtype.newbyteorder("="))
    ragged = [native[0], native[1, :1], native[2, :0], native[3, :, :2]]
    data = bw.from_arrays({"fixed": values, "scalar": values[:, 0, 1], "ragged": ragged, "none": values[:, :0]})
    bw.write(out, data)
    assert_holds(out, {"all": data})


def version_of(path):
    with h5py.File(path) as file:
        return file.attrs["batchwell_format"]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_structured_text_and_dates_round_trip_in_version_2(compression, out):
    dtype = [("name", "U20"), ("when", [("days", "M8[D]", (2,))])]
    visits = np.array([(f"é{row}", ([row, -row],)) for row in range(6)], dtype)
    data = bw.from_arrays({"fixed": visits.reshape(3, 2), "ragged": [visits[:2], visits[:0], visits]})
    bw.write(out, data, compression=compression)
    packed = bw.open(out)
    assert (packed.fields, version_of(out)) == (data.fields, 2)
    assert_identical(packed[:], data[:])
    assert_identical(packed.subset([2]).windows({"ragged": range(5)})[1]["ragged"], visits[1:])


def test_a_sample_too_large_for_the_heap_gets_an_array_of_its_own(out, monkeypatch):
    episodes = bw.from_arrays({"x": [noise(steps, 3) for steps in (5, 400, 9, 500)]})
    bw.write(out, episodes)
    assert version_of(out) == 1
    monkeypatch.setattr("batchwell.formats.hdf5.packed_writer.MAX_ITEM_BYTES", 1000)
    splits = {"train": episodes, "test": episodes.subset([1])}
    bw.write(out, splits, overwrite=True)
    assert version_of(out) == 2
    assert_holds(out, splits)
    assert_identical(bw.open(out, split="train").windows({"x": range(4)})[:], episodes.windows({"x": range(4)})[:])
    with h5py.File(out, "r+") as file:
        assert_identical(bw.open(file, split="train")[:], episodes[:])
        del file["_batchwell/x/row_1"]
    with pytest.raises(bw.DataError, match="damaged"):
        bw.open(out)


def test_a_window_of_a_varying_sample_reads_only_its_own_bytes(out):
    episodes = bw.from_arrays({"x": [noise(steps, 10) for steps in (3, 9000, 4, 7000)]})
    bw.write(out, episodes)
    rows, context = np.array([0, 5000, 8999, 12000]), ReadContext()
    windows = table_of(bw.open(out).windows({"x": range(3)})).columns["x"].read(rows, context)
    assert_identical(windows, episodes.windows({"x": range(3)})[rows]["x"])
    assert context.bytes_read == windows.nbytes


def test_a_varying_field_stays_a_list_when_its_shapes_happen_to_agree(out):
    data = bw.from_arrays({"x": [np.ones(2), np.zeros(2), np.ones(3)]}).subset([0, 1])
    splits = {"two": data, "one": data.subset([1]), "empty": data.subset([])}
    bw.write(out, splits)
    assert_holds(out, splits)


def test_any_text_round_trips(out):
    texts = ["", "plain", "é 漢 🙂", "nul\0inside", "bad \udcff byte", "json:[1]", "trailing \0"]
    data = bw.from_arrays({"text": texts, "pairs": np.array([["a", "json:"]] * 7), "plain": list("abcdefg")})
    bw.write(out, data)
    assert_holds(out, {"all": data})
    with h5py.File(out) as file:
        assert file["plain"].asstr()[:].tolist() == list("abcdefg")
        assert file["text"].asstr()[2] == texts[2]


def test_any_names_round_trip(out):
    names = ["z", "a/b", "a", "/data/x", "data_x", "", ".", "_batchwell", "nul\0", "\udcff", "é", "z/y"]
    data = bw.from_arrays({name: [np.full(size, place) for size in (1, 2)] for place, name in enumerate(names)})
    splits = {"é[1]+x": data, "b": data.subset([1])}
    bw.write(out, splits)
    assert_holds(out, splits)


def test_splits_may_differ_in_their_fields_and_types(out):
    train = bw.from_arrays({"x": np.ones((3, 2), np.float32), "y": np.arange(3)})
    splits = {"train": train, "test": bw.from_arrays({"x": np.zeros((2, 5, 1), np.uint8)}), "val": train.subset([2, 0])}
    bw.write(out, splits)
    assert_holds(out, splits)


def test_fuel_splits_that_overlap_lack_sources_or_differ_in_length_are_kept(out):
    source = DATA / "fuel/overlap.hdf5"
    bw.write(out, bw.open(source))
    for split in set(bw.open(source).splits) - {"unequal"}:
        assert_identical(bw.open(out, split=split)[:], bw.open(source, split=split)[:])
    for name in ("features", "targets"):
        found, expected = (bw.open(path, split="unequal", fields=[name])[:] for path in (out, source))
        assert_identical(found, expected)


def test_descriptions_may_outgrow_an_ordinary_attribute(out):
    data = bw.from_arrays({f"a field with a long name, number {n}": np.arange(2) for n in range(60)})
    splits = {f"split {n}": data for n in range(16)}
    bw.write(out, splits)
    with h5py.File(out) as file:
        assert file.attrs["split"].nbytes > 1 << 16
    assert bw.open(out).splits == tuple(splits)


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_the_layout_is_fuels_with_rows_that_are_read_alone(compression, out):
    x, ragged = noise(5, 3, 8, 8), [noise(size, 2) for size in range(1, 6)]
    data = bw.from_arrays({"x": x, "y": np.arange(5), "r": ragged}, axes={"x": "chw", "r": "hw"})
    splits = {"train": data.subset([4, 0, 2]), "test": data.subset([1])}
    bw.write(out, splits, compression=compression)
    assert_holds(out, splits)
    with h5py.File(out) as file:
        lines = [line for line in file.attrs["split"] if line["source"] == b"x"]
        assert [(line["split"], line["start"], line["stop"]) for line in lines] == [(b"train", 0, 3), (b"test", 3, 4)]
        assert all(line["available"] and not line["indices"] for line in lines)
        np.testing.assert_array_equal(file["x"], x[[4, 0, 2, 1]])
        assert [axis.label for axis in file["x"].dims] == ["batch", "channel", "height", "width"]
        assert (file["x"].compression, file["x"].chunks) == (compression, compression and (1, 3, 8, 8))
        assert file["y"].chunks is None
        np.testing.assert_array_equal(file["r"][0].reshape(file["r"].dims[0]["shapes"][0]), ragged[4])
        assert file["r"].dims[0]["shape_labels"][:].tolist() == [b"height", b"width"]


@pytest.mark.parametrize("options", [{}, {"mode": "L"}, {"mode": "unchanged"}, {"exif": True}, {"decode": False}])
def test_images_stay_encoded_and_decode_as_before(options, tmp_path, out):
    root = image_folder(tmp_path / "images")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(8, 16, 3)).save(root / "dog/turned.jpg", exif=exif)
    data = bw.open(root, **options)
    bw.write(out, data)
    assert_holds(out, {"all": data})
    files = [(root / path).read_bytes() for path in data[:]["path"]]
    with h5py.File(out) as file:
        assert [row.tobytes() for row in file["image"]] == files
    assert [row.tobytes() for row in bw.open(out, decode=False)[:]["image"]] == files
    for later in ({"mode": "L", "exif": False}, {"mode": "RGB", "exif": True}):
        assert_identical(bw.open(out, decode=True, **later)[:], bw.open(root, **later)[:])


def test_masks_and_16_bit_images_keep_their_values(tmp_path, out):
    for name in ("deep", "masks"):
        (tmp_path / name).mkdir()
    (tmp_path / "deep/a.png").write_bytes(png(noise(4, 5).astype(np.uint16) * 200))
    palette = Image.fromarray(noise(4, 5) % 3).convert("P")
    palette.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0])
    palette.save(tmp_path / "masks/a.png")
    masks = bw.open(tmp_path / "masks", fields={"mask": "image"}, kinds={"mask": "mask"})
    data = bw.zip(bw.open(tmp_path / "deep", mode="unchanged"), masks)
    bw.write(out, data)
    assert_holds(out, {"all": data})


def test_images_that_decode_in_different_ways_are_stored_decoded(tmp_path, out):
    images = bw.open(image_folder(tmp_path / "images"), fields=["image"])
    data = bw.concat([images, bw.from_arrays({"image": noise(2, 4, 4, 3)})])
    bw.write(out, data)
    assert_holds(out, {"all": data})


def test_a_packed_file_packs_again(tmp_path, out):
    bw.write(out, bw.open(DATA / "packed/version1.h5"))
    assert_holds(out, splits_of(bw.open(DATA / "packed/version1.h5")))


def test_each_chunk_is_decoded_once_in_bounded_memory(tmp_path, out, monkeypatch):
    monkeypatch.setattr("batchwell.dataset.blocks._RUN_BYTES", 1 << 16)
    monkeypatch.setattr("batchwell.dataset.blocks.core_share", lambda: 2)
    x = np.arange(4000 * 1024, dtype=np.float32).reshape(4000, -1)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(50, 256), compression=1)
        file.create_dataset("y", data=np.arange(4000), chunks=(1500,), compression=1)
    order = np.random.default_rng(0).permutation(4000)
    data = bw.open(tmp_path / "in.h5").subset(order)
    data[:2]
    decoded, read = [], ChunkedColumn.read_region

    def counting(self, rows, context, region):
        decoded.extend((self.field.shape, block) for block in set(self.blocks(rows).tolist()))
        return read(self, rows, context, region)

    monkeypatch.setattr(ChunkedColumn, "read_region", counting)
    tracemalloc.start()
    bw.write(out, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(decoded) == len(set(decoded)) == 83
    assert peak < x.nbytes / 2
    assert_identical(bw.open(out)[:], {"x": x[order], "y": order})


def test_the_same_data_gives_the_same_bytes(tmp_path, out):
    data = bw.open(image_folder(tmp_path / "images"))
    bw.write(out, data)
    bw.write(tmp_path / "again.h5", data)
    assert out.read_bytes() == (tmp_path / "again.h5").read_bytes()


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, out):
    data = bw.from_arrays({"x": np.arange(3)})
    splits = bw.open(hdf5_file(tmp_path / "in.h5", {"train/x": [1], "test/x": [2]}))
    for arguments, options, error, words in [
        ((out, {}), {}, ValueError, "no splits"),
        ((out, {"train": np.arange(3)}), {}, TypeError, "from_arrays"),
        ((out, {"": data}), {}, ValueError, "name of a split"),
        ((out, {1: data}), {}, TypeError, "must be text"),
        ((out, {"train": splits}), {}, bw.DataError, "has the splits"),
        ((out, bw.from_arrays({"x": np.zeros(2, [("a", "O")])})), {}, TypeError, "cannot hold"),
        ((out, data), {"compression": "zip"}, ValueError, "gzip"),
        ((tmp_path, data), {"overwrite": True}, ValueError, "folder"),
        ((tmp_path / "no/out.h5", data), {}, FileNotFoundError, "does not exist"),
    ]:
        with pytest.raises(error, match=words):
            bw.write(*arguments, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5"]
