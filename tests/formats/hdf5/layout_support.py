"""Small files for the tests of layouts."""

import h5py
import numpy as np


def write(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def ramp(*shape, start=0, dtype="int32"):
    return (start + np.arange(np.prod(shape, dtype=int))).astype(dtype).reshape(shape)


def groups(names, start=0):
    arrays = {}
    for row, name in enumerate(names, start):
        arrays |= {f"{name}/data": ramp(2, 3, start=row), f"{name}/target": row}
    return arrays


def targets(data):
    return data[:]["target"].tolist()
