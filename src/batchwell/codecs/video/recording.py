"""Defines the video as a sample: a file that is opened, indexed and decoded only as far as it is asked."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Bytes, DType, Rows
from batchwell.codecs.decoding import MAX_PIXELS, UINT8
from batchwell.codecs.timed import Recording, RecordingDecoder, Steps
from batchwell.codecs.video.container import BadVideoError, MemoryFile, VideoFile
from batchwell.codecs.video.frames import Clip, blank_frames, convert_frame, pixel_type
from batchwell.codecs.video.index import VideoIndex
from batchwell.codecs.video.index_store import index_of
from batchwell.codecs.video.seeking import decode_frames
from batchwell.errors import DataError
from batchwell.io.context import ReadContext

# A few megabytes of video can hold more pixels than any memory.
MOST_DECODED_BYTES = 1 << 32


@dataclass(frozen=True)
class VideoDecoder(RecordingDecoder):
    """Decodes whole videos. Its `settings` are the limit on pixels."""

    fps: float | None = None


@dataclass(frozen=True)
class VideoSettings:
    """What every video of a field must become. Where `size` has None, any height or width will do."""

    fps: float | None = None
    max_pixels: int = MAX_PIXELS
    dtype: DType = UINT8
    size: tuple[int | None, ...] = (None, None)

    def decoder(self) -> RecordingDecoder:
        return VideoDecoder(self.max_pixels, fps=self.fps)


class EncodedVideo(Recording):
    """A video file. `where` names it and its row, for errors."""

    def __init__(self, file: VideoFile, settings: VideoSettings, where: str) -> None:
        self.file, self.settings, self.where = file, settings, where
        self._preloaded: dict[int, Any] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return EncodedVideo, (self.file, self.settings, self.where)

    @property
    def decoder(self) -> RecordingDecoder:
        return self.settings.decoder()

    @property
    def data(self) -> Bytes:  # type: ignore[override]
        file = self.file
        return file.data if isinstance(file, MemoryFile) else np.frombuffer(file.read(0, file.size), np.uint8)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except BadVideoError as cause:
            raise DataError(f"{self.where}: {cause}") from None

    @functools.cached_property
    def index(self) -> VideoIndex:
        """The index. Asking for it raises DataError if the video is bad or does not fit its field."""
        with self._naming_the_file():
            index = index_of(self.file, self.settings.max_pixels)
            size = index.appearance.upright_size()
            dtype = pixel_type(index.appearance)[0]
            if dtype != self.settings.dtype:
                raise BadVideoError(
                    f"its frames are {dtype}, but its field's are {self.settings.dtype}. "
                    "Open depth and colour videos apart."
                )
            if any(wanted not in (None, side) for wanted, side in zip(self.settings.size, size, strict=True)):
                raise BadVideoError(
                    f"its frames have the height and width {size}, but its field's have {self.settings.size}. "
                    "Correct the video, or what declares its size."
                )
        return index

    def size(self) -> tuple[int, ...]:
        index, fps = self.index, self.settings.fps
        return max(1, math.ceil(index.seconds() * fps - 1e-6)) if fps else len(index), *index.appearance.upright_size()

    def frame_numbers(self, steps: Steps) -> Rows:
        """Return the frame that each step shows, unless so many would not fit in memory."""
        dtype, channels = pixel_type(self.index.appearance)
        if (size := len(steps) * math.prod(self.index.appearance[:2]) * channels * dtype.itemsize) > MOST_DECODED_BYTES:
            raise DataError(
                f"{self.where}: {len(steps):,} frames take {size:,} bytes, over the limit of {MOST_DECODED_BYTES:,}. "
                "Put RandomClip or SampleFrames first among the transforms, or cut the video with windows()."
            )
        steps = np.asarray(steps, np.int64)
        return self.index.frames_on_show(steps, self.settings.fps) if self.settings.fps else steps

    def visit_frames(self, numbers: Rows, visit: Callable[[int, Any], object], context: ReadContext) -> None:
        """Decode some sorted, distinct frames, and call `visit` with each one's number and planes."""
        if len(numbers):
            with self._naming_the_file():
                for number, frame in decode_frames(self.file, self.index, numbers, self.settings.max_pixels, context):
                    visit(number, frame)
            context.bytes_decoded += len(numbers) * math.prod(self.index.appearance[:2]) * 3

    def read_into(self, numbers: Rows, images: Sequence[Array] | Array, context: ReadContext) -> None:
        """Write each of some frames, in any order, into its image. Each is converted while it is still in the cache."""
        places: dict[int, list[int]] = {}
        for place, number in enumerate(numbers.tolist()):
            places.setdefault(number, []).append(place)

        def write(number: int, frame: Any) -> None:
            first, *others = places[number]
            convert_frame(frame, self.index.appearance, images[first])
            for place in others:
                images[place][...] = images[first]

        self.visit_frames(np.array(sorted(places), np.int64), write, context)

    def read(self, start: int, stop: int, context: ReadContext) -> Array:
        numbers = self.frame_numbers(range(start, stop))
        self.read_into(numbers, images := blank_frames(len(numbers), self.index.appearance, context), context)
        return images

    def _frames(self, numbers: Rows, context: ReadContext) -> dict[int, Any]:
        """Return at least these frames, by number."""
        frames = dict(self._preloaded)
        self.visit_frames(
            np.array(sorted(set(numbers.tolist()) - frames.keys()), np.int64), frames.__setitem__, context
        )
        return frames

    def take(self, steps: Steps, context: ReadContext) -> Clip:
        frames = self._frames(numbers := self.frame_numbers(steps), context)
        return Clip([frames[number] for number in numbers.tolist()], self.index.appearance)

    def preloaded(self, clips: Sequence[Steps], context: ReadContext) -> Recording:
        frames = self._frames(np.concatenate(list(map(self.frame_numbers, clips))), context)
        video = copy.copy(self)
        vars(video).update(index=self.index, _preloaded=frames)
        return video
