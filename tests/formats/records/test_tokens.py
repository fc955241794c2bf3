"""The token files of llm.c and of Megatron."""

import os
import pickle
import shutil
import struct

import numpy as np
import pytest

import batchwell as bw
from batchwell.formats import tokens
from tests.formats.records.samples import DOCUMENTS, FOLDER
from tests.support import DATA

MEGATRON = FOLDER / "megatron"
WHOLE = [[token for sentence in document for token in sentence] for document in DOCUMENTS]
TOKENS = [token for document in WHOLE for token in document]


def write_llmc(path, values, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(struct.pack("<3i1012x", magic, version, len(values)) + np.array(values, dtype).tobytes())
    return path


def documents(data):
    return [document.tolist() for document in data[:]["tokens"]]


@pytest.fixture(params=["in memory", "mapped"])
def pair(request, tmp_path, monkeypatch):
    """A copy of the pair whose documents are split into sentences, checked two entries at a time."""
    monkeypatch.setattr(tokens, "_CHECKED_AT_ONCE", 2)
    if request.param == "mapped":
        monkeypatch.setattr(tokens, "_SMALLEST_MAPPED", 0)
    return [shutil.copy(MEGATRON / f"web_text_sentence{end}", tmp_path / f"web{end}") for end in (".bin", ".idx")]


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_llmc_shards_are_tokens_in_splits(tmp_path, magic, version, dtype):
    top = np.iinfo(dtype).max
    for name, values in {"train_000002": [top], "train_000001": [1, 2], "val_000000": [3]}.items():
        write_llmc(tmp_path / f"fineweb_{name}.bin", values, magic, version, dtype)
    (tmp_path / "tokenizer.bin").write_bytes(bytes(2000))
    for data in (bw.open(tmp_path, split="train"), bw.open(tmp_path / "*_train_*")):
        assert data[:]["tokens"].tolist() == [1, 2, top]
        assert data.fields["tokens"].dtype == dtype
    assert bw.open(tmp_path, split="validation")[:]["tokens"].tolist() == [3]


@pytest.mark.parametrize(("size", "row"), [(1024 + 9, 4), (1024 + 12, 5), (100, 0)])
def test_an_llmc_shard_of_another_size_is_refused(tmp_path, size, row):
    os.truncate(write_llmc(tmp_path / "shard.bin", range(5)), size)
    with pytest.raises(bw.DataError, match=f"shard.bin, row {row}: the header lists 5 tokens"):
        bw.open(tmp_path / "shard.bin")


def test_a_header_is_never_read_as_tokens(tmp_path):
    path = write_llmc(tmp_path / "shard.bin", range(5))
    for source, name in [(path, "llmc"), (MEGATRON / "web_text_document*", "megatron")]:
        for arguments in ({}, {"format": "binary"}):
            with pytest.raises(bw.DataError, match=f"format='{name}'"):
                bw.open(source, dtype="uint16", **arguments)
    assert bw.open(path, dtype="uint16", offset=1024)[:]["data"].tolist() == [0, 1, 2, 3, 4]
    assert len(bw.open(path, dtype="uint16", offset=0)) == 517
    assert bw.open(MEGATRON / "web_text_document.bin", dtype="uint16")[:]["data"].tolist() == TOKENS


@pytest.mark.parametrize("smallest_mapped", [0, 1 << 20])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("web_text_document", "u2"), ("web_text_sentence", "i4"), ("with_modes", "i4"), ("without_ends", "i8")],
)
def test_documents_are_what_megatrons_builder_was_given(monkeypatch, smallest_mapped, name, dtype):
    monkeypatch.setattr(tokens, "_SMALLEST_MAPPED", smallest_mapped)
    data = pickle.loads(pickle.dumps(bw.open(MEGATRON / f"{name}.idx")))
    assert documents(data) == WHOLE
    assert data.fields["tokens"].dtype == dtype


@pytest.mark.parametrize("name", ["web", "web.bin", "web.idx", "web*", "."])
def test_each_pair_opens_once(pair, name):
    assert documents(bw.open(pair[0].parent / name)) == WHOLE


