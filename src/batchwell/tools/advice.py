"""Why a dataset is slow or awkward, in plain words."""

from __future__ import annotations

from dataclasses import dataclass

from batchwell.dataset.field import channel_axis, is_text
from batchwell.errors import listing
from batchwell.tools.inspection import Facts, FieldFacts, size_text

# A field that takes less than this share of a row, such as a label, is cheap to keep however it is stored.
_MINOR_SHARE = 0.05
_TOLERABLE_AMPLIFICATION = 2


@dataclass(frozen=True)
class Advice:
    text: str
    # Whether writing the data anew is the remedy.
    repack: bool = False


def _grouping(name: str, facts: FieldFacts) -> str:
    storage = facts.storage
    if storage.layout == "chunked":
        cause = f"The chunk shape {storage.chunks} of {name!r} is the problem"
    else:
        cause = f"The rows of {name!r} are stored together ({' '.join([storage.layout, *storage.filters])})"
    if storage.amplification < _TOLERABLE_AMPLIFICATION:
        return f"{cause}: each row lies in many small pieces."
    return f"{cause}: reading one row decodes {storage.amplification:,.0f} times its size."


def _about_blocks(facts: Facts) -> list[Advice]:
    total = sum(one.row_bytes for one in facts.fields.values())
    major = {name: one for name, one in facts.fields.items() if one.in_blocks and one.row_bytes >= _MINOR_SHARE * total}
    windowed = any(split.shuffle != "full" and not split.problem for split in facts.splits.values())
    if windowed and not major:
        major = {name: one for name, one in facts.fields.items() if one.in_blocks}
    if not major:
        return []
    worst = max(major, key=lambda name: major[name].row_bytes * major[name].storage.amplification)
    others = [name for name in major if name != worst]
    size = size_text(max(split.chunk_bytes for split in facts.splits.values()))
    if windowed:
        effect = f"The {size} of decoded rows do not fit in memory, so a loader can shuffle only blocks of them."
    else:
        effect = f"To shuffle fully, a loader decodes it all once and keeps {size} in memory."
    also = f" The same goes for {listing(others, 5)}." if others else ""
    return [Advice(f"{_grouping(worst, major[worst])}{also} {effect}", repack=True)]


def _about_fallbacks(facts: Facts) -> list[Advice]:
    by_reason: dict[str, list[str]] = {}
    for name, one in facts.fields.items():
        if one.storage.fallback:
            by_reason.setdefault(one.storage.fallback, []).append(name)
    return [
        Advice(f"Only one thread at a time can read {listing(names, 5)}: {reason}.", repack=True)
        for reason, names in by_reason.items()
    ]


def _about_field(name: str, facts: FieldFacts) -> list[Advice]:
    field, found = facts.field, []
    if None in field.shape and not is_text(field):
        remedy = "Resize or RandomResizedCrop" if field.kind else "PadToLongest"
        found.append(Advice(f"The shape of {name!r} may vary, so a batch of it is a list. {remedy} makes it an array."))
    try:
        if len(field.shape) == 3 and not is_text(field):
            channel_axis(field, name)
    except ValueError:
        found.append(Advice(f"If {name!r} holds images, name its axes for the transforms: axes={{{name!r}: 'hwc'}}."))
    return found


def advise(facts: Facts) -> list[Advice]:
    slow = [*_about_blocks(facts), *_about_fallbacks(facts)]
    broken = [Advice(split.problem) for split in facts.splits.values() if split.problem]
    remarks = [advice for name, one in facts.fields.items() for advice in _about_field(name, one)]
    return [*broken, *remarks[:5], *(slow or [Advice("The storage suits shuffled reads: there is no need to repack.")])]
