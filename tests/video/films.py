"""Writes videos with a number drawn in each frame, and decodes them the plain way for reference."""

import os
from fractions import Fraction

import av
import numpy as np

from benchmarks.films import leave_real_time

os.environ.setdefault("SVT_LOG", "1")
HEIGHT, WIDTH, BITS = 64, 96, 12
H264 = "libx264", {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
AV1 = "libsvtav1", {"g": "2", "crf": "30", "preset": "12"}


def hevc(settings="keyint=12:min-keyint=12:scenecut=0"):
    return "libx265", {"x265-params": f"log-level=none:pools=none:frame-threads=1:{settings}"}


def picture(number, height=HEIGHT, width=WIDTH):
    """Return a drifting pattern of colours, with `number` as black and white bars along its top."""
    rows, columns = np.mgrid[:height, :width]
    waves = [np.sin((columns + 2 * number) / 9), np.sin((rows - number) / 7), np.sin((rows + columns + number) / 11)]
    pixels = (128 + 90 * np.stack(waves, axis=-1)).astype(np.uint8)
    pixels[: height // 4] = 255 * (number >> np.arange(width) * BITS // width & 1)[:, None]
    return pixels


def numbers_in(frames):
    """Read the number in each of some frames, whose last axes are height, width and channels."""
    frames = np.asarray(frames)
    columns = ((np.arange(BITS) + 0.5) * frames.shape[-2] / BITS).astype(int)
    return (frames[..., frames.shape[-3] // 8, :, 1][..., columns] > 127) @ (1 << np.arange(BITS))


def write_video(path, frames=60, codec=H264, *, fps=30, times=None, pix_fmt="yuv420p", prepare=None, **opening):
    """Encode some frames, or so many numbered ones. `times` has each one's time in milliseconds."""
    frames = [picture(number) for number in range(frames)] if isinstance(frames, int) else frames
    frames = [
        av.VideoFrame.from_ndarray(frame, "rgb24") if isinstance(frame, np.ndarray) else frame for frame in frames
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", **opening) as file:
        stream = file.add_stream(codec[0], fps, dict(codec[1]))
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = frames[0].height, frames[0].width, pix_fmt
        if times is not None:
            context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, frame in enumerate(frames):
            frame.pts = number if times is None else times[number]
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    leave_real_time()
    return path


def copy_packets(path, sources, change=lambda packets: packets, **opening):
    """Join the packets of some videos without encoding them again, after `change` has had the list of them all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    files, packets, shift = [av.open(str(source)) for source in sources], [], 0
    for source in files:
        its_packets = [packet for packet in source.demux(video=0) if packet.size]
        for packet in its_packets:
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
        packets, shift = packets + its_packets, shift + len(its_packets) * its_packets[0].duration
    with av.open(str(path), "w", **opening) as file:
        stream = file.add_stream_from_template(files[0].streams.video[0], opaque=True)
        for packet in change(packets):
            packet.stream = stream
            file.mux(packet)
    for source in files:
        source.close()
    return path


def damage_packet(path, frame):
    """Overwrite most of the packet of a frame of an MP4."""
    with av.open(str(path)) as file:
        packets = sorted((packet.pts, packet.pos, packet.size) for packet in file.demux(video=0) if packet.size)
    _, start, size = packets[frame]
    with path.open("r+b") as file:
        file.seek(start + size // 3)
        file.write(np.random.default_rng(0).bytes(size - size // 3))


def by_formula(frame, red=0.299, blue=0.114, is_full_range=False):
    """Convert a frame of 4:2:0 in float64, with the nearest chroma."""
    y, u, v = (np.ndarray((plane.height, plane.line_size), np.uint8, plane).astype(float) for plane in frame.planes)
    y, u, v = (
        plane[: frame.height, : frame.width] for plane in (y, *(c.repeat(2, 0).repeat(2, 1) - 128 for c in (u, v)))
    )
    if not is_full_range:
        y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    return np.stack([r, (y - red * r - blue * b) / (1 - red - blue), b], axis=-1).clip(0, 255)


def decoded_from_start(path):
    """Return PyAV's frames, as it gives them without any seeking."""
    with av.open(str(path)) as file:
        return list(file.decode(video=0))
