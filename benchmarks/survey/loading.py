"""Cases about the fixed costs of a sample, a batch and an epoch, over data in memory."""

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import batchwell as bw
from batchwell import transforms as T
from benchmarks.survey.cases import case, epoch, plain_epoch, smooth


@case
def own_function_per_sample(root, rng):
    values = smooth(rng, 20000, 64)
    ours = epoch(bw.from_arrays({"x": values}), 64, transforms={"x": [T.PerSample(np.negative)]})
    return ours, plain_epoch(lambda row: np.negative(values[row]), len(values), 64)


@case
def foreign_dataset(root, rng):
    data = TensorDataset(torch.from_numpy(smooth(rng, 20000, 64)), torch.arange(20000))
    theirs = DataLoader(data, 64, shuffle=True)
    return epoch(data, 64, to="torch"), lambda: sum(1 for _ in theirs)


@case
def arrays_in_memory(root, rng):
    x, y = smooth(rng, 200_000, 32), np.arange(200_000)
    order = rng.permutation(200_000)

    def plain():
        return [len(x[order[start : start + 32]]) + len(y[order[start : start + 32]]) for start in range(0, len(x), 32)]

    return epoch(bw.from_arrays({"x": x, "y": y}), 32), plain


@case
def many_short_epochs(root, rng):
    x = smooth(rng, 150, 4)
    ours = bw.Loader(bw.from_arrays({"x": x}), 32, shuffle=True)
    theirs = DataLoader(TensorDataset(torch.from_numpy(x)), 32, shuffle=True)
    return lambda: [list(ours) for _ in range(300)], lambda: [list(theirs) for _ in range(300)]