def test_pairs_join_and_a_missing_half_is_refused(pair, tmp_path):
    for path in pair:
        shutil.copy(path, tmp_path / f"books_text_document{path.suffix}")
    assert documents(bw.open(tmp_path)) == 2 * WHOLE
    for name in ("books_text_document.idx", "web.bin"):
        (tmp_path / name).rename(tmp_path / "away.txt")
        with pytest.raises(bw.DataError, match=f"{name}: the file is missing"):
            bw.open(tmp_path)
        (tmp_path / "away.txt").rename(tmp_path / name)


# The index has 8 sequences: lengths from byte 34, first bytes from 66, and 7 edges of documents from 130.
@pytest.mark.parametrize(
    ("at", "content", "cause"),
    [
        (9, b"\x02", "version 1"),
        (17, b"\x07", "floats"),
        (17, b"\x08", "row 1: its tokens are listed at bytes 12 to 14 of web.bin, but those before end at 6"),
        (18, b"\x09", "its 9 sequences take"),
        (34 + 4 * 5, struct.pack("<i", -1), "row 4: its tokens"),
        (34 + 4 * 7, b"\x02", "row 5: its tokens are listed at bytes 124 to 132 of web.bin, which has 128"),
        (66 + 8 * 3, b"\x00", "row 2: its tokens"),
        (130, b"\x01", "row 0: the first document"),
        (130 + 8 * 3, b"\x00", "row 2: the document has the sequences 2 to 0"),
        (130 + 8 * 6, b"\x09", "row 5: the document has the sequences 6 to 9, of 8"),
    ],
)
def test_an_index_that_disagrees_is_refused(pair, at, content, cause):
    with open(pair[1], "r+b") as index:
        index.seek(at)
        index.write(content)
    with pytest.raises(bw.DataError, match=f"web.idx.*{cause}"):
        bw.open(pair[1])


@pytest.mark.parametrize(("size", "row"), [(0, 0), (40, 4), (127, 5), (132, 5)])
def test_a_bin_of_another_size_is_refused_even_after_a_sound_one(pair, size, row):
    bw.open(pair[0])
    os.truncate(pair[0], size)
    with pytest.raises(bw.DataError, match=f"web.idx, row {row}: .* of web.bin, which has {size}"):
        bw.open(pair[0])


def test_sequences_after_the_last_end_are_one_more_document(pair):
    content = bytearray(pair[1].read_bytes()[:-8])
    content[26] -= 1
    pair[1].write_bytes(content)
    assert documents(bw.open(pair[1])) == WHOLE


def test_a_mapped_index_is_checked_once_and_never_read_after_a_change(pair, monkeypatch, saved_indexes):
    monkeypatch.setattr(tokens, "_SMALLEST_MAPPED", 0)
    bw.open(pair[0])
    saved, data = saved_indexes(), bw.open(pair[0])
    assert (documents(data), len(saved), saved_indexes()) == (WHOLE, 1, saved)
    os.truncate(pair[1], 0)
    with pytest.raises(bw.DataError, match=r"web\.idx: the file was changed"):
        documents(data)


def test_documents_pack_into_sequences_across_pairs(pair, tmp_path):
    for path in pair:
        shutil.copy(path, tmp_path / f"books{path.suffix}")
    packed = bw.open(tmp_path).sequences("tokens", 8, seed=None)[:]
    assert packed["tokens"].ravel().tolist() == 2 * TOKENS
    assert packed["position"][0].tolist() == [0, 1, 2, 0, 0, 1, 2, 3]


def test_a_bin_without_its_index_is_not_left_out_of_a_folder(tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(DATA / f"writers/megatron/web_text_document{suffix}", tmp_path / f"a{suffix}")
    shutil.copy(tmp_path / "a.bin", tmp_path / "b.bin")
    with pytest.raises(bw.DataError, match=r"b\.idx: the file is missing"):
        bw.open(tmp_path)
