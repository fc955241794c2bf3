"""Shards that Mosaic's MDSWriter wrote."""

import io
import json
import pickle
import shutil
import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.formats.records.samples import COMPRESSIONS, COUNT, FOLDER, image_file, mds_sample, pixels
from tests.formats.tfds.writers import edit_json
from tests.support import assert_same

MDS = FOLDER / "mds"
LABELS = list(range(-2, COUNT - 2))


def rgb(image):
    return np.asarray((Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image).convert("RGB"))


def expected(row):
    values = {name: value for name, (_, value) in mds_sample(row).items()}
    conversions = {
        "blob": lambda data: np.frombuffer(data, np.uint8),
        "decimal": str,
        "half": np.float16,
        "jpeg": lambda image: rgb(image_file(np.asarray(image), "JPEG")),
        "object": lambda value: np.frombuffer(pickle.dumps(value, 4), np.uint8),
        "small": np.uint8,
        **dict.fromkeys(["depth", "mask"], np.asarray),
        **dict.fromkeys(["pil", "png"], rgb),
        **dict.fromkeys(["frames", "jpeg_array", "pil_list"], lambda images: list(map(rgb, images))),
    }
    return {name: conversions[name](value) if name in conversions else value for name, value in values.items()}


def write(folder, encoding, values):
    """One shard with one column, whose size varies."""
    samples = [struct.pack("<I", len(value)) + value for value in values]
    edges = np.cumsum([4 * (len(values) + 2), *map(len, samples)])
    shard = np.array([len(values), *edges], "<u4").tobytes() + b"".join(samples)
    entry = {"format": "mds", "samples": len(values), "raw_data": {"basename": "shard.mds", "bytes": len(shard)}}
    entry |= {"column_names": ["x"], "column_encodings": [encoding], "column_sizes": [None]}
    (folder / "shard.mds").write_bytes(shard)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [entry]}))
    return folder


def as_pil(image):
    return struct.pack("<III", *image.size, len(image.mode)) + image.mode.encode() + image.tobytes()


def test_every_encoding_gives_what_the_writer_was_given(monkeypatch):
    data = pickle.loads(pickle.dumps(bw.open(MDS / "kinds")))
    monkeypatch.setattr(pickle, "loads", None)
    rows = [5, 0, 3, 3, 1, 4, 2]
    batch = data[rows]
    for place, row in enumerate(rows):
        assert_same({name: values[place] for name, values in batch.items()}, expected(row))
    assert batch["fixed"].shape == (7, 2, 3)
    assert data.fields["mask"].kind == "mask"


def test_the_image_options_apply():
    grey = bw.open(MDS / "kinds", fields=["pil", "png", "frames"], mode="L")[1]
    for values in (grey["pil"], grey["png"], grey["frames"][0]):
        assert_same(values, np.asarray(Image.fromarray(pixels(1)).convert("L")))
    stored = bw.open(MDS / "kinds", fields=["png", "frames"], decode=False)[1]
    assert stored["png"].tobytes() == stored["frames"][0].tobytes() == image_file(pixels(1))
    with pytest.raises(bw.DataError, match=r"record 3, column 'pil': the image is of the mode L"):
        bw.open(MDS / "kinds", fields=["pil"], mode="unchanged")[:]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "RGBA", "CMYK", "YCbCr", "HSV"])
def test_raw_pictures_of_any_mode_are_rgb(tmp_path, mode):
    image = Image.fromarray(pixels(1) * 3).convert(mode)
    assert_same(bw.open(write(tmp_path, "pil", [as_pil(image)]))[0]["x"], rgb(image))
    assert_same(
        bw.open(tmp_path, mode="unchanged")[0]["x"],
        np.asarray(image).astype(bool if mode == "1" else "u1") * np.uint8(1),
    )


def test_bytes_that_are_image_files_are_decoded(tmp_path):
    assert_same(bw.open(write(tmp_path, "bytes", [image_file(pixels(2))]))[0]["x"], pixels(2))


@pytest.mark.parametrize("compression", [name.partition(":")[0] for name in COMPRESSIONS])
def test_every_compression(compression):
    data, rows = bw.open(MDS / compression), [5, 0, 1, 3, 3]
    assert_same(data[rows], bw.open(MDS / "kinds", fields=list(data.fields))[rows])


def test_a_plain_copy_stands_in_for_a_compressed_shard(tmp_path):
    folder = shutil.copytree(MDS / "zstd", tmp_path / "set")
    compressed = folder / "shard.00001.mds.zstd"
    compressed.with_suffix("").write_bytes(imagecodecs.zstd_decode(compressed.read_bytes()))
    assert_same(bw.open(folder / "*")[::-1], bw.open(MDS / "zstd")[::-1])
    compressed.unlink()
    assert bw.open(folder)[:]["label"].tolist() == LABELS


