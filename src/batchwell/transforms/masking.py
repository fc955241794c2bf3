"""Defines SpecAugment's masks, which blank a random run of each spectrogram's frames or frequencies."""

from __future__ import annotations

import numpy as np

from batchwell._native.arrays import Values
from batchwell.dataset.field import Field, summary
from batchwell.transforms.arguments import parse_count, parse_probability
from batchwell.transforms.base import BindSite, FieldOp, FieldTransform, require_numbers
from batchwell.transforms.step_marks import TimedOp, TimedTransform
from batchwell.transforms.transform import BatchContext


class _MaskOp(TimedOp):
    """Sets a run along `axis` to 0. It is shorter than `longest`, and than a `share` below 1 of the sample's size."""

    def __init__(self, site: BindSite, axis: int, longest: int, share: float) -> None:
        require_numbers(site.field)
        if len(site.field.shape) <= axis or (site.field.axes or "t")[0] != "t":
            raise ValueError(f"it needs spectrograms of (frames, frequencies), not {summary(site.field)}.")
        self.output: Field = site.field
        self._site, self._axis, self._longest, self._share = site, axis, longest, share

    def __call__(self, values: Values, context: BatchContext) -> Values:
        for sample, (width_draw, start_draw) in zip(
            values, context.uniform(self._site.stream, 2).tolist(), strict=True
        ):
            size = sample.shape[self._axis]
            width = width_draw * (self._longest if self._share == 1 else min(self._longest, int(size * self._share)))
            start = int(start_draw * (size - width))
            sample.swapaxes(0, self._axis)[max(start, 0) : start + int(width)] = 0
        return values

    def with_marks(self, values: Values, marks: Values, context: BatchContext) -> tuple[Values, Values]:
        spans = (slice(steps[0], steps[-1] + 1) if len(steps) else slice(0) for steps in map(np.flatnonzero, marks))
        self([sample[span] for sample, span in zip(values, spans, strict=True)], context)
        return values, marks


class TimeMasking(TimedTransform):
    """Set a random run of fewer than `time_mask_param` frames to 0, within each sample's own length.

    The run is also shorter than the share `p` of the sample's frames. The draws follow torchaudio's. Frames that
    `NAME_valid` marks as padding do not count.
    """

    random = True

    def __init__(self, time_mask_param: int, p: float = 1.0) -> None:
        self.time_mask_param = parse_count("time_mask_param", time_mask_param)
        self.p = parse_probability(p)

    def bind_field(self, site: BindSite) -> FieldOp:
        return _MaskOp(site, 0, self.time_mask_param, self.p)


class FrequencyMasking(FieldTransform):
    """Set a random run of fewer than `freq_mask_param` frequencies to 0. The draws follow torchaudio's."""

    random = True

    def __init__(self, freq_mask_param: int) -> None:
        self.freq_mask_param = parse_count("freq_mask_param", freq_mask_param)

    def bind_field(self, site: BindSite) -> FieldOp:
        return _MaskOp(site, 1, self.freq_mask_param, 1.0)
