"""Damaged JSON and text either raise DataError, or give each row as Python's own parser does."""

import gzip
import io
import json
import os
import random

import numpy as np
import pyarrow as pa
import pytest

import batchwell as bw
from batchwell.formats.tables import json_columns, json_types, splitting

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", "100"))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", "0"))

ROWS = [
    {"n": n, "text": 'a "é"\\', "ids": [n, 20], "grid": [[1.5], [2]], "meta": {"ok": True}, "chat": [{"role": "me"}]}
    for n in range(6)
]
TOKENS = [bytes([byte]) for byte in b'\0\n\r ",:.-\\[]{}e09\xff']
TOKENS += [b"9" * 30, b"9" * 5000, b"null", b"NaN", b"1e999", b"\xef\xbb\xbf", b"\\ud83d", b"[" * 2000, b'"n":1,']
VALUES = [None, True, 3, 2.5, 2**53 + 1, 2**70, "", "NA", "word", "2020-01-01", [], {}]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice([rng.choice(TOKENS), rng.choice(TOKENS), rng.randbytes(1), b"", data[other : other + 12]])
        data[at : at + rng.choice([0, 0, 1, 1, 2, 8, len(data)])] = new
    return bytes(data)


def varied(value, rng):
    """Return a sound value with a few parts replaced, dropped or nested."""
    if rng.random() < 0.03:
        other = rng.choice(VALUES)
        return rng.choice([other, other, [other], [value], {"k": other}])
    if isinstance(value, dict):
        return {key: varied(item, rng) for key, item in value.items() if rng.random() > 0.02}
    return [varied(item, rng) for item in value] if isinstance(value, list) else value


def agrees(sample, value):
    """Tell whether a sample is the value, or the blank or the text that stands for it."""
    sample = sample.tolist() if isinstance(sample, np.ndarray | np.generic) else sample
    if isinstance(sample, list) and isinstance(value, list):
        return len(sample) == len(value) and all(map(agrees, sample, value))
    if value in (None, "", "NA") and (sample in ("", [], None) or sample != sample):
        return True
    if isinstance(sample, str) and not isinstance(value, str):
        return sample in (str(value), json.dumps(value, ensure_ascii=False))
    return sample == value or str(sample) == str(value) or "\ufffd" in str(sample)


def member(value, keys):
    if not keys:
        return value
    if isinstance(value, list):
        return [member(item, keys) for item in value]
    return member(value.get(keys[0]), keys[1:]) if isinstance(value, dict) else None


def check(path, parse_row):
    try:
        data = bw.open(path)
    except bw.DataError:
        return
    for row in range(len(data)):
        try:
            sample = data[row]
        except bw.DataError:
            continue
        if parse_row and "\\ud" not in ascii(expected := parse_row(row)):
            assert {name.partition("/")[0] for name in sample} >= set(expected)
            for name, value in sample.items():
                assert agrees(value, member(expected, name.split("/"))), name


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(splitting, "_PIECE_BYTES", 150)
    monkeypatch.setattr(json_types, "DECIDING_ROWS", 3)
    monkeypatch.setattr(json_columns, "_LEAST_ARROW_BYTES", 0)


def test_rows_of_any_types(tmp_path):
    rng = random.Random(SEED)
    for round_number in range(ROUNDS):
        rows = [{key: varied(value, rng) for key, value in row.items()} for row in ROWS]
        path = tmp_path / f"{round_number}.json"
        path.write_text(rng.choice([json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))]))
        assert len(bw.open(path)) == len(rows)
        check(path, rows.__getitem__)


def test_mutated_lines(tmp_path):
    rng = random.Random(SEED)
    for round_number in range(ROUNDS):
        (path := tmp_path / f"{round_number}.jsonl").write_bytes(
            data := mutated("\n".join(map(json.dumps, ROWS)).encode(), rng)
        )
        lines = [line for line in data.replace(b"\xef\xbb\xbf", b"").splitlines() if line.strip()]
        is_comparable = data.isascii() and b"/" not in data and not data.lstrip().startswith(b"[")
        check(path, is_comparable and (lambda row: json.loads(lines[row])))  # noqa: B023


def test_mutated_token_lists(tmp_path):
    rng = random.Random(SEED)
    rows = [{"ids": [n, -100, 10**17] * 5, "x": {"ids": '\\"]'}, "labels": [7] * n * 4} for n in range(6)]
    text = "\n".join(json.dumps(row, separators=rng.choice([(",", ":"), (" ,\t", " : ")])) for row in rows).encode()
    for round_number in range(3 * ROUNDS):
        (path := tmp_path / f"{round_number}.jsonl").write_bytes(data := mutated(text, rng) if round_number else text)
        try:
            batch = bw.open(path, fields=["ids", "labels"])[:]
        except ValueError:
            assert round_number
            continue
        objects = [json.loads(line) for line in data.splitlines() if line.strip()] if data.isascii() else []
        for name, samples in batch.items():
            assert all(agrees(sample, row.get(name)) for sample, row in zip(samples, objects, strict=False))


def test_mutated_lists(tmp_path):
    rng = random.Random(SEED)
    for round_number in range(ROUNDS):
        (path := tmp_path / f"{round_number}.json").write_bytes(data := mutated(json.dumps(ROWS).encode(), rng))
        try:
            rows = json.loads(data.decode("ascii"))
        except (ValueError, RecursionError):
            rows = None
        check(path, isinstance(rows, list) and b"/" not in data and rows.__getitem__)


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_mutated_compressed_files(tmp_path, compression):
    rng, text = random.Random(SEED), "\n".join(map(json.dumps, ROWS)).encode()
    data = gzip.compress(text, mtime=0) if compression == "gzip" else pa.compress(text, "zstd", asbytes=True)
    for round_number in range(ROUNDS):
        (path := tmp_path / f"{round_number}.jsonl").write_bytes(mutated(data, rng))
        # Only gzip always has a checksum.
        check(path, compression == "gzip" and ROWS.__getitem__)


def test_mutated_text(tmp_path):
    rng = random.Random(SEED)
    for round_number in range(ROUNDS):
        (path := tmp_path / f"{round_number}.txt").write_bytes(data := mutated(b"one\r\ntwo\n\nthree\r" * 20, rng))
        try:
            lines = bw.open(path, format="text", encoding="utf-8")[:]["text"]
        except bw.DataError:
            continue
        expected = (line.removeprefix("\ufeff") for line in io.TextIOWrapper(io.BytesIO(data), "utf-8"))
        assert lines == [line.rstrip("\n") for line in expected if line]
