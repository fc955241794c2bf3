"""Checks the objects that annotate some images, and makes the table of both."""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.decoding import MAX_PIXELS, Decoding
from batchwell.codecs.encoded import Encoded
from batchwell.codecs.image import UnreadImage
from batchwell.dataset.column import Column, Wrapper
from batchwell.dataset.field import Field
from batchwell.dataset.memory import MemoryColumn, TextColumn
from batchwell.dataset.provenance import FilePaths
from batchwell.dataset.table import Table
from batchwell.errors import DataError, listing
from batchwell.formats.api import LabelOptions, Request, option
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.columns.labels import Classes, class_indices, column_named, parse_classes
from batchwell.formats.columns.media import media_files
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.paths import is_folder, outer_store
from batchwell.io.progress import progress
from batchwell.io.urls import absolute, is_url

MOST_KEYPOINTS = 1024

_LARGEST_COORDINATE = float(np.finfo(np.float32).max)
# Ultralytics lets a box's middle and its size be this far outside the range from 0 to 1.
_SHARE_SLACK = 0.01


@dataclass(frozen=True)
class Options(LabelOptions):
    """The options of COCO, YOLO and VOC."""

    missing: Literal["error", "drop"] | None = option(
        "COCO, YOLO and VOC: error, or drop to leave out annotations that have no image.", metavar="WHAT"
    )
    clip_boxes: bool | None = option("COCO, YOLO and VOC: cut boxes at the edges of their image.")


@dataclass(frozen=True)
class RootOptions(Options):
    """The options of the formats whose files hold the paths of the images."""

    root: str | os.PathLike[str] | None = option("COCO and YOLO: the folder at which paths start.", metavar="FOLDER")

    def given_root(self) -> str | None:
        """Return `root` as an absolute path, if it is given."""
        if self.root is None:
            return None
        if not is_folder(root := absolute(os.path.expanduser(self.root))):
            raise DataError(f"{root}: no such folder. Pass the folder at which the paths of the images start as root=.")
        return root


class Missing:
    """Refuses entries whose image or labels are absent or, under missing="drop", counts them."""

    def __init__(self, options: Options) -> None:
        self._drops = options.missing == "drop"
        self.dropped: list[str] = []

    def report(self, count: int, what: str, first: str) -> None:
        """Refuse or count some entries. `what` is their plural, and `first` says where the first one is."""
        if not self._drops:
            raise DataError(
                f"{first}: this is the first of the {what} ({count:,} in all). Add what is missing, or pass "
                "missing='drop' to leave them out."
            )
        self.dropped.append(f"missing='drop' left out the {what} ({count:,} in all). The first is {first}.")


@dataclass(frozen=True)
class Objects:
    """The objects in some images. Each array but `sizes` has a row for each object."""

    # The row of each object's image.
    owners: Rows
    # Left, top, right and bottom.
    boxes: Array
    categories: Rows
    # The name of each category, if the source lists them.
    names: Mapping[int, str] | None
    # Further fields, by name.
    others: Mapping[str, Array]
    # Names an object's file and its entry there.
    locate: Callable[[int], str]
    # The height and width for which each image was annotated, or zeros. None says that coordinates are shares of them.
    sizes: Rows | None
    # Each keypoint's counterpart in a mirrored image, if the source says.
    flip_idx: tuple[int, ...] | None = None

    def refuse(self, bad: Array | np.bool_, cause: Callable[[int], str]) -> None:
        """Raise an error about the first of the `bad` objects, if there is one."""
        if bad.any():
            first, more = int(bad.argmax()), int(bad.sum()) - 1
            rest = f" There are {more:,} more like it." if more else ""
            raise DataError(f"{self.locate(first)}: {cause(first)}{rest}")


def paths_from(root: str, paths: Iterable[str]) -> TextColumn:
    """Return paths as they are from `root`. Those on a disk that lie outside it stay absolute."""
    inner = (path.removeprefix(f"{root}/") for path in paths)
    return TextColumn(posixpath.relpath(path, root) if is_url(path) else path for path in inner)


