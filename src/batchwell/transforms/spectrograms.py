"""Defines the transforms that turn sounds into mel spectrograms, each sample by itself."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.dataset.column import MOST_SAMPLE_BYTES
from batchwell.dataset.field import Field, summary
from batchwell.errors import RowError, unknown
from batchwell.transforms.arguments import parse_count, parse_number
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.step_marks import TimedOp, TimedTransform
from batchwell.transforms.transform import BatchContext

_FLOAT32 = np.dtype(np.float32)
_LARGEST_FFT, _MOST_MELS, _LONGEST_PADDING = 1 << 16, 1 << 11, 1 << 27
# torch's names for the ways to pad, and NumPy's.
_PAD_MODES = {"reflect": "reflect", "constant": "constant", "replicate": "edge", "circular": "wrap"}
_LEAST_FLOOR = 1e-37  # float32 loses digits below about this
_WHISPER_RATE = 16_000
# Slaney's scale is linear up to 1,000 Hz, which is 15 mels, and then gains 27 mels for each factor of 6.4.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_MELS_PER_LOG = 27 / math.log(6.4)


def _band_edges(low: float, high: float, count: int, scale: str) -> Array:
    """Return `count` frequencies from `low` to `high` that are evenly spaced on a mel scale."""
    if scale == "htk":
        return np.geomspace(low + 700, high + 700, count) - 700
    ends = np.array([low, high]) / _KNEE_HERTZ
    first, last = _KNEE_MELS * np.minimum(ends, 1) + _MELS_PER_LOG * np.log(np.maximum(ends, 1))
    mels = np.linspace(first, last, count)
    edges: Array = np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG))
    return edges * _KNEE_HERTZ


def _mel_filters(transform: MelSpectrogram, rate: float) -> Array:
    """Return the weight of each bin of the FFT in each triangular filter."""
    high = rate // 2 if transform.f_max is None else transform.f_max
    if transform.f_min >= high:
        raise ValueError(f"f_min={transform.f_min:g} must be below f_max, which is {high:g}.")
    edges = _band_edges(transform.f_min, high, transform.n_mels + 2, transform.mel_scale)[:, None]
    lows = edges[:-2]
    peaks = edges[1:-1]
    highs = edges[2:]
    bins = np.linspace(0, rate // 2, transform.n_fft // 2 + 1)
    filters = np.maximum(0, np.minimum((bins - lows) / (peaks - lows), (highs - bins) / (highs - peaks)))
    return np.asarray(filters * 2 / (highs - lows) if transform.norm else filters, np.float32)


def _window(transform: MelSpectrogram) -> Array:
    """Return a periodic Hann window in the middle of the FFT's points."""
    length, margin = transform.win_length, transform.n_fft - transform.win_length
    window = np.hanning(length + 1)[:-1]
    window /= np.linalg.norm(window) if transform.normalized else 1
    return np.pad(window, (margin // 2, margin - margin // 2)).astype(np.float32)


def _fft_plan(size: int) -> tuple[Rows, Array, Rows]:
    """Return the radices of an FFT, its roots of unity, and the place in which it leaves each bin."""
    radices = []
    places = np.zeros(size, np.int64)
    digits = np.arange(size)
    left = size
    while left > 1:
        radices.append(radix := next(factor for factor in (4, *range(2, left + 1)) if left % factor == 0))
        left //= radix
        places += digits % radix * left
        digits //= radix
    roots = np.exp(-2j * np.pi * np.arange(size) / size).astype(np.complex64)
    return np.array(radices, np.int64), roots.view(np.float32).reshape(size, 2), places


def _take_log(spectrogram: Array, floor: float, scale: float = 1.0, offset: float = 0.0) -> None:
    from batchwell.transforms.kernels.mel_kernels import scaled_log

    scaled_log(spectrogram.reshape(-1), floor, scale, offset)


def _rate_of(field: Field, given: int | None) -> float:
    """Return the rate of a field, which must hold sounds."""
    if field.dtype.kind != "f" or not (len(field.shape) == 1 or (len(field.shape) == 2 and field.axes == "tc")):
        raise ValueError(f"it needs sounds, as floats of (samples,) or with the axes 'tc', not {summary(field)}.")
    if given and field.rate and given != field.rate:
        raise ValueError(f"the sounds have {field.rate:,g} samples a second. Open them with sample_rate={given}.")
    if (rate := field.rate or given) is None:
        raise ValueError("the field does not say how many samples a second it has. Pass that as sample_rate=.")
    return rate


class _MelOp(TimedOp):
    """Makes the spectrograms of one field."""

    leaves_input = True

    def __init__(self, mel: MelSpectrogram, site: BindSite, rate: float, length: int | None) -> None:
        self._mel, self._site = mel, site
        self._margin = mel.n_fft // 2 if mel.center else 0
        filters = _mel_filters(mel, rate)
        firsts = (filters > 0).argmax(axis=1)
        bands = np.column_stack([firsts, firsts + (filters > 0).sum(axis=1)])
        self._settings = (_window(mel), *_fft_plan(mel.n_fft), mel.power, filters, bands)
        frames = None if length is None else max(self._frame_count(length), 0)
        shape = (frames, mel.n_mels, *site.field.shape[1:])
        self.output: Field = Field(_FLOAT32, shape, "tfc"[: len(shape)], rate=rate / mel.hop_length)

    def _frame_count(self, length: int) -> int:
        return (length + 2 * (self._mel.pad + self._margin) - self._mel.n_fft) // self._mel.hop_length + 1

    def _prepare(self, sound: Array) -> Array:
        return np.pad(sound, self._mel.pad) if self._mel.pad else sound

    def _rescale(self, spectrogram: Array) -> None:
        if self._mel.log is not None:
            _take_log(spectrogram, self._mel.log)

    def _fill(self, sound: Array, out: Array) -> None:
        from batchwell.transforms.kernels.mel_kernels import FRAMES, mel_spectrogram

        # The kernel reads whole groups of frames, and of samples.
        spare = (-len(out) % FRAMES) * self._mel.hop_length + FRAMES
        mode: Any = _PAD_MODES[self._mel.pad_mode]
        padded = np.pad(self._prepare(sound).astype(np.float32, copy=False), (self._margin, self._margin + spare), mode)
        mel_spectrogram(padded, self._mel.hop_length, *self._settings, out)

    def _shape_for(self, sound: Array, row: int) -> tuple[int, ...]:
        shape = (max(self._frame_count(len(sound)), 0), self._mel.n_mels, *sound.shape[1:])
        if not (len(sound) and 0 < math.prod(shape) * _FLOAT32.itemsize <= MOST_SAMPLE_BYTES):
            fault = f"{len(sound):,} samples, which is too {'many' if len(sound) and shape[0] else 'few'}"
            raise RowError(row, f"{self._site.name!r} has {fault} for a spectrogram. Put RandomClip before it.")
        return shape

    def __call__(self, values: Values, context: BatchContext) -> Values:
        shapes = list(map(self._shape_for, values, context.rows.tolist()))
        spectrograms: Values = (
            [np.empty(shape, np.float32) for shape in shapes]
            if None in self.output.shape
            else context.empty((len(shapes), *shapes[0]), np.float32)
        )
        for sound, out in zip(values, spectrograms, strict=True):
            if sound.ndim == 1:
                self._fill(sound, out)
            else:
                plane = np.empty(out.shape[:2], np.float32)
                for channel in range(sound.shape[1]):
                    self._fill(sound[:, channel], plane)
                    out[..., channel] = plane
            self._rescale(out)
        return spectrograms

    def with_marks(self, values: Values, marks: Values, context: BatchContext) -> tuple[Values, Values]:
        # A frame is real if the sample at its centre is.
        spectrograms = self(values, context)
        first_centre = self._mel.n_fft // 2 - self._margin
        frame_marks = [
            self._prepare(is_real).take(first_centre + self._mel.hop_length * np.arange(len(frames)), mode="clip")
            for is_real, frames in zip(marks, spectrograms, strict=True)
        ]
        return spectrograms, frame_marks if None in self.output.shape[:1] else np.stack(frame_marks)


class _WhisperOp(_MelOp):
    """Makes Whisper's features of one field."""

    def __init__(self, n_mels: int, pad_to: int | None, site: BindSite) -> None:
        self._pad_to = pad_to
        mel = MelSpectrogram(400, 160, n_mels, norm="slaney", mel_scale="slaney")
        super().__init__(mel, site, _WHISPER_RATE, pad_to or site.field.shape[0])

    def _frame_count(self, length: int) -> int:
        return super()._frame_count(self._pad_to or length) - 1

    def _prepare(self, sound: Array) -> Array:
        return np.pad(sound[: self._pad_to], (0, max(self._pad_to - len(sound), 0))) if self._pad_to else sound

    def _rescale(self, spectrogram: Array) -> None:
        _take_log(spectrogram, max(float(spectrogram.max()) * 1e-8, 1e-10), 1 / (4 * math.log(10)), 1.0)


def _choice(name: str, value: Any, choices: list[Any]) -> Any:
    if value not in choices:
        raise ValueError(unknown(f"{name}:", value, choices))
    return value


class MelSpectrogram(TimedTransform):
    """Turn each sound into float32 of `(frames, n_mels)`, or `(frames, n_mels, channels)`, under a Hann window.

    The arguments and values are those of torchaudio's `MelSpectrogram`, but time stays the first axis.

    Args:
        log: If given, the result is `ln(max(x, log))`.
        sample_rate: Needed only if the field has no `rate`, as for arrays or after `PerSample`. It does not resample.
    """

    def __init__(
        self,
        n_fft: int = 400,
        hop_length: int | None = None,
        n_mels: int = 128,
        *,
        win_length: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        pad: int = 0,
        power: float = 2.0,
        normalized: bool = False,
        center: bool = True,
        pad_mode: Literal["reflect", "constant", "replicate", "circular"] = "reflect",
        norm: Literal["slaney"] | None = None,
        mel_scale: Literal["htk", "slaney"] = "htk",
        log: float | None = None,
        sample_rate: int | None = None,
    ) -> None:
        self.n_fft = parse_count("n_fft", n_fft, 2, _LARGEST_FFT)
        self.win_length = self.n_fft if win_length is None else parse_count("win_length", win_length, 2, self.n_fft)
        hop_length = self.win_length // 2 if hop_length is None else hop_length
        self.hop_length = parse_count("hop_length", hop_length, 1, _LARGEST_FFT)
        self.n_mels = parse_count("n_mels", n_mels, 1, _MOST_MELS)
        self.f_min = parse_number("f_min", f_min)
        self.f_max = None if f_max is None else parse_number("f_max", f_max)
        self.pad = parse_count("pad", pad, 0, _LONGEST_PADDING)
        self.power = parse_number("power", power)
        self.log = None if log is None else parse_number("log", log)
        if self.f_min < 0 or self.power <= 0 or (self.log is not None and self.log < _LEAST_FLOOR):
            raise ValueError(f"f_min cannot be negative, power must be above 0, and log at least {_LEAST_FLOOR}.")
        self.normalized = bool(_choice("normalized", normalized, [False, True]))
        self.center = bool(center)
        self.pad_mode: str = _choice("pad_mode", pad_mode, list(_PAD_MODES))
        self.norm: str | None = _choice("norm", norm, [None, "slaney"])
        self.mel_scale: str = _choice("mel_scale", mel_scale, ["htk", "slaney"])
        self.sample_rate = None if sample_rate is None else parse_count("sample_rate", sample_rate, 2)

    def bind_field(self, site: BindSite) -> FieldOp:
        return _MelOp(self, site, _rate_of(site.field, self.sample_rate), site.field.shape[0])


class WhisperLogMel(TimedTransform):
    """Turn each sound of 16 kHz into Whisper's features: float32 of `(frames, n_mels)`, with 100 frames a second.

    The values are those of transformers' `WhisperFeatureExtractor`, but time stays the first axis.

    Args:
        n_mels: 80, or 128 for large-v3.
        pad_to: Cuts the sound to this many samples, or pads it with silence. Whisper's encoder takes 480,000.
        sample_rate: Says that a field without a `rate`, as after `PerSample`, has 16,000. It does not resample.
    """

    def __init__(self, n_mels: int = 80, pad_to: int | None = None, *, sample_rate: int | None = None) -> None:
        self.n_mels = parse_count("n_mels", n_mels, 1, _MOST_MELS)
        self.pad_to = None if pad_to is None else parse_count("pad_to", pad_to, 400, _LONGEST_PADDING)
        self.sample_rate: int | None = _choice("sample_rate", sample_rate, [None, _WHISPER_RATE])

    def bind_field(self, site: BindSite) -> FieldOp:
        _rate_of(site.field, _WHISPER_RATE if site.field.rate else self.sample_rate)
        if len(site.field.shape) > 1:
            raise ValueError("Whisper takes one channel. Open the sounds with channels=1.")
        return _WhisperOp(self.n_mels, self.pad_to, site)
