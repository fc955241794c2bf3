"""Shuffled, augmented training batches from the files that you already have."""

import importlib as _importlib
import typing as _typing

from batchwell import samplers, transforms
from batchwell._version import __version__
from batchwell.dataset.combine import concat, zip
from batchwell.dataset.dataset import Dataset
from batchwell.dataset.field import Field
from batchwell.errors import DataError
from batchwell.formats.arrays import from_arrays
from batchwell.formats.opening import open
from batchwell.loader.loader import Loader

if _typing.TYPE_CHECKING:
    from batchwell.recipe import Recipe
    from batchwell.tools.preview import preview
    from batchwell.tools.writing import write

__all__ = [
    "DataError",
    "Dataset",
    "Field",
    "Loader",
    "Recipe",
    "__version__",
    "concat",
    "from_arrays",
    "open",
    "preview",
    "samplers",
    "transforms",
    "write",
    "zip",
]

# These bring in YAML, Pillow or h5py, so they load on first use.
_LATE = {"Recipe": "recipe", "preview": "tools.preview", "write": "tools.writing"}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'batchwell' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"batchwell.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted(__all__)
