"""TFRecord and ArrayRecord files that no metadata describes."""

import gzip
import pickle
import shutil

import numpy as np
import pytest

import batchwell as bw
from batchwell.formats.tfds import shards
from tests.formats.records.samples import COUNT, FOLDER, example, pixels
from tests.formats.tfds import writers
from tests.support import DATA, assert_same, refused

PLAIN = FOLDER / "tfrecord/plain"
SIGNATURE = (FOLDER / "array_record/examples.array_record").read_bytes()[:24]
CONTAINERS = {
    "tfrecord": writers.tfrecord,
    "gzip": lambda records: gzip.compress(writers.tfrecord(records)),
    "array_record": lambda records: SIGNATURE + writers.array_record(records)[len(SIGNATURE) :],
}


def expected(row):
    values = example(row)
    return {
        "image/encoded": pixels(row),
        "label": np.int64(values["label"][0]),
        "name": values["name"][0].decode(),
        "point": np.float32(values["point"]),
        "raw": np.frombuffer(values["raw"][0], np.uint8),
        "tokens": np.array(values["tokens"], np.int64),
        "words": [word.decode() for word in values["words"]],
    }


def written(path, rows, container="tfrecord"):
    path.write_bytes(CONTAINERS[container]([row if isinstance(row, bytes) else writers.example(row) for row in rows]))
    return path


@pytest.mark.parametrize(
    "source",
    [
        PLAIN / "train-*",
        sorted(PLAIN.glob("train-*")),
        FOLDER / "tfrecord/gzip",
        FOLDER / "tfrecord/zlib.tfrecord",
        [PLAIN / "train-00000-of-00002", FOLDER / "tfrecord/gzip/train-00001-of-00002.tfrecord.gz"],
        FOLDER / "array_record",
        FOLDER / "array_record/examples.array_record",
    ],
    ids=["glob", "list", "gzip", "zlib", "mixed", "array_record folder", "array_record"],
)
def test_values_are_what_the_writer_was_given(source):
    data = pickle.loads(pickle.dumps(bw.open(source)))
    rows = [5, 0, 3, 3, 1, 4, 2]
    batch = data[rows]
    assert len(data) == COUNT
    for place, row in enumerate(rows):
        assert_same({name: values[place] for name, values in batch.items()}, expected(row))
    assert [data.fields[name].shape for name in ("label", "point", "tokens")] == [(), (3,), (None,)]


def test_a_folder_has_splits_and_keeps_its_other_files_apart(tmp_path):
    folder = shutil.copytree(PLAIN, tmp_path / "set")
    for name in ("README", "train-00000-of-00002.idx", "labels.txt"):
        (folder / name).write_text("0 10\n")
    written(folder / "events.out.tfevents.1.host", [b"\x09" + bytes(8)])
    assert bw.open(folder, split="validation")[:]["label"].tolist() == [-1, 0]
    assert bw.open(folder, split="train[1shard]")[:]["label"].tolist() == [2, 3]
    assert bw.open(folder, split="train").with_source()[3:5]["file_row"].tolist() == [3, 0]


def test_a_folder_of_several_formats_is_refused(tmp_path):
    for name in ("tfrecord/gzip", "mds/zstd", "array_record"):
        shutil.copytree(FOLDER / name, tmp_path / name)
    assert [len(data) for data in refused(tmp_path, "several formats")] == [COUNT] * 3


def test_a_shard_that_is_absent_or_has_a_damaged_start_is_not_skipped(tmp_path):
    folder = shutil.copytree(PLAIN, tmp_path / "set")
    (folder / "train-00001-of-00002").write_bytes(bytes(range(100)))
    with pytest.raises(bw.DataError, match="00001-of-00002, record 0: the CRC of its length"):
        bw.open(folder, split="train")
    assert len(bw.open(folder, split="validation")) == 2
    (folder / "train-00001-of-00002").unlink()
    with pytest.raises(bw.DataError, match="1 of the 2 shards"):
        bw.open(folder, split="train")


@pytest.mark.parametrize("container", CONTAINERS)
def test_other_payloads_are_bytes(tmp_path, container):
    records = [b"0", b"", b'{"a": 1}', b"\n\x03abc"]
    data = bw.open(written(tmp_path / "records", records, container))
    assert [record.tobytes() for record in data[:]["data"]] == records


def test_sequence_examples_are_whole_bytes_and_examples_can_be():
    assert b"step" in bw.open(FOLDER / "tfrecord/sequences.tfrecord")[0]["data"].tobytes()
    record = bw.open(PLAIN / "train-00001-of-00002", parse=False)[0]["data"].tobytes()
    assert "naïve 4".encode() in record
    assert b"tokens" in record


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"id": 70}, "'box' is missing"),
        ({"id": 70, "box": [1.0] * 8}, "'box' has 8 values, not 4"),
        ({"id": 70, "box": [1] * 4}, "'box' is not a list of floats"),
        (b"\xff", "not a tf.train.Example"),
    ],
)
def test_a_later_record_that_differs_is_an_error_of_its_row(tmp_path, container, odd, cause):
    rows = [odd if row == 70 else {"id": row, "box": [0.5] * 4} for row in range(72)]
    data = bw.open(written(tmp_path / "boxes", rows, container))
    with pytest.raises(bw.DataError, match=f"boxes, record 70: .*{cause}"):
        data[68:]
    (batch,) = bw.Loader(data, 72, max_errors=1, num_workers=0)
    assert np.flatnonzero(~np.asarray(batch["valid"])).tolist() == [70]


