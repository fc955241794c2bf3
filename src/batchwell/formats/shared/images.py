"""Makes columns of images, from a column of bytes in any format or from a file for each row."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, cast

import numpy as np

from batchwell._native.arrays import Bytes, Rows, Values, as_bytes
from batchwell.codecs import masks
from batchwell.codecs.decoding import MAX_PIXELS, UINT8, BadImageError, Decoding, Picture, image_format, may_be_animated
from batchwell.codecs.image import HEAD_BYTES, EncodedImage, UnreadImage
from batchwell.dataset.column import Column, Storage
from batchwell.dataset.doubts import Choice, Doubt
from batchwell.dataset.field import Field, decoded, summary
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.views import Conversion
from batchwell.errors import DataError
from batchwell.formats.shared.format import ImageOptions, Request
from batchwell.io import paths
from batchwell.io.archives import ArchiveStore
from batchwell.io.context import ReadContext

# A file may take this much for each pixel allowed (four 16-bit channels, uncompressed), and this much more.
_BYTES_PER_PIXEL, _METADATA_BYTES = 8, 1 << 26
# However small the sampled files are, a batch's buffer has this much for each row, up to this much in all.
_SPARE_ROW_BYTES, _SPARE_BATCH_BYTES = 1 << 19, 1 << 26
# Files that do not fit in this much are read one at a time.
_MOST_BATCH_BYTES = 1 << 28
_SAMPLED_SIZES = 16
# This many of the first rows are looked at, so that a bad first image does not stop the data from opening.
_PROBED_ROWS = 8
# A longer row of fixed size is taken for raw data without being read.
_LONGEST_PADDED_ROW = 1 << 26
# Files with these endings are not looked into for pages, frames or bands.
_SINGLE_PICTURES = (".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm")
# This much of a PNG holds its depth and its type of colour.
_PNG_FORM = slice(24, 26)


def _without_waiting(path: str, flags: int) -> int:
    """Open a file without waiting for a writer, as opening a named pipe would."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


