import contextlib

import batchwell as bw
from batchwell.ext import Location
from batchwell.formats.tfds.shards import TFRecordShards
from tests.formats.tfds import writers
from tests.formats.tfds.mutation import generator, mutated, rounds


def test_a_mutated_file_gives_the_right_records_or_an_error(tmp_path):
    rng, path, sound = generator(), tmp_path / "file", 0
    records = [rng.bytes(size) for size in (0, 1, 8, 30, 0, 17, 64)]
    content = writers.tfrecord(records)
    for _ in rounds(300):
        path.write_bytes(mutated(content, rng))
        for row, expected in enumerate(records):
            with contextlib.suppress(bw.DataError):
                assert writers.records_of(TFRecordShards([Location(path).file()], [len(records)]), [row]) == [expected]
                sound += 1
    assert sound
