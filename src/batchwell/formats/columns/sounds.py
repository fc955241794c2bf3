"""Makes a column of sounds from a column of bytes in any format."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import io
import itertools
import os
import statistics
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from batchwell._native.arrays import Array, Bytes, Rows, Values, as_bytes
from batchwell._native.hashing import digest
from batchwell._native.pickling import attributes_except
from batchwell.codecs.encoded import Decoder
from batchwell.codecs.sound.decoding import SoundDecoding, inspect_sound
from batchwell.codecs.sound.mp3 import Mp3Sound
from batchwell.codecs.sound.stored import BadSoundError, StoredSound
from batchwell.codecs.sound.wav import WavSound
from batchwell.codecs.timed import Recording, RecordingDecoder
from batchwell.dataset.blocks import scan
from batchwell.dataset.column import Column, Layout, Region, Storage, Wrapper
from batchwell.dataset.field import Field
from batchwell.dataset.views import by_number
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.columns.images import bytes_at
from batchwell.formats.columns.spans import SpanColumn
from batchwell.io import index_cache
from batchwell.io.context import ReadContext
from batchwell.io.fetching import concurrently
from batchwell.io.progress import progress
from batchwell.io.store import Range

_FLOAT32 = np.dtype(np.float32)
_PROBED_ROWS, _REMEMBERED_ROWS = 7, 256
# Smaller rows are read whole with their batch, unless each is a local file. Of larger ones only spans are read.
_LONG_ROW_BYTES = 1 << 22
# To open a local file from Python, for its length and again for a span, costs as much as to read this many bytes.
_SHORT_FILE_BYTES = 1 << 18
_TILE_SAMPLES = 1 << 17
# To decode longer sounds whole, for the sake of later epochs, would hold up a loader that only takes clips.
_LONGEST_KEPT_SECONDS = 40
# A manifest's rounded times may lie this far past the end of a file.
_MOST_SECONDS_PAST_END = 0.1


@contextlib.contextmanager
def _opened(base: Column, row: int, data: Bytes | None) -> Iterator[BinaryIO]:
    """Open a row's file, whose `data` may have been read already. Bad sound becomes a DataError."""
    try:
        if data is None and isinstance(base, FileBytes | SpanColumn):
            with base.open(row) as file:
                yield file
        else:
            yield io.BytesIO(bytes_at(base, row).data if data is None else data.data)
    except BadSoundError as cause:
        raise DataError(f"{base.locate(row)}: {cause}") from None


class EncodedSound(Recording):
    """One row of a `SoundColumn`. Without `held` bytes, its file is opened for each read."""

    __slots__ = ("_column", "_held", "_row")

    def __init__(self, column: SoundColumn, row: int, held: Bytes | None) -> None:
        self._column, self._row, self._held = column, row, held

    @property
    def data(self) -> Bytes:  # type: ignore[override]
        return bytes_at(self._column.base, self._row) if self._held is None else self._held

    @property
    def decoder(self) -> Decoder:
        assert self._column.decoder is not None
        return self._column.decoder

    def stored_rate(self) -> int:
        """Return the file's own sample rate, whether or not that fits the field."""
        with _opened(self._column.base, self._row, self._held) as file:
            return inspect_sound(file).rate

    def size(self) -> tuple[int, ...]:
        with _opened(self._column.base, self._row, self._held) as file:
            return (len(self._column.inspect(self._row, file)[1]),)

    def read(self, start: int, stop: int, context: ReadContext) -> Array:
        with _opened(self._column.base, self._row, self._held) as file:
            sound, span = self._column.inspect(self._row, file)
            if stop > len(span):
                raise BadSoundError("the file has become shorter since it was indexed. Open the data again.")
            return self._column.decoding.read(sound, file, span.start + start, span.start + stop)


