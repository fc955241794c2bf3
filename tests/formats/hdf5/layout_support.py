"""Small files for the tests of layouts."""

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell.dataset.doubts import Ambiguous


def write(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def ramp(*shape, start=0, dtype="int32"):
    return (start + np.arange(np.prod(shape, dtype=int))).astype(dtype).reshape(shape)


def pasted(error):
    """The arguments that the message offers, read from its text as a user would copy them."""
    lines = [line for line in str(error).splitlines()[1:] if "  # " in line]
    choices = [eval(f"dict({line.rpartition('  # ')[0]})") for line in lines]
    assert choices
    assert choices == error.choices
    return choices


def each_choice(path, match=None, **arguments):
    """Open an ambiguous file in each way that its error offers."""
    with pytest.raises(Ambiguous, match=match) as caught:
        bw.open(path, **arguments)
    return [bw.open(path, **{**arguments, **choice}) for choice in pasted(caught.value)]
