"""Knows the tables of Common Voice, LJSpeech and NeMo."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from batchwell.dataset.column import Column, read_decoded
from batchwell.errors import DataError
from batchwell.formats.layout.names import media_kind
from batchwell.formats.tables.finder import ImageFinder
from batchwell.io.context import ReadContext

# Its TSV files start so, and a quote in them is an ordinary character.
COMMON_VOICE_HEADER = b"client_id\tpath\t"
# In a manifest with this column of paths, two others say which seconds of each file are the row.
NEMO_PATH, NEMO_TIMES = "audio_filepath", ("offset", "duration")
_LJ_SPEECH_ID = re.compile("LJ[0-9]{3}-[0-9]{4}")


def transcript_headings(lines: Sequence[str], finder: ImageFinder) -> list[str] | None:
    """Return any known headings of lines such as `ID|text`, or None unless they start with a sound and a bar."""
    name, *cells = lines[0].split("|")
    if len(cells) == 2 and _LJ_SPEECH_ID.fullmatch(name):
        return ["id", "text", "normalized_text"]
    if not (cells and finder.has(name) and "audio" in map(media_kind, [name, *finder.matches(name)])):
        return None
    is_prose = len(cells) == 1 and 2 * sum(" " in line.partition("|")[2].strip() for line in lines) > len(lines)
    return ["path" if media_kind(name) else "id", "text"] if is_prose else []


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
