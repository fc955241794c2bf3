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
    decoder.extradata = bytes.fromhex(index.extradata) or None
    decoder.reorder_depth = index.reorder_depth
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


def _span(index: VideoIndex, packets: slice | Rows) -> tuple[int, int]:
    offsets = index.offsets[packets]
    return int(offsets.min()), int((offsets + index.sizes[packets]).max())


def _packets(file: VideoFile, index: VideoIndex, packets: Rows, context: ReadContext) -> Iterator[Any]:
    """Yield some packets that lie close together, each with its frame's number as its time."""
    av = import_av()
    for first in range(0, len(packets), _PACKETS_IN_A_READ):
        chosen = packets[first : first + _PACKETS_IN_A_READ]
        start, stop = _span(index, chosen)
        data = memoryview(file.read(start, stop - start))
        context.bytes_read += len(data)
        figures = index.offsets[chosen] - start, index.sizes[chosen], index.numbers[chosen]
        for offset, size, number in zip(*map(np.ndarray.tolist, figures), strict=True):
            # A packet of its own memory has the padding that decoders read into.
            packet = av.Packet(size)
            packet.update(data[offset : offset + size])
            packet.pts = number
            yield packet


def _runs(index: VideoIndex, frames: Rows) -> Iterator[tuple[range, Rows]]:
    """Yield the runs of packets that some sorted frames need, each from a key frame on, with its frames."""
    keys = index.keys[index.groups_of(frames)]
    lasts = np.maximum.accumulate(index.packets[frames])
    # A frame joins the run before it, unless that would decode packets in between for nothing.
    edges = [0, *(np.flatnonzero(keys[1:] > lasts[:-1] + 1) + 1).tolist(), len(frames)]
    for start, stop in itertools.pairwise(edges):
        yield range(int(keys[start]), int(lasts[stop - 1]) + 1), frames[start:stop]


def byte_spans(index: VideoIndex, frames: Rows) -> list[tuple[int, int]]:
    """Return where the bytes start and stop that some sorted frames need, as far as the index tells."""
    return [_span(index, slice(run.start, run.stop)) for run, _ in _runs(index, frames)] if index.is_seekable else []


def _decode_run(
    file: VideoFile, index: VideoIndex, run: range, frames: Rows, max_pixels: int, context: ReadContext
) -> Iterator[tuple[int, Any]]:
    """Yield the wanted frames of a run of packets. Of the others, only those that are references are decoded."""
    missing, first_shown = set(frames.tolist()), int(index.numbers[run.start])
    is_needed = index.is_reference[run.start : run.stop].astype(bool)
    is_needed[0] = is_needed[index.packets[frames] - run.start] = True
    with reporting_damage(), _decoder_for(index, max_pixels) as decoder:
        for packet in itertools.chain(_packets(file, index, run.start + np.flatnonzero(is_needed), context), [None]):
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
    for run, its_frames in _runs(index, frames):
        yield from _decode_run(file, index, run, its_frames, max_pixels, context)
