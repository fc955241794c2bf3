"""Numbers the frames of a video by the time at which they are shown, and finds the packets that each one needs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import Rows, part_at
from batchwell.codecs.decoding import TRANSPOSED
from batchwell.codecs.ffmpeg import HEAD_BYTES, matroska_size
from batchwell.codecs.lfs import LFS_FIX, LFS_POINTER, LFS_SIGNATURE
from batchwell.codecs.video.container import BadVideoError, VideoFile, damaged_video, video_stream

# In these, every packet holds one frame and carries its time.
_SEEKABLE_CODECS, _SEEKABLE_CONTAINERS = ("h264", "hevc", "av1", "vp9", "mjpeg", "ffv1"), ("mov", "matroska")
# Matroska puts up to this many bytes between a packet's position and its data.
_MOST_BLOCK_HEADER_BYTES = 16
# The transfer functions PQ and HLG, as ITU-T H.273 numbers them.
_HDR_TRANSFERS = (16, 18)
# The EXIF orientation for the signs of the top left 2 x 2 of a display matrix.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
# Types of NAL units: some of H.264's, and each codec's parameter sets.
_SLICE, _IDR, _END_OF_SEQUENCE = 1, 5, 10
_PARAMETER_SETS = {"h264": (7, 8), "hevc": (32, 33, 34)}
_TS_PACKET_SIZES = (188, 192, 204)
# An entry of FLV's metadata, up to its float64.
_FLV_SIZE_KEY = b"\0\x08filesize\0"


class Appearance(NamedTuple):
    """How a video's frames are stored, and how they are to be shown."""

    height: int
    width: int
    pixel_format: str
    # The colour matrix, as ITU-T H.273 numbers it.
    matrix: int
    is_full_range: bool
    # As in EXIF.
    orientation: int

    @property
    def is_depth(self) -> bool:
        """Whether it has one channel of more than 8 bits, whose values are measurements."""
        return self.pixel_format.startswith(("gray9", "gray1"))

    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation in TRANSPOSED else (self.height, self.width)


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """What it takes to decode any frame of a video without its demuxer.

    Frame `k` is the `k`th that a player shows. Where packets cannot be trusted to tell that, the tables of packets are
    empty, and frames are counted in a decode from the start.
    """

    appearance: Appearance
    # The decoder's name and settings.
    codec: str
    extradata: str
    reorder_depth: int
    # Whether packets change those settings, which a decoder would then carry over to another file.
    changes_decoder: bool
    # Frames in a second, or None if that varies.
    rate: float | None
    seconds_per_tick: float
    # When each frame starts, in ticks after the first, and then when the last one ends.
    times: Rows
    # For each packet in decoding order. The frames that an edit list hides have numbers outside the video's.
    offsets: Rows
    sizes: Rows
    numbers: Rows
    # 0 if no other frame depends on the packet, and otherwise 1.
    is_reference: Rows
    # The packets at which decoding can start.
    keys: Rows

    def __len__(self) -> int:
        return len(self.times) - 1

    @property
    def is_seekable(self) -> bool:
        return len(self.keys) > 0

    @functools.cached_property
    def key_frames(self) -> Rows:
        """The number of the frame at which each group of pictures starts."""
        return self.numbers[self.keys] if self.is_seekable else np.zeros(1, np.int64)

    @functools.cached_property
    def packets(self) -> Rows:
        """The packet of each frame."""
        return np.argsort(self.numbers)[-self.numbers.min() :][: len(self)]

    @property
    def key_distance(self) -> int:
        """The usual number of frames in a group of pictures."""
        lengths = np.sort(np.diff(np.append(self.key_frames.clip(0, len(self)), len(self))))
        # Most frames lie in a group that is at least this long.
        return int(lengths[np.searchsorted(np.cumsum(lengths), len(self) / 2)])

    def groups_of(self, frames: Rows) -> Rows:
        """Return the last key frame that is shown no later than each frame, by its place in `keys`."""
        return part_at(self.key_frames, frames)

    def seconds(self) -> float:
        """Return how long the video plays."""
        return len(self) / self.rate if self.rate else float(self.times[-1] * self.seconds_per_tick)

    def frames_on_show(self, steps: Rows, fps: float) -> Rows:
        """Return the frame that is on show at each `step / fps` seconds after the first."""
        # Stored times are rounded, so that those of an even rate may each be a little late.
        if self.rate:
            frames = (steps * (self.rate / fps) + 1e-6).astype(np.int64)
        else:
            frames = part_at(self.times, steps / (fps * self.seconds_per_tick) + 0.5)
        return np.minimum(frames, len(self) - 1)

    def to_bytes(self) -> bytes:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        lengths = {name: len(array) for name, array in arrays.items()}
        header = json.dumps([{name: values[name] for name in values if name not in arrays}, lengths])
        return header.encode() + b"\n" + np.concatenate(list(arrays.values())).astype("<i8").tobytes()

    @classmethod
    def from_bytes(cls, content: bytes) -> VideoIndex:
        header, _, body = content.partition(b"\n")
        values, lengths = json.loads(header)
        arrays = np.split(np.frombuffer(body, "<i8"), list(itertools.accumulate(lengths.values()))[:-1])
        return cls(
            **values | {"appearance": Appearance(*values["appearance"])}, **dict(zip(lengths, arrays, strict=True))
        )


