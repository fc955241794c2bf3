"""Keeps a loader's place in its stream, and saves and loads it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchwell._native.hashing import digest
from batchwell.loader.ordering import Ordering
from batchwell.order.batchers import Batcher
from batchwell.order.plan import Deals

STATE_VERSION = 3
_DIFFERENCES = {
    "data": "other data: the files, fields or rows differ. Open the same source, split and subset",
    "seed": "another order: it has seed={saved}, and this loader seed={own}. Pass the same seed, or none",
    "order": "another order: it has {saved!r:.300}, and this loader {own!r:.300}. Pass the same shuffle and sampler",
    "rows": "another order: the sampler now lists other rows for that epoch. Seed it as it was, by the epoch alone",
}


@dataclass
class Cursor:
    """The place of the next batch."""

    epoch: int = 0
    # How many of the epoch's positions all ranks have delivered.
    position: int = 0
    # Of the epoch, once it has begun.
    length: int | None = None
    # Whether an iteration goes on from here. One that was left early is not taken up again, unless its state is loaded.
    resumes: bool = True
    # These matter only while the epoch is under way: a digest of its rows, and the ranks that it has had.
    rows: str | None = None
    deals: Deals = ()

    @property
    def finished(self) -> bool:
        """Whether the epoch has been delivered."""
        return self.length is not None and self.position >= self.length

    @property
    def under_way(self) -> bool:
        """Whether some of the epoch has been delivered, but not all."""
        return self.position > 0 and not self.finished

    def following(self, asked: int | None) -> Cursor:
        """Return where the next iteration starts, given the epoch that `set_epoch` asked for."""
        if asked is not None:
            return self if self.resumes and asked == self.epoch else Cursor(asked)
        return self if self.resumes and not self.finished else Cursor(self.epoch + 1)


def _check_of(fingerprint: Mapping[str, Any]) -> str:
    """Return a digest of the numbers from which an order is made. Kernels trust them, so an edit must show."""
    return digest(json.dumps([fingerprint.get("order"), fingerprint.get("ranks")], sort_keys=True, default=str))


def save_state(cursor: Cursor, data: str | None, order: Batcher) -> dict[str, Any]:
    """Return the state for a place in the stream of the data that has the fingerprint `data`."""
    rows, deals = None, []
    if cursor.under_way:
        rows, deals = cursor.rows or order.stream.rows_digest(cursor.epoch), list(map(list, cursor.deals))
    fingerprint: dict[str, Any] = {"data": data, "seed": order.stream.seed, "order": order.spec()}
    fingerprint |= {"length": cursor.length, "rows": rows, "ranks": deals}
    fingerprint["check"] = _check_of(fingerprint)
    return {"version": STATE_VERSION, "epoch": cursor.epoch, "position": cursor.position, "fingerprint": fingerprint}


def require_same(what: str, saved: Any, own: Any) -> None:
    """Raise ValueError, which says how a state differs from the loader, unless two values are equal."""
    if saved != own:
        raise ValueError(f"The loader state is from {_DIFFERENCES[what].format(saved=saved, own=own)}.")


def damaged(state: object) -> ValueError:
    """Return the error for something that no release has saved."""
    return ValueError(f"This is not a loader state, as state_dict() gives: {state!r:.200}")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def version_of(state: Any) -> int:
    """Check what the states of all versions share, and return this one's."""
    if not isinstance(state, Mapping) or not _is_count(state.get("version")):
        raise damaged(state)
    if not 1 <= state["version"] <= STATE_VERSION:
        raise ValueError(
            f"The loader state has version {state['version']}, not 1 to {STATE_VERSION}. Upgrade Batchwell."
        )
    fingerprint = state.get("fingerprint")
    if not isinstance(fingerprint, Mapping):
        raise damaged(state)
    counts = state.get("epoch"), state.get("position"), fingerprint.get("seed"), fingerprint.get("length") or 0
    if not all(map(_is_count, counts)) or state["position"] > counts[-1] or "data" not in fingerprint:
        raise damaged(state)
    return int(state["version"])


def _saved_order(spec: Any, ordering: Ordering, order: Batcher) -> Batcher:
    """Return the order that a state was saved under. With `shuffle=True` that may be any shuffle."""
    if spec == order.spec():
        return order
    try:
        saved = ordering.restore(spec, order.stream.seed)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
        saved = order
    is_allowed = saved.mode == order.mode or (saved.mode != "none" and not ordering.pins_shuffle)
    require_same("order", spec, saved.spec() if is_allowed and saved.spec() == spec else order.spec())
    return saved


def load_state(state: Mapping[str, Any], data: str, ordering: Ordering, order: Batcher) -> tuple[Cursor, Batcher]:
    """Return the place and the order in a state of today's version, given an order that has its seed."""
    fingerprint = state["fingerprint"]
    if fingerprint.get("check") != _check_of(fingerprint):
        raise damaged(state)
    deals = tuple(map(tuple, fingerprint["ranks"]))
    cursor = Cursor(state["epoch"], state["position"], fingerprint.get("length"), deals=deals)
    # A state that was migrated has none.
    require_same("data", fingerprint["data"] or data, data)
    order = _saved_order(fingerprint.get("order"), ordering, order)
    if cursor.under_way:
        if order.stream.by_rank and not (deals and deals[-1][0] <= cursor.position):
            raise damaged(state)
        cursor.rows = order.stream.rows_digest(cursor.epoch)
        require_same("rows", fingerprint.get("rows"), cursor.rows)
        require_same("data", cursor.length, order.stream.begin(cursor.epoch))
    return cursor, order
