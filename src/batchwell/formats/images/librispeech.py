"""Reads LibriSpeech: `SPLIT/SPEAKER/CHAPTER/ID.flac`, with a `.trans.txt` of ids and texts in each chapter."""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
from collections.abc import Sequence, Set

import numpy as np

from batchwell.dataset.column import Column
from batchwell.dataset.field import Field
from batchwell.dataset.lineage import ListedFiles
from batchwell.dataset.memory import MemoryColumn, TextColumn
from batchwell.dataset.provenance import FilePaths
from batchwell.dataset.table import Table
from batchwell.errors import DataError
from batchwell.formats.api import LabelOptions, Request
from batchwell.formats.columns.media import media_files
from batchwell.formats.layout.refusal import Refusal
from batchwell.formats.layout.words import is_training
from batchwell.io.fetching import concurrently
from batchwell.io.paths import outer_store, read_small

TRANSCRIPT_SUFFIX = ".trans.txt"
_ID = re.compile(r"([0-9]{1,18})-([0-9]{1,18})-[0-9]+")
_LARGEST_TRANSCRIPT = 1 << 24


def _entries(root: str, transcript: str) -> list[tuple[str, str]]:
    """Return the path without its extension, and the text, of each utterance in a chapter's transcript."""
    path = os.path.join(root, transcript)
    folder = transcript[: transcript.rfind("/") + 1]
    content = read_small(path, _LARGEST_TRANSCRIPT)
    try:
        lines = content.decode(json.detect_encoding(content)).splitlines()
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: the text is not UTF-8 (at byte {error.start}). Save it as that.") from None
    entries: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if words := line.split(maxsplit=1):
            if not _ID.fullmatch(words[0]) or folder + words[0] in entries:
                raise DataError(
                    f"{path}, line {number}: {words[0]!r:.60} is no new id such as 19-198-0001. Correct it."
                )
            entries[folder + words[0]] = "".join(words[1:]).strip()
    return list(entries.items())


def _split_of(path: str) -> str:
    return "".join(path.split("/")[-4:-3])


def _unpaired(sounds: Set[str], texts: Set[str]) -> dict[str, str]:
    """Describe each split's sounds without a text and texts without a sound, given the stems of both."""
    sentences: dict[str, str] = {}
    for lacking, what in ((sounds - texts, "transcript"), (texts - sounds, "sound file")):
        for split, group in itertools.groupby(sorted(lacking), _split_of):
            stems = list(group)
            sentence = f"there is no {what} for {len(stems):,} of the utterances (first: {stems[0]!r})."
            sentences[split] = f"{sentences[split]} And {sentence}" if split in sentences else sentence
    return sentences


def utterance_tables(
    root: str, sounds: Sequence[str], transcripts: Sequence[str], request: Request[LabelOptions]
) -> tuple[dict[str, Table], dict[str, str]]:
    """Return the table of each split, or of the whole under "", and a sentence on what each lacks.

    The paths start at `root`. The tables have only the utterances with both a sound and a text.
    """
    chapters = concurrently(functools.partial(_entries, root), transcripts, outer_store(root).files_at_once)
    texts = {stem: text for chapter in chapters for stem, text in chapter}
    absent = _unpaired({path.rpartition(".")[0] for path in sounds}, texts.keys())
    sounds = [path for path in sounds if path.rpartition(".")[0] in texts]
    if not sounds:
        cause = f"{' '.join(absent.values())} Fetch the data again."
        raise Refusal(root, cause, [({"format": "folder", "fields": ["audio", "path"]}, "only the sounds")])
    rows_of: dict[str, list[int]] = {}
    for row, path in enumerate(sounds):
        rows_of.setdefault(_split_of(path), []).append(row)
    training = np.array([row for split, rows in rows_of.items() if is_training(split) for row in rows], np.int64)
    paths = TextColumn(sounds)
    stems = [path.rpartition(".")[0] for path in sounds]
    columns: dict[str, Column] = {
        "audio": media_files(root, paths, request, "audio", "audio", training),
        "text": TextColumn(map(texts.__getitem__, stems)),
    }
    ids = [stem[stem.rfind("/") + 1 :] for stem in stems]
    for place, name in enumerate(("speaker", "chapter")):
        numbers = np.array([int(utterance.split("-")[place]) for utterance in ids], np.int64)
        columns[name] = MemoryColumn(numbers, Field(numbers.dtype, ()))
    if "path" in (request.fields or ()):
        columns["path"] = paths
    files = FilePaths(root, paths)
    whole = Table(columns, stems=TextColumn(ids), files=files, lineage=ListedFiles(files))
    if "" in rows_of or "" in absent:
        return {"": whole}, {"": " ".join(absent.values())} if absent else {}
    return {split: whole.take(np.array(rows)) for split, rows in rows_of.items()}, absent
