"""Knows the tables of Common Voice, ESC-50 and NeMo."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from batchwell.dataset.column import Column, read_decoded
from batchwell.errors import DataError
from batchwell.io.context import ReadContext

# Its TSV files start so, and a quote in them is an ordinary character.
COMMON_VOICE_HEADER = b"client_id\tpath\t"
# In a manifest with this column of paths, two others say which seconds of each file are the row.
NEMO_PATH, NEMO_TIMES = "audio_filepath", ("offset", "duration")


def cut_by_manifest(sounds: Column, columns: Mapping[str, Column]) -> Column:
    """Return the part of each sound that the `offset` and the `duration` among some columns give."""
    from batchwell.formats.columns.sounds import SoundColumn

    if not isinstance(sounds, SoundColumn) or not any(name in columns for name in NEMO_TIMES):
        return sounds
    seconds = np.full((len(sounds), len(NEMO_TIMES)), np.nan)
    for place, name in enumerate(NEMO_TIMES):
        if column := columns.get(name):
            if column.field.dtype.kind not in "iuf" or column.field.shape:
                raise DataError(f"{column.locate(0)}: {name!r} must be a number of seconds in each row. Correct it.")
            seconds[:, place] = read_decoded(column, np.arange(len(column)), ReadContext())
    offsets, durations = seconds.T
    offsets[np.isnan(offsets)] = 0
    # To NeMo, this means all the rest.
    durations[durations == 0] = np.nan
    return sounds.cut(seconds)
