"""Advises on how a source is stored: what is broken, what makes it slow, and whether repacking would help."""

from __future__ import annotations

import os
from dataclasses import dataclass

from batchwell._native.symbols import DISABLE_VARIABLE
from batchwell.dataset.field import PICTURE_KINDS
from batchwell.dataset.sparse import SPARSE
from batchwell.errors import listing, size_text
from batchwell.tools.inspection import FieldFacts, SourceFacts

# A field that takes less than this share of a row, such as a label, is cheap to cache however it is stored.
_MINOR_SHARE = 0.05
_TOLERABLE_AMPLIFICATION = 2
_MOST_NAMES = 5


@dataclass(frozen=True)
class Advice:
    """A few sentences on why a dataset is slow or awkward, and the remedy."""

    text: str
    # Whether writing the data anew is the remedy.
    repack: bool = False
    # A Python expression that applies the remedy.
    code: str | None = None


def _why_grouped(name: str, facts: FieldFacts) -> str:
    storage = facts.storage
    if storage.layout == "chunked":
        cause = f"The chunk shape {storage.chunks} of {name!r} is the problem"
    else:
        cause = f"The rows of {name!r} are stored together ({' '.join([storage.layout, *storage.filters])})"
    if storage.amplification < _TOLERABLE_AMPLIFICATION:
        return f"{cause}: each row lies in many small pieces."
    return f"{cause}: reading one row decodes {storage.amplification:,.0f} times its size."


def _about_blocks(source: SourceFacts) -> list[Advice]:
    row_bytes = sum(facts.row_bytes for facts in source.fields.values())
    in_blocks = {name: facts for name, facts in source.fields.items() if facts.in_blocks}
    major = {name: facts for name, facts in in_blocks.items() if facts.row_bytes >= _MINOR_SHARE * row_bytes}
    shuffles_blocks = any(split.shuffle != "full" and not split.problem for split in source.splits.values())
    if shuffles_blocks and not major:
        major = in_blocks
    if not major:
        if shuffles_blocks and any(split.episodes for split in source.splits.values()):
            return [Advice("The decoded episodes do not fit in memory, so a loader shuffles blocks of their windows.")]
        return []
    worst = max(major, key=lambda name: major[name].row_bytes * major[name].storage.amplification)
    size = size_text(max(split.chunk_bytes for split in source.splits.values()))
    if shuffles_blocks:
        effect = f"The {size} of decoded rows do not fit in memory, so a loader can shuffle only blocks of them."
    else:
        effect = f"To shuffle fully, a loader decodes it all once and keeps {size} in memory."
    if major[worst].storage.layout == "video":
        return [Advice(f"The frames of {listing(major, _MOST_NAMES)} are decoded in groups of pictures. {effect}")]
    others = [name for name in major if name != worst]
    also = f" The same goes for {listing(others, _MOST_NAMES)}." if others else ""
    return [Advice(f"{_why_grouped(worst, major[worst])}{also} {effect}", repack=True)]


def _about_fallbacks(source: SourceFacts) -> list[Advice]:
    by_reason: dict[str, list[str]] = {}
    for name, facts in source.fields.items():
        if facts.storage.fallback:
            by_reason.setdefault(facts.storage.fallback, []).append(name)
    return [
        Advice(f"Only one thread at a time can read {listing(names, _MOST_NAMES)}: {reason}.", repack=True)
        for reason, names in by_reason.items()
    ]


def _about_platform(source: SourceFacts) -> list[Advice]:
    """Name the fast paths that these fields would take, if the C functions that they need could be reached."""
    from batchwell.codecs import filter_kernels, jpeg_kernels, png_kernels
    from batchwell.io import local_kernels

    storages = [facts.storage for facts in source.fields.values()]
    has_filters = any(storage.layout in ("chunked", "records", SPARSE) and storage.filters for storage in storages)
    has_pictures = any(facts.field.kind in PICTURE_KINDS for facts in source.fields.values())
    is_off = {
        "reading local files": not local_kernels.CAN_READ,
        "decompressing chunks": has_filters and not filter_kernels.HAS_C_FUNCTIONS,
        "decoding JPEG": has_pictures and not jpeg_kernels.CAN_DECODE,
        "decoding PNG": has_pictures and not png_kernels.CAN_DECODE,
    }
    tasks = ", ".join(task for task, off in is_off.items() if off)
    cause = f"{DISABLE_VARIABLE} is set" if os.environ.get(DISABLE_VARIABLE) else "this platform lacks its C functions"
    return [Advice(f"The fast path is off for {tasks}, because {cause}.")] if tasks else []


def about_problems(source: SourceFacts) -> list[Advice]:
    """Return the splits that cannot be read, and the fields with rows that were never written."""
    problems = [Advice(split.problem) for split in source.splits.values() if split.problem]
    counts = [f"{facts.unwritten:,} of {name!r}" for name, facts in source.fields.items() if facts.unwritten]
    if len(counts) > _MOST_NAMES:
        counts[_MOST_NAMES:] = ["more"]
    if counts:
        text = f"Some rows were never written, and read as the fill value: {', '.join(counts)}. `check` lists them."
        problems.append(Advice(text))
    return problems


def about_speed(source: SourceFacts) -> list[Advice]:
    """Return what makes reading slow, or else say that nothing does."""
    storage = [*_about_blocks(source), *_about_fallbacks(source)]
    if not storage:
        storage = [Advice("The storage suits shuffled reads: there is no need to repack.")]
    return [*_about_platform(source), *storage]
