"""Tests that padding, empty results and nested values never end up as tokens or labels."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.support import DATA, assert_same

DOCUMENTS = {"tokens": [np.arange(1, 4), np.arange(1, 6), np.arange(1, 3)]}


def test_a_file_of_nothing_but_token_lists(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"ids": [1, -20, 3]}\n{"ids": []}\n')
    assert [ids.tolist() for ids in bw.open(tmp_path / "a.jsonl").column("ids")] == [[1, -20, 3], []]


def test_a_bin_without_its_index_is_not_left_out_of_a_folder(tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(DATA / f"writers/megatron/web_text_document{suffix}", tmp_path / f"a{suffix}")
    shutil.copy(tmp_path / "a.bin", tmp_path / "b.bin")
    with pytest.raises(bw.DataError, match=r"b\.idx: the file is missing"):
        bw.open(tmp_path)


def test_padding_under_another_name_is_refused():
    with pytest.raises(ValueError, match="mask='attention_mask'"):
        bw.Loader(
            bw.from_arrays(DOCUMENTS), 2, transforms=[{"tokens": T.PadToLongest(length=6, mask="m")}, T.NextToken()]
        )


def test_rows_that_were_padded_before_packing_keep_their_mask():
    data = bw.from_arrays({"tokens": [np.array([5, 6, 0, 0])], "attention_mask": [np.array([1, 1, 0, 0])]})
    (batch,) = bw.Loader(data.sequences(["tokens", "attention_mask"], 4), 1, transforms=T.NextToken())
    assert batch["labels"].tolist() == [[-100, 6, -100, -100]]


@pytest.mark.parametrize("is_packed", [False, True])
def test_rows_that_fill_a_last_batch_have_no_labels(is_packed):
    data = bw.from_arrays(DOCUMENTS)
    rows = data.sequences("tokens", 5, whole=True) if is_packed else data
    (batch,) = bw.Loader(rows, 4, pad_last=True, transforms=T.NextToken(flat=True))
    assert np.count_nonzero(batch["labels"] != -100) == 2 + 4 + 1


def test_labels_are_neither_overwritten_nor_padded_with_a_token():
    data = bw.from_arrays(DOCUMENTS | {"labels": DOCUMENTS["tokens"]})
    with pytest.raises(ValueError, match="labels='labels'"):
        bw.Loader(data.sequences(["tokens", "labels"], 4), 1, transforms=T.NextToken())
    with pytest.raises(ValueError, match="-100"):
        bw.Loader(data, 3, transforms={("tokens", "labels"): T.PadToLongest(mask="attention_mask")})
    padding = T.PadToLongest({"labels": -100}, mask="attention_mask")
    (batch,) = bw.Loader(data, 3, transforms={("tokens", "labels"): padding})
    assert (batch["tokens"][2].tolist(), batch["labels"][2].tolist()) == ([1, 2, 0, 0, 0], [1, 2, -100, -100, -100])


def test_an_empty_result_does_not_make_floats_of_ids():
    data = bw.from_arrays({"text": ["a b", "", "c"]})
    assert (
        data.cache(transforms={"text": T.PerSample(lambda text: list(text.encode()))}).fields["text"].dtype == "int64"
    )


def test_map_passes_chats_and_nulls_through(tmp_path):
    chats = [[{"role": "user", "content": None}], None, [{"role": "user", "content": "a"}, {"role": "tool"}]]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    data = bw.open(tmp_path / "a.jsonl", fields=["messages"])
    mapped = data.map(T.PerSample(lambda row: {**row, "turns": len(row["messages"] or ())}))
    assert mapped[:]["messages"] == chats
    assert mapped.column("turns").tolist() == [1, 0, 2]


def test_lengths_are_measured_again_once_they_prove_stale(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    np.save(tmp_path / "lengths.npy", lengths := np.tile([3, 5], 50))
    repeat = T.PerSample(lambda row: np.full(np.load(tmp_path / "lengths.npy")[row], row))

    def tokens():
        return bw.open(tmp_path / "a.npy").map({"data": repeat}).sequences("data", 1, seed=None).column("data").size

    assert tokens() == 400
    lengths[45] = 6
    np.save(tmp_path / "lengths.npy", lengths)
    with pytest.raises(bw.DataError, match="run the program again"):
        tokens()
    assert tokens() == 401


def test_decode_takes_a_list_of_bytes():
    pixels, file = np.arange(12, dtype="u1").reshape(2, 2, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    (batch,) = bw.Loader(bw.from_arrays({"image": [file.getvalue()]}), 1, transforms={"image": T.Decode()})
    assert_same(batch["image"][0], pixels)
