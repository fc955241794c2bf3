"""Says which files of an image folder are not read, and stays quiet about those that only describe the data."""

from __future__ import annotations

import re
from collections.abc import Sequence

from batchwell.dataset.doubts import Choice, Doubt, ambiguous
from batchwell.errors import DataError, listing
from batchwell.formats.images.layout import Folder, Layout
from batchwell.formats.images.pairing import class_pattern
from batchwell.formats.layout.metadata_files import METADATA_NAMES
from batchwell.formats.layout.names import IMAGE_EXTENSIONS, natural_key

# `open` takes the name of this format as the word that the folder is to be read as it lies.
AS_IT_LIES: dict[str, object] = {"format": "folder"}

_SIDECARS = frozenset({
    "txt", "text", "md", "rst", "pdf", "doc", "docx", "rtf", "htm", "html", "bib", "cff", "tex", "log", "json",
    "jsonl", "geojson", "xml", "csv", "tsv", "xls", "xlsx", "ods", "parquet", "yaml", "yml", "toml", "ini", "cfg",
    "conf", "lst", "list", "names", "labels", "idx", "cache", "lock", "db", "url", "lnk", "md5", "sha1", "sha256",
    "sha512", "sfv", "sig", "asc", "torrent", "dvc", "py", "pyc", "ipynb", "sh", "bat", "m", "r", "js", "css",
    "zip", "tar", "tgz", "gz", "bz2", "xz", "7z", "rar", "xmp", "aae", "tfw", "jgw", "pgw", "wld", "prj", "ovr",
    "pts", "cat", "bak"
})  # fmt: skip
_SIDECAR_NAMES = re.compile(
    r"(readme|licen[sc]e|copying|copyright|notice|authors|citation|change(s|log)|version|makefile|dockerfile|manifest"
    r"|_success|(md5|sha[0-9]*|check)sums?)(?![a-z]).*|(labels?|classes|synsets?|mean|std|meta|metadata)(\.\w+)?",
    re.IGNORECASE,
)
_UNREAD_IMAGES = frozenset({
    "heic", "heif", "hif", "dng", "cr2", "cr3", "crw", "nef", "arw", "orf", "raf", "rw2", "pef", "srw", "raw",
    "dcm", "dicom", "exr", "hdr", "pfm", "jxl", "jxr", "jpx", "jpf", "psd", "xcf", "svg", "eps", "tga", "dds",
    "ico", "pcx", "qoi", "apng", "mpo", "pam", "fits", "fit", "svs", "ndpi", "czi", "nd2", "nii", "nii.gz", "nrrd",
    "mha", "mhd"
})  # fmt: skip
_ARRAYS = (".npy", ".nii", ".nii.gz")


def _type(path: str) -> str:
    """Return a file's extension in lower case, or "" if it has none."""
    name = path[path.rfind("/") + 1 :].lower()
    return "nii.gz" if name.endswith(".nii.gz") else name.rpartition(".")[2] * ("." in name)


def _samples_among(others: Sequence[str]) -> list[str]:
    """Return the files that are not sidecars."""
    rest = (path for path in others if _type(path) not in _SIDECARS)
    return [path for path in rest if not _SIDECAR_NAMES.fullmatch(path[path.rfind("/") + 1 :])]


def _described(paths: Sequence[str]) -> str:
    types = sorted({f".{one}" if one else "no extension" for one in map(_type, paths)})
    count = "1 file" if len(paths) == 1 else f"{len(paths):,} files"
    return f"{count} ({', '.join(types[:8])}; first: {min(paths[:1000], key=natural_key)!r})"


def _array_choices(root: str, paths: Sequence[str], others: Sequence[str]) -> list[Choice]:
    """Offer a pattern for the files that patterns can read, though folders do not."""
    choices: list[Choice] = []
    for extension in _ARRAYS:
        if arrays := [path for path in paths if path.endswith(extension) and path[0] != "/"]:
            pattern, count = class_pattern(arrays, others)
            choices.append(({"source": {"data": pattern}, "root": root}, f"{count:,} {extension} files, one a row"))
    return choices


def _lost_folder(tree: Folder, path: str) -> str | None:
    """Return the highest folder above `path` that holds no image."""
    for name in path.split("/")[:-1] if path[0] != "/" else ():
        if name not in tree.folders:
            return tree.prefix + name
        tree = tree.folders[name]
    return None


def unread_files(top: Folder, tree: Folder, others: Sequence[str]) -> Doubt | None:
    """Return a doubt if some files may be samples, but are of a type that is not read."""
    # Beside the class or split folders lie lists, weights and archives, so only an image counts there.
    levels = top.prefix.count("/") if top.folders else -1
    paths = [path for path in _samples_among(others) if path.count("/") > levels or _type(path) in _UNREAD_IMAGES]
    if not paths:
        return None
    one_in_each = {path[: path.rfind("/") + 1]: path for path in paths}.values()
    lost = sorted({folder for path in one_in_each if (folder := _lost_folder(tree, path))})
    cause = f"{_described(paths)} cannot be read as images, and {'is' if len(paths) == 1 else 'are'} left out."
    cause += f" So nothing is read from {listing(lost, 5)}." if lost else ""
    choices = [(AS_IT_LIES, "only the images, as now"), *_array_choices(tree.path, paths, others)]
    return Doubt(f"{cause} To have an image read, save it as PNG or TIFF.", choices, left_out=True)


def unread_metadata(others: Sequence[str]) -> Doubt | None:
    """Return a doubt if a table of metadata lies among the images, but not in the form or the place that is read."""
    path = next((path for path in others if path.rpartition("/")[2] in METADATA_NAMES), None)
    if path is None:
        return None
    cause = (
        f"{path!r} is left out. Metadata is read if it lies at the top or in a split's folder, and names the images "
        "under 'file_name'. To read any other table, pass its own path."
    )
    return Doubt(cause, [(AS_IT_LIES, "only the images, as now")], left_out=True)


def beside_splits(layout: Layout) -> Doubt | None:
    """Return a doubt if images lie beside the split folders."""
    top = layout.top
    if not (layout.has_splits and top.images):
        return None
    pattern, count = class_pattern([top.prefix + name for name in top.images])
    root = top.path[: len(top.path) - len(top.prefix)]
    alone: Choice = {"source": {"image": pattern}, "root": root}, f"only those {count:,}"
    return Doubt(
        f"{_described(top.images)} beside the split folders {'is an image' if len(top.images) == 1 else 'are images'} "
        "of no split, and left out.",
        [(AS_IT_LIES, "only the splits, as now"), *[alone] * (not pattern.endswith("*"))],
        left_out=True,
    )


def no_images(root: str, others: Sequence[str]) -> DataError:
    """Return the error for a folder that holds no images."""
    types = ", ".join(sorted(IMAGE_EXTENSIONS))
    cause = f"the folder holds no images ({types}), and no HDF5, NumPy, Parquet, Arrow, tar or TFDS files."
    samples = _samples_among(others)
    if choices := _array_choices(root, samples, others):
        return ambiguous(root, f"{cause} It has {_described(samples)}.", choices)
    if tables := sorted(path for path in others if path.endswith((".csv", ".tsv", ".jsonl", ".zip"))):
        return ambiguous(
            root,
            f"{cause} It has {_described(tables)}.",
            [({"source": f"{root}/{one}"}, "only this") for one in tables],
        )
    if not others:
        return DataError(f"{root}: {cause} Check the path.")
    fix = "Save images as PNG or TIFF. To open a table, or a file with an unusual extension, pass its own path."
    return DataError(f"{root}: {cause} It has {_described(samples or others)}. {fix}")
