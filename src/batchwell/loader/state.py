"""A loader's place in its stream, and the saved form of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

STATE_VERSION = 1
_DIFFERENCES = {
    "data": "other data: the files, fields or rows differ. Open the same source, split and subset",
    "seed": "another order: it has seed={saved}, and this loader seed={own}. Pass the same seed",
    "order": "another order: it has {saved!r}, and this loader {own!r}. Pass the same shuffle, sampler and memory",
    "rows": "another order: the sampler now lists other rows for that epoch. Seed it as it was, by the epoch alone",
    "world_size": "{saved} ranks, and block shuffle cannot resume in mid-epoch on {own}. Use {saved}, or resume from "
    "the end of an epoch",
}


@dataclass
class Place:
    epoch: int = 0
    # How many of the epoch's positions all ranks have delivered.
    position: int = 0
    # Of the epoch, once it has begun.
    length: int | None = None
    # Whether a pass goes on from here. One that was left early is not taken up again, unless its state is loaded.
    resumes: bool = True
    # What only an epoch under way depends on.
    rows: str | None = None
    world_size: int | None = None

    @property
    def finished(self) -> bool:
        return self.length is not None and self.position >= self.length

    @property
    def under_way(self) -> bool:
        return self.position > 0 and not self.finished

    def following(self, asked: int | None) -> Place:
        """Where the next pass starts, given the epoch that `set_epoch` asked for."""
        if asked is not None:
            return self if self.resumes and asked == self.epoch else Place(asked)
        return self if self.resumes and not self.finished else Place(self.epoch + 1)


def save(place: Place, identity: Mapping[str, Any]) -> dict[str, Any]:
    fingerprint = {**identity, "length": place.length, "rows": place.rows, "world_size": place.world_size}
    return {"version": STATE_VERSION, "epoch": place.epoch, "position": place.position, "fingerprint": fingerprint}


def require_same(what: str, saved: Any, own: Any) -> None:
    if saved != own:
        raise ValueError(f"The loader state is from {_DIFFERENCES[what].format(saved=saved, own=own)}.")


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def load(state: Any, identity: Mapping[str, Any]) -> Place:
    damaged = ValueError(f"This is not a loader state, as state_dict() gives: {state!r:.200}")
    if not isinstance(state, Mapping) or not _is_count(state.get("version")):
        raise damaged
    if state["version"] != STATE_VERSION:
        raise ValueError(f"The loader state has version {state['version']}, not {STATE_VERSION}. Upgrade Batchwell.")
    fingerprint = state.get("fingerprint")
    if not isinstance(fingerprint, Mapping) or not (_is_count(state.get("epoch")) and _is_count(state.get("position"))):
        raise damaged
    for what, own in identity.items():
        require_same(what, fingerprint.get(what), own)
    length = fingerprint.get("length")
    if not _is_count(length or 0) or state["position"] > (length or 0):
        raise damaged
    return Place(
        state["epoch"], state["position"], length, True, fingerprint.get("rows"), fingerprint.get("world_size")
    )
