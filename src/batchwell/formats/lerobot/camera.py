"""Reads one camera of a LeRobot dataset as a column with a frame for each row."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from batchwell._native.arrays import Array, Rows, part_at
from batchwell._native.hashing import digest
from batchwell._native.pickling import attributes_except
from batchwell.codecs.video.frames import pixel_type
from batchwell.codecs.video.index import VideoIndex
from batchwell.codecs.video.recording import EncodedVideo, VideoSettings
from batchwell.codecs.video.seeking import byte_spans
from batchwell.dataset.column import Column, Layout, Storage
from batchwell.dataset.field import Field
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.views import by_number
from batchwell.errors import DataError
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.columns.video import first_index, group_length
from batchwell.formats.lerobot.metadata import Take
from batchwell.io.context import ReadContext
from batchwell.io.store import File, Range

# Each open video holds its index, and a descriptor of the shared pool.
_MOST_OPEN_VIDEOS = 32
_FIX = "Record or export the episode again, or leave it out with filter()."


class Camera(Column):
    """The frames of some episodes, end to end. A group of pictures is a block.

    Frames are found by number: an episode's first is the one nearest to its start, and the others follow it. A file is
    indexed, and an episode is compared with its frames, when the first of them is read.

    Args:
        edges: The row at which each episode starts, and then the number of rows.
        problems: Why the rows of some episodes, by place, cannot be matched with frames.
    """

    def __init__(
        self, root: str, takes: Sequence[Take], edges: Rows, fps: float, problems: Mapping[int, str], max_pixels: int
    ) -> None:
        places = {path: place for place, path in enumerate(dict.fromkeys(take.path for take in takes))}
        self._root = root
        self._names = TextColumn(path.removeprefix(os.path.join(root, "")) for path in places)
        self._files = FileBytes(root, self._names, max_pixels)
        self._file_numbers = np.array([places[take.path] for take in takes], np.int64)
        self._seconds = np.array([take.seconds or (0, math.inf) for take in takes], np.float64)
        self.edges, self.fps, self._problems = edges, fps, problems
        # The first frame of each episode in its file, or -1 until it has been found.
        self._first_frames = np.full(len(takes), -1)
        # Declared shapes are often in another order, or wrong.
        index = first_index(self._files, max_pixels)
        dtype, channels = pixel_type(index.appearance)
        size = index.appearance.upright_size()
        self._settings = VideoSettings(None, max_pixels, dtype, size)
        self._codec = index.codec
        self._group_length, self.key_distance = group_length(index), index.key_distance
        self.field = Field(dtype, (*size, channels), "hwc", "image")

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getstate__(self) -> dict[str, object]:
        return attributes_except(self, "_video_at")

    @functools.cached_property
    def _video_at(self) -> Callable[[int], EncodedVideo]:
        # It must not refer to the column, which could then be freed only by a collection.
        files, settings = self._files, self._settings

        @functools.lru_cache(_MOST_OPEN_VIDEOS)
        def video_at(number: int) -> EncodedVideo:
            return EncodedVideo(file := files.file(number), settings, file.path)

        return video_at

    def _episodes_of(self, rows: Rows) -> Rows:
        return part_at(self.edges, rows)

    def _matched(self, episode: int, index: VideoIndex) -> int:
        """Return an episode's first frame, or raise DataError unless its frames and its rows agree."""
        where = self.locate(int(self.edges[episode]))
        length = int(np.diff(self.edges[episode : episode + 2])[0])
        if episode in self._problems:
            raise DataError(f"{where}: {self._problems[episode]} {_FIX}")
        # The last of these is the end of the file.
        times, half_frame = index.times * index.seconds_per_tick, 0.5 / self.fps
        first, stop = np.searchsorted(times, self._seconds[episode] - half_frame).clip(0, len(index)).tolist()
        if stop - first != length:
            raise DataError(f"{where}: the episode has {length:,} rows, but {stop - first:,} frames. {_FIX}")
        lags = np.abs(times[first:stop] - self._seconds[episode, 0] - np.arange(length) / self.fps)
        if not (lags < half_frame).all():
            raise DataError(
                f"{where}: the episode's frame {lags.argmax():,} is {lags.max():.3f} s from its time at "
                f"{self.fps:g} frames a second. {_FIX}"
            )
        return int(first)

    def _by_episode(self, rows: Rows) -> Iterator[tuple[EncodedVideo, Rows, Rows]]:
        """Yield the video of each episode among the rows, the frames that are wanted of it, and their places."""
        for episode, places in by_number(self._episodes_of(rows)):
            video = self._video_at(int(self._file_numbers[episode]))
            if self._first_frames[episode] < 0:
                self._first_frames[episode] = self._matched(episode, video.index)
            yield video, rows[places] + (self._first_frames[episode] - self.edges[episode]), places

    def read_rows(self, rows: Rows, context: ReadContext) -> Array:
        images = context.empty((len(rows), *(size or 0 for size in self.field.shape)), self.field.dtype)
        with context.decoding():
            for video, frames, places in self._by_episode(rows):
                video.read_into(frames, [images[place] for place in places.tolist()], context)
        return images

    def blocks(self, rows: Rows) -> Rows | None:
        if self._group_length == 1:
            return None
        # Every episode starts with a key frame. Where later ones come irregularly, blocks only cost more to decode.
        starts = self.edges[self._episodes_of(rows)]
        first_rows: Rows = rows - (rows - starts) % self._group_length
        return first_rows

    def stored_layout(self) -> Layout:
        return Layout(None, self._group_length > 1)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        # The read itself reports a bad episode.
        with contextlib.suppress(DataError):
            for video, frames, _ in self._by_episode(rows):
                assert isinstance(video.file, File)
                yield from (Range(video.file, *span) for span in byte_spans(video.index, np.unique(frames)))

    def storage(self) -> Storage:
        chunks = self._group_length, *(size or 0 for size in self.field.shape)
        return Storage("video", chunks, (self._codec,), amplification=(self.key_distance + 1) / 2, neighbours="rows")

    def is_remote(self) -> bool:
        return self._files.is_remote()

    def fingerprint(self) -> str:
        # The files' names have the camera's in them.
        return digest(self._files.fingerprint(), self.edges, self._file_numbers, self._seconds)

    def cache_key(self) -> str:
        return digest(self._files.cache_key(), repr(self._settings), self.edges, self._file_numbers, self._seconds)

    def paths(self) -> list[str]:
        return self._files.paths()

    def files_read(self) -> Iterable[str]:
        return self._files.files_read()

    def locate(self, row: int) -> str:
        number = int(self._file_numbers[self._episodes_of(np.array([row]))[0]])
        return f"{os.path.join(self._root, self._names.at(number))}, row {row}"

    def close(self) -> None:
        vars(self).pop("_video_at", None)
        self._files.close()
