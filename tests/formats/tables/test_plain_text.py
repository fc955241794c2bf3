"""With format="text", the rows are the lines that Python's own text files give."""

import gzip

import pyarrow as pa
import pytest

import batchwell as bw
from batchwell.formats.tables import splitting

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


def test_a_folder_has_splits_and_its_notes_are_no_rows(tmp_path):
    for name in ("train-1.txt", "train-0.txt", "test.txt", "README.txt"):
        (tmp_path / name).write_text(name)
    data = bw.open(tmp_path, format="text")
    assert {split: data.split(split)[:]["text"] for split in data.splits} == {
        "train": ["train-0.txt", "train-1.txt"],
        "test": ["test.txt"],
    }


def test_a_bad_byte_is_an_error_of_its_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("é\n".encode() + b"\xe9\nb")
    data = bw.open(path, format="text")
    assert data[[0, 2]] == {"text": ["é", "b"]}
    with pytest.raises(bw.DataError, match=r"a\.txt, line 2: .*encoding="):
        data[:]
    assert bw.open(path, format="text", encoding="latin-1")[1] == {"text": "é"}


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"")
    with pytest.raises(bw.DataError, match="no rows"):
        bw.open(tmp_path / "a.txt", format="text")