class SoundColumn(Wrapper):
    """The rows of a column of bytes as sounds, which stay encoded.

    `examples` are a few of the files. If `seconds` is set, it has the offset and the duration of each row in its file.
    """

    seconds: Array | None = None

    def __init__(self, base: Column, decoding: SoundDecoding, examples: list[StoredSound]) -> None:
        shape = (None,) if decoding.channels is None else (None, decoding.channels)
        super().__init__(base, Field(_FLOAT32, shape, "tc"[: len(shape)], "audio", rate=decoding.rate))
        self.decoding, self.encoded = decoding, True
        self._seeks = isinstance(base, FileBytes | SpanColumn) and all(sound.seeks for sound in examples)
        # soundfile would call back into Python to read from memory, so it is left to read the others by their paths.
        self._is_wav_or_mp3 = all(isinstance(sound, WavSound | Mp3Sound) for sound in examples)
        self.expect(statistics.fmean([sound.length / sound.rate for sound in examples] or [1]))
        # To inspect an MP3 file takes a pass over it. The key has the file's size, in case that is replaced.
        self._remembered: dict[tuple[object, int], StoredSound] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**attributes_except(self, "_lengths"), "_remembered": {}}

    def expect(self, usual_seconds: float) -> None:
        """Take note of how long a row usually is, which says how much memory it takes and if it is worth caching."""
        self._usual_seconds = usual_seconds
        self.decoder = RecordingDecoder(self.decoding, usual_seconds <= _LONGEST_KEPT_SECONDS or not self._seeks)

    def cut(self, seconds: Array) -> SoundColumn:
        """Return the part of each sound at an offset and of a duration. A NaN for the duration means all the rest."""
        column = copy.copy(self)
        column.seconds = seconds
        if (durations := seconds[:, 1][seconds[:, 1] > 0]).size:
            column.expect(float(durations.mean()))
        return column

    def inspect(self, row: int, file: BinaryIO) -> tuple[StoredSound, range]:
        """Return what a row's file holds, and which of its samples at the field's rate the row is."""
        # The rows of a manifest may share a file.
        key = getattr(file, "name", row), file.seek(0, os.SEEK_END)
        if (sound := self._remembered.get(key)) is None:
            if len(self._remembered) >= _REMEMBERED_ROWS:
                self._remembered.clear()
            sound = self._remembered[key] = inspect_sound(file)
        length, rate = self.decoding.length_of(sound), self.decoding.rate
        if self.seconds is None:
            return sound, range(length)
        offset, duration = self.seconds[row].tolist()
        end = length / rate if np.isnan(duration) else offset + duration
        if not 0 <= offset < min(end, length / rate) or end > length / rate + _MOST_SECONDS_PAST_END:
            raise BadSoundError(
                f"the row is to be the seconds from {offset:g} to {end:g}, but the sound has {length / rate:g}. "
                "Correct its offset and duration."
            )
        start = round(offset * rate)
        return sound, range(start, length if np.isnan(duration) else min(start + round(duration * rate), length))

    @functools.cached_property
    def _reads_spans(self) -> bool:
        """Whether the rows are left in their files until it is known which samples are needed."""
        if isinstance(self.base, FileBytes) and not self.base.is_remote():
            return True
        return self._seeks and self.base.row_bytes() > _LONG_ROW_BYTES

    @functools.cached_property
    def _has_short_files(self) -> bool:
        return self._is_wav_or_mp3 and self.base.row_bytes() <= _SHORT_FILE_BYTES

    def read_rows(self, rows: Rows, context: ReadContext) -> list[EncodedSound]:
        files: Iterable[Bytes | None] = itertools.repeat(None)
        if not self._reads_spans:
            files = map(as_bytes, self.base.read(rows, context))
        elif isinstance(self.base, FileBytes) and self._has_short_files:
            files = self.base.read_some(rows, context)
        return [EncodedSound(self, row, data) for row, data in zip(rows.tolist(), files, strict=False)]

    def read_region(self, rows: Rows, context: ReadContext, region: Region) -> Values:
        if not self._seeks or len(region.shape) > 1:
            return super().read_region(rows, context, region)
        (count,) = region.shape
        channels = [size or 0 for size in self.field.shape[1:]]
        out = context.empty((len(rows), count, *channels), _FLOAT32)
        with context.decoding():
            groups = list(by_number(rows))
            for sound, (_, places) in zip(self.read_rows(np.unique(rows), context), groups, strict=True):
                for place, start in zip(places.tolist(), region.corners[places, 0].tolist(), strict=True):
                    out[place] = sound.read(start, start + count, context)
        return out

    def _length_at(self, row: int, data: Bytes | None = None) -> int:
        """Return a row's length, or -1 if it is bad."""
        with contextlib.suppress(DataError):
            return EncodedSound(self, row, data).size()[0]
        return -1

    def _measure(self) -> Rows:
        """Inspect every file. Only their headers are read where a row can be read in part."""
        lengths, base = np.empty(len(self), np.int64), self.base
        if isinstance(base, FileBytes | SpanColumn):
            with progress("Indexing sounds", len(self)) as advance:
                for row, length in enumerate(concurrently(self._length_at, range(len(self)), base.files_at_once)):
                    lengths[row] = length
                    advance(1)
            return lengths

        def measure_run(rows: Rows) -> list[int]:
            with contextlib.suppress(DataError):
                return list(map(self._length_at, rows.tolist(), map(as_bytes, base.read(rows, ReadContext()))))
            return list(map(self._length_at, rows.tolist()))

        if len(self):
            for rows, measured in scan([base], measure_run, "Indexing sounds"):
                lengths[rows] = measured
        return lengths

    @functools.cached_property
    def _lengths(self) -> Rows:
        entry = ["sounds", self.paths(), self.fingerprint(), repr(self.decoding)], self.cache_key()
        if (kept := index_cache.load_bytes(*entry)) is None:
            kept = self._measure().tobytes()
            # A fault may pass, as that of a network does.
            if (np.frombuffer(kept, np.int64) >= 0).all():
                index_cache.save_bytes(*entry, kept)
        lengths = np.frombuffer(kept, np.int64)
        if len(lengths) and lengths.max() < 0:
            EncodedSound(self, 0, None).size()
        # A bad row must still be drawn, and have windows, so that reading it raises and `max_errors` can apply.
        return np.where(lengths < 0, lengths.max(initial=0), lengths)

    def sizes_on_axis(self, axis: int) -> Rows | None:
        return Column.sizes_on_axis(self, axis) if axis else self._lengths

    def stored_layout(self) -> Layout:
        is_tiled = self._seeks and (self._reads_spans or not self.base.is_remote())
        return Layout((_TILE_SAMPLES,) if is_tiled else None, self.base.stored_layout().has_blocks)

    def byte_ranges(self, rows: Rows) -> Iterable[Range]:
        return () if self._reads_spans else self.base.byte_ranges(rows)

    def row_bytes(self) -> int:
        usual = self._usual_seconds * self.decoding.rate
        length = self._lengths.mean() if "_lengths" in vars(self) and len(self) else usual
        return max(self.base.row_bytes(), int(length) * (self.decoding.channels or 1) * _FLOAT32.itemsize)

    def storage(self) -> Storage:
        storage = self.base.storage()
        return dataclasses.replace(storage, layout="sound files") if isinstance(self.base, FileBytes) else storage

    def fingerprint(self) -> str:
        return self.base.fingerprint() if self.seconds is None else digest(self.base.fingerprint(), self.seconds)

    def cache_key(self) -> str:
        return digest(super().cache_key(), repr(self.decoding), *([] if self.seconds is None else [self.seconds]))


