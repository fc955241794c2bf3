"""Opens a video file with PyAV, wherever its bytes lie, and holds the errors that the modules beside it share."""

from __future__ import annotations

import contextlib
import hashlib
import io
from collections.abc import Iterator
from typing import Any, TypeAlias

from batchwell._native.arrays import Bytes
from batchwell.codecs.ffmpeg import container_options
from batchwell.io.store import File, FileObject

_BUFFER_BYTES, _REQUEST_BYTES = 1 << 16, 1 << 22


class BadVideoError(Exception):
    """A cause and a fix. Whoever knows the file and the row turns it into a DataError."""


def damaged_video(cause: object) -> BadVideoError:
    """Return the error for a file that does not decode."""
    return BadVideoError(f"the video is truncated or damaged ({cause}). Restore it from its source.")


def import_av() -> Any:
    """Return PyAV, or say how to install it."""
    try:
        import av
    except ImportError as error:
        raise ImportError(
            "Videos need PyAV. Install it with: pip install 'batchwell[video]'. For their bytes, pass decode=False."
        ) from error
    return av


class MemoryFile:
    """The bytes of a file that were read from a tar or a table. It reads as a `File` does."""

    def __init__(self, data: Bytes) -> None:
        self.data, self.size = data, len(data)

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset : offset + size].tobytes()

    def cache_key(self) -> str:
        return hashlib.sha256(self.data.data).hexdigest()


VideoFile: TypeAlias = File | MemoryFile


def decoder_options(codec: str | None, max_pixels: int) -> dict[str, str]:
    """Return the options under which FFmpeg reports damage that it would hide, and allocates within the limit."""
    # H.264 flags its damaged frames, and would take a start at an open group of pictures for an error.
    detection = "crccheck" if codec == "h264" else "crccheck+explode"
    # FFmpeg counts the padding of its blocks and rows too.
    return {"err_detect": detection, "max_pixels": str(min(2 * max_pixels + (1 << 16), (1 << 31) - 1)), "threads": "1"}


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    """Turn FFmpeg's errors into BadVideoError."""
    try:
        yield
    except import_av().FFmpegError as error:
        raise damaged_video(f"FFmpeg says: {error.strerror}") from None


@contextlib.contextmanager
def video_stream(file: VideoFile, max_pixels: int) -> Iterator[Any]:
    """Yield a file's main video stream, whose decoder has one thread."""
    av = import_av()
    source = io.BytesIO(file.data.data) if isinstance(file, MemoryFile) else FileObject(file)
    settings = {"options": decoder_options(None, max_pixels), "container_options": container_options()}
    buffer_size = _REQUEST_BYTES if isinstance(file, File) and file.store.reads_by_request else _BUFFER_BYTES
    with reporting_damage(), av.open(source, "r", buffer_size=buffer_size, **settings) as container:
        cover_art = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
        if not streams:
            raise BadVideoError("the file has no video stream. For its sound, pass kinds={'video': 'audio'}.")
        stream = streams[0]
        if stream.codec_context is None:
            raise BadVideoError("PyAV has no decoder for the video's codec. Encode it again, as H.264 or AV1.")
        stream.codec_context.options = decoder_options(stream.codec_context.name, max_pixels)
        yield stream
