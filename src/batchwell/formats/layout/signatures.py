"""Names files by their first bytes. For those that no format reads, it says how to get at their data."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import shlex
import struct
from pathlib import Path

from batchwell.codecs.lfs import LFS_FIX, LFS_POINTER, LFS_SIGNATURE
from batchwell.errors import DataError
from batchwell.io.paths import is_file, listed_once, open_binary

_HEAD_BYTES = 1024

MEGATRON_SIGNATURE = b"MMIDIDX\0\0"
# llm.c's files start with a magic number and a version, which tell the type of their tokens.
LLMC_TYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}

# Each entry has a pattern for the first bytes, what such a file is, and the way round. In that, {path} is the path
# for Python and {word} for the shell. The first match counts.
_SIGNATURES = (
    (re.escape(LFS_SIGNATURE), LFS_POINTER, LFS_FIX),
    (
        rb"CDF\x05",
        "a CDF-5 file, the one version of netCDF that is not read",
        "Convert it with `nccopy -k nc4 {word} {word}4`, or with "
        "`xarray.open_dataset({path}).to_netcdf({path} + '4', format='NETCDF4')`",
    ),
    (
        rb"MATLAB 5\.0 MAT-file",
        "a MATLAB file older than version 7.3, the first that is HDF5",
        "Save it again with -v7.3, or load it: "
        "`bw.from_arrays({{k: v for k, v in scipy.io.loadmat({path}).items() if k[0] != '_'}})`",
    ),
    (rb"\x0e\x03\x13\x01", "an HDF4 file, which is not HDF5", "Convert it with `h4toh5 {word}`"),
    (
        rb"PK\x03\x04.{26}[^\0]*/data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF",
        "a PyTorch file, which is never loaded since that can run code",
        "Load it with `torch.load({path}, weights_only=True)`, and pass its tensors by name to bw.from_arrays",
    ),
    (
        rb"\x80[\x02-\x05]|\((dp|lp)[01]\n",
        "a pickle, which is never loaded since that can run code",
        "If you trust it, load it with pickle.load, and pass its arrays by name to bw.from_arrays",
    ),
    (rb".{257}ustar", "a tar archive", "Leave format= out, to open what it holds"),
    (rb"PK\x03\x04", "a zip archive", "Leave format= out, to open what it holds"),
    (
        rb".{344}n\+1\0|.{4}n\+2\0",
        "a NIfTI volume, which is one sample",
        "Open it with those beside it: `bw.open({{'image': {pattern}}}, root={folder})`",
    ),
    (
        rb".{128}DICM",
        "a DICOM file",
        "Convert each series to NIfTI, as with dcm2niix, or save each `pydicom.dcmread({path}).pixel_array` with "
        "numpy.save and open those files with records='/'",
    ),
)
# Each signature has the module that unpacks it, if Python has one, and the program.
_COMPRESSIONS = {
    b"\x1f\x8b": ("gzip", "gzip"),
    b"BZh": ("bz2", "bzip2"),
    b"\xfd7zXZ": ("lzma", "xz"),
    b"\x28\xb5\x2f\xfd": (None, "zstd"),
}
# The folder of such a table also holds deleted and replaced rows. Each entry has the name that marks one, what it is,
# and the library call that gives its present rows.
_VERSIONED_TABLES = (
    ("_delta_log", "a Delta table", "deltalake.DeltaTable({path}).to_pyarrow_table()"),
    (".hoodie", "a Hudi table", "pyarrow.Table.from_batches(hudi.HudiTable({path}).read_snapshot())"),
    (".metadata.json", "the metadata of an Iceberg table", "catalog.load_table(name).scan().to_arrow()"),
)
_VERSION_MARKS = tuple(mark for mark, _, _ in _VERSIONED_TABLES)
_COMPRESSED_CONTENTS = {b"\x89HDF": "an HDF5 file", b"\x93NUMPY": "a NumPy file"}


def _head(path: Path | str, module: str | None = "io") -> bytes:
    """Return a file's first bytes as `module` opens it, or none if it cannot."""
    # Each decompressor has errors of its own, and any of them only means that the file stays unnamed.
    with contextlib.suppress(Exception), open_binary(path) as file:
        return bytes((file if module == "io" else importlib.import_module(module or "").open(file)).read(_HEAD_BYTES))
    return b""


def head_of(path: Path | str) -> bytes:
    """Return a file's first bytes, or none if it cannot be read. All formats share one read of them."""
    return listed_once((head_of, str(path)), lambda: _head(path))


