"""Tells image formats by their first bytes, strictly enough that raw pixels are not taken for a file."""

from __future__ import annotations

import re

from batchwell._native.arrays import Bytes

_SIGNATURES = re.compile(
    # The first segment is a table, a frame, application data or a comment.
    rb"(?P<JPEG>\xff\xd8\xff+[\xc0-\xcf\xdb\xdd\xe0-\xef\xfe])"
    rb"|(?P<PNG>\x89PNG\r\n\x1a\n)"
    rb"|(?P<WebP>RIFF....WEBPVP8[ LX])"
    # The second header starts with its own size.
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<GIF>GIF8[79]a)",
    re.DOTALL,
)
FORMATS = tuple(_SIGNATURES.groupindex)


def format_of(data: Bytes) -> str | None:
    """One of FORMATS, or None."""
    match = _SIGNATURES.match(data.data)
    return match.lastgroup if match else None
