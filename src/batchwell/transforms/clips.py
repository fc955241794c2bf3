"""Defines the transforms that take some steps of a video, a sound, or any array whose first axis is time."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell._native.arrays import Array, Rows, Values
from batchwell.codecs.timed import Recording, Steps, as_index
from batchwell.dataset.field import (
    FILL_MODES,
    TIMED_KINDS,
    Field,
    can_hold,
    decoded,
    fixed_shape,
    marks_name,
    stack,
    summary,
)
from batchwell.dataset.windows import Fill
from batchwell.errors import RowError, unknown
from batchwell.transforms.arguments import parse_count
from batchwell.transforms.step_marks import step_marks, without_marks
from batchwell.transforms.transform import Batch, BatchContext, Fields, Op, Transform


class _Track(NamedTuple):
    """How one field is cut. It has `ratio` steps for each step of the key's first field."""

    field: Field
    length: int
    stride: int
    fill: Fill
    ratio: float = 1.0


def _lengths(values: Values) -> Rows:
    return np.array([sample.size()[0] if isinstance(sample, Recording) else len(sample) for sample in values], np.int64)


def _checked_fill(name: str, field: Field, fill: Fill) -> Fill:
    if isinstance(fill, str) and fill not in FILL_MODES:
        raise ValueError(unknown("fill, which is a number or a word:", fill, FILL_MODES))
    if fill not in FILL_MODES and not can_hold(field.dtype, fill):
        raise ValueError(f"{field.dtype} cannot hold fill={fill}. Give {name!r} its own, as in {{{name!r}: 0}}.")
    return fill


def _real_steps(steps: Steps, size: int, fill: Fill) -> Steps:
    """Return the steps that a clip shows of a sample of `size` steps. A number as the fill shows none past the end."""
    if not isinstance(steps, range) or steps[-1] < size:
        return steps
    if fill in FILL_MODES:
        shown: Rows = np.pad(np.arange(size), (0, steps[-1] + 1 - size), fill)  # type: ignore[call-overload]
        return shown[as_index(steps)]
    return range(steps.start, size, steps.step)


