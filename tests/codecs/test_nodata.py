import numpy as np
import pytest
import tifffile

import batchwell as bw
from tests.support import assert_same

LOWEST = float(np.finfo("f4").min)


def opened(folder, values, text):
    tifffile.imwrite(folder / "a.tif", values, photometric="minisblack", extratags=[(42113, "s", 0, text)])
    return bw.open({"image": "{id}.tif"}, root=folder)[0]["image"]


@pytest.mark.parametrize(
    ("dtype", "text", "stored"),
    [
        ("f4", "-9999", -9999),
        ("f8", "0", 0),
        ("f4", "-99.9", -99.9),
        ("f4", "-3.40282e+38", LOWEST),
        ("f4", "nan", np.nan),
    ],
)
@pytest.mark.parametrize("shape", [(4, 6), (2, 4, 6)])
def test_gdals_nodata_is_nan_in_floats(tmp_path, dtype, text, stored, shape):
    values = np.arange(1, np.prod(shape) + 1, dtype=dtype).reshape(shape)
    is_gap = values % 5 == 0
    assert_same(opened(tmp_path, np.where(is_gap, stored, values), text), np.where(is_gap, np.nan, values))


def test_integers_keep_their_nodata(tmp_path):
    values = np.arange(24, dtype="u2").reshape(4, 6)
    assert_same(opened(tmp_path, values, "0"), values)


def test_nodata_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(bw.DataError, match=r"a\.tif.*no data is 'none'"):
        opened(tmp_path, np.ones((4, 6), "f4"), "none")
