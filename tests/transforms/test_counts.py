import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T

COUNTS = np.random.default_rng(0).poisson(0.7, (6, 40)) * (np.arange(6) != 2)[:, None]


def transformed(values, transform):
    (batch,) = bw.Loader(bw.from_arrays({"x": values}), 8, transforms={"x": transform}, output="x")
    return batch


@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("total", [None, 1e4])
def test_it_scales_each_sample_and_takes_the_logarithm(dtype, total):
    scaled = COUNTS if total is None else COUNTS * total / np.maximum(COUNTS.sum(axis=1, keepdims=True), 1)
    counts = COUNTS.astype(dtype)
    batch = transformed(counts, T.Log1p(total))
    assert batch.dtype == np.float32
    np.testing.assert_allclose(batch, np.log1p(scaled), rtol=1e-6)
    np.testing.assert_array_equal(counts, COUNTS)


def test_entries_give_what_their_dense_rows_do():
    dense = transformed(COUNTS, T.Log1p(100))
    for entries, row in zip(transformed([row[row > 0] for row in COUNTS], T.Log1p(100)), dense, strict=True):
        np.testing.assert_array_equal(entries, row[row > 0])


def test_a_negative_value_names_its_row_even_beside_nan():
    with pytest.raises(bw.DataError, match=r"Row 1: .*-0\.5 is negative"):
        transformed(np.float32([[1, 2], [np.nan, -0.5]]), T.Log1p())


def test_bad_arguments_and_fields_are_refused():
    for total in (0, -1, [1, 2], float("nan")):
        with pytest.raises(ValueError, match="total"):
            T.Log1p(total)
    with pytest.raises(ValueError, match="one number"):
        transformed(np.arange(3), T.Log1p(10))
    with pytest.raises(ValueError, match="cannot apply to text"):
        transformed(["a"], T.Log1p())