def test_varying_names_the_features_that_may_be_missing_or_longer(tmp_path):
    path = written(tmp_path / "boxes", [{"id": 0, "box": [1, 2]}, {"id": 1, "box": [3]}, {"id": 2}])
    with pytest.raises(bw.DataError, match=r"record 2: the feature 'box' is missing.*varying="):
        bw.open(path)[:]
    assert [box.tolist() for box in bw.open(path, varying="box")[:]["box"]] == [[1, 2], [3], []]
    assert bw.open(path, varying=["box", "id"]).fields["id"].shape == (None,)
    with pytest.raises(ValueError, match="Did you mean 'box'"):
        bw.open(path, varying="boxes")
    with pytest.raises(ValueError, match="Did you mean 'box'"):
        bw.open(path, fields=["boxes"])


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_feature_that_the_first_records_lack_is_never_left_out_in_silence(tmp_path, container):
    path = written(tmp_path / "late", [*[{"a": 1}] * 99, {"a": 2, "b": 3}], container)
    with pytest.raises(bw.DataError, match=r"late, record 99: the record has the feature 'b'.*varying=.*fields="):
        bw.open(path)[:]
    assert bw.open(path, fields=["a"])[99] == {"a": 2}
    for _ in range(2):
        assert_same(bw.open(path, varying="b")[98:]["b"], [np.int64([]), np.int64([3])])


def test_a_feature_that_only_one_split_has_late_is_an_error_there(tmp_path):
    written(tmp_path / "train.tfrecord", [{"x": 1, "label": 1}])
    written(tmp_path / "test.tfrecord", [*[{"x": 1}] * 99, {"x": 1, "label": 3}])
    with pytest.raises(bw.DataError, match="record 99: the record has the feature 'label'"):
        bw.open(tmp_path, split="test")[:]
    assert bw.open(tmp_path, split="test", varying="label")[99]["label"].tolist() == [3]


@pytest.mark.parametrize("row", [1, 70])
def test_one_string_that_is_not_utf8_is_an_error_of_its_row(tmp_path, row):
    path = written(tmp_path / "a", [{"text": b"caf\xe9" if number == row else b"tea"} for number in range(71)])
    assert bw.open(path)[0] == {"text": "tea"}
    with pytest.raises(bw.DataError, match=f"a, record {row}: the feature 'text' is not valid UTF-8.*binary="):
        bw.open(path)[:]
    assert bw.open(path, binary="text")[row]["text"].tobytes() == b"caf\xe9"


def test_splits_share_shapes_and_one_may_lack_the_labels(tmp_path):
    written(tmp_path / "train.tfrecord", [{"x": [1], "label": 1}])
    written(tmp_path / "test.tfrecord", [{"x": [1, 2]}])
    written(tmp_path / "val.tfrecord", [])
    assert bw.open(tmp_path, split="train").fields["x"].shape == (None,)
    assert list(bw.open(tmp_path, split="test").fields) == ["x"]


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_truncated_file_is_refused(tmp_path, container):
    path = written(tmp_path / "cut", [{"id": row} for row in range(5)], container)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(bw.DataError, match=r"cut(, record [45])?.*truncated"):
        bw.open(path)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_bad_checksum_is_an_error_of_its_row_even_among_the_first(tmp_path, compress):
    content = writers.tfrecord([writers.example({"text": f"row {row}"}) for row in range(4)])
    (tmp_path / "bad").write_bytes(compress(content.replace(b"row 0", b"row 9")))
    data = bw.open(tmp_path / "bad")
    assert data[1:]["text"] == ["row 1", "row 2", "row 3"]
    with pytest.raises(bw.DataError, match="bad, record 0: its CRC"):
        data[:]


def test_compressed_records_cross_the_parts_that_are_inflated(tmp_path, monkeypatch):
    records = [np.random.default_rng(size).bytes(size) for size in (5, 0, 300, 1, 12, 90)]
    streams = [gzip.compress(writers.tfrecord(part)) for part in (records[:3], [], records[3:])]
    (tmp_path / "joined").write_bytes(b"".join(streams))
    for size in (1, 7, 16, 50, 1000):
        monkeypatch.setattr(shards, "_INFLATED_AT_ONCE", size)
        monkeypatch.setattr(shards, "_SCANNED_BYTES", size + 12)
        assert [record.tobytes() for record in bw.open(tmp_path / "joined")[::-1]["data"]] == records[::-1]


@pytest.mark.filterwarnings("ignore:.*The shuffle mixes only")
def test_a_compressed_file_is_inflated_once_an_epoch_when_memory_is_short(tmp_path):
    for shard in range(8):
        rows = [{"id": 50 * shard + row, "x": np.full(250, 0.5)} for row in range(50)]
        written(tmp_path / f"part-{shard}.gz", rows, "gzip")
    loader = bw.Loader(bw.open(tmp_path), 20, shuffle="blocks", memory=300_000, num_workers=0, seed=0)
    assert sorted(np.concatenate([batch["id"] for batch in loader])) == list(range(400))
    assert loader.stats()["bytes_decoded"] < 3 * 400 * 1050


def test_a_shard_of_tfds_opens_as_it_is_stored_when_the_format_is_given():
    shard = next(DATA.glob("tfds/tfrecord/imagenet_resized/*/*/*-train.tfrecord-00000*"))
    described = bw.open(shard.parent, split="train[0shard]")[:3]
    assert_same(np.stack(bw.open(shard, format="tfrecord")[:3]["image"]), described["image"])
