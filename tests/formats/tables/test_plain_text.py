"""With format="text", the rows are the lines that Python's own text files give."""

import bz2
import gzip
import lzma
import zlib

import pyarrow as pa
import pytest

import batchwell as bw
from batchwell.formats.tables import splitting
from tests.support import refused

LINES = ["a,b", "", " café, \t", '{"n": 1}', "```", "", "the end"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, lambda data: pa.compress(data, "zstd", asbytes=True)])
@pytest.mark.parametrize("has_last_end", [False, True])
def test_each_line_is_a_row(tmp_path, monkeypatch, line_end, encoding, compress, has_last_end):
    monkeypatch.setattr(splitting, "_PIECE_BYTES", 4)
    (path := tmp_path / "a.txt").write_bytes(
        compress((line_end.join(LINES) + line_end * has_last_end).encode(encoding))
    )
    assert bw.open(path, format="text")[::-1] == {"text": LINES[::-1]}


@pytest.mark.parametrize(("suffix", "compress"), [("bz2", bz2.compress), ("xz", lzma.compress)])
def test_a_corpus_may_be_in_bzip2_or_xz(tmp_path, suffix, compress):
    (tmp_path / f"en.txt.{suffix}").write_bytes(compress(b"hello\n") + compress(b"there\n"))
    assert bw.open(tmp_path, format="text")[:] == {"text": ["hello", "there"]}


def test_other_bytes_are_no_text(tmp_path):
    (tmp_path / "a.txt").write_bytes(zlib.compress(str(list(range(999))).encode()))
    with pytest.raises(bw.DataError, match="not a text file"):
        bw.open(tmp_path / "a.txt", format="text")


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["train-0.txt", "train-1.txt"], "test": ["test.txt"], "README": ["README.txt"]},
        {"train": ["wiki.train.raw"], "validation": ["wiki.valid.raw"], "notes": ["notes.txt"]},
        {"train": ["train/the_test.txt"], "test": ["test/emma.txt"]},
        {"all": ["changes.txt", "emma.txt", "license_to_kill.txt", "night_train.txt", "the_test.txt"]},
    ],
)
def test_every_text_file_is_read_and_a_word_in_a_title_is_no_split(tmp_path, splits):
    for name in (name for names in splits.values() for name in names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    data = bw.open(tmp_path, format="text")
    assert {split: data.split(split)[:]["text"] for split in data.splits or ["all"]} == splits


@pytest.mark.parametrize("text", ["Hello, world\nIt was, he said\n", "Hello there\nit was he\n", "One line"])
def test_prose_names_the_format(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(bw.DataError, match="format='text'"):
        bw.open(tmp_path / "a.txt")
    assert [data[:]["text"] for data in refused(tmp_path)] == [text.splitlines()]


def test_a_bad_byte_is_an_error_of_its_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("é\n".encode() + b"\xe9\nb")
    data = bw.open(path, format="text")
    assert data[[0, 2]] == {"text": ["é", "b"]}
    with pytest.raises(bw.DataError, match=r"a\.txt, line 2: .*encoding="):
        data[:]
    assert bw.open(path, format="text", encoding="latin-1")[1] == {"text": "é"}
    with pytest.warns(bw.LayoutWarning, match="1 rows are left out.*line 2"):
        assert bw.open(path, format="text", missing="drop")[:] == {"text": ["é", "b"]}


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"")
    with pytest.raises(bw.DataError, match="no rows"):
        bw.open(tmp_path / "a.txt", format="text")
