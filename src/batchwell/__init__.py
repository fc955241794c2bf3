"""Shuffled, augmented training batches from the files that you already have."""

import importlib as _importlib
import typing as _typing

from batchwell._version import __version__
from batchwell.errors import DataError, LayoutWarning

if _typing.TYPE_CHECKING:
    from batchwell import ext, samplers, transforms
    from batchwell.dataset.dataset import Dataset, concat, zip
    from batchwell.dataset.field import Field
    from batchwell.dataset.mix import mix
    from batchwell.formats.arrays import from_arrays
    from batchwell.formats.opening import open
    from batchwell.loader.loader import Loader
    from batchwell.recipe import Recipe
    from batchwell.tools.preview import preview
    from batchwell.tools.writing import write

__all__ = [
    "DataError",
    "Dataset",
    "Field",
    "LayoutWarning",
    "Loader",
    "Recipe",
    "__version__",
    "concat",
    "ext",
    "from_arrays",
    "mix",
    "open",
    "preview",
    "samplers",
    "transforms",
    "write",
    "zip",
]

# Each name's module loads on first use, so that a program pays only for what it calls.
_MODULE_OF = {
    "Dataset": "dataset.dataset",
    "Field": "dataset.field",
    "Loader": "loader.loader",
    "Recipe": "recipe",
    "concat": "dataset.dataset",
    "from_arrays": "formats.arrays",
    "mix": "dataset.mix",
    "open": "formats.opening",
    "preview": "tools.preview",
    "write": "tools.writing",
    "zip": "dataset.dataset",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("ext", "samplers", "transforms"):
            return _importlib.import_module(f"batchwell.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'batchwell' has no attribute {name!r}")
        module = _importlib.import_module(f"batchwell.{_MODULE_OF[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted(__all__)
