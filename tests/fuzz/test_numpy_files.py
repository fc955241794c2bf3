import os

import numpy as np
import pytest

import batchwell as bw
from tests.support import assert_same

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", "300"))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", "0"))
ARRAYS = [
    np.arange(24, dtype=">i2").reshape(4, 6),
    np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
    np.array([(1, "ab"), (2, "é")], [("n", "i4"), ("text", "U2")]),
]


def mutate(content, rng):
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        place = rng.integers(len(content))
        content[place] = rng.choice(
            [rng.integers(256), content[place] ^ 1, rng.choice(list(b"0129(),-'<>|UOVS\0\xff"))]
        )
    return bytes(content[: rng.integers(1, len(content))] if rng.random() < 0.1 else content)


@pytest.mark.parametrize("writer", [np.save, np.savez, np.savez_compressed])
def test_damaged_files_are_refused_or_read_soundly(tmp_path, writer):
    rng = np.random.default_rng(SEED)
    originals = []
    for index, array in enumerate(ARRAYS):
        with open(tmp_path / str(index), "wb") as file:
            writer(file, array)
        originals.append(((tmp_path / str(index)).read_bytes(), bw.open(tmp_path / str(index))[:]))
    refused = 0
    for round_number in range(ROUNDS):
        content, expected = originals[round_number % len(originals)]
        path = tmp_path / f"mutant{round_number}"
        path.write_bytes(mutate(content, rng))
        try:
            with bw.open(path, format="numpy") as data:
                batch = data[:1000]
        except bw.DataError:
            refused += 1
        else:
            assert all(len(values) == min(len(data), 1000) for values in batch.values())
            if writer is np.savez_compressed:
                assert_same(list(batch.values()), list(expected.values()))
        path.unlink()
    assert refused
