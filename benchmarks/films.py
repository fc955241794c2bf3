"""What the workloads of video share: generated footage, and the peers' ways of reading frames."""

import functools
import io
import os

import numpy as np
from PIL import Image

FPS = 30
os.environ.setdefault("SVT_LOG", "1")


def scene(rng, width, height, count):
    """Yield frames from a camera that drifts and zooms over a photograph, with three moving things and sensor noise."""
    from sklearn.datasets import load_sample_images

    back, front = map(Image.fromarray, rng.permutation(load_sample_images().images))
    things = [front.rotate(rng.uniform(0, 360)).resize((width // 4, height // 4)) for _ in range(3)]
    speeds, phases = rng.uniform(0.005, 0.03, 9), rng.uniform(0, 2 * np.pi, 9)
    noise = rng.normal(0, 2, (2 * height, width, 1)).round().astype(np.int16)
    for step in range(count):
        waves = 0.5 + 0.5 * np.sin(speeds * step + phases)
        zoom = min(back.width / width, back.height / height) * (0.75 + 0.15 * waves[0])
        left, top = waves[1] * (back.width - width * zoom), waves[2] * (back.height - height * zoom)
        frame = back.resize((width, height), Image.BILINEAR, box=(left, top, left + width * zoom, top + height * zoom))
        for thing, (x, y) in zip(things, waves[3:].reshape(3, 2), strict=True):
            frame.paste(thing, (int(x * width * 0.75), int(y * height * 0.75)))
        yield (np.asarray(frame) + noise[rng.integers(height) :][:height]).clip(0, 255).astype(np.uint8)


def leave_real_time():
    """Undo the real-time priority that SVT-AV1 gives its caller under root, which would starve all other processes."""
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def encoded(frames, codec, options):
    """Return the bytes of an MP4 file."""
    import av

    frames, buffer = list(frames), io.BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        height, width = frames[0].shape[:2]
        stream = file.add_stream(codec, FPS, dict(options))
        stream.codec_context.height, stream.codec_context.width = height, width
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())
    leave_real_time()
    return buffer.getvalue()


def write_once(path, content, written):
    """Write a file, or a hard link to an earlier one with the same content, which keeps the data small."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if content in written:
        path.hardlink_to(written[content])
    else:
        written.setdefault(content, path).write_bytes(content)


def torchcodec_decoder(path, seek_mode="exact"):
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(str(path), seek_mode=seek_mode, num_ffmpeg_threads=1)


@functools.lru_cache(100)
def _kept_decoder(path):
    return torchcodec_decoder(path, "approximate")


def torchcodec_frames(path, numbers):
    """With 100 decoders kept open in the approximate mode, as LeRobot does."""
    return _kept_decoder(path).get_frames_at(numbers).data


def pyav_frames(path, numbers):
    """Open, seek and decode forwards. `numbers` rise, and may be a function of the count of frames."""
    import av
    import torch

    with av.open(str(path)) as file:
        stream, frames = file.streams.video[0], {}
        stream.codec_context.thread_count, ticks = 1, 1 / (FPS * float(stream.time_base))
        numbers = numbers(stream.frames) if callable(numbers) else numbers
        file.seek(round(numbers[0] * ticks), stream=stream)
        for frame in file.decode(stream):
            if (number := round(frame.pts / ticks)) in numbers:
                frames[number] = frame.to_ndarray(format="rgb24", threads=1)
            if number >= numbers[-1]:
                break
    return torch.from_numpy(np.stack([frames[number] for number in numbers]))
