"""Tests the inputs and labels of language models, against transformers' flattening collator and a real model."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.text.documents import documents, in_memory

DOCUMENTS = bw.from_arrays({"tokens": [np.array([1, 2, 3], np.uint16), np.array([4, 5], np.uint16)]})
TOKENS = {"tokens": [np.arange(1, 4), np.arange(1, 6), np.arange(1, 3)]}


def batch_of(data, *stages, **options):
    return next(iter(bw.Loader(data, len(data), transforms=list(stages), **options)))


def as_lists(batch):
    return {name: np.asarray(values).tolist() for name, values in batch.items()}


def collated(pieces):
    transformers = pytest.importorskip("transformers")
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_tensors="np")
    return collator([{"input_ids": piece.tolist(), "labels": (piece + 1).tolist()} for piece in pieces])


@pytest.mark.parametrize("seed", range(6))
def test_flat_batches_equal_the_flattening_collator(seed, tmp_path):
    rows = documents(np.random.default_rng(seed), 12)
    data = bw.zip(in_memory(rows, tmp_path), in_memory([row + 1 for row in rows], tmp_path).rename({"tokens": "y"}))
    stage, packed = T.NextToken(labels="y", flat=True), data.sequences(["tokens", "y"], 10 + seed)
    stored = packed[:]
    pieces = np.split(stored["tokens"].ravel(), np.flatnonzero(stored["position"].ravel() == 0)[1:])
    for batch, expected in ((batch_of(packed, stage), pieces), (batch_of(data, stage), filter(len, rows))):
        assert as_lists(batch) == as_lists(collated(expected))
        assert [batch[name].dtype for name in ("input_ids", "labels", "cu_seq_lens_q")] == ["int64", "int64", "int32"]
        assert type(batch["max_length_k"]) is int


def test_padding_is_ignored_and_is_a_piece_of_its_own():
    packed = DOCUMENTS.sequences("tokens", 7, whole=True)
    assert as_lists(batch_of(packed, T.NextToken())) == {
        "input_ids": [[1, 2, 3, 4, 5, 0, 0]],
        "labels": [[-100, 2, 3, -100, 5, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1]],
    }
    flat = batch_of(packed, T.NextToken(flat=True))
    assert (flat["cu_seq_lens_k"].tolist(), flat["max_length_q"]) == ([0, 3, 5, 7], 3)


def test_shifting_pairs_each_input_with_the_next_token():
    assert as_lists(batch_of(DOCUMENTS.sequences("tokens", 2, overlap=1, seed=None), T.NextToken(shift=True))) == {
        "input_ids": [[1, 2], [3, 4]],
        "labels": [[2, 3], [-100, 5]],
        "position_ids": [[0, 1], [0, 0]],
    }
    flat = as_lists(batch_of(DOCUMENTS, T.NextToken(shift=True, flat=True)))
    assert [flat["input_ids"], flat["labels"], flat["cu_seq_lens_q"]] == [[[1, 2, 4]], [[2, 3, 5]], [0, 2, 3]]


def test_an_attention_mask_marks_the_padding_of_rows_that_are_not_packed():
    padding = {"tokens": [T.PadToLongest(9, side="left", mask="attention_mask")]}
    assert as_lists(batch_of(DOCUMENTS, padding, T.NextToken())) == {
        "input_ids": [[1, 2, 3], [9, 4, 5]],
        "attention_mask": [[1, 1, 1], [0, 1, 1]],
        "labels": [[-100, 2, 3], [-100, -100, 5]],
        "position_ids": [[0, 1, 2], [0, 0, 1]],
    }


def test_a_model_gives_packed_documents_the_loss_that_each_has_alone():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, use_cache=False, **sizes))
    batch = batch_of(DOCUMENTS.sequences("tokens", 7, whole=True), T.NextToken(), to="torch")
    alone = [torch.tensor(row[None].astype(int)) for row in DOCUMENTS.column("tokens")]
    expected = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone) / 3
    assert torch.isclose(model(**batch).loss, expected, atol=1e-6)


def test_batches_are_the_same_on_any_workers(tmp_path):
    packed = in_memory(documents(np.random.default_rng(0), 300), tmp_path).sequences("tokens", 16, whole=True)
    for stage in (T.NextToken(shift=True), T.NextToken(flat=True)):
        loaders = (bw.Loader(packed, 5, True, seed=0, transforms=stage, num_workers=count) for count in (0, 2))
        assert_same(*map(list, loaders))


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ([T.NextToken()], "varies in length"),
        ([{"tokens": T.PadToLongest(length=4)}, T.NextToken()], "mask='attention_mask'"),
        ([{"tokens": T.PadToLongest(mask="attention_mask")}, T.NextToken(flat=True)], "Leave out the padding"),
        ([{"tokens": T.Cast("float32")}, T.NextToken(flat=True)], "whole numbers"),
        ([T.NextToken(flat=True), {"labels": T.Cast("int32")}], "Cast cannot follow NextToken"),
    ],
)
def test_refusals(stages, cause):
    with pytest.raises(ValueError, match=cause):
        batch_of(DOCUMENTS, *stages)


def test_labels_of_another_length_name_their_row():
    data = bw.zip(DOCUMENTS, bw.from_arrays({"y": [np.arange(3), np.arange(1)]}))
    with pytest.raises(bw.DataError, match="Row 1: 'y' has the length 1"):
        batch_of(data, T.NextToken(labels="y", flat=True))


def test_padding_under_another_name_is_refused():
    with pytest.raises(ValueError, match="mask='attention_mask'"):
        bw.Loader(bw.from_arrays(TOKENS), 2, transforms=[{"tokens": T.PadToLongest(length=6, mask="m")}, T.NextToken()])


def test_rows_that_were_padded_before_packing_keep_their_mask():
    data = bw.from_arrays({"tokens": [np.array([5, 6, 0, 0])], "attention_mask": [np.array([1, 1, 0, 0])]})
    (batch,) = bw.Loader(data.sequences(["tokens", "attention_mask"], 4), 1, transforms=T.NextToken())
    assert batch["labels"].tolist() == [[-100, 6, -100, -100]]


@pytest.mark.parametrize("is_packed", [False, True])
def test_rows_that_fill_a_last_batch_have_no_labels(is_packed):
    data = bw.from_arrays(TOKENS)
    rows = data.sequences("tokens", 5, whole=True) if is_packed else data
    (batch,) = bw.Loader(rows, 4, pad_last=True, transforms=T.NextToken(flat=True))
    assert np.count_nonzero(batch["labels"] != -100) == 2 + 4 + 1


def test_labels_are_neither_overwritten_nor_padded_with_a_token():
    data = bw.from_arrays(TOKENS | {"labels": TOKENS["tokens"]})
    with pytest.raises(ValueError, match="labels='labels'"):
        bw.Loader(data.sequences(["tokens", "labels"], 4), 1, transforms=T.NextToken())
    with pytest.raises(ValueError, match="-100"):
        bw.Loader(data, 3, transforms={("tokens", "labels"): T.PadToLongest(mask="attention_mask")})
    padding = T.PadToLongest({"labels": -100}, mask="attention_mask")
    (batch,) = bw.Loader(data, 3, transforms={("tokens", "labels"): padding})
    assert (batch["tokens"][2].tolist(), batch["labels"][2].tolist()) == ([1, 2, 0, 0, 0], [1, 2, -100, -100, -100])
