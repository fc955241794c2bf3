"""Fuel's HDF5 datasets, data stream and iteration schemes.

They read through the HDF5 format's columns, and not through `open`, since they give Fuel's own types and errors.
Nor do they import `batchwell.ext`, which loads every transform and so would delay the first batch.
Pickles name these classes' modules and attributes, so none of those may be renamed.
"""

from batchwell.compat.fuel.h5py_dataset import H5PYDataset
from batchwell.compat.fuel.pytables_dataset import PytablesDataset
from batchwell.compat.fuel.schemes import (
    SequentialExampleScheme,
    SequentialScheme,
    ShuffledExampleScheme,
    ShuffledScheme,
    cross_validation,
)
from batchwell.compat.fuel.streams import DataStream

__all__ = [
    "DataStream",
    "H5PYDataset",
    "PytablesDataset",
    "SequentialExampleScheme",
    "SequentialScheme",
    "ShuffledExampleScheme",
    "ShuffledScheme",
    "cross_validation",
]
