import contextlib

import pytest

import batchwell as bw
from batchwell.ext import Location
from batchwell.formats.tfds.array_record import ArrayRecordShards
from tests.formats.tfds import writers
from tests.formats.tfds.mutation import generator, mutated, rounds
from tests.formats.tfds.writers import BLOCK

RECORDS = [b"", b"a" * 40, bytes(range(50)), b"bc", b"de" * 90]


def readable(path, content):
    """The records that can be read, by row."""
    path.write_bytes(content)
    found = {}
    with contextlib.suppress(bw.DataError):
        shards = ArrayRecordShards([Location(path).file()], [len(RECORDS)])
        for row in range(len(RECORDS)):
            with contextlib.suppress(bw.DataError):
                found[row] = writers.records_of(shards, [row, row])[0]
    return found


@pytest.mark.parametrize("group", [1, 2])
def test_a_mutated_file_gives_the_right_records_or_an_error(tmp_path, group):
    rng, content = generator(), writers.array_record(RECORDS, group)
    # The rest of the file is padding.
    regions = [(0, len(content[:BLOCK].rstrip(b"\0")))] * 3 + [(BLOCK, BLOCK + 110)]
    assert len(readable(tmp_path / "file", content)) == len(RECORDS)
    for _ in rounds(150):
        start, stop = regions[rng.integers(len(regions))]
        changed = content[:start] + mutated(content[start:stop], rng, resize=rng.random() < 0.1) + content[stop:]
        assert all(record == RECORDS[row] for row, record in readable(tmp_path / "file", changed).items())


def resealed(records, codec, rng):
    """A mutated chunk whose hashes match, so that the parsing behind them is reached."""
    data, count, size = writers.chunk_data(records, codec), len(records), sum(map(len, records))
    if rng.random() < 0.2:
        count, size = (int(rng.choice([number, 0, 1, number + 1, 2**55])) for number in (count, size))
    return writers.sealed(mutated(data, rng) if rng.random() < 0.9 else data, count, size)


@pytest.mark.parametrize("codec", [b"\0", b"z", b"b", b"s"], ids=repr)
@pytest.mark.parametrize("count", [1, 3])
def test_a_malformed_chunk_spoils_no_other(tmp_path, codec, count):
    rng = generator()
    groups = [RECORDS[start : start + count] for start in range(0, len(RECORDS), count)]
    chunks = list(map(writers.chunk, groups))
    for _ in rounds(25):
        bad = int(rng.integers(len(groups)))
        changed = [*chunks[:bad], resealed(groups[bad], codec, rng), *chunks[bad + 1 :]]
        found = readable(tmp_path / "file", writers.array_record_of_chunks(changed, list(map(len, groups))))
        assert all(found[row] == record for row, record in enumerate(RECORDS) if row // count != bad)


def test_a_malformed_footer_gives_whole_records_or_an_error(tmp_path):
    rng, chunks = generator(), [writers.chunk([record]) for record in RECORDS]

    def footer(entries):
        if rng.random() < 0.3:
            return resealed(entries, b"\0", rng)
        return writers.chunk([mutated(entry, rng) if rng.random() < 0.2 else entry for entry in entries])

    for _ in rounds(100):
        found = readable(tmp_path / "file", writers.array_record_of_chunks(chunks, [1] * len(chunks), footer))
        assert set(found.values()) <= set(RECORDS)