def _appearance(frame: Any) -> Appearance:
    if frame.color_trc in _HDR_TRANSFERS:
        raise BadVideoError("the video is HDR, and would look washed out as 8-bit RGB. Tone-map it to SDR first.")
    matrix = frame.side_data.get("DISPLAYMATRIX")
    signs = tuple(np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]).tolist()) if matrix else (1, 0, 0, 1)
    if signs not in _ORIENTATIONS:
        raise BadVideoError("the video is to be shown at a slant. Encode it again, which applies its rotation.")
    is_full_range = frame.color_range == 2 or frame.format.name.startswith("yuvj")
    return Appearance(
        frame.height, frame.width, frame.format.name, frame.colorspace, is_full_range, _ORIENTATIONS[signs]
    )


def check_frame(frame: Any, appearance: Appearance) -> None:
    """Refuse a frame in which FFmpeg has hidden damage, or which is unlike the video's first."""
    if frame.is_corrupt:
        raise damaged_video("a frame has errors")
    if (frame.height, frame.width, frame.format.name) != appearance[:3]:
        raise BadVideoError(
            f"the video changes midway from {appearance.width} x {appearance.height} {appearance.pixel_format} to "
            f"{frame.width} x {frame.height} {frame.format.name}. Split it there, or encode it again at one size."
        )


def _check_complete(file: VideoFile, stream: Any) -> None:
    """Refuse a file that is shorter than its container says. FFmpeg would take it for a shorter video."""
    head = file.read(0, min(file.size, HEAD_BYTES))
    container = stream.container.format.name.partition(",")[0]
    stated = 0
    if container == "mov" and len(entries := stream.index_entries):
        stated = entries[-1].pos + entries[-1].size
    elif container == "avi":
        # A file that was written to a pipe has all ones here.
        stated = (8 + int.from_bytes(head[4:8], "little")) % ((1 << 32) + 7)
    elif container == "matroska":
        stated = matroska_size(head)
    elif container == "flv" and len(size_field := head.partition(_FLV_SIZE_KEY)[2]) >= 8:
        stated = int(np.nan_to_num(struct.unpack_from(">d", size_field)[0], posinf=0, neginf=0))
    elif container == "mpegts" and all(file.size % size for size in _TS_PACKET_SIZES):
        stated = file.size + -file.size % _TS_PACKET_SIZES[0]
    if stated > file.size:
        raise damaged_video(f"it has {file.size:,} of at least {stated:,} bytes")