class FileBytes(Column):
    """This column's row `i` is the bytes of the file `names.at(i)` under `root`. Only an archive is kept open."""

    field = Field(UINT8, (None,))

    def __init__(self, root: str, names: TextColumn, max_pixels: int) -> None:
        self._root = root
        self._names = names
        self._largest = max_pixels * _BYTES_PER_PIXEL + _METADATA_BYTES
        self._store = paths.locate(self._path_of(0) if len(names) else root)[0]
        # Names may lead through several archives, each of which would otherwise be listed for every row.
        self._other_stores: set[object] = set()
        self._mean_and_largest: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self._names)

    def _path_of(self, row: int) -> str:
        return os.path.join(self._root, self._names.at(row))

    def ends_with(self, row: int, endings: tuple[str, ...]) -> bool:
        """Tell whether the name of a row's file has one of some endings in lower case."""
        return self._names.at(row).lower().endswith(endings)

    def locate(self, row: int) -> str:
        return f"{self._path_of(row)}, row {row}"

    def _member(self, row: int) -> tuple[ArchiveStore, str] | None:
        """Return the archive that would hold a row's file, and its key there. Return None for a file on disk."""
        store, key = self._store, os.path.normpath(path := self._path_of(row))
        if not (store.has_file(key) if isinstance(store, ArchiveStore) else os.path.exists(path)):
            store, key = paths.locate(path)
            self._other_stores.add(store)
        return (store, key) if isinstance(store, ArchiveStore) else None

    @contextlib.contextmanager
    def open(self, row: int) -> Iterator[BinaryIO]:
        """Open a row's file, if it is a regular one within the limit. A failed read becomes a DataError."""
        try:
            member = self._member(row)
            if member and (size := member[0].stat(member[1]).size) > self._largest:
                raise self._too_large(row, size)
            with paths.open_member(*member) if member else self._open_on_disk(row) as file:
                yield file
        except DataError:
            raise
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DataError(
                f"{self.locate(row)}: cannot read the file: {cause}. Check that it is in place and readable."
            ) from error

    @contextlib.contextmanager
    def _open_on_disk(self, row: int) -> Iterator[BinaryIO]:
        with open(self._path_of(row), "rb", opener=_without_waiting) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{self.locate(row)}: not a regular file. Replace it or leave it out.")
            if status.st_size > self._largest:
                raise self._too_large(row, status.st_size)
            yield file

    def _too_large(self, row: int, size: int) -> DataError:
        return DataError(
            f"{self.locate(row)}: the file has {size:,} bytes, over the limit of {self._largest:,} that "
            "follows from the limit on pixels. If it is sound, raise max_pixels= when opening the data."
        )

    def read_one(self, row: int) -> Bytes:
        """Return the bytes of a row's file."""
        with self.open(row) as file:
            data = np.empty(min(file.seek(0, os.SEEK_END), self._largest), np.uint8)
            file.seek(0)
            return data[: cast(io.BufferedIOBase, file).readinto(data.data)]

    def _buffer_bytes(self, count: int) -> int:
        """Return the size of the buffer for `count` files, of which only what they fill is touched."""
        if self._mean_and_largest is None:
            sizes = self._some_sizes()
            self._mean_and_largest = sum(sizes) // len(sizes), max(sizes)
        mean, largest = self._mean_and_largest
        wanted = max(2 * count * mean + largest, min(count * _SPARE_ROW_BYTES, _SPARE_BATCH_BYTES))
        # A file over the limit must not fit, so that `read_one` refuses it.
        return min(wanted, _MOST_BATCH_BYTES, self._largest)

    def read_some(self, rows: Rows, context: ReadContext) -> list[Bytes | None]:
        """Read the files that fit a bounded buffer, in one call. None leaves a row to `read_one`."""
        keys = [os.path.join(self._root, name) for name in self._names.read_rows(rows, context)]
        if isinstance(self._store, ArchiveStore):
            keys = list(map(os.path.normpath, keys))
        buffer = context.empty((self._buffer_bytes(len(rows)),), np.uint8)
        edges = self._store.read_whole(keys, buffer).tolist()
        context.bytes_read += edges[-1]
        return [buffer[start:stop] if stop > start else None for start, stop in itertools.pairwise(edges)]

    def read_rows(self, rows: Rows, context: ReadContext) -> list[Bytes]:
        files = []
        for row, data in zip(rows.tolist(), self.read_some(rows, context), strict=True):
            # It is copied, because the caller may keep one file and would hold the whole buffer.
            files.append(self.read_one(row) if data is None else np.frombuffer(bytearray(data.data), np.uint8))
            context.bytes_read += len(files[-1]) if data is None else 0
        return files

    def _status(self, row: int) -> tuple[int, ...]:
        """Return the file's size, and then whatever else changes with its content. Mounts renumber inodes."""
        try:
            if isinstance(self._store, ArchiveStore) and (member := self._member(row)):
                stamp = member[0].stat(member[1])
                return stamp.size, *map(int, stamp.version)
            status = os.stat(self._path_of(row))
        except (OSError, ValueError):
            return (0,)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _some_sizes(self) -> list[int]:
        return [self._status(row)[0] for row in range(0, len(self), len(self) // _SAMPLED_SIZES + 1)]

    def row_bytes(self) -> int:
        sizes = self._some_sizes()
        return max(1, sum(sizes) // max(1, len(sizes)))

    def storage(self) -> Storage:
        return Storage("image files")

    def paths(self) -> list[str]:
        return [self._root]

    def _files_read(self) -> Iterable[str]:
        return map(self._path_of, range(len(self)))

    def fingerprint(self) -> str:
        # Numbered files have the same names in many datasets.
        return f"{self._names.fingerprint()} {self._some_sizes()}"

    def cache_key(self) -> str:
        digest = hashlib.sha256()
        for row in range(len(self)):
            digest.update(repr(self._status(row)).encode())
        return repr((os.path.realpath(self._root), self._names.cache_key(), digest.hexdigest()))

    def close(self) -> None:
        if isinstance(self._store, ArchiveStore):
            self._store.release(self._store.file)


def _decoding(options: ImageOptions) -> Decoding:
    """Return the decoding that the options ask for."""
    return Decoding(
        shape=(None, None, 3) if options.mode in (None, "RGB") else (None, None),
        convert=options.mode != "unchanged",
        exif=bool(options.exif),
        fast_jpeg=options.jpeg == "fast",
        max_pixels=int(options.max_pixels or MAX_PIXELS),
        pages=1 if options.mode == "unchanged" else None,
    )


def _files_of(values: Values) -> list[Bytes]:
    """Return each row of a batch as flat bytes."""
    if isinstance(values, np.ndarray):
        return list(as_bytes(values).reshape(len(values), values.nbytes // len(values)))
    return [sample if sample.dtype is UINT8 and sample.ndim == 1 else as_bytes(sample) for sample in values]


class _ImageColumn(Conversion):
    """This column gives the rows of a column of bytes as encoded images, or as arrays if they are more than images."""

    def __init__(self, base: Column, decoding: Decoding, kind: str, doubts: Sequence[Doubt]) -> None:
        pages = () if decoding.pages in (None, 1) else (decoding.pages,)
        axes = "t" * len(pages) + "hwc"[: len(decoding.shape)]
        super().__init__(base, Field(decoding.dtype, pages + decoding.shape, axes, kind), decoding)
        # Whatever takes an encoded image counts on one page of real numbers.
        self.encoded = not pages and decoding.dtype.kind != "c"
        self.decoding = decoding if self.encoded else None
        self._decoding, self._found_doubts = decoding, doubts

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        base, decoding, locate = self.base, self._decoding, self.base.locate
        if isinstance(base, FileBytes):
            images = [
                UnreadImage(base, decoding, row) if data is None else EncodedImage(data, decoding, locate, row)
                for row, data in zip(rows.tolist(), base.read_some(rows, context), strict=True)
            ]
        else:
            files = _files_of(base.read(rows, context))
            images = [EncodedImage(data, decoding, locate, row) for row, data in zip(rows.tolist(), files, strict=True)]
        return images if self.encoded else decoded(images, self.field, context)

    def _sizes_on_axis(self, axis: int) -> Rows | None:
        return Column._sizes_on_axis(self, axis)

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self._decoding!r}"

    def _doubts(self) -> Sequence[Doubt]:
        return self._found_doubts


def _first_pictures(base: Column, decoding: Decoding) -> Iterator[tuple[int, Picture]]:
    """Yield those of the first rows that decode, or raise the first error if none does."""
    from batchwell.codecs import pillow

    errors, count = [], min(len(base), _PROBED_ROWS)
    known_forms = set()
    for row in range(count):
        try:
            data = _files_of(base.read(np.array([row], np.int64), ReadContext()))[0]
            form = data[_PNG_FORM].tobytes() if image_format(data) == "PNG" else row
            if form in known_forms:
                continue
            picture = pillow.decode(data, decoding)
        except DataError as error:
            errors.append(error)
        except BadImageError as cause:
            errors.append(DataError(f"{base.locate(row)}: {cause}"))
        else:
            yield row, picture
            # To decode more masks that are saved in the same way would slow opening, and show nothing new.
            if picture.pixels.any():
                known_forms.add(form)
    if errors and len(errors) == count:
        raise errors[0]


def _as_first_images(base: Column, decoding: Decoding, mode: str | None) -> tuple[Decoding, list[Doubt]]:
    """Take the type, the pages and the channels from the first image that decodes, or from the first few masks."""
    pictures = dict(itertools.islice(_first_pictures(base, decoding), 1 if decoding.mask is None else None))
    if not pictures:
        return dataclasses.replace(decoding, shape=(None, None)), []
    first = next(iter(pictures.values()))
    channels, traits, doubts = first.channels, None, []
    if decoding.mask is not None:
        channels, traits = masks.shared_form(list(pictures.values()), mode == "L")
        if mode == "L" and channels > 1:
            row = next(row for row, picture in pictures.items() if masks.as_grey(picture) is None)
            cause = (
                f"the mask {base.locate(row)} has channels that differ. Grey would lose or blend its labels, so "
                "mode='L' is not applied to the masks."
            )
            doubts.append(Doubt(cause, [({"mode": "unchanged"}, "masks, and any images, as they are stored")]))
    return dataclasses.replace(
        decoding,
        shape=(None, None) if channels == 1 else (None, None, channels),
        dtype=np.dtype(first.pixels.dtype.name),
        pages=decoding.pages and first.pages,
        mask=traits,
    ), doubts


def _left_out_of(file: BinaryIO, decoding: Decoding) -> tuple[str, bool] | None:
    """Say what `decoding` leaves out of a file, if anything, and whether mode="unchanged" gives it."""
    head = np.frombuffer(file.read(HEAD_BYTES), np.uint8)
    is_tiff = image_format(head) == "TIFF"
    if not (decoding.pages is None if is_tiff else may_be_animated(head)):
        return None
    from batchwell.codecs import pillow

    file.seek(0)
    if not is_tiff:
        is_animated = pillow.is_animated(np.frombuffer(file.read(), np.uint8), decoding)
        return ("is animated, and only its first frame is read", False) if is_animated else None
    from batchwell.codecs import tiff

    found = tiff.contents(file)
    parts = [f"{found.pages:,} pages, of which only the first is read"] if found.pages > 1 else []
    if found.starts_with_thumbnail:
        parts = ["a thumbnail first, and only that is read"]
    if found.further_bands and decoding.convert:
        parts.append(f"{found.bands:,} bands, of which {found.further_bands:,} are left out")
    if not parts:
        return None
    file.seek(0)
    # This raises for a file that is not cut but refused.
    pillow.probe(head, decoding, file)
    return f"has {', and '.join(parts)}", found.pages_alike


def _left_out(
    base: Column, files: dict[int, Callable[[], contextlib.AbstractContextManager[BinaryIO]]], decoding: Decoding
) -> list[Doubt]:
    """Return one doubt if pages, frames or bands are left out of some rows, each of which has a way to open it."""
    found = {}
    for row, open_file in files.items():
        # A bad file raises when it is read.
        with contextlib.suppress(DataError, BadImageError), open_file() as file:
            if left_out := _left_out_of(file, decoding):
                found[row] = left_out
    if not found:
        return []
    row = min(found)
    choices: list[Choice] = [({"mode": "RGB"}, "one picture of each file, in colour unless it is a mask")]
    if all(comes_whole for _, comes_whole in found.values()):
        choices.insert(0, ({"mode": "unchanged"}, "every page and band, in the stored type"))
    else:
        choices.append(({"decode": False}, "the bytes of each file"))
    return [Doubt(f"the image {base.locate(row)} {found[row][0]}.", choices, left_out=True)]


def _as_declared(field: Field, decoding: Decoding, mode_given: bool, name: str) -> Decoding:
    """Take the type and the shape from the source's declaration, unless the options override it."""
    # Only a TIFF or a JPEG 2000 that is read unchanged has more channels.
    is_usual = field.shape[2:] in ((), (None,), (1,), (2,), (3,), (4,))
    if len(field.shape) not in (2, 3) or not (is_usual or mode_given):
        raise DataError(f"The image {name!r} is declared as {summary(field)}, which no image has. Pass decode=False.")
    height, width = field.shape[:2]
    if decoding.exif and height != width:
        height = width = None
    if mode_given and decoding.convert:
        return dataclasses.replace(decoding, shape=(height, width, *decoding.shape[2:]))
    convert = decoding.convert and field.dtype == UINT8 and field.shape[2:] != (None,)
    shape = (height, width, *field.shape[2:])
    return dataclasses.replace(decoding, shape=shape, dtype=field.dtype, convert=convert, pages=None, is_declared=True)


def _images(
    base: Column, request: Request[ImageOptions], name: str, field: Field | None, first_files: Sequence[Bytes] = ()
) -> Column:
    """Do the work of `image_column`. `first_files` has the first rows, if they have been read already."""
    decoding, mode = _decoding(request.options), request.options.mode
    kind = request.kinds.get(name, "image")
    if kind == "mask":
        decoding = dataclasses.replace(decoding, convert=False, fast_jpeg=False, mask=())
    if field is not None:
        return _ImageColumn(base, _as_declared(field, decoding, mode is not None, name), kind, ())
    doubts: list[Doubt] = []
    if not decoding.convert:
        decoding, doubts = _as_first_images(base, decoding, mode)
    if mode in (None, "unchanged"):
        if isinstance(base, FileBytes):
            rows = [row for row in range(min(len(base), _PROBED_ROWS)) if not base.ends_with(row, _SINGLE_PICTURES)]
            doubts += _left_out(base, {row: functools.partial(base.open, row) for row in rows}, decoding)
        else:
            files = enumerate(first_files)
            doubts += _left_out(base, {row: functools.partial(io.BytesIO, data.data) for row, data in files}, decoding)
    return _ImageColumn(base, decoding, kind, doubts)


def image_column(base: Column, request: Request[ImageOptions], name: str, *, field: Field | None = None) -> Column:
    """Decode a column of bytes as the request's options say. `field` is the type and shape that the source declares."""
    return _images(base, request, name, field) if request.options.decodes else base


def _holds_bytes(column: Column) -> bool:
    dtype, shape = column.field.dtype, column.field.shape
    if dtype.kind == "V":
        return dtype.names is None and len(shape) <= 1 and column.row_bytes() <= _LONGEST_PADDED_ROW
    return dtype.kind in "iu" and dtype.itemsize == 1 and len(shape) == 1 and (shape[0] or 0) <= _LONGEST_PADDED_ROW


def images_if_encoded(column: Column, request: Request[ImageOptions], name: str) -> Column:
    """Return the images in `column` if its rows are image files, and otherwise `column` itself."""
    if not (request.options.decodes and len(column) and _holds_bytes(column)):
        return column
    try:
        files = _files_of(column.read(np.arange(min(len(column), _PROBED_ROWS), dtype=np.int64), ReadContext()))
    except DataError:
        # Opening does not depend on the rows being sound. Reading them raises again.
        return column
    signed = [data for data in files if image_format(data)]
    if not signed:
        return column
    from batchwell.codecs import pillow

    return _images(column, request, name, None, files) if any(map(pillow.is_image, signed)) else column


def image_files(root: str, names: TextColumn, request: Request[ImageOptions], name: str) -> Column:
    """Return a column of the images at `names`, which are absolute or relative to the absolute path `root`."""
    return image_column(FileBytes(root, names, _decoding(request.options).max_pixels), request, name)
