"""Checks the objects that annotate some images, and makes the table of both."""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.decoding import MAX_PIXELS, Decoding
from batchwell.codecs.image import UnreadImage
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.field import Field
from batchwell.dataset.memory import MemoryColumn, TextColumn
from batchwell.dataset.provenance import FilePaths
from batchwell.dataset.table import Table
from batchwell.errors import DataError, listing
from batchwell.formats.api import LabelOptions, Request, option
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.columns.images import image_files
from batchwell.formats.columns.labels import Classes, class_indices, column_named, parse_classes
from batchwell.io import index_cache
from batchwell.io.context import Encoded, ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.paths import is_folder
from batchwell.io.progress import progress
from batchwell.io.urls import absolute, is_url

MOST_KEYPOINTS = 1024


@dataclass(frozen=True)
class Options(LabelOptions):
    """These are the options of COCO and YOLO."""

    root: str | os.PathLike[str] | None = option("COCO and YOLO: the folder at which paths start.", metavar="FOLDER")
    missing: Literal["error", "drop"] | None = option(
        "COCO and YOLO: error, or drop to leave out annotations that have no image.", metavar="WHAT"
    )
    clip_boxes: bool | None = option("COCO and YOLO: cut boxes at the edges of their image.")

    def given_root(self) -> str | None:
        """Return `root` as an absolute path, if it is given."""
        if self.root is None:
            return None
        if not is_folder(root := absolute(os.path.expanduser(self.root))):
            raise DataError(f"{root}: no such folder. Pass the folder at which the paths of the images start as root=.")
        return root


@dataclass(frozen=True)
class Objects:
    """These are the objects of some images. Each array has a row for each object."""

    # This is the row of each object's image.
    owners: Rows
    # These are the left, top, right and bottom, in pixels.
    boxes: Array
    categories: Rows
    # These are further fields, by name.
    others: Mapping[str, Array]
    # This names an object's file and its entry there.
    locate: Callable[[int], str]

    def refuse(self, bad: Array | np.bool_, cause: Callable[[int], str]) -> None:
        """Raise an error about the first of the `bad` objects, if there is one."""
        if bad.any():
            first, more = int(bad.argmax()), int(bad.sum()) - 1
            raise DataError(f"{self.locate(first)}: {cause(first)}{f' There are {more:,} more like it.' * bool(more)}")


def paths_from(root: str, paths: Iterable[str]) -> TextColumn:
    """Return paths as they are from `root`. Those on a disk that lie outside it stay absolute."""
    inner = (path.removeprefix(f"{root}/") for path in paths)
    return TextColumn(posixpath.relpath(path, root) if is_url(path) else path for path in inner)


def image_sizes(root: str, paths: TextColumn, options: Options) -> Rows:
    """Return the height and width that each image's header gives, or zeros if it cannot be read."""
    limit = options.max_pixels or MAX_PIXELS
    files = FileBytes(root, paths, limit)
    decoding = Decoding(shape=(None, None, 3), exif=bool(options.exif), max_pixels=limit)
    name, state = ["image sizes", root, paths.cache_key()], [files.cache_key(), repr(decoding)]
    if (kept := index_cache.load_bytes(name, state)) is not None:
        return np.frombuffer(kept, np.int64).reshape(-1, 2)

    def size_of(row: int) -> tuple[int, int]:
        # A bad file raises when its row is read.
        with contextlib.suppress(DataError):
            return UnreadImage(files, decoding, row).size()
        return 0, 0

    sizes = np.empty((len(paths), 2), np.int64)
    with progress("Reading the sizes of the images", len(paths)) as advance:
        for row, size in enumerate(concurrently(size_of, range(len(paths)), is_url(root))):
            sizes[row] = size
            advance(1)
    if sizes.all():
        index_cache.save_bytes(name, state, sizes.tobytes())
    return sizes


class _AnnotatedImages(Wrapper):
    """These images are refused unless they have the `sizes` for which their boxes were drawn."""

    def __init__(self, base: Column, sizes: Rows, source: str) -> None:
        super().__init__(base, base.field)
        self._sizes, self._source = sizes, source

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        images = self.base.read_rows(rows, context)
        for row, image, (height, width) in zip(rows.tolist(), images, self._sizes[rows].tolist(), strict=True):
            if isinstance(image, Encoded) and (size := image.size()) != (height, width):
                fix = "Correct the size and the boxes there, or restore the image."
                if size == (width, height):
                    fix = "If its EXIF orientation explains that, open the data with exif=True or exif=False."
                raise DataError(
                    f"{self.locate(row)}: the image is {size[1]} wide and {size[0]} high, but its boxes in "
                    f"{self._source} are for {width} and {height}. {fix}"
                )
        return images


class _ScaledPoints(Wrapper):
    """These coordinates were shares of their image's size, so they are unknown where that is."""

    def __init__(self, base: Column, is_known: Array, files: Column) -> None:
        super().__init__(base, base.field)
        self._is_known, self._files = is_known, files

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        for row in rows[~self._is_known[rows]].tolist():
            raise DataError(
                f"{self._files.locate(row)}: the image's size cannot be read, so its objects cannot be placed. "
                "Restore the file, or remove it and its labels."
            )
        return self.base.read_rows(rows, context)


