"""Decodes chosen frames of a video from as few of its packets as they need, with decoders that all videos share."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows
from batchwell.codecs.video.container import (
    VideoFile,
    damaged_video,
    decoder_options,
    import_av,
    reporting_damage,
    video_stream,
)
from batchwell.codecs.video.index import VideoIndex, check_frame, frames_from_start
from batchwell.io.context import ReadContext

# A decoder holds the buffers of its reference frames, but no file.
_MOST_IDLE_DECODERS = 16
_PACKETS_IN_A_READ = 256

# Each is with its settings, the latest last. A list's own methods are atomic, so no lock is needed.
_idle_decoders: list[tuple[Hashable, Any]] = []


def _new_decoder(index: VideoIndex, max_pixels: int) -> Any:
    decoder = import_av().CodecContext.create(index.codec, "r")
    decoder.options = decoder_options(index.codec, max_pixels)
    decoder.extradata, decoder.reorder_depth = bytes.fromhex(index.extradata) or None, index.reorder_depth
    decoder.height, decoder.width = index.appearance[:2]
    return decoder


@contextlib.contextmanager
def _decoder_for(index: VideoIndex, max_pixels: int) -> Iterator[Any]:
    """Lend a decoder. One that meets an error is not used again."""
    settings = index.codec, index.extradata, index.reorder_depth, index.appearance[:3], max_pixels
    decoder = None
    for entry in reversed(_idle_decoders[:]):
        # Another thread may take it first.
        with contextlib.suppress(ValueError):
            if entry[0] == settings:
                _idle_decoders.remove(entry)
                decoder = entry[1]
                break
    decoder = decoder or _new_decoder(index, max_pixels)
    yield decoder
    if not index.changes_decoder:
        decoder.flush_buffers()
        _idle_decoders.append((settings, decoder))
        del _idle_decoders[:-_MOST_IDLE_DECODERS]


def _packets(file: VideoFile, index: VideoIndex, run: range, context: ReadContext) -> Iterator[Any]:
    """Yield consecutive packets, each with its frame's number as its time."""
    av = import_av()
    for first in run[::_PACKETS_IN_A_READ]:
        chosen = slice(first, min(first + _PACKETS_IN_A_READ, run.stop))
        offsets, sizes = index.offsets[chosen], index.sizes[chosen]
        start = int(offsets.min())
        data = memoryview(file.read(start, int((offsets + sizes).max()) - start))
        context.bytes_read += len(data)
        for offset, size, number in zip(
            (offsets - start).tolist(), sizes.tolist(), index.numbers[chosen].tolist(), strict=True
        ):
            # A packet of its own memory has the padding that decoders read into.
            packet = av.Packet(size)
            packet.update(data[offset : offset + size])
            packet.pts = number
            yield packet


def _decode_run(
    file: VideoFile, index: VideoIndex, group: int, frames: Rows, max_pixels: int, context: ReadContext
) -> Iterator[tuple[int, Any]]:
    """Decode from the key frame of `group` up to the last packet of `frames`, and yield those."""
    missing, first_shown = set(frames.tolist()), int(index.key_frames[group])
    run = range(int(index.keys[group]), int(index.packets[frames].max()) + 1)
    # In HEVC a frame that is marked as no reference can still be one for a higher temporal layer.
    may_skip = index.codec == "h264"
    with reporting_damage(), _decoder_for(index, max_pixels) as decoder:
        for packet in itertools.chain(_packets(file, index, run, context), [None]):
            if may_skip and packet is not None:
                decoder.skip_frame = "DEFAULT" if packet.pts in missing else "NONREF"
            for frame in decoder.decode(packet):
                # The leading frames of an open group lack their references, and no later frame refers to them.
                if frame.pts >= first_shown:
                    check_frame(frame, index.appearance)
                if frame.pts in missing:
                    missing.remove(frame.pts)
                    yield frame.pts, frame
        if missing:
            raise damaged_video(f"frame {min(missing):,} does not decode")


def _counted_frames(file: VideoFile, index: VideoIndex, frames: Rows, max_pixels: int) -> Iterator[tuple[int, Any]]:
    wanted, count = set(frames.tolist()), 0
    with video_stream(file, max_pixels) as stream:
        for count, frame in enumerate(itertools.islice(frames_from_start(stream), int(frames[-1]) + 1), 1):
            check_frame(frame, index.appearance)
            if count - 1 in wanted:
                yield count - 1, frame
    if count <= frames[-1]:
        raise damaged_video(f"frame {count:,} does not decode")


def decode_frames(
    file: VideoFile, index: VideoIndex, frames: Rows, max_pixels: int, context: ReadContext
) -> Iterator[tuple[int, Any]]:
    """Yield each of some sorted, distinct frames, as its number and PyAV's frame.

    Damage in a frame may show only after others that depend on it, so none can be trusted until the iteration ends.
    """
    if not index.is_seekable:
        yield from _counted_frames(file, index, frames, max_pixels)
        return
    groups = index.groups_of(frames)
    # A frame joins the run before it, unless its key frame lies past the packet after that run's last.
    is_apart = index.keys[groups[1:]] > np.maximum.accumulate(index.packets[frames])[:-1] + 1
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(is_apart) + 1).tolist(), len(frames)]):
        yield from _decode_run(file, index, int(groups[start]), frames[start:stop], max_pixels, context)