def token_format(path: Path | str) -> str | None:
    """Return the format of a file that starts with the header of some token files."""
    head = head_of(path)
    return "megatron" if head.startswith(MEGATRON_SIGNATURE) else "llmc" if head.startswith(tuple(LLMC_TYPES)) else None


def _by_signature(path: Path, head: bytes) -> str | None:
    suffix = "".join(path.suffixes[-2:] if path.suffix == ".gz" else path.suffixes[-1:])
    spellings = {"path": repr(str(path)), "word": shlex.quote(str(path)), "folder": repr(str(path.parent))}
    for signature, what, way in _SIGNATURES:
        if re.match(signature, head, re.DOTALL):
            return f"this is {what}. {way.format(**spellings, pattern=repr('{id}' + suffix))}."
    return None


def _compressed(path: Path, head: bytes) -> str | None:
    for signature, (module, program) in _COMPRESSIONS.items():
        if head.startswith(signature):
            inner = _head(path, module)
            if re.match(rb".{257}ustar", inner, re.DOTALL):
                plain = re.sub(r"(\.tar)?\.\w+$", "", str(path)) + (".plain.tar" if path.suffix == ".tar" else ".tar")
                return (
                    f"this is a tar archive compressed with {program}, so its members cannot be read in any order. "
                    f"Make a plain tar with `{program} -dc {shlex.quote(str(path))} > {shlex.quote(plain)}`, and open "
                    "that: it need not be unpacked."
                )
            # Patterns read a volume that is compressed.
            if re.match(rb".{344}n\+1\0|.{4}n\+2\0", inner, re.DOTALL):
                return _by_signature(path, inner)
            what = next((name for start, name in _COMPRESSED_CONTENTS.items() if inner.startswith(start)), "a file")
            return (
                f"this is {what} compressed with {program}, so its rows cannot be read in any order. Unpack it with "
                f"`{program} -dk {shlex.quote(str(path))}`, and open the result."
            )
    return None


def refuse_versioned_table(folder: str, entry: str) -> None:
    """Raise DataError if the name of an entry of `folder` marks a table whose log says which of its files count."""
    if not entry.endswith(_VERSION_MARKS):
        return
    folder = folder.rstrip("/")
    mark, what, call = next(table for table in _VERSIONED_TABLES if entry.endswith(table[0]))
    if entry == mark or (os.path.basename(folder) == "metadata" and re.match("v?[0-9]", entry)):
        raise DataError(
            f"{folder}: this is {what}, whose files also hold the rows that were deleted or replaced. Open its present "
            f"rows with `bw.open({call.format(path=repr(folder))})`, or pass the list of its present files."
        )


def family_member(path: Path) -> str | None:
    """Say how to open the HDF5 family that `path` is a part of. Return None if it is not."""
    folder = os.path.join(path.parent, "").replace("%", "%%")
    name = path.name.replace("%", "%%")
    patterns = [
        folder + name[: number.start()] + counter + name[number.end() :]
        for number in re.finditer("[0-9]+", name)
        for counter in ("%d", f"%0{len(number[0])}d")
    ]
    # The first part names the driver that wrote it. Of a name's numbers, the one that goes on counts the parts.
    fitting = [
        pattern for pattern in patterns if os.path.isfile(pattern % 0) and b"NCSAfami" in _head(Path(pattern % 0))
    ]
    if not fitting:
        return None
    pattern = max(fitting, key=lambda pattern: os.path.exists(pattern % 1))
    return (
        "this is one part of an HDF5 family, which is one file cut into pieces. Open them together: "
        f"`bw.open(h5py.File({pattern!r}, driver='family', memb_size=0))`. For faster reads, join them with h5repart."
    )


def known_file(path: Path) -> str | None:
    """Do `foreign` for the files with sure signatures, which no guess at text or an image may take for its own."""
    head = head_of(path)
    # A table may start as JSON or a pickle does, and archives open as folders.
    is_weak = re.match(rb"\s*\[|\(|\x80|PK|.{257}ustar", head, re.DOTALL)
    return None if is_weak else _by_signature(path, head)


def foreign(path: Path) -> str | None:
    """Say what `path` is and how to get at its data, to follow the path in an error. Return None if it is unknown."""
    if not is_file(path):
        return None
    head = head_of(path)
    return family_member(path) or _by_signature(path, head) or _compressed(path, head)
