"""Finds the tables of the collections of sound that are opened as whole folders."""

from __future__ import annotations

import contextlib
import itertools
import os

from batchwell.formats.layout.names import wrapper_in_archive
from batchwell.io.paths import is_file, scan

# The folder of the sounds, and the tables beside it. Common Voice's other tables overlap with these.
_CORPORA = {
    "clips": ("train.tsv", "dev.tsv", "test.tsv"),
    "audio": ("meta/esc50.csv", "metadata/UrbanSound8K.csv"),
    "wavs": ("metadata.csv",),
}
_GLANCED_ENTRIES = 256


def corpus_tables(folder: str) -> list[str]:
    """Return the tables that describe Common Voice, ESC-50, UrbanSound8K or LJSpeech, and none for another folder."""
    with contextlib.suppress(OSError):
        top = wrapper_in_archive(folder) or folder
        entries = {name for name, _ in itertools.islice(scan(top), _GLANCED_ENTRIES)}
        for sounds, tables in _CORPORA.items():
            paths = (os.path.join(top, table) for table in tables if {sounds, table.partition("/")[0]} <= entries)
            if present := list(filter(is_file, paths)):
                return present
    return []
