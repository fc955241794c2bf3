"""Guards what FFmpeg opens, for sounds and videos alike."""

from __future__ import annotations

_VIDEO_DEMUXERS = ("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf", "ogg")
_SEGMENT_ID = b"\x18\x53\x80\x67"
# A container states its size within this many bytes of its start.
HEAD_BYTES = 4096


def container_options(*more_demuxers: str) -> dict[str, str]:
    """Allow only the listed demuxers. Others, such as those of playlists, follow references to files and hosts."""
    return {"format_whitelist": ",".join(_VIDEO_DEMUXERS + more_demuxers), "protocol_whitelist": "none"}


def matroska_size(head: bytes) -> int:
    """Return the size that a Matroska file states in its `head`, or 0. FFmpeg reads a short file as far as it goes."""
    if not (size_field := head.partition(_SEGMENT_ID)[2]):
        return 0
    width = 9 - size_field[0].bit_length()
    # A live recording has all ones for its size.
    unknown_size = (1 << 7 * width) - 1
    size = int.from_bytes(size_field[:width]) & unknown_size
    return 0 if size == unknown_size else len(head) - len(size_field) + width + size
