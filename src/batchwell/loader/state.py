"""Keeps a loader's place in its stream, and saves and loads it."""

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
class Cursor:
    """A cursor is the place of the next batch."""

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

    def following(self, asked: int | None) -> Cursor:
        """Return where the next pass starts, given the epoch that `set_epoch` asked for."""
        if asked is not None:
            return self if self.resumes and asked == self.epoch else Cursor(asked)
        return self if self.resumes and not self.finished else Cursor(self.epoch + 1)


def save_state(cursor: Cursor, identity: Mapping[str, Any]) -> dict[str, Any]:
    fingerprint = {**identity, "length": cursor.length, "rows": cursor.rows, "world_size": cursor.world_size}
    return {"version": STATE_VERSION, "epoch": cursor.epoch, "position": cursor.position, "fingerprint": fingerprint}


def require_same(what: str, saved: Any, own: Any) -> None:
    if saved != own:
        raise ValueError(f"The loader state is from {_DIFFERENCES[what].format(saved=saved, own=own)}.")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def load_state(state: Any, identity: Mapping[str, Any]) -> Cursor:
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
    return Cursor(
        state["epoch"], state["position"], length, True, fingerprint.get("rows"), fingerprint.get("world_size")
    )