def _units(packet: bytes, codec: str, extradata: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the bytes of each NAL unit in a packet of H.264 or HEVC."""
    start = 0
    width = (extradata[4 if codec == "h264" else 21] & 3) + 1
    while start + width < len(packet):
        stop = start + width + int.from_bytes(packet[start : start + width])
        header = packet[start + width]
        yield header & 31 if codec == "h264" else header >> 1, packet[start + width : stop]
        start = stop


def _is_whole_picture(units: list[tuple[int, bytes]]) -> bool:
    """Tell whether a key frame of H.264 stands alone. With intra refresh, it only begins to build the picture up."""
    kind, header = next(((kind, unit[1]) for kind, unit in units if kind in (_SLICE, _IDR) and unit[1:]), (0, 0))
    # These bits say that the slice starts the picture, and is of one of the two types of I slices.
    return kind == _IDR or header >> 4 == 0b1011 or header == 0b10001000


def _affects_others(units: list[tuple[int, bytes]]) -> bool:
    """Tell whether other frames of H.264 may depend on a packet: whether any of its units has a `nal_ref_idc`."""
    return not units or any(unit[:1] >= b"\x20" or kind == _END_OF_SEQUENCE for kind, unit in units)


class _Packets(NamedTuple):
    """A row for each packet in decoding order, and what else listing them showed."""

    # The columns are the offset, size, time and duration, and whether the packet is a key, a reference, and hidden.
    table: Rows
    first_frame: Any
    changes_decoder: bool


def _list_packets(file: VideoFile, stream: Any) -> _Packets | None:
    """Read every packet, or return None as soon as one shows that the demuxer is needed to decode them."""
    context = stream.codec_context
    container = stream.container.format.name.partition(",")[0]
    codec = context.codec.canonical_name
    extradata = context.extradata or b""
    has_parameter_sets = codec in _PARAMETER_SETS
    if codec not in _SEEKABLE_CODECS or not (container in _SEEKABLE_CONTAINERS or context.codec.intra_only):
        return None
    if has_parameter_sets and (extradata[:1] != b"\1" or len(extradata) < (7 if codec == "h264" else 23)):
        return None
    rows, frames, changes_decoder = list[tuple[int, ...]](), list[Any](), False
    for packet in stream.container.demux(stream):
        frames = frames or context.decode(packet)
        if not packet.size:
            continue
        if packet.is_corrupt:
            raise damaged_video(f"packet {len(rows):,} is incomplete")
        if packet.pts is None or packet.pos is None or packet.has_sidedata("new_extradata"):
            return None
        offset = packet.pos
        # An MP4's own table has the offsets, which need no comparing.
        if container != "mov":
            around = file.read(offset, min(packet.size + _MOST_BLOCK_HEADER_BYTES, file.size - offset))
            if (header_bytes := around.find(bytes(packet))) < 0:
                return None
            offset += header_bytes
        units = list(_units(bytes(packet), codec, extradata)) if has_parameter_sets else []
        parameter_sets = [unit for kind, unit in units if kind in _PARAMETER_SETS[codec]]
        changes_decoder |= any(unit not in extradata for unit in parameter_sets)
        # After a change, a key frame that does not repeat it cannot be decoded alone.
        is_key = packet.is_keyframe and (len(parameter_sets) > 1 or not changes_decoder)
        # In HEVC, a frame that is marked as no reference can still be one for a higher temporal layer.
        is_reference = codec != "h264" or _affects_others(units)
        is_key = is_key and (codec != "h264" or _is_whole_picture(units))
        rows.append((offset, packet.size, packet.pts, packet.duration or 0, is_key, is_reference, packet.is_discard))
    return _Packets(np.array(rows, np.int64), frames[0], changes_decoder) if frames else None


def _even_rate(stream: Any, times: Rows) -> float | None:
    """Return the stated rate at which frames start at these ticks, but for rounding, or None if there is none."""
    for rate in filter(None, (stream.guessed_rate, stream.average_rate)):
        ticks_per_frame = 1 / (float(rate) * float(stream.time_base))
        if np.abs(times - np.arange(len(times)) * ticks_per_frame).max() <= min(1, ticks_per_frame / 4):
            return float(rate)
    return None


def _index(stream: Any, appearance: Appearance, starts: Rows, last_duration: int) -> VideoIndex:
    """Return the index, with no packets yet, of frames that start at these sorted ticks."""
    context = stream.codec_context
    times = starts - starts[0]
    nothing = np.zeros(0, np.int64)
    end = times[-1] + (last_duration if last_duration > 0 else max(1, times[-1] // max(1, len(times) - 1)))
    decoder = context.name, (context.extradata or b"").hex(), context.reorder_depth, False
    timing = _even_rate(stream, times), float(stream.time_base), np.append(times, end)
    return VideoIndex(appearance, *decoder, *timing, nothing, nothing, nothing, nothing, nothing)


def _seekable_index(stream: Any, packets: _Packets) -> VideoIndex | None:
    """Number the frames by their packets' times, or return None if those do not tell which frames are shown."""
    offsets, sizes, times, durations, is_key, is_reference, is_hidden = packets.table.T.copy()
    order = np.argsort(times)
    shown = np.flatnonzero(is_hidden[order] == 0)
    if not (len(shown) and is_key[0] and np.diff(times[order]).all() and np.ptp(shown) + 1 == len(shown)):
        return None
    numbers = np.argsort(order) - shown[0]
    keys = np.flatnonzero(is_key)
    # Frames that come before the first key frame may or may not decode.
    if numbers[0] > 0 or (np.diff(numbers[keys]) < 0).any():
        return None
    index = _index(stream, _appearance(packets.first_frame), times[order[shown]], durations[order[shown[-1]]])
    tables = {"offsets": offsets, "sizes": sizes, "numbers": numbers, "is_reference": is_reference, "keys": keys}
    return dataclasses.replace(index, changes_decoder=packets.changes_decoder, **tables)


def frames_from_start(stream: Any) -> Iterator[Any]:
    """Yield every frame that the demuxer and the decoder give, in the order in which they are shown."""
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise damaged_video("a packet is incomplete")
        yield from packet.decode()


def _counted_index(stream: Any) -> VideoIndex:
    """Decode the whole video, to count its frames."""
    appearance, times, duration = None, [], 0
    for frame in frames_from_start(stream):
        appearance = appearance or _appearance(frame)
        duration = frame.duration
        check_frame(frame, appearance)
        times.append(frame.pts)
    if appearance is None:
        raise damaged_video("it has no frames")
    # AVI has no times, and FFmpeg's guesses at them are out of order where there are B-frames.
    if None in times or len(set(times)) < len(times) or times != sorted(times):
        ticks_per_frame = 1 / (float(stream.guessed_rate or math.inf) * float(stream.time_base))
        times = [round(number * ticks_per_frame) for number in range(len(times))]
    return _index(stream, appearance, np.array(times, np.int64), duration)


def check_pixels(height: int, width: int, max_pixels: int) -> None:
    """Raise BadVideoError if frames of this size are over the limit."""
    if height * width > max_pixels:
        raise BadVideoError(
            f"the video has {width:,} x {height:,} pixels, over the limit of {max_pixels:,}. If that is meant, pass "
            f"max_pixels={height * width} when opening the data."
        )


def build_index(file: VideoFile, max_pixels: int) -> VideoIndex:
    """Read all of a video's packets. Only the first frame is decoded, unless the frames must be counted."""
    if file.size < 1024 and file.read(0, file.size).startswith(LFS_SIGNATURE):
        raise BadVideoError(f"this is {LFS_POINTER}. {LFS_FIX}.")
    with video_stream(file, max_pixels) as stream:
        check_pixels(stream.codec_context.height, stream.codec_context.width, max_pixels)
        _check_complete(file, stream)
        if (packets := _list_packets(file, stream)) and (index := _seekable_index(stream, packets)):
            return index
    with video_stream(file, max_pixels) as stream:
        return _counted_index(stream)
