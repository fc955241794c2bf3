"""Makes columns of images, sounds and videos. Every format finds them through this one table of kinds.

The extensions of each kind are `MEDIA_EXTENSIONS`, and the kind is also the name that its field has by default.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from batchwell._native.arrays import Bytes, Rows
from batchwell.codecs.decoding import MAX_PIXELS, image_format
from batchwell.dataset.column import Column
from batchwell.dataset.field import TIMED_KINDS
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions, Request
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.columns.images import first_files, holds_bytes, image_column, images_if_signed

# This much of a file shows its kind.
SIGNATURE_BYTES = 4096
# Only parts of a recording are read, so its file may be as large as one of so many pixels.
_ANY_PIXELS = 1 << 48
_PROBED_VIDEOS = 5


def _is_sound(data: Bytes) -> bool:
    from batchwell.codecs.sound.decoding import is_sound

    return is_sound(data[:SIGNATURE_BYTES].tobytes())


def _sounds(base: Column, request: Request[MediaOptions], name: str, training: range | Rows = range(0)) -> Column:
    from batchwell.formats.columns.sounds import sound_column

    return sound_column(base, request.options, training)


def _is_video(data: Bytes) -> bool:
    from batchwell.formats.columns.video import is_video

    return is_video(data[:SIGNATURE_BYTES].tobytes())


def _videos(base: Column, request: Request[MediaOptions], name: str) -> Column:
    from batchwell.formats.columns.video import video_column

    if request.options.mode == "L":
        raise ValueError(f"mode='L' is for images, and {name!r} holds videos. Put Grayscale() among their transforms.")
    return video_column(base, fps=request.options.fps, max_pixels=request.options.max_pixels)


class _Kind(NamedTuple):
    has_signature: Callable[[Bytes], object]
    make_column: Callable[[Column, Request[MediaOptions], str], Column]


_KINDS = {
    "image": _Kind(image_format, image_column),
    "audio": _Kind(_is_sound, _sounds),
    "video": _Kind(_is_video, _videos),
}


def kind_by_signature(head: Bytes) -> str | None:
    """Return the kind of a file that starts with these bytes, if they show one."""
    return next((kind for kind, traits in _KINDS.items() if traits.has_signature(head)), None)


def given_kind(request: Request[Any], name: str) -> str | None:
    """Return "audio" or "video" if `kinds` says that of a field, which counts before what its files seem to be."""
    return kind if (kind := request.kinds.get(name)) in TIMED_KINDS else None


def media_column(base: Column, request: Request[MediaOptions], name: str, kind: str) -> Column:
    """Decode a column of bytes that holds files of `kind`, as the request says."""
    return (
        _KINDS[given_kind(request, name) or kind].make_column(base, request, name) if request.options.decodes else base
    )


def media_if_encoded(column: Column, request: Request[MediaOptions], name: str) -> Column:
    """Return the images, sounds or videos in `column` if its rows are such files, and otherwise `column` itself."""
    if not (request.options.decodes and len(column) and holds_bytes(column)):
        return column
    if kind := given_kind(request, name):
        return media_column(column, request, name, kind)
    # Raw values may start as a file does by chance. An image is parsed to make sure, which needs no extra. Recordings
    # must vary in size, and be most of the first rows.
    files = first_files(column)
    if (images := images_if_signed(column, request, name, files)) is not column or column.field.shape != (None,):
        return images
    kinds = list(map(kind_by_signature, files))
    usual = next((kind for kind in TIMED_KINDS if 2 * kinds.count(kind) > len(kinds)), None)
    return media_column(column, request, name, usual) if usual else column


def are_sounds(root: str, videos: Sequence[str]) -> bool:
    """Tell by a few of them whether files that are named as videos hold only sound, as a browser's recordings do."""
    from batchwell.codecs.sound.libraries import has_only_sound

    files = FileBytes(root, TextColumn(videos[:: 1 + len(videos) // _PROBED_VIDEOS]), _ANY_PIXELS)

    def is_sound(row: int) -> bool:
        with contextlib.suppress(DataError), files.open(row) as file:
            return has_only_sound(file)
        return False

    return all(map(is_sound, range(len(files))))


def media_files(
    root: str,
    names: TextColumn,
    request: Request[MediaOptions],
    name: str,
    kind: str,
    training: range | Rows = range(0),
) -> Column:
    """Return a column of the files of `kind` at `names`, which are absolute or relative to the absolute path `root`.

    If they are sounds of several splits, the `training` rows set their rate.
    """
    is_recording = (given_kind(request, name) or kind) in TIMED_KINDS and request.options.decodes
    files = FileBytes(root, names, _ANY_PIXELS if is_recording else request.options.max_pixels or MAX_PIXELS)
    if is_recording and (given_kind(request, name) or kind) == "audio":
        return _sounds(files, request, name, training)
    return media_column(files, request, name, kind)
