"""Gives another rate, or other channels, to sounds that are stored as arrays of samples."""

from __future__ import annotations

import dataclasses
import io
from typing import BinaryIO

from batchwell._native.arrays import Array, Rows, Values, ceil_div
from batchwell.codecs.sound.decoding import SoundDecoding
from batchwell.codecs.sound.stored import BadSoundError, StoredSound
from batchwell.dataset.column import Column, joined_if_alike
from batchwell.dataset.views import Conversion
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions
from batchwell.io.context import ReadContext


@dataclasses.dataclass(frozen=True)
class _ArraySound(StoredSound):
    samples: Array

    def read(self, file: BinaryIO, start: int, stop: int) -> Array:
        return self.samples[start:stop]


class _ConvertedSounds(Conversion):
    """Each row of `base`, which has `stored_rate` samples a second, as if it were a file that `decoding` reads."""

    def __init__(self, base: Column, stored_rate: int, decoding: SoundDecoding) -> None:
        length = base.field.shape[0] and ceil_div(base.field.shape[0] * decoding.rate, stored_rate)
        shape = (length,) if decoding.channels is None else (length, decoding.channels)
        field = dataclasses.replace(base.field, shape=shape, axes="tc"[: len(shape)], rate=decoding.rate)
        super().__init__(base, field, (stored_rate, decoding))
        self._stored_rate, self._decoding = stored_rate, decoding

    def _converted(self, row: int, samples: Array) -> Array:
        samples = samples[:, None] if samples.ndim == 1 else samples
        try:
            sound = _ArraySound(self._stored_rate, samples.shape[1], len(samples), samples)
            return self._decoding.read(sound, io.BytesIO(), 0, self._decoding.length_of(sound))
        except BadSoundError as cause:
            raise DataError(f"{self.locate(row)}: {cause}") from None

    def read_rows(self, rows: Rows, context: ReadContext) -> Values:
        sounds = list(map(self._converted, rows.tolist(), self.base.read(rows, context)))
        return sounds if self.field.shape[0] is None else joined_if_alike(sounds)

    def sizes_on_axis(self, axis: int) -> Rows | None:
        if axis or (lengths := self.base.sizes_on_axis(0)) is None:
            return Column.sizes_on_axis(self, axis)
        return (lengths * self._decoding.rate + self._stored_rate - 1) // self._stored_rate

    def row_bytes(self) -> int:
        return self.base.row_bytes() * ceil_div(self._decoding.rate * (self._decoding.channels or 1), self._stored_rate)


def with_sound_options(column: Column, options: MediaOptions) -> Column:
    """Apply `sample_rate` and `channels` to a column of decoded sounds. Return any other column as it is."""
    field = column.field
    stored_channels = field.shape[1] if field.axes == "tc" else None
    if not (field.rate and field.dtype == "float32" and (field.axes == "t" or stored_channels)):
        return column
    channels = {1: None, 2: 2}.get(options.channels, stored_channels)  # type: ignore[arg-type]
    rate = int(options.sample_rate or field.rate)
    if (rate, channels) == (int(field.rate), stored_channels):
        return column
    return _ConvertedSounds(column, int(field.rate), SoundDecoding(rate, channels, True, options.channels == 2))
