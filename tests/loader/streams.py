"""What the loader's tests share."""

import numpy as np

import batchwell as bw
from batchwell import transforms as T

AUGMENT = {"x": [T.RandomCrop(8, 2), T.RandomHorizontalFlip(), T.ToFloat()]}
# Room for about half of the chunked file.
SMALL = 23_000
ORDERS = {
    "stored": {},
    "stored in blocks": {"memory": SMALL},
    "full": {"shuffle": True},
    "blocks": {"shuffle": True, "memory": SMALL},
    "function": {"sampler": lambda rng, epoch: rng.permutation(203)},
}


def augmented(data, batch_size, order, **options):
    return bw.Loader(data, batch_size, transforms=AUGMENT, **{"num_workers": 0, "seed": 0, **ORDERS[order], **options})


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def lists(loader):
    return [batch.tolist() for batch in loader]


def numbers(count):
    return bw.from_arrays({"x": np.broadcast_to(np.int8(0), count)}).with_index()
