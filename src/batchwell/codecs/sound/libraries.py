"""Decodes sounds through soundfile and PyAV, and refuses what they would pass over in silence."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from batchwell._native.arrays import Array
from batchwell.codecs.ffmpeg import HEAD_BYTES, container_options, matroska_size
from batchwell.codecs.sound.ogg import check_pages
from batchwell.codecs.sound.stored import BadSoundError, StoredSound, as_signed, check_size, damaged_sound

# libsndfile shortens a sound to what its file holds, and only logs that.
_CUT_SHORT = re.compile(r"(?im)^ *(?:SSND|data|Data size|Riff size|(?-i:riff)) *: *(\d+) \(should be (\d+)\)")
# In SPHERE it does not even log it.
_SPHERE_LENGTH = re.compile(rb"(?m)^sample_count +-i +(\d{1,18})")
_SPHERE_HEAD_BYTES = 1024
_UNKNOWN_LENGTH = (1 << 63) - 1
# A container's duration may count an encoder's priming and padding, but no more seconds than this.
_MOST_PADDING_SECONDS = 0.25
_SOUND_DEMUXERS = ("aac", "flac", "mp3", "wav", "amr", "wv", "ac3", "eac3")
_SAMPLE_TYPES = {"u8": np.uint8, "s16": np.int16, "s32": np.int32, "flt": np.float32, "dbl": np.float64}
_CHANGES_MIDWAY = "the sound changes its rate or its channels midway. Save it again with one of each."


@functools.cache
def _sound_file_class() -> Any:
    try:
        import soundfile
    except ImportError:
        raise ImportError(
            "Sounds other than plain WAV need soundfile. Install it with: pip install 'batchwell[audio]'. Or pass "
            "decode=False for the files' bytes."
        ) from None

    class ForwardFile(soundfile.SoundFile):  # type: ignore[misc]
        """After each read, soundfile seeks to where it is already, which in FLAC decodes several frames."""

        def seekable(self) -> bool:
            return False

    return ForwardFile


@contextlib.contextmanager
def _opened_by_soundfile(file: BinaryIO) -> Iterator[Any]:
    sound_file = _sound_file_class()
    # With a path, libsndfile reads without calling back into Python.
    is_on_disk = isinstance(getattr(file, "raw", None), io.FileIO)
    file.seek(0)
    try:
        with sound_file(os.fsencode(file.name) if is_on_disk else file) as sound:
            yield sound
    except RuntimeError as error:
        raise damaged_sound(getattr(error, "error_string", str(error)).strip(". ")) from None


def read_with_soundfile(file: BinaryIO, start: int, stop: int) -> Array:
    """Return up to these samples, as (samples, channels)."""
    with _opened_by_soundfile(file) as sound:
        if start:
            sound.seek(start)
        samples: Array = sound.read(stop - start, "int16" if sound.subtype == "PCM_16" else "float32", always_2d=True)
    return samples


@dataclass(frozen=True)
class _SeekableSound(StoredSound):
    """FLAC, or plain samples in a container other than WAV."""

    def read(self, file: BinaryIO, start: int, stop: int) -> Array:
        samples = read_with_soundfile(file, start, stop)
        if samples.shape != (stop - start, self.channels):
            raise damaged_sound(f"it ends after {start + len(samples):,} of its {self.length:,} samples")
        return samples


@dataclass(frozen=True)
class _SequentialSound(_SeekableSound):
    """A sound that is read whole, since its decoder keeps a state, as those of ADPCM and GSM do."""

    seeks = False

    def read(self, file: BinaryIO, start: int, stop: int) -> Array:
        check_size(self.length, self.channels)
        return super().read(file, 0, self.length)[start:stop]


@dataclass(frozen=True)
class _OggSound(_SeekableSound):
    """Vorbis or Opus. After a seek, Opus takes a while to give exactly what it gives from the start."""

    def read(self, file: BinaryIO, start: int, stop: int) -> Array:
        first = max(start - self.rate, 0)
        return super().read(file, first, stop)[start - first :]


def inspect_with_soundfile(file: BinaryIO, file_size: int) -> StoredSound:
    """Describe a file that libsndfile reads."""
    with _opened_by_soundfile(file) as sound:
        rate, channels, length = sound.samplerate, sound.channels, sound.frames
        container, subtype, log = sound.format, sound.subtype, sound.extra_info
    if (sizes := _CUT_SHORT.search(log)) and int(sizes[1]) > int(sizes[2]):
        raise damaged_sound(f"its header counts {int(sizes[1]):,} bytes, but it has {int(sizes[2]):,}")
    if container == "NIST":
        file.seek(0)
        if (stated := _SPHERE_LENGTH.search(file.read(_SPHERE_HEAD_BYTES))) and int(stated[1]) > length:
            raise damaged_sound(f"it ends after {length:,} of its {int(stated[1]):,} samples")
    if container == "OGG":
        check_pages(file)
        return _OggSound(rate, channels, length)
    if length == _UNKNOWN_LENGTH:  # as in a FLAC file that was written to a pipe
        return inspect_with_pyav(file, file_size)
    is_seekable = subtype.startswith(("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW"))
    return (_SeekableSound if is_seekable else _SequentialSound)(rate, channels, length)


@contextlib.contextmanager
def _pyav() -> Iterator[Any]:
    """Give the module, and take its errors for damage."""
    try:
        import av
    except ImportError:
        raise ImportError(
            "AAC and the sound of videos need PyAV. Install it with: pip install 'batchwell[video]'. Or pass "
            "decode=False for the files' bytes."
        ) from None
    try:
        yield av
    except av.FFmpegError as error:
        raise damaged_sound(error.strerror) from None


def _joined(frames: Iterable[Any], rate: int, channels: int) -> Array:
    """Return PyAV's frames end to end, as (samples, channels)."""
    with _pyav() as av:
        queue = av.AudioFifo()
        for frame in frames:
            if frame.is_corrupt:
                raise damaged_sound("a packet does not decode")
            check_size(queue.samples, channels)
            frame.pts = None
            try:
                queue.write(frame)
            except ValueError:
                raise BadSoundError(_CHANGES_MIDWAY) from None
        if (whole := queue.read()) is None:
            return np.empty((0, channels), np.float32)
    if (whole.sample_rate, whole.layout.nb_channels) != (rate, channels):
        raise BadSoundError(_CHANGES_MIDWAY)
    if (dtype := _SAMPLE_TYPES.get(whole.format.packed.name)) is None:
        raise BadSoundError(f"its samples are of the type {whole.format.name}, which is not read. Save it as FLAC.")
    # `to_ndarray` would copy even a single plane.
    planes = [np.frombuffer(plane, dtype, whole.samples * channels // len(whole.planes)) for plane in whole.planes]
    samples = np.stack(planes).T if len(planes) > 1 else planes[0].reshape(-1, channels)
    if dtype is np.uint8:
        return as_signed(samples)
    return samples.astype(np.float32) if dtype is np.float64 else samples


def decode_mp3_frames(data: bytes, rate: int, channels: int) -> Array:
    """Decode a run of whole MP3 frames. Those whose data starts before the run give silence."""
    with _pyav() as av:
        decoder = av.CodecContext.create("mp3float", "r")
        return _joined(decoder.decode(av.Packet(data)), rate, channels)


@contextlib.contextmanager
def _sound_track(file: BinaryIO) -> Iterator[Any]:
    file.seek(0)
    with _pyav() as av, av.open(file, "r", container_options=container_options(*_SOUND_DEMUXERS)) as container:
        if not container.streams.audio:
            raise BadSoundError("the file has no sound track. Leave it out, or pass max_errors.")
        track = container.streams.best("audio") or container.streams.audio[0]
        if track.codec_context is None:
            raise BadSoundError("PyAV has no decoder for its sound. Save it as FLAC.")
        track.codec_context.thread_count = 1
        track.codec_context.options = {"err_detect": "crccheck+explode"}
        yield track


def has_only_sound(file: BinaryIO) -> bool:
    """Tell whether PyAV finds a sound track in a file, and no picture but cover art."""
    with contextlib.suppress(BadSoundError, ImportError), _pyav() as av, _sound_track(file) as track:
        return all(video.disposition & av.stream.Disposition.attached_pic for video in track.container.streams.video)
    return False


def _packets(track: Any) -> Iterator[Any]:
    for packet in track.container.demux(track):
        if packet.is_corrupt:
            raise damaged_sound("a packet is incomplete")
        yield packet


def _frames(track: Any) -> Iterator[Any]:
    return (frame for packet in _packets(track) for frame in packet.decode())


@dataclass(frozen=True)
class _TrackSound(StoredSound):
    """A track in one of FFmpeg's containers. AAC fills bands with noise that depends on all the frames before."""

    seeks = False

    # How many samples after the file's video the track starts. Silence comes until then; what is earlier is left out.
    delay: int = 0

    def read(self, file: BinaryIO, start: int, stop: int) -> Array:
        check_size(self.length, self.channels)
        with _sound_track(file) as track:
            samples = _joined(_frames(track), self.rate, self.channels)
        samples = np.pad(samples, ((self.delay, 0), (0, 0))) if self.delay > 0 else samples[-self.delay :]
        if len(samples) < self.length:
            raise damaged_sound(f"it ends after {len(samples):,} of its {self.length:,} samples")
        return samples[start:stop]


def _seconds_after_video(file: BinaryIO) -> float:
    """Return how long after the first frame of a file's video its sound starts, or 0 if it has no video."""
    with _pyav() as av, _sound_track(file) as track:
        cover_art = av.stream.Disposition.attached_pic
        video = next((stream for stream in track.container.streams.video if not stream.disposition & cover_art), None)
        if video is None or video.start_time is None:
            return 0
        key_time = first_samples = None
        for packet in track.container.demux(video, track):
            if packet.stream is track:
                first_samples = first_samples or packet.decode()
            elif key_time is None and packet.is_keyframe:
                key_time = video.start_time if packet.pts is None else packet.pts
            if first_samples and key_time is not None and first_samples[0].time is not None:
                # An edit list may hide the first key frame, and a broadcast may start before it.
                return float(first_samples[0].time - max(key_time, video.start_time) * video.time_base)
    return 0


def inspect_with_pyav(file: BinaryIO, file_size: int) -> StoredSound:
    """Describe the sound track of a file that PyAV reads. Only in MP4 do the packets tell its length."""
    file.seek(0)
    head = file.read(HEAD_BYTES)
    with _sound_track(file) as track:
        rate, channels, container = track.codec_context.sample_rate, track.codec_context.channels, track.container
        if "matroska" in container.format.name and (size := matroska_size(head)) > file_size:
            raise damaged_sound(f"its header counts {size:,} bytes, but it has {file_size:,}")
        if "mp4" in container.format.name and track.duration:
            ends = (packet.pts + (packet.duration or 0) for packet in _packets(track) if packet.pts is not None)
            declared = track.duration * track.time_base
            seconds = min((max(ends, default=0) - (track.start_time or 0)) * track.time_base, declared)
            length = max(round(seconds * rate), 0)
        else:
            declared = 0
            length = sum(frame.samples for frame in _frames(track))
        has_video = bool(container.streams.video)
    delay = round(_seconds_after_video(file) * rate) if has_video else 0
    sound = _TrackSound(rate, channels, max(length + delay, 0), delay)
    if declared - length / rate > _MOST_PADDING_SECONDS:
        raise damaged_sound(f"it ends after {length / rate:.2f} of its {float(declared):.2f} seconds")
    return sound
