"""Makes a column of videos from a column of bytes in any format."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Rows, Values, as_bytes
from batchwell.codecs.decoding import MAX_PIXELS, UINT8
from batchwell.codecs.video.container import BadVideoError, MemoryFile, VideoFile, import_av
from batchwell.codecs.video.frames import blank_frames, pixel_type
from batchwell.codecs.video.index import VideoIndex
from batchwell.codecs.video.index_store import index_of
from batchwell.codecs.video.recording import EncodedVideo, VideoSettings
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column, Layout, Region, Storage, Wrapper, joined_if_alike
from batchwell.dataset.field import Field
from batchwell.dataset.views import by_number
from batchwell.errors import DataError
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.store import Range

_SIGNATURES = re.compile(
    # Pictures and sounds have this container too, under brands of their own.
    rb"\0\0..(?:ftyp(?!avi[fs]|m[is]f1|he[iv]|M4[ABP] |crx )|moov)|....(?:mdat|wide)\0\0"
    rb"|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|\0\0\x01\xba|\x30\x26\xb2\x75\x8e\x66\xcf\x11"
    rb"|OggS.{24}(?:\x80theora|fishead)"
    # A transport stream has only a byte at the start of each packet.
    rb"|G[\x40\x47\x1f].{186}G.{187}G|....G[\x40\x47\x1f].{190}G.{191}G",
    re.DOTALL,
)
# A column up to this size is indexed when it is opened, so that its field can tell the size and the rate.
_MOST_SURVEYED_ROWS, _MOST_SURVEYED_BYTES, _MOST_FETCHED_BYTES = 4096, 1 << 30, 1 << 26
_PROBED_ROWS = 8
# Longer files are not fetched ahead whole. A clip asks for its own packets.
_LONG_FILE_BYTES = 1 << 24
# Longer groups of pictures are cached in parts.
_MOST_TILE_BYTES, _ANY_SIZE = 1 << 26, 1 << 30


def is_video(head: bytes) -> bool:
    """Tell whether a file that starts with these bytes, 400 if it has so many, is in one of the containers of video."""
    return _SIGNATURES.match(head) is not None


class Survey(NamedTuple):
    """What the indexes say of each video. A bad one has zeros, and a rate that varies is 0 too."""

    steps: Rows
    heights: Rows
    widths: Rows
    rates: Rows
    key_distances: Rows


def _files(base: Column, rows: Rows, context: ReadContext) -> list[VideoFile]:
    """Return the rows' files. Those that have paths are not read."""
    if isinstance(base, FileBytes):
        return [base.file(row) for row in rows.tolist()]
    return [MemoryFile(as_bytes(sample)) for sample in base.read(rows, context)]


def first_index(base: Column, max_pixels: int) -> VideoIndex:
    """Return the index of the first video that opens in a column of bytes. If none soon does, raise DataError."""
    errors = []
    for row in range(min(len(base), _PROBED_ROWS)):
        try:
            return index_of(_files(base, np.array([row]), ReadContext())[0], max_pixels)
        except (DataError, BadVideoError) as error:
            errors.append(str(error) if isinstance(error, DataError) else f"{base.locate(row)}: {error}")
    raise DataError(next(iter(errors), "There are no videos."))