def _examples(base: Column, among: range | Rows) -> list[StoredSound]:
    """Inspect a few files spread over some rows, or the first if each might cost a block. Raise if all are bad."""
    if not len(among):
        return []
    is_costly = base.blocks(np.zeros(1, np.int64)) is not None
    span = min(len(among), _PROBED_ROWS) if is_costly else len(among)
    rows = np.unique([among[round(place)] for place in np.linspace(0, span - 1, _PROBED_ROWS)])
    files: dict[int, Bytes] = {}
    if is_costly:
        with contextlib.suppress(DataError):
            files = dict(zip(rows.tolist(), map(as_bytes, base.read(rows, ReadContext())), strict=True))

    def inspect(row: int) -> StoredSound | DataError:
        try:
            with _opened(base, row, files.get(row)) as file:
                return inspect_sound(file)
        except DataError as error:
            return error

    results = list(concurrently(inspect, rows.tolist(), getattr(base, "files_at_once", 1)))
    sounds = [result for result in results if isinstance(result, StoredSound)]
    if not sounds and isinstance(results[0], DataError):
        raise results[0]
    return sounds


def sound_column(base: Column, options: MediaOptions, training: range | Rows = range(0)) -> Column:
    """Decode a column of bytes as sounds.

    What the options leave open is as in most of a few files, which are of the `training` rows if there are any.
    """
    examples = _examples(base, training if len(training) else range(len(base)))
    rate = options.sample_rate or statistics.mode([sound.rate for sound in examples] or [1])
    channels = None if options.channels in (None, 1) else 2
    if options.channels == "unchanged":
        channels = statistics.mode([sound.channels for sound in examples] or [1])
    decoding = SoundDecoding(int(rate), channels, options.sample_rate is not None, options.channels == 2)
    return SoundColumn(base, decoding, examples)
