"""The ways in which Batchwell is timed. Each takes a workload's `task`: a function from its folder to a `Task`."""

import itertools
import warnings

import batchwell as bw
from benchmarks.rows import Contender, Row, Target
from benchmarks.timing import BATCH, WORKERS, steady, whole_epochs

FILES, CACHE, FIRST_EPOCH = "from files", "from the cache", "first epoch"
NO_CACHE = {"memory": 1}
# Only tokens has a longer epoch, and by then it has read every part of its file many times.
_MOST_FILLING_BATCHES = 2000


class Task:
    """An open dataset, and the arguments of its loader."""

    def __init__(self, dataset, **arguments):
        self.dataset = dataset
        self.arguments = {"batch_size": BATCH, "shuffle": True, "seed": 0, "num_workers": WORKERS, **arguments}

    def loader(self, **options):
        # A small `memory` holds few blocks, and the loader says so.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return bw.Loader(self.dataset, **self.arguments | options)

    def epoch(self, **options):
        """Return an epoch that iterates over the same loader each time."""
        loader = self.loader(**options)
        return lambda: map(_batch_size, loader)

    def first_epoch(self):
        """Yield the batch sizes of a new loader, which starts with an empty cache."""
        with self.loader() as loader:
            yield from map(_batch_size, loader)


def _batch_size(batch):
    if isinstance(batch, dict):
        return len(next(iter(batch.values())))
    return len(batch[0] if isinstance(batch, tuple) else batch)


def batchwell(task, needs=None, **options):
    """One loader with these options, in steady state."""
    return Contender(lambda root: steady(task(root).epoch(**options)), needs, is_ours=True)


def from_files(task, needs=None, **options):
    """A loader that can cache nothing. Only for rows that are read alone, whose order is the same in any memory."""
    return batchwell(task, needs, **NO_CACHE, **options)


def first_epoch(task):
    """A new default loader for each epoch. Making and closing it is timed, and opening the data is not."""
    return Contender(lambda root: whole_epochs(task(root).first_epoch), is_ours=True)


def from_cache(task, needs=None):
    """A default loader, from its second epoch on."""

    def prepare(root):
        epoch = task(root).epoch()
        sum(itertools.islice(epoch(), _MOST_FILLING_BATCHES))
        return steady(epoch)

    return Contender(prepare, needs, is_ours=True)


def files_and_cache(task, needs=None, in_blocks=False):
    """Return both contenders. Less memory would change the order of data `in_blocks`, so that takes new loaders."""
    return {FILES: first_epoch(task) if in_blocks else from_files(task, needs), CACHE: from_cache(task, needs)}


def decoding_row(data, task, others, *targets):
    """Return the row of a workload that mostly decodes images. `others` has its peers and its floor."""
    variants = {FIRST_EPOCH: first_epoch(task), "1 worker": from_files(task, num_workers=1)}
    usual_targets = (Target(FIRST_EPOCH, None, FILES), Target(FILES, 1.7, "1 worker"), Target(FILES, None, "floor"))
    return Row(data, files_and_cache(task) | variants | others, targets + usual_targets)