@pytest.mark.parametrize(
    ("source", "split", "rows"),
    [
        ("parts", "train", [0, 1, 2, 3]),
        ("parts", "validation", [4, 5]),
        ("parts/*", "val", [4, 5]),
        ("parts/train", None, [0, 1, 2, 3]),
        ("parts/train/index.json", "all[1shard]", [2, 3]),
        ("parts/val", None, [4, 5]),
        ("parts/train/*/*", None, [0, 1, 2, 3]),
        ("parts/train/1/shard.00000.mds", None, [2, 3]),
        (["parts/train/1/shard.00000.mds", "parts/train/0/index.json"], None, [2, 3, 0, 1]),
    ],
)
def test_folders_indexes_and_shards_give_each_sample_once(source, split, rows):
    data = bw.open([MDS / name for name in source] if isinstance(source, list) else MDS / source, split=split)
    assert data[:]["text"] == [f"naïve {row}" for row in rows]


def test_a_merged_index_beside_its_folders_is_not_read_twice():
    with pytest.raises(bw.DataError, match="come twice"):
        bw.open(MDS / "parts/train/*")


def test_a_folder_whose_writer_did_not_finish_is_refused(tmp_path):
    folder = shutil.copytree(MDS / "parts/val", tmp_path / "set")
    (folder / "1/index.json").unlink()
    with pytest.raises(bw.DataError, match=r"1/shard.00000.mds: no index.json"):
        bw.open(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda shard: shard["raw_data"].update(bytes=10_000), "shard.00001.mds: the shard has .* truncated"),
        (lambda shard: shard["raw_data"].update(basename="gone.mds"), "gone.mds: .* missing"),
        (lambda shard: shard["raw_data"].update(basename="../shard.mds"), "outside the index's folder"),
        (lambda shard: shard.update(samples=3), "shard.00001.mds: the shard holds 2 samples, but"),
        (lambda shard: shard.update(format="csv"), "of the format 'csv'"),
        (lambda shard: shard.update(compression="lz77"), "'lz77' is unknown"),
        (lambda shard: shard.pop("column_sizes"), "'column_sizes' is missing"),
        (lambda shard: shard["column_names"].reverse(), "shard.00001.mds: the columns are"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(tmp_path, change, cause):
    folder = shutil.copytree(MDS / "kinds", tmp_path / "set")
    edit_json(folder / "index.json", lambda index: change(index["shards"][1]))
    with pytest.raises(bw.DataError, match=cause):
        bw.open(folder)[:]


@pytest.mark.parametrize("algorithm", ["sha1", "xxh64"])
def test_the_hash_of_a_compressed_shard_is_checked(tmp_path, algorithm):
    pytest.importorskip("xxhash")
    folder = shutil.copytree(MDS / "snappy", tmp_path / "set")

    def keep_one(index):
        listed = index["shards"][1]["zip_data"]
        listed["hashes"] = {algorithm: listed["hashes"][algorithm]}

    edit_json(folder / "index.json", keep_one)
    assert bw.open(folder)[:]["label"].tolist() == LABELS
    shard = folder / "shard.00001.mds.snappy"
    shard.write_bytes(shard.read_bytes().replace("naïve".encode(), "NAïve".encode()))
    with pytest.raises(bw.DataError, match=f"00001.mds.snappy, records 0 to .: .*its {algorithm}"):
        bw.open(folder)[:]


@pytest.mark.parametrize(
    ("encoding", "sound", "bad", "cause"),
    [
        ("str", b"a", b"\xff", "not UTF-8"),
        ("json", b"1", b"{", "not as its encoding says"),
        ("str_int", b"1", b"9" * 30, "not as its encoding says"),
        ("ndarray:uint8", b"\x04\x01\x07", b"\x04\x02\x07", r"do not make the shape \(2,\)"),
        ("ndarray", b"\x08\x04\x01\x07", b"\x09\x04\x01\x07", "is int8"),
        ("pil", as_pil(Image.new("L", (2, 2))), as_pil(Image.new("L", (2, 2)))[:-1], "do not make a 2 x 2 image"),
        ("png", image_file(pixels(0)), image_file(pixels(0))[:-20], "truncated or damaged"),
        ("list[png]", bytes(8), struct.pack("<III", 0, 1, 5), "do not add up"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_an_error_of_its_row(tmp_path, encoding, sound, bad, cause):
    data = bw.open(write(tmp_path, encoding, [sound, bad, sound]))
    assert len(data[::2]["x"]) == 2
    with pytest.raises(bw.DataError, match=f"shard.mds, record 1, column 'x': .*{cause}"):
        data[:]


def test_sizes_that_do_not_add_up_and_offsets_that_fall(tmp_path):
    shard = write(tmp_path, "str", [b"a", b"bc", b"d"]) / "shard.mds"
    content = shard.read_bytes()
    shard.write_bytes(content.replace(b"\x02\0\0\0bc", b"\x03\0\0\0bc"))
    with pytest.raises(bw.DataError, match="record 1: the sizes of its columns"):
        bw.open(tmp_path)[:]
    shard.write_bytes(content[:12] + bytes(4) + content[16:])
    with pytest.raises(bw.DataError, match="record 1: its offsets are out of order"):
        bw.open(tmp_path)[:]
