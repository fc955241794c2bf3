"""Measures the sounds, videos and cameras of a table for `info`, from the indexes of some of their files."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.codecs.timed import Recording
from batchwell.codecs.video.recording import EncodedVideo
from batchwell.dataset.column import Column
from batchwell.dataset.field import TIMED_KINDS
from batchwell.dataset.matrices import leaves
from batchwell.errors import DataError
from batchwell.formats.columns.sounds import EncodedSound
from batchwell.formats.lerobot.camera import Camera
from batchwell.io.context import ReadContext

_MEASURED_ROWS, _MEASURED_REMOTE_ROWS = 256, 8


@dataclass(frozen=True)
class RecordingFacts:
    """The rates and lengths of the `measured` recordings of a field. Each list has the least, the median and the most.

    `rates` are the files' own, and leave out those that vary. `key_distances` is in frames, and is empty for sound.
    """

    measured: int
    rates: list[float]
    seconds: list[float]
    key_distances: list[float]


def _spread(values: list[float]) -> list[float]:
    return np.percentile(values, [0, 50, 100], method="lower").tolist() if values else []


def _some_samples(column: Column) -> list[Any]:
    """Read rows from all over a column, or its first if others would each cost a block."""
    count = min(len(column), _MEASURED_REMOTE_ROWS if column.is_remote() else _MEASURED_ROWS)
    if column.stored_layout().has_blocks:
        groups = [np.arange(count)]
    else:
        groups = list(np.linspace(0, len(column) - 1, count).astype(np.int64)[:, None])
    samples: list[Any] = []
    for rows in groups:
        with contextlib.suppress(DataError):
            samples += list(column.read(rows, ReadContext()))
    return samples


def recording_facts(column: Column) -> RecordingFacts | None:
    """Measure a field of sounds or videos, or the episodes of a camera. Bad files are left for `check` to report."""
    rates, seconds, key_distances = list[float](), list[float](), list[float]()
    for camera in (leaf for leaf in leaves(column) if isinstance(leaf, Camera)):
        rates.append(camera.fps)
        seconds += (np.diff(camera.edges) / camera.fps).tolist()
        key_distances.append(camera.key_distance)
    rate = column.field.rate
    if column.field.kind in TIMED_KINDS and len(column):
        for sample in _some_samples(column):
            with contextlib.suppress(DataError):
                if isinstance(sample, EncodedVideo):
                    seconds.append(sample.index.seconds())
                    rates += filter(None, [sample.index.rate])
                    key_distances.append(sample.index.key_distance)
                elif rate:
                    rates.append(sample.stored_rate() if isinstance(sample, EncodedSound) else rate)
                    seconds.append((sample.size() if isinstance(sample, Recording) else np.shape(sample))[0] / rate)
    return RecordingFacts(len(seconds), *map(_spread, (rates, seconds, key_distances))) if seconds else None