def _image_sizes(root: str, paths: TextColumn, options: Options) -> Rows:
    """Return the height and width that each image's header gives, or zeros if it cannot be read."""
    limit = options.max_pixels or MAX_PIXELS
    files = FileBytes(root, paths, limit)
    decoding = Decoding(shape=(None, None, 3), exif=options.exif is None or bool(options.exif), max_pixels=limit)
    name = ["image sizes", root, paths.cache_key()]
    state = [files.cache_key(), repr(decoding)]
    if (cached := index_cache.load_bytes(name, state)) is not None:
        return np.frombuffer(cached, np.int64).reshape(-1, 2)

    def size_of(row: int) -> tuple[int, int]:
        # A bad file raises when its row is read.
        with contextlib.suppress(DataError):
            return UnreadImage(files, decoding, row).size()
        return 0, 0

    sizes = np.empty((len(paths), 2), np.int64)
    with progress("Reading the sizes of the images", len(paths)) as advance:
        for row, size in enumerate(concurrently(size_of, range(len(paths)), outer_store(root).files_at_once)):
            sizes[row] = size
            advance(1)
    if sizes.all():
        index_cache.save_bytes(name, state, sizes.tobytes())
    return sizes


class _AnnotatedImages(Wrapper):
    """Images that are refused unless they have the `sizes` for which their boxes were drawn."""

    def __init__(self, base: Column, sizes: Rows) -> None:
        super().__init__(base, base.field)
        self._sizes = sizes

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        images = self.base.read_rows(rows, context)
        for row, image, (height, width) in zip(rows.tolist(), images, self._sizes[rows].tolist(), strict=True):
            if isinstance(image, Encoded) and (size := image.size()) != (height, width):
                fix = "Correct the size and the boxes there, or restore the image."
                if size == (width, height):
                    # The image is not turned back here, since half turns in the same data would then go unnoticed.
                    fix = "Pass exif=False if the images were annotated as stored, or exif=True if upright."
                raise DataError(
                    f"{self.locate(row)}: the image is {size[1]} wide and {size[0]} high, but its annotations are "
                    f"for {width} and {height}. {fix}"
                )
        return images


class _ScaledPoints(Wrapper):
    """Coordinates that were shares of their image's size, and so are unknown where that is."""

    def __init__(self, base: Column, is_known: Array, files: Column) -> None:
        super().__init__(base, base.field)
        self._is_known, self._files = is_known, files

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        if len(unknown := rows[~self._is_known[rows]]):
            raise DataError(
                f"{self._files.locate(int(unknown[0]))}: the image's size cannot be read, so its objects cannot be "
                "placed. Restore the file, or remove it and its labels."
            )
        return self.base.read_rows(rows, context)


def _boxes(objects: Objects, sizes: Rows, clips: bool) -> Array:
    """Return the boxes in pixels, cut at their images' edges."""
    boxes, scales = objects.boxes, sizes[objects.owners][:, [1, 0, 1, 0]]
    limits = np.where(scales, scales, np.inf)

    def refuse(bad: Array, cause: str) -> None:
        shown = "the box from ({:g}, {:g}) to ({:g}, {:g})"
        objects.refuse(bad.any(axis=1), lambda first: f"{shown.format(*boxes[first])} {cause.format(*limits[first])}")

    refuse(~(np.abs(boxes) <= _LARGEST_COORDINATE), "is not finite. Correct or remove it.")
    starts, stops = boxes[:, :2], boxes[:, 2:]
    refuse(stops < starts, "has a negative width or height. Correct or remove it.")
    if objects.sizes is None:
        outside = np.abs(np.hstack([(starts + stops) / 2, stops - starts]) - 0.5) > 0.5 + _SHARE_SLACK
        pixels, extent = boxes * scales, "which reaches from 0 to 1"
    else:
        # Rounding, or counting from 1, may take a box one pixel past an edge.
        outside = np.abs(boxes - boxes.clip(0, limits)) > 1
        pixels, extent = boxes, "which is {:g} wide and {:g} high"
    if not clips:
        refuse(outside, f"reaches outside its image, {extent}. Correct it, or pass clip_boxes=True to cut such boxes.")
    return np.asarray(pixels.clip(0, limits), np.float32)


