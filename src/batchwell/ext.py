"""The names that another package needs to add a format or a transform. The manual has a guide.

A package names each in an entry point of the group `batchwell.formats` or `batchwell.transforms`. `open`, recipes and
the command line then know it.
"""

from batchwell.dataset.column import Column, FileColumn, Region, Storage
from batchwell.dataset.field import Field
from batchwell.dataset.table import Source, Table
from batchwell.errors import DataError
from batchwell.formats.api import Format, Location, Request, option
from batchwell.formats.columns.arrays import ContiguousColumn
from batchwell.io.context import ReadContext
from batchwell.io.store import Entry, File, FileSet, Stamp, Store
from batchwell.transforms.transform import BatchContext, Op, Transform

__all__ = [
    "BatchContext",
    "Column",
    "ContiguousColumn",
    "DataError",
    "Entry",
    "Field",
    "File",
    "FileColumn",
    "FileSet",
    "Format",
    "Location",
    "Op",
    "ReadContext",
    "Region",
    "Request",
    "Source",
    "Stamp",
    "Storage",
    "Store",
    "Table",
    "Transform",
    "option",
]