class ClipOp(Op):
    """Takes a clip of each sample, and decodes no more of a recording than that needs."""

    takes_encoded = leaves_input = True

    def __init__(self, transform: Clipping, tracks: Mapping[Any, _Track], marks: Fields, stream: str) -> None:
        self._transform, self._tracks, self._stream = transform, tracks, stream
        self._clips = {name: transform.clip_field(track) for name, track in tracks.items()}
        self._marked = [name for name in tracks if transform.marks_padding or marks_name(name) in marks]
        self.outputs = self._clips | {
            marks_name(name): Field(np.dtype(bool), (tracks[name].length,), "t") for name in self._marked
        }

    def _plan(self, batch: Batch, context: BatchContext) -> dict[Any, tuple[list[Steps], Rows]]:
        """Return, for each field, the steps that each sample is asked for, and the samples' lengths."""
        lengths = {name: _lengths(batch[name]) for name in self._tracks}
        first_name = next(iter(lengths))
        first_steps = self._transform.choose_steps(lengths[first_name], self._stream, context)
        plan = {}
        for name, track in self._tracks.items():
            if track.fill in FILL_MODES and not lengths[name].all():
                raise RowError(context.rows[lengths[name].argmin()], f"{name!r} has no steps to take a clip of.", name)
            has_no_clock = track.field.rate is None or self._tracks[first_name].field.rate is None
            if has_no_clock and (differs := lengths[name] != lengths[first_name]).any():
                place = differs.argmax()
                raise RowError(
                    context.rows[place],
                    f"{first_name!r} has {lengths[first_name][place]:,} steps and {name!r} has "
                    f"{lengths[name][place]:,}, with no rate to align them by. Give each a key of its own.",
                    name,
                )
            steps = first_steps
            if track.ratio != 1:
                starts = (round(int(clip[0]) * track.ratio) for clip in first_steps)
                steps = [range(start, start + track.length) for start in starts]
            plan[name] = steps, lengths[name]
        return plan

    def wanted_steps(self, name: object, values: Values, context: BatchContext) -> list[Steps]:
        """Return the steps that the operation will take of each sample of its only field."""
        steps, lengths = self._plan({name: values}, context)[name]
        fill = self._tracks[name].fill
        return [_real_steps(clip, size, fill) for clip, size in zip(steps, lengths.tolist(), strict=True)]

    @staticmethod
    def _clip(sample: Array | Recording, steps: Steps, track: _Track, context: BatchContext) -> Array | Recording:
        """Return the real `steps` of a sample, and then as much of a numeric fill as the clip lacks."""
        clip: Any
        if not isinstance(sample, Recording):
            clip = np.array(sample[as_index(steps)])
        elif len(steps):
            with context.decoding():
                clip = sample.take(steps, context)
        else:
            clip = sample.read(0, 0, context)
        if len(steps) == track.length:
            return clip  # type: ignore[no-any-return]
        real = clip.read(0, len(steps), context) if isinstance(clip, Recording) else clip
        padded = np.full((track.length, *real.shape[1:]), track.fill, real.dtype)
        padded[: len(real)] = real
        return padded

    @staticmethod
    def _marks(steps: list[Steps], lengths: Rows, earlier: Values | None, track: _Track) -> Array:
        """Mark the steps of each clip that lie within their sample, and that no `earlier` marks call padding."""
        is_real = np.zeros((len(steps), track.length), bool)
        for place, (clip, size) in enumerate(zip(steps, lengths.tolist(), strict=True)):
            within = _real_steps(clip, size, 0)
            is_real[place, : len(within)] = True if earlier is None else earlier[place][as_index(within)]
        return is_real

    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        for name, track in self._tracks.items():
            if track.field.kind not in TIMED_KINDS:
                batch[name] = decoded(batch[name], track.field, context)
        results: Batch = {}
        for name, (steps, lengths) in self._plan(batch, context).items():
            track = self._tracks[name]
            clips: list[Any] = [
                self._clip(sample, _real_steps(clip, size, track.fill), track, context)
                for sample, clip, size in zip(batch[name], steps, lengths.tolist(), strict=True)
            ]
            is_array = fixed_shape(self._clips[name]) and not any(isinstance(clip, Recording) for clip in clips)
            results[name] = stack(clips, context) if is_array else clips
            if name in self._marked:
                results[marks_name(name)] = self._marks(steps, lengths, batch.get(marks_name(name)), track)
        return results


class Clipping(Transform):
    """The base of the transforms that take steps. The first field of a key sets them for the others."""

    works_by_sample = takes_marks = True
    # Whether it adds `NAME_valid`.
    marks_padding = False

    @abstractmethod
    def choose_steps(self, lengths: Rows, stream: str, context: BatchContext) -> list[Steps]:
        """Return the steps to take of samples of these lengths. Only a range may reach past a sample's end."""

    @abstractmethod
    def track(self, name: str, field: Field, ratio: float) -> _Track:
        """Say how a field is cut that has `ratio` steps for each of the first field's."""

    @abstractmethod
    def clip_field(self, track: _Track) -> Field:
        """Describe the result."""

    def output_names(self, names: Sequence[str]) -> Sequence[str]:
        marks = [marks_name(name) for name in names if self.marks_padding and name not in map(marks_name, names)]
        return list(dict.fromkeys([*names, *marks]))

    def bind(self, fields: Fields, stream: str) -> ClipOp:
        marks = step_marks(fields, fields)
        fields = without_marks(fields)
        first, tracks = next(iter(fields.values())), {}
        for name, field in fields.items():
            if not field.shape or (field.axes or "t")[0] in "hwc" or field.dtype.kind in "UO":
                raise ValueError(f"it needs numbers whose first axis is time, but {name!r} is {summary(field)}.")
            if (
                field.rate != first.rate
                and None in (field.rate, first.rate)
                and {field.kind, first.kind} == {*TIMED_KINDS}
            ):
                raise ValueError("the videos have no common frame rate to align the sound by. Open them with fps=.")
            tracks[name] = self.track(name, field, field.rate / first.rate if field.rate and first.rate else 1.0)
        return ClipOp(self, tracks, marks, stream)


