"""The objects of `batchwell.compat.fuel` whose pickles are recorded, and what is asked of each once it is loaded."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from batchwell.compat import fuel
from tests.released.inputs import RELEASED
from tests.released.recording import describe, digest


def pickle_path(name):
    return RELEASED / "pickles" / f"{name}.pkl"


def h5py_dataset(name="slices", splits=("train",), **options):
    return fuel.H5PYDataset(f"fuel/{name}.hdf5", splits, **options)


def pytables_dataset(name="blosc"):
    return fuel.PytablesDataset(f"fuel/pytables_{name}.h5", ("a", "b"), 3, 17, sources_in_file=("X", "y"))


def stream(dataset):
    return fuel.DataStream(dataset, fuel.ShuffledScheme(dataset.num_examples, 3, rng=np.random.RandomState(5)))


def under_way(iterator):
    next(iterator)
    return iterator


def with_epoch(data_stream):
    return data_stream, under_way(data_stream.get_epoch_iterator())


SCHEMES = {
    "sequential": lambda: fuel.SequentialScheme(10, 3),
    "shuffled": lambda: fuel.ShuffledScheme([9, 2, 4, 7, 1, 0, 5], 2, sorted_indices=True),
    "sequential-examples": lambda: fuel.SequentialExampleScheme(5),
    "shuffled-examples": lambda: fuel.ShuffledExampleScheme(7, rng=np.random.RandomState(2)),
}
PICKLES = {
    "h5py": h5py_dataset,
    "h5py-in-memory": lambda: h5py_dataset(subset=slice(2, 9), load_in_memory=True, sources=("targets",)),
    "h5py-index-lists": lambda: h5py_dataset("refs", ("train", "test"), subset=[0, 2, 3, 6], sort_indices=False),
    "h5py-vlen": lambda: h5py_dataset("vlen"),
    "h5py-vlen-in-memory": lambda: h5py_dataset("vlen", load_in_memory=True),
    "h5py-encoded": lambda: h5py_dataset("ilsvrc"),
    "pytables-blosc": pytables_dataset,
    "pytables-plain": lambda: pytables_dataset("plain"),
    "subset-slice": lambda: h5py_dataset().subsets[0],
    "subset-list": lambda: h5py_dataset("refs").subsets[0],
    **{f"scheme-{name}": make for name, make in SCHEMES.items()},
    **{
        f"requests-{name}": lambda make=make: under_way(make().get_request_iterator()) for name, make in SCHEMES.items()
    },
    "cross-validation": lambda: next(fuel.cross_validation(fuel.ShuffledScheme, 12, 3, batch_size=3)),
    "stream": lambda: stream(h5py_dataset()),
    "stream-examples": lambda: h5py_dataset("vlen").get_example_stream(),
    "epoch-dicts": lambda: under_way(stream(h5py_dataset("refs")).get_epoch_iterator(as_dict=True)),
    "epoch-examples": lambda: under_way(h5py_dataset().get_example_stream().get_epoch_iterator()),
    "epoch-with-stream": lambda: with_epoch(stream(h5py_dataset()))[::-1],
    "epoch-pytables": lambda: with_epoch(stream(pytables_dataset()))[::-1],
}
ATTRIBUTES = """sources provides_sources num_examples axis_labels which_sets vlen_sources load_in_memory sort_indices
    data_sources source_shapes path start stop produces_examples requests_examples batch_size list_or_slice is_list
    original_num_examples"""


def behaviour(value):
    """Return a digest of each public attribute of `value`, and of the data that it gives."""
    if isinstance(value, tuple):
        return [behaviour(item) for item in value]
    found = {name: getattr(value, name) for name in ATTRIBUTES.split() if hasattr(value, name)}
    if isinstance(value, Iterator):
        found["rest"] = list(value)
    elif isinstance(value, fuel.DataStream):
        found["epochs"] = [list(epoch) for epoch in islice(value.iterate_epochs(), 2)]
        value.close()
    elif isinstance(value, fuel.H5PYDataset | fuel.PytablesDataset):
        found["data"] = [value.get_data(None, request) for request in (1, [0, 3], slice(0, value.num_examples))]
        value.close()
    elif hasattr(value, "get_request_iterator"):
        found["epochs"] = [list(value.get_request_iterator()) for _ in range(2)]
    else:
        found["rows"] = value[[2, 0]]
    return {name: digest(describe(item)) for name, item in found.items()}
