import pytest
from sklearn.datasets import load_digits

import batchwell as bw


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    return bw.from_arrays({"x": (x / 16).astype("f4"), "y": y})