def _checked_boxes(objects: Objects, sizes: Rows, slack: float, clips: bool) -> Array:
    """Return the boxes, cut at their images' edges. Rounding may take one a pixel, or a share `slack`, past them."""
    boxes, limits = objects.boxes, np.where(sizes, sizes, np.inf)[objects.owners][:, [1, 0, 1, 0]]

    def shown(at: int) -> str:
        return "the box from ({:g}, {:g}) to ({:g}, {:g})".format(*boxes[at])

    objects.refuse(~np.isfinite(boxes).all(axis=1), lambda at: f"{shown(at)} is not finite. Correct or remove it.")
    objects.refuse(
        (boxes[:, 2:] < boxes[:, :2]).any(axis=1),
        lambda at: f"{shown(at)} has a negative width or height. Correct or remove it.",
    )
    within: Array = boxes.clip(0, limits)
    objects.refuse(
        (np.abs(boxes - within) > np.maximum(1, slack * limits.clip(0, 2**31))).any(axis=1) & (not clips),
        lambda at: (
            f"{shown(at)} reaches outside its image, which is {limits[at, 0]:g} wide and {limits[at, 1]:g} high. "
            "Correct it, or pass clip_boxes=True to cut boxes at the edges."
        ),
    )
    return within


def _labels(objects: Objects, names: Mapping[int, str] | None, given: object) -> tuple[Rows, Classes | None]:
    """Return each object's label, and the classes. Given only their number, the source's own numbers are kept."""
    categories = objects.categories
    if names is not None:
        known = listing(sorted(names))
        objects.refuse(
            ~np.isin(categories, list(names)),
            lambda at: f"the category {categories[at]} is not among those listed: {known}. Correct it, or list it.",
        )
    if given is None and names is None:
        return categories, None
    own = names or {}
    if given is None:
        numbers = sorted(own)
        return np.searchsorted(numbers, categories), tuple(own[number] for number in numbers)
    classes = parse_classes(given)
    if isinstance(given, int | np.integer):
        objects.refuse(
            (categories < 0) | (categories >= len(classes)),
            lambda at: f"the category {categories[at]} is not a number below classes={given}. Raise that number.",
        )
        return categories, tuple(own.get(number, name) for number, name in enumerate(classes))
    used, firsts, places = np.unique(categories, return_index=True, return_inverse=True)
    texts = [own.get(number, str(number)) for number in used.tolist()]

    def error(text: str, problem: str) -> DataError:
        return DataError(f"{objects.locate(int(firsts[texts.index(text)]))}: the category {text!r} {problem}")

    return np.array(class_indices(texts, classes, error)[0], np.int64)[places], classes


def unannotated_table(root: str, paths: TextColumn, request: Request[Options]) -> Table:
    """Return the table of some images that have no annotations, as those of a test set."""
    columns = {"image": image_files(root, paths, request, "image"), "path": paths}
    return Table(columns, stems=_stems(paths), files=FilePaths(root, paths))


def _stems(paths: TextColumn) -> TextColumn:
    return TextColumn(os.path.splitext(os.path.basename(paths.at(row)))[0] for row in range(len(paths)))


def annotated_table(
    images: Table,
    sizes: Rows,
    objects: Objects,
    names: Mapping[int, str] | None,
    options: Options,
    source: str,
    slack: float = 0.0,
) -> Table:
    """Add their objects to some images. `names` has those of the categories, if the source lists them.

    A `slack` says that the coordinates were shares of the `sizes`, and by what share rounding may have moved them.
    """
    given = options.classes
    if isinstance(given, Mapping):
        given = {column_named(name, "classes", ["labels"], source): one for name, one in given.items()}.get("labels")
    labels, classes = _labels(objects, names, given)
    boxes = _checked_boxes(objects, sizes, slack, bool(options.clip_boxes))
    order = np.argsort(objects.owners, kind="stable")
    edges = np.searchsorted(objects.owners[order], np.arange(len(sizes) + 1)).tolist()
    image = images.columns["image"]

    def column(name: str, values: Array) -> Column:
        described: dict[str, Any] = {"classes": classes} if name == "labels" else {}
        if name in ("boxes", "keypoints"):
            values, described = values.astype(np.float32), {"kind": name}
        values = values[order]
        samples = [values[start:stop] for start, stop in itertools.pairwise(edges)]
        found = MemoryColumn(samples, Field(values.dtype, (None, *values.shape[1:]), **described))
        return _ScaledPoints(found, sizes.min(axis=1) > 0, image) if slack and found.field.kind else found

    columns = {
        name: column(name, values) for name, values in {"boxes": boxes, "labels": labels, **objects.others}.items()
    }
    return images.with_columns(
        {"image": _AnnotatedImages(image, sizes, source), **columns, "path": images.columns["path"]}
    )