def group_length(index: VideoIndex, fps: float | None = None) -> int:
    """Return how many steps are decoded and cached together: a usual group of pictures, or a part of a long one."""
    steps = round(index.key_distance * (fps * index.seconds() / len(index) if fps else 1))
    return max(1, min(steps, _MOST_TILE_BYTES // (3 * index.appearance.height * index.appearance.width)))


class VideoColumn(Wrapper):
    """The rows of a column of bytes as videos, which stay encoded. A group of pictures is a tile."""

    def __init__(self, base: Column, settings: VideoSettings, rate: float | None, tile_steps: int) -> None:
        shape = None, *settings.size, 3 if settings.dtype == UINT8 else 1
        super().__init__(base, Field(settings.dtype, shape, "thwc", "video", rate=rate))
        self.settings = settings
        self.encoded = True
        self.decoder = settings.decoder()
        self._tile_steps = tile_steps

    def read_rows(self, rows: Rows, context: ReadContext) -> list[EncodedVideo]:
        files = zip(rows.tolist(), _files(self.base, rows, context), strict=True)
        return [EncodedVideo(file, self.settings, self.locate(row)) for row, file in files]

    def _video_at(self, row: int) -> EncodedVideo:
        return self.read_rows(np.array([row]), ReadContext())[0]

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        boxes: list[Values] = [[]] * len(rows)
        for row, places in by_number(rows):
            (video,) = self.read_rows(np.array([row]), context)
            within = region.at(places)
            within.check((*video.size(), self.field.shape[-1]))
            numbers = video.frame_numbers(np.add.outer(within.corners[:, 0], np.arange(region.shape[0])).ravel())
            images = blank_frames(len(numbers), video.index.appearance, context)
            with context.decoding():
                video.read_into(numbers, images, context)
            clips = images.reshape(len(places), -1, *images.shape[1:])
            for place, clip, corner in zip(places.tolist(), clips, within.corners[:, 1:], strict=True):
                boxes[place] = clip[:, *map(slice, corner, corner + region.shape[1:])]
        return joined_if_alike(boxes)

    def _describe(self, rows: Rows) -> list[tuple[float, ...]]:
        """Return the figures of `Survey` for each row."""
        # A missing file is a bad row, but the rows of a block are read together.
        videos = None if isinstance(self.base, FileBytes) else self.read_rows(rows, ReadContext())
        figures = []
        for place, row in enumerate(rows.tolist()):
            try:
                video = videos[place] if videos else self._video_at(row)
                figures.append((*video.size(), video.index.rate or 0, video.index.key_distance))
            except DataError:
                figures.append((0,) * len(Survey._fields))
        return figures

    @functools.cached_property
    def survey(self) -> Survey:
        """The figures of all the videos. They take one pass over the packets, and are then kept on disk."""
        entry = ["videos", self.paths(), self.fingerprint(), self.settings.fps], self.cache_key()
        if (content := index_cache.load_bytes(*entry)) is None:
            table = np.zeros((len(self), len(Survey._fields)))
            if len(self):
                for rows, figures in scan([self.base], self._describe, "Indexing videos"):
                    table[rows] = figures
            content = table.tobytes()
            # A fault may pass, as that of a network does. Each readable video's index is cached by itself too.
            if table[:, 0].all():
                index_cache.save_bytes(*entry, content)
        return Survey(*np.frombuffer(content).reshape(-1, len(Survey._fields)).T)

    def sizes_on_axis(self, axis: int) -> Rows | None:
        if self.field.shape[axis] is not None:
            return Column.sizes_on_axis(self, axis)
        sizes = self.survey[axis].astype(np.int64)
        if len(sizes) and not sizes.any():
            self._video_at(0).size()
        # A bad video must still be drawn, and have windows, so that reading it raises and `max_errors` can apply.
        return np.where(sizes > 0, sizes, sizes.max(initial=0))

    @functools.cached_property
    def _has_long_files(self) -> bool:
        return isinstance(self.base, FileBytes) and self.base.row_bytes() > _LONG_FILE_BYTES

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return () if self._has_long_files else self.base.byte_ranges(rows)

    def stored_layout(self) -> Layout:
        return Layout((self._tile_steps, _ANY_SIZE, _ANY_SIZE, _ANY_SIZE), self.base.stored_layout().has_blocks)

    def storage(self) -> Storage:
        storage = self.base.storage()
        layout = "video files" if isinstance(self.base, FileBytes) else storage.layout
        return dataclasses.replace(storage, layout=layout, filters=(*storage.filters, "video"), in_memory=False)

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self.settings!r}"


def _shared(values: Rows) -> float | None:
    """Return the value that all have, unless that is 0."""
    return float(values[0]) if len(values) and values[0] and (values == values[0]).all() else None


def video_column(base: Column, *, fps: float | None = None, max_pixels: int | None = None) -> Column:
    """Decode a column of bytes as videos. With `fps`, step `k` is the frame on show `k / fps` seconds after the first.

    The field has the height, the width and the rate that all the videos share, unless they are too many to look at.
    """
    import_av()
    settings = VideoSettings(fps, int(max_pixels or MAX_PIXELS))
    tile_steps = 1
    # If no video opens, each is an error of its own row.
    with contextlib.suppress(DataError):
        first = first_index(base, settings.max_pixels)
        settings = dataclasses.replace(settings, dtype=pixel_type(first.appearance)[0])
        tile_steps = group_length(first, fps)
    column = VideoColumn(base, settings, fps, tile_steps)
    most_bytes = _MOST_FETCHED_BYTES if base.is_remote() else _MOST_SURVEYED_BYTES
    if len(base) > _MOST_SURVEYED_ROWS or len(base) * base.row_bytes() > most_bytes:
        return column
    survey = column.survey
    is_readable = survey.steps > 0
    size = tuple(int(_shared(sides[is_readable]) or 0) or None for sides in (survey.heights, survey.widths))
    rate = fps or _shared(survey.rates[is_readable])
    settled = VideoColumn(base, dataclasses.replace(settings, size=size), rate, tile_steps)
    settled.survey = survey
    return settled
