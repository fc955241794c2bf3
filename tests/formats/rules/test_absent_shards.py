"""A set of numbered shards is whole, and of one export."""

import numpy as np
import pandas as pd
import pytest

import batchwell as bw
from tests.formats.images.samples import values
from tests.support import write_hdf5

WRITERS = {
    "h5": write_hdf5,
    "npz": lambda path, columns: np.savez(path, **columns),
    "parquet": lambda path, columns: pd.DataFrame(columns).to_parquet(path),
}


@pytest.fixture(params=WRITERS)
def shards(request, tmp_path):
    def save(*counts):
        paths = [tmp_path / f"train-{number:05}-of-{total:05}.{request.param}" for number, total in counts]
        for path, (number, _) in zip(paths, counts, strict=True):
            WRITERS[request.param](path, {"x": [number]})
        return paths

    return save


def test_an_absent_shard_is_an_error_unless_that_is_meant(shards, tmp_path):
    paths = shards((0, 3), (2, 3))
    for source in (tmp_path, tmp_path / "train-*"):
        with pytest.raises(bw.DataError, match=r"1 of the 3 shards .* number 1.*missing='drop'"):
            bw.open(source)
        with pytest.warns(bw.LayoutWarning, match="1 of the 3 shards"):
            assert values(bw.open(source, missing="drop"), "x") == [0, 2]
    assert (values(bw.open(paths), "x"), values(bw.open(paths[1]), "x")) == ([0, 2], [2])


def test_shards_of_two_exports_are_an_error(shards, tmp_path):
    shards((0, 1), (0, 2), (1, 2))
    with pytest.raises(bw.DataError, match="of-00001"):
        bw.open(tmp_path)
