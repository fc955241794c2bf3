import os

import numpy as np
import pytest

import batchwell as bw
from tests.formats.test_netcdf3 import save, weather

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", "300"))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", "0"))
NUMBERS = [0, 1, 2, 3, 5, 6, 7, 11, 64, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1]


def mutate(content, rng):
    """Change some bytes or some of the numbers of 32 bits, of which a header mostly consists."""
    content = bytearray(content)
    for place in rng.integers(4, len(content) * 2 // 3, rng.integers(1, 3)):
        if rng.random() < 0.5:
            content[place] = rng.integers(256)
        else:
            content[place // 4 * 4 : place // 4 * 4 + 4] = int(rng.choice(NUMBERS)).to_bytes(4)
    return bytes(content[: rng.integers(4, len(content))] if rng.random() < 0.1 else content)


@pytest.mark.parametrize(("format", "unlimited"), [("NETCDF3_CLASSIC", ("time",)), ("NETCDF3_64BIT", ())])
def test_damaged_files_are_refused_or_read_soundly(tmp_path, format, unlimited):
    rng, refused = np.random.default_rng(SEED), 0
    content = save(weather(), tmp_path / "a.nc", format, unlimited).read_bytes()
    for round_number in range(ROUNDS):
        (path := tmp_path / f"mutant{round_number}.nc").write_bytes(mutate(content, rng))
        try:
            with bw.open(path, records="/" if round_number % 4 == 0 else None) as data:
                batch = data[:1000]
        except bw.DataError:
            refused += 1
        else:
            assert all(len(values) == min(len(data), 1000) for values in batch.values())
        path.unlink()
    assert 0 < refused < ROUNDS
