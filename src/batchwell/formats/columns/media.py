"""Makes columns of images, sounds and videos for every format. The code for the last two is imported on first use.

The extensions of each kind are `MEDIA_EXTENSIONS`, and the kind is also the name that its field has by default.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from batchwell._native.arrays import Bytes, Rows
from batchwell.codecs.decoding import MAX_PIXELS, image_format
from batchwell.dataset.column import Column
from batchwell.dataset.field import TIMED_KINDS
from batchwell.dataset.memory import TextColumn
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions, Request
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.columns.images import first_files, image_column, images_if_signed, may_be_decoded

# This much of a file shows its kind.
SIGNATURE_BYTES = 4096
# Only parts of a recording are read, so its file may be as large as one of so many pixels.
_ANY_PIXELS = 1 << 48
_PROBED_VIDEOS = 5


def kind_by_signature(head: Bytes) -> str | None:
    """Return the kind of a file that starts with these bytes, if they show one."""
    if image_format(head):
        return "image"
    from batchwell.codecs.sound.decoding import is_sound

    start = head[:SIGNATURE_BYTES].tobytes()
    if is_sound(start):
        return "audio"
    from batchwell.formats.columns.video import is_video

    return "video" if is_video(start) else None


def given_kind(request: Request[Any], name: str) -> str | None:
    """Return "audio" or "video" if `kinds` says that of a field, which counts before what its files seem to be."""
    return kind if (kind := request.kinds.get(name)) in TIMED_KINDS else None


def media_column(
    base: Column, request: Request[MediaOptions], name: str, kind: str, training: range | Rows = range(0)
) -> Column:
    """Decode a column of bytes that holds files of `kind`. Among sounds, the `training` rows set the rate."""
    options = request.options
    kind = given_kind(request, name) or kind
    if not options.decodes:
        return base
    if kind == "image":
        return image_column(base, request, name)
    if kind == "audio":
        from batchwell.formats.columns.sounds import sound_column

        return sound_column(base, options, training)
    from batchwell.formats.columns.video import video_column

    if options.mode == "L":
        raise ValueError(f"mode='L' is for images, and {name!r} holds videos. Put Grayscale() among their transforms.")
    return video_column(base, fps=options.fps, max_pixels=options.max_pixels)


def media_if_encoded(column: Column, request: Request[MediaOptions], name: str) -> Column:
    """Return the images, sounds or videos in `column` if its rows are such files, and otherwise `column` itself."""
    if not may_be_decoded(column, request):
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
    """Do `media_column` for the files at `names`, which are absolute or relative to the absolute path `root`."""
    is_recording = (given_kind(request, name) or kind) in TIMED_KINDS and request.options.decodes
    files = FileBytes(root, names, _ANY_PIXELS if is_recording else request.options.max_pixels or MAX_PIXELS)
    return media_column(files, request, name, kind, training)
