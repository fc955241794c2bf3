"""Keeps the indexes of videos: all in the user's cache folder, and those used last in memory."""

from __future__ import annotations

import contextlib
from collections import OrderedDict

from batchwell.codecs.video.container import MemoryFile, VideoFile
from batchwell.codecs.video.index import VideoIndex, build_index, check_pixels
from batchwell.io import index_cache

_MOST_BYTES = 32 << 20
# An index takes about this much for each frame, and this much besides.
_FRAME_BYTES, _OBJECT_BYTES = 56, 4096


class _RecentIndexes:
    """Indexes by the state of their file. It takes no lock, which a fork could leave held, so its count is rough."""

    def __init__(self) -> None:
        self._indexes, self._bytes = OrderedDict[str, VideoIndex](), 0

    def get(self, state: str) -> VideoIndex | None:
        with contextlib.suppress(KeyError):
            self._indexes.move_to_end(state)
        return self._indexes.get(state)

    def put(self, state: str, index: VideoIndex) -> None:
        with contextlib.suppress(KeyError):
            while self._bytes > _MOST_BYTES:
                self._bytes -= _OBJECT_BYTES + _FRAME_BYTES * len(self._indexes.popitem(last=False)[1])
        if self._indexes.setdefault(state, index) is index:
            self._bytes += _OBJECT_BYTES + _FRAME_BYTES * len(index)


_recent = _RecentIndexes()


def index_of(file: VideoFile, max_pixels: int) -> VideoIndex:
    """Return a video's index, which is built once for each state of its file."""
    state = file.cache_key()
    if (index := _recent.get(state)) is None:
        name = ["video frames", state if isinstance(file, MemoryFile) else file.store.canonical(file.path)]
        content = index_cache.load_or_build_bytes(name, state, lambda: build_index(file, max_pixels).to_bytes())
        _recent.put(state, index := VideoIndex.from_bytes(content))
    check_pixels(index.appearance.height, index.appearance.width, max_pixels)
    return index
