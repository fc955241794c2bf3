"""Features beyond those of the recorded datasets, and records that do not match their features."""

import zlib

import imagecodecs
import numpy as np
import pytest

import batchwell as bw
from batchwell.formats.columns import records as record_columns
from tests.formats.tfds import writers
from tests.formats.tfds.writers import field, image, node, raw_example, sequence, tensor, text, varint
from tests.support import assert_same

NO_INTEGERS = np.empty(0, int)


@pytest.fixture
def opened(tmp_path):
    """Open a dataset whose feature `x` is described by a node."""
    return lambda x, *records, **options: bw.open(writers.write(tmp_path, "tfrecord", {"x": x}, records), **options)


def pixels(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_keep_their_extremes(opened, dtype):
    values = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 1], dtype)
    assert_same(opened(tensor(dtype, (3,)), {"x": values})[0]["x"], values)


@pytest.mark.parametrize("dtype", ["int32", "float16"])
def test_long_lists(opened, dtype):
    values = np.random.default_rng(0).integers(-999, 999, (9000, 2)).astype(dtype)
    assert_same(opened(tensor(dtype, (None, 2)), {"x": values})[[0] * 20]["x"], [values] * 20)


def test_an_unknown_dimension_need_not_be_the_first(opened):
    values = np.arange(12).reshape(2, 3, 2)
    found = opened(tensor("int64", (2, None, 2)), {"x": values}, {"x": NO_INTEGERS}, {})[:]["x"]
    assert_same(found, [values, values[:, :0], values[:, :0]])


def test_numbers_may_be_unpacked_and_messages_joined(opened):
    unpacked = field(3, b"\x08" + varint(-1) + field(1, varint(300)) + b"\x08\x05")
    record = raw_example({"x": writers.feature([9])}) + b"\x10\x01" + raw_example({"y": b"", "x": unpacked})
    assert opened(sequence(tensor("int64")), record)[0]["x"].tolist() == [-1, 300, 5]
    floats = raw_example({"x": field(2, b"".join(b"\x0d" + np.float32(x).tobytes() for x in (1.5, 2)))})
    assert opened(tensor("float32", (2,)), floats)[0]["x"].tolist() == [1.5, 2]


def test_sequences_three_deep_and_of_fixed_lengths(opened):
    levels = {"x/ragged_row_lengths_0": [2, 0, 1], "x/ragged_row_lengths_1": [1, 0, 2]}
    found = opened(sequence(sequence(sequence(text()))), {"x/ragged_flat_values": ["a", "b", "c"], **levels})
    assert found[0]["x"] == [[["a"], []], [], [["b", "c"]]]
    record = {"x/ragged_flat_values": np.arange(12), "x/ragged_row_lengths_0": [3, 3]}
    expected = np.arange(12).reshape(2, 3, 2)
    assert_same(opened(sequence(sequence(tensor("int64", (2,)), 3)), record)[:]["x"], [expected])
    assert_same(opened(sequence(sequence(tensor("int64", (2,)), 3), 2), record)[:]["x"], expected[None])


def test_sequences_of_encoded_tensors(opened):
    first, second = pixels(2, 3), pixels(1, 4)
    record = {"x/value": [zlib.compress(first), zlib.compress(second)], "x/shape": [2, 3, 1, 4]}
    assert_same(opened(sequence(tensor("uint8", (None, None), "zlib")), record, {})[:]["x"], [[first, second], []])
    found = opened(sequence(tensor("uint8", (2, 3), "bytes")), {"x": [first.tobytes()] * 2}, {})[:]["x"]
    assert_same(found, [np.stack([first, first]), np.empty((0, 2, 3), np.uint8)])
    assert_same(opened(tensor("uint8", (None, 3), "bytes"), {"x": first.tobytes()})[0]["x"], first)


def test_a_large_zlib_tensor_of_unknown_length(opened):
    found = opened(tensor("uint8", (None,), "zlib"), {"x": zlib.compress(b"\7" * (20 << 20))})[0]["x"]
    assert found.shape == (20 << 20,)
    assert (found == 7).all()


def test_sequences_of_images_of_any_size(opened):
    frames = [pixels(2, 3, 3), pixels(4, 1, 3)]
    data = opened(sequence(image((None, None, 3))), {"x": list(map(imagecodecs.png_encode, frames))}, {})
    assert_same(data[:]["x"], [frames, []])
    empty = opened(sequence(image((2, 3, 3))), {"x": []})[0]["x"]
    assert_same(empty, np.empty((0, 2, 3, 3), np.uint8))


def test_a_float_image_of_any_size(opened):
    depth = np.array([[[0.5], [np.inf], [-1e-30]]], np.float32)
    data = opened(image((None, None, 1), "float32"), {"x": imagecodecs.png_encode(depth.view(np.uint8))})
    assert_same(data[:]["x"], [depth])


def test_a_labeled_image_is_a_mask(opened):
    mask = pixels(3, 3, 1)
    data = opened(image((3, 3, 1), name="labeled_image.LabeledImage"), {"x": imagecodecs.png_encode(mask)})
    assert data.fields["x"].kind == "mask"
    assert_same(data[0]["x"], mask)


