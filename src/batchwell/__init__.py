"""Shuffled, augmented training batches from the files that you already have."""

from batchwell import samplers, transforms
from batchwell._version import __version__
from batchwell.dataset.combine import concat, zip
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.formats.arrays import from_arrays
from batchwell.formats.opening import open
from batchwell.loader.loader import Loader

__all__ = [
    "DataError",
    "Dataset",
    "Field",
    "Loader",
    "__version__",
    "concat",
    "from_arrays",
    "open",
    "samplers",
    "transforms",
    "zip",
]