class _EvenClip(Clipping):
    """The base of the clips whose steps are evenly spaced."""

    marks_padding = True

    def __init__(self, length: int, stride: int = 1, fill: Fill | Mapping[str, Fill] | None = None) -> None:
        self.length, self.stride = parse_count("length", length, 1), parse_count("stride", stride, 1)
        self.fill = dict(fill) if isinstance(fill, Mapping) else fill

    @abstractmethod
    def _starts(self, latest: Rows, stream: str, context: BatchContext) -> Rows:
        """Return where each clip starts, given the `latest` start that fits."""

    def choose_steps(self, lengths: Rows, stream: str, context: BatchContext) -> list[Steps]:
        span = (self.length - 1) * self.stride + 1
        starts = self._starts(np.maximum(lengths - span, 0), stream, context)
        return [range(start, start + span, self.stride) for start in starts.tolist()]

    def track(self, name: str, field: Field, ratio: float) -> _Track:
        given = self.fill.get(name) if isinstance(self.fill, dict) else self.fill
        fill = (0 if field.kind == "audio" else "edge") if given is None else _checked_fill(name, field, given)
        if ratio == 1:
            return _Track(field, self.length, self.stride, fill)
        return _Track(field, max(1, round(self.length * self.stride * ratio)), 1, fill, ratio)

    def clip_field(self, track: _Track) -> Field:
        field = track.field
        return dataclasses.replace(
            field, shape=(track.length, *field.shape[1:]), rate=field.rate and field.rate / track.stride
        )


class RandomClip(_EvenClip):
    """Take `length` steps, `stride` apart, from a start that is drawn evenly among those that fit.

    If it comes first, only what those steps need is decoded. It adds `NAME_valid`, which is False where a short
    sample was filled. Fields under a tuple key start at the same second, and cover the time that the first one does.

    Args:
        fill: A number, "edge", "reflect" or "wrap", or a mapping of fields to those. By default sound gets 0, and
            anything else "edge".
    """

    random = True

    def _starts(self, latest: Rows, stream: str, context: BatchContext) -> Rows:
        starts: Rows = (context.uniform(stream, 1)[:, 0] * (latest + 1)).astype(np.int64)
        return starts


class CenterClip(_EvenClip):
    """Take `length` steps, `stride` apart, from the middle. In all else it is like `RandomClip`."""

    def _starts(self, latest: Rows, stream: str, context: BatchContext) -> Rows:
        return latest // 2


class SampleFrames(Clipping):
    """Take the middle frame of each of `count` equal parts of a sample or, with `jitter`, a random one of each.

    A sample with fewer frames than that repeats some.
    """

    def __init__(self, count: int, jitter: bool = False) -> None:
        self.count, self.jitter = parse_count("count", count, 1), bool(jitter)
        self.random = self.jitter

    def choose_steps(self, lengths: Rows, stream: str, context: BatchContext) -> list[Steps]:
        within = context.uniform(stream, self.count) if self.jitter else 0.5
        steps = ((np.arange(self.count) + within) * lengths[:, None] / self.count).astype(np.int64)
        return list(np.minimum(steps, lengths[:, None] - 1))

    def track(self, name: str, field: Field, ratio: float) -> _Track:
        if ratio != 1:
            raise ValueError(f"{name!r} has another rate than the key's first field. Give it a key of its own.")
        return _Track(field, self.count, 1, "edge")

    def clip_field(self, track: _Track) -> Field:
        return dataclasses.replace(track.field, shape=(self.count, *track.field.shape[1:]), rate=None)