def test_a_string_tensor_is_text_an_image_or_bytes(opened):
    assert opened(tensor("string", (2,)), {"x": ["é", ""]})[:]["x"] == [["é", ""]]
    picture = pixels(2, 2, 3)
    assert_same(opened(tensor("string"), {"x": imagecodecs.png_encode(picture)})[0]["x"], picture)
    assert [bytes(x) for x in opened(tensor("string"), {"x": b"a"}, {"x": b"\xff"})[:]["x"]] == [b"a", b"\xff"]
    late = opened(tensor("string"), *[{"x": b"a"}] * 20, {"x": b"\xff"})[-1]["x"]
    assert late.encode("utf-8", "surrogateescape") == b"\xff"


def test_translations_and_optional_tensors(opened):
    pair = node("translation_feature.Translation", "translation", languages=["de", "en"])
    assert opened(pair, {"x/de": "Hund", "x/en": "dog"})[0] == {"x/de": "Hund", "x/en": "dog"}
    found = opened(tensor("int32", optional=True), {}, {"x": 4})[:]["x"]
    assert_same(found, np.array([-(2**31), 4], np.int32))
    assert opened(tensor("string", optional=True), {}, {"x": "a"})[:]["x"] == ["", "a"]


@pytest.mark.parametrize(
    ("odd", "word"),
    [
        (node("audio_feature.Audio", "audio"), "Audio"),
        (sequence(node("video_feature.Video", "video")), "Video"),
        ({"pythonClassName": "mine.Tensor", "tensor": {"dtype": "int64"}}, "mine.Tensor"),
        (tensor("bfloat16"), "bfloat16"),
        (tensor("int64", (None, None)), "unknown dimensions"),
    ],
)
def test_an_unsupported_feature_is_named_and_can_be_left_out(tmp_path, odd, word):
    writers.write(tmp_path, "tfrecord", {"id": tensor("int64"), "odd": odd}, [{"id": 3, "odd": b"?"}])
    with pytest.raises(bw.DataError, match=rf"'odd' is .*{word}.*fields=\['id'\]"):
        bw.open(tmp_path)
    assert bw.open(tmp_path, fields={"number": "id"})[0] == {"number": 3}
    with pytest.raises(ValueError, match="Did you mean 'id'"):
        bw.open(tmp_path, fields=["idd"])


def test_fields_not_in_use_are_not_decoded(tmp_path):
    features = {"id": tensor("int64"), "image": image((2, 2, 3))}
    data = bw.open(writers.write(tmp_path, "array_record", features, [], [{"id": 3, "image": b"no picture"}]))
    assert data.select("id")[0] == {"id": 3}
    with pytest.raises(bw.DataError, match="00001-of-00002, record 0, feature 'image'"):
        data[0]


@pytest.mark.parametrize(
    ("x", "record", "problem"),
    [
        (tensor("int64"), {}, "is missing"),
        (tensor("int64"), {"x": [1, 2]}, "has 2 values, not 1"),
        (tensor("int64", (1 << 20, 1 << 19)), {"x": [1, 2]}, "over the limit"),
        (tensor("int64", (1 << 14, 1 << 14)), {"x": [1, 2]}, "has 2 values"),
        (tensor("int64"), {"x": 1.5}, "not a list of integers"),
        (tensor("uint8"), {"x": 256}, "does not fit uint8"),
        (tensor("bool", (1,), "bytes"), {"x": b"\2"}, "does not fit bool"),
        (tensor("int64", (None, 2)), {"x": [1, 2, 3]}, "do not make the shape"),
        (tensor("int16", (2,), "bytes"), {"x": b"abc"}, "3 bytes do not make the shape"),
        (tensor("uint8", (2,), "zlib"), {"x": zlib.compress(b"abcd")}, "larger than its shape"),
        (tensor("uint8", (2,), "zlib"), {"x": zlib.compress(b"ab")[:-2]}, "cut short"),
        (tensor("uint8", (None, None), "bytes"), {"x/value": b"ab", "x/shape": [-1, -2]}, "its shape is"),
        (tensor("uint8", (None, None), "bytes"), {"x/value": b"ab", "x/shape": [2]}, "one shape for each"),
        (sequence(sequence(text())), {"x/ragged_flat_values": ["a"], "x/ragged_row_lengths_0": [2, -1]}, "lengths"),
        (sequence(image((2, 2, 3))), {"x": [b"no picture"]}, ""),
        (tensor("int64"), raw_example({"x": field(3, field(1, b"\x80"))}), "is malformed"),
        (tensor("int64"), b"\x0a\x7f", "not a tf.train.Example"),
    ],
)
def test_a_record_that_does_not_match_is_named(opened, x, record, problem):
    with pytest.raises(bw.DataError, match=f"00000-of-00001, record 1.*{problem}"):
        opened(x, record, record)[1]


def test_a_small_field_of_many_records_is_read_in_parts(tmp_path, monkeypatch):
    features = {"id": tensor("int64"), "ids": sequence(tensor("int64")), "bulk": tensor("string")}
    records = [{"id": row, "ids": [row, row], "bulk": bytes(5000)} for row in range(20)]
    data = bw.open(writers.write(tmp_path, "tfrecord", features, records))
    rows = np.random.default_rng(0).integers(20, size=30)
    expected = data[rows]
    monkeypatch.setattr(record_columns, "_MOST_AT_ONCE", 0)
    monkeypatch.setattr(record_columns, "_PART_BYTES", 20_000)
    assert_same(data[rows], expected)
    assert_same(expected["id"], rows)
