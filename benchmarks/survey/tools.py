"""Cases about what is done to a dataset before training."""

import torch

import batchwell as bw
from benchmarks.survey.cases import case


@case
def mean_std(root, rng):
    values = rng.integers(0, 255, (20000, 32, 32, 3), "u1")
    data = bw.from_arrays({"x": values})

    def plain():
        return torch.std_mean(torch.from_numpy(values).permute(3, 0, 1, 2).reshape(3, -1).float(), 1)

    return lambda: data.mean_std("x"), plain
