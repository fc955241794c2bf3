"""Finds the other files that a virtual or external array reads, and refuses missing or changed ones."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field

import h5py

from batchwell.errors import DataError
from batchwell.formats.hdf5.files import bytes_of, opening_error
from batchwell.formats.hdf5.filters import Filter, filters_of
from batchwell.io.local import LOCAL
from batchwell.io.store import Stamp

_ONLY_ON_DISK = "which HDF5 cannot reach from a URL, an archive or a file object. Put them on a disk, and pass a path."
_MOST_NESTING = 16


def _prefixes(variable: str, folder: str) -> list[str]:
    return [part.replace("${ORIGIN}", folder) for part in os.environ.get(variable, "").split(os.pathsep) if part]


@dataclass(frozen=True)
class _NamedFile:
    """A file under the name by which an array in the file at `parent` refers to it."""

    name: str
    parent: str
    virtual: bool

    def find(self, where: str) -> str:
        """Return the file's path, having looked where HDF5 does and in its order."""
        folder, name = os.path.dirname(self.parent), self.name
        if self.virtual:
            folders = [
                *_prefixes("HDF5_VDS_PREFIX", folder),
                folder,
                "",
                os.path.dirname(os.path.realpath(self.parent)),
            ]
            places = [name] if os.path.isabs(name) else []
            places += [
                os.path.join(prefix, os.path.basename(name) if os.path.isabs(name) else name) for prefix in folders
            ]
            fix = f"Put it back, or beside {self.parent}"
        else:
            places = [os.path.join(prefix, name) for prefix in _prefixes("HDF5_EXTFILE_PREFIX", folder)[:1] or [""]]
            fix = "HDF5 looks in the working folder, unless HDF5_EXTFILE_PREFIX names another"
        for place in places:
            if os.path.isfile(place):
                return os.path.abspath(place)
        kind = "virtual array's source" if self.virtual else "array's external"
        raise DataError(f"{where}: the {kind} file {name!r} is missing. {fix}.")


@dataclass
class ExternalFiles:
    """The files that a virtual or external array reads. HDF5 silently fills in for a missing one."""

    files: dict[_NamedFile, tuple[str, Stamp]] = field(default_factory=dict)
    filters: set[Filter] = field(default_factory=set)
    chunks: tuple[int, ...] | None = None  # of the first filtered source

    def check_unchanged(self, where: str) -> None:
        """Raise DataError unless each file is as it was when surveyed."""
        for named, (_, stamp) in self.files.items():
            path = named.find(where)
            if LOCAL.stat(path) != stamp:
                raise DataError(f"{where}: its source {path} was changed or replaced after opening. Open it again.")

    def _record(self, where: str, named: _NamedFile) -> tuple[str, Stamp]:
        if named not in self.files:
            path = named.find(where)
            self.files[named] = path, LOCAL.stat(path)
        return self.files[named]

    def survey(self, where: str, array: h5py.h5d.DatasetID, depth: int = 0) -> None:
        """Add what `array` needs, and raise DataError if any of it is missing."""
        if depth > _MOST_NESTING:
            raise DataError(f"{where}: the virtual array is its own source, or nested too deeply. Rebuild it.")
        creation = array.get_create_plist()
        file = h5py.h5i.get_file_id(array)
        parent = os.path.abspath(os.fsdecode(file.name))
        self.filters.update(filters_of(creation))
        if creation.get_nfilters() and self.chunks is None:
            self.chunks = creation.get_chunk()
        remaining = math.prod(array.shape or ()) * array.get_type().get_size()
        if creation.get_external_count() and h5py.File(file).driver == "fileobj":
            raise DataError(f"{where}: the array lies in other files, {_ONLY_ON_DISK}")
        for index in range(creation.get_external_count()):
            name, offset, size = creation.get_external(index)
            size = min(size, remaining)
            remaining -= size
            if size and self._record(where, _NamedFile(os.fsdecode(name), parent, False))[1].size < offset + size:
                raise DataError(f"{where}: the external file {os.fsdecode(name)!r} is truncated. Restore it.")
        if creation.get_layout() == h5py.h5d.VIRTUAL:
            count = creation.get_virtual_count()
            names = [
                (creation.get_virtual_filename(place), creation.get_virtual_dsetname(place)) for place in range(count)
            ]
            for file_name, array_name in dict.fromkeys(names):
                source = self._open_source(where, file, parent, _first_match(file_name), _first_match(array_name))
                self.survey(where, source, depth + 1)

    def _open_source(
        self, where: str, file: h5py.h5f.FileID, parent: str, file_name: str, array_name: str
    ) -> h5py.h5d.DatasetID:
        path = parent
        if file_name != ".":
            if h5py.File(file).driver == "fileobj":
                raise DataError(f"{where}: the virtual array's sources are other files, {_ONLY_ON_DISK}")
            path = self._record(where, _NamedFile(file_name, parent, True))[0]
            try:
                # With the settings that HDF5 will use, so that this fails whenever HDF5 would.
                file = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, file.get_access_plist())
            except OSError as error:
                raise DataError(
                    f"{where}: cannot read the virtual array's source {opening_error(path, error)}"
                ) from error
        try:
            return h5py.h5d.open(file, bytes_of(array_name))
        except (KeyError, ValueError) as error:
            raise DataError(
                f"{where}: the virtual array's source {array_name!r} is missing from {path}. Restore that file."
            ) from error


def _first_match(pattern: str) -> str:
    """Return a source's first name. It may hold %b, for a series that ends at the first missing number."""
    return "%".join(part.replace("%b", "0") for part in pattern.split("%%"))