def _keypoints(objects: Objects, sizes: Rows) -> Array:
    """Return the keypoints in pixels."""
    with np.errstate(invalid="ignore", over="ignore"):
        if objects.sizes is None:
            points = objects.others["keypoints"].copy()
            points[..., :2] *= sizes[objects.owners, None, ::-1]
        else:
            points = objects.others["keypoints"]
        points = points.astype(np.float32, copy=False)
    objects.refuse(
        ~np.isfinite(points).all(axis=(1, 2)),
        lambda _: "a keypoint is not finite. Correct it, or write zeros for one that is not known.",
    )
    return points


def _labels(objects: Objects, option: object, where: str) -> tuple[Rows, Classes | None]:
    """Return each object's label, and the classes. Given only their number, the source's numbers are the labels."""
    if isinstance(option, Mapping):
        option = {column_named(key, "classes", ["labels"], where): value for key, value in option.items()}.get("labels")
    categories, names = objects.categories, objects.names
    if names is not None:
        known = listing(sorted(names))
        objects.refuse(
            ~np.isin(categories, list(names)),
            lambda bad: f"the category {categories[bad]} is not among those listed: {known}. Correct it, or list it.",
        )
    if option is None and names is None:
        return categories, None
    name_of = names or {}
    if option is None:
        numbers = sorted(name_of)
        return np.searchsorted(numbers, categories), tuple(name_of[number] for number in numbers)
    classes = parse_classes(option)
    if isinstance(option, int | np.integer):
        objects.refuse(
            (categories < 0) | (categories >= len(classes)),
            lambda bad: f"the category {categories[bad]} is not a number below classes={option}. Raise that number.",
        )
        return categories, tuple(name_of.get(number, name) for number, name in enumerate(classes))
    used, firsts, places = np.unique(categories, return_index=True, return_inverse=True)
    texts = [name_of.get(number, str(number)) for number in used.tolist()]

    def error(text: str, problem: str) -> DataError:
        return DataError(f"{objects.locate(int(firsts[texts.index(text)]))}: the category {text!r} {problem}")

    return np.array(class_indices(texts, classes, error)[0], np.int64)[places], classes


def wants_only_labels(request: Request[Options]) -> bool:
    """Tell whether no image need be found, as when `open` asks a training split for its classes."""
    return request.fields == ("labels",)


def detection_table(root: str, images: list[str], objects: Objects | None, request: Request[Options]) -> Table:
    """Return the table of some images and their objects. A test set may have no annotations."""
    paths, options = paths_from(root, images), request.options
    stems = TextColumn(os.path.splitext(os.path.basename(path))[0] for path in images)
    if objects is None:
        columns = {"image": media_files(root, paths, request, "image", "image"), "path": paths}
        return Table(columns, stems=stems, files=FilePaths(root, paths))
    order = np.argsort(objects.owners, kind="stable")
    edges = np.searchsorted(objects.owners[order], np.arange(len(images) + 1)).tolist()

    def by_image(values: Array, kind: str | None = None, classes: Classes | None = None) -> Column:
        values = values[order]
        samples = [values[start:stop] for start, stop in itertools.pairwise(edges)]
        flip_idx = objects.flip_idx if kind == "keypoints" else None
        return MemoryColumn(samples, Field(values.dtype, (None, *values.shape[1:]), None, kind, classes, flip_idx))

    numbers, classes = _labels(objects, options.classes, root)
    labels = by_image(numbers, classes=classes)
    if wants_only_labels(request):
        return Table({"labels": labels}, stems=stems)
    sizes = np.zeros((len(images), 2), np.int64) if objects.sizes is None else objects.sizes
    if not sizes.all():
        sizes = np.where(sizes.all(axis=1, keepdims=True), sizes, _image_sizes(root, paths, options))
    image = _AnnotatedImages(media_files(root, paths, request, "image", "image"), sizes)

    def points(values: Array, kind: str) -> Column:
        column = by_image(values, kind)
        return _ScaledPoints(column, sizes.min(axis=1) > 0, image) if objects.sizes is None else column

    columns = {"image": image, "boxes": points(_boxes(objects, sizes, bool(options.clip_boxes)), "boxes")}
    others = {
        name: points(_keypoints(objects, sizes), name) if name == "keypoints" else by_image(values)
        for name, values in objects.others.items()
    }
    return Table({**columns, "labels": labels, **others, "path": paths}, stems=stems, files=FilePaths(root, paths))
