"""Keeps a loader's place in its stream, and saves and loads it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from batchwell._native.hashing import digest
from batchwell.dataset.table import Table
from batchwell.loader.ordering import Ordering
from batchwell.order.batchers import Batcher
from batchwell.order.deals import is_in_order
from batchwell.order.plan import Deals
from batchwell.order.streams import Spec

STATE_VERSION = 4
# A digest of the data or, for a mix, of each source by its name.
DataDigest: TypeAlias = str | dict[str, str]
_DIFFERENCES = {
    "data": "other data: the files, fields or rows differ. Open the same source, split and subset",
    "seed": "another order: it has seed={saved}, and this loader seed={current}. Pass the same seed, or none",
    "order": (
        "another order: it has {saved!r:.300}, and this loader {current!r:.300}. Pass the same shuffle and sampler"
    ),
    "source": "other data: the files, fields or rows of the mix's source {saved!r} differ. Open it as it was",
    "phases": "another order: so far its mix has the shares {saved!r:.300}, and this one {current!r:.300}. Keep those",
    "length": (
        "another order: its mix has length={saved}, and this one {current}. It can change only in the first epoch, "
        "and not to fewer rows than were delivered"
    ),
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


def check_of(fingerprint: Mapping[str, Any]) -> str:
    """Return a digest of the numbers from which an order is made. Kernels trust them, so an edit must show."""
    return digest(json.dumps([fingerprint.get("order"), fingerprint.get("ranks")], sort_keys=True, default=str))


def digest_of(table: Table) -> str:
    """Return a digest of a table's rows and fields."""
    return digest(len(table), *(column.fingerprint() for column in table.columns.values()))


def save_state(cursor: Cursor, data: DataDigest | None, order: Batcher) -> dict[str, Any]:
    """Return the state for a place in the stream of the data that has the fingerprint `data`."""
    rows, deals = None, []
    if cursor.under_way:
        rows = cursor.rows or order.stream.rows_digest(cursor.epoch)
        deals = list(map(list, cursor.deals))
    fingerprint: dict[str, Any] = {"data": data, "seed": order.stream.seed, "order": order.spec()}
    fingerprint |= {"length": cursor.length, "rows": rows, "ranks": deals}
    fingerprint["check"] = check_of(fingerprint)
    return {"version": STATE_VERSION, "epoch": cursor.epoch, "position": cursor.position, "fingerprint": fingerprint}


def require_same(what: str, saved: Any, current: Any) -> None:
    """Raise ValueError, which says how a state differs from the loader, unless two values are equal."""
    if saved != current:
        raise ValueError(f"The loader state is from {_DIFFERENCES[what].format(saved=saved, current=current)}.")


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


def _begun_phases(mix: Spec, position: int) -> dict[int, dict[str, float]]:
    """Return the shares of the sources that are drawn from, by the start of each phase that began before a position."""
    return {
        start: {name: share for name, share in zip(mix["names"], shares, strict=True) if share}
        for start, shares in mix["phases"]
        if start < max(1, position)
    }


def _continued_mix(saved: Spec, current: Spec, cursor: Cursor, in_order: bool) -> tuple[Spec, list[str]]:
    """Return the spec of a mix that has the past of `saved` and the future of `current`, and the sources of that past.

    Unless the epoch went `in_order`, rows from any part of it may have been delivered.
    """
    may_grow = cursor.epoch == 0 and in_order and cursor.position <= current["length"]
    require_same("length", saved["length"], saved["length"] if may_grow else current["length"])
    past = cursor.epoch * saved["length"] + (cursor.position if in_order or not cursor.position else saved["length"])
    phases, current_phases = _begun_phases(saved, past), _begun_phases(current, past)
    require_same("phases", phases, current_phases)
    # Which source comes at which position depends on their order.
    require_same("phases", list(map(list, phases.values())), list(map(list, current_phases.values())))
    drawn = list(dict.fromkeys(name for shares in phases.values() for name in shares))
    streams = dict(zip(saved["names"], saved["sources"], strict=True))
    sources = [
        streams[name] if name in drawn else new for name, new in zip(current["names"], current["sources"], strict=True)
    ]
    return current | {"sources": sources, "deals": saved["deals"]}, drawn


def _spec_to_resume(fingerprint: Mapping[str, Any], cursor: Cursor, data: DataDigest, order: Batcher) -> Any:
    """Check that a state is of this data, and return its order. That of a mix may have gained phases and sources."""
    spec = fingerprint["order"]
    current = order.spec()
    saved_data = fingerprint["data"]
    # Buckets has its stream within its spec.
    saved_mix: dict[str, Any] = spec.get("stream", spec) if isinstance(spec, dict) else {}
    current_mix = current.get("stream", current)
    if not (isinstance(data, dict) and saved_mix.get("kind") == current_mix["kind"] == "mix"):
        # A state that was migrated has no digest.
        require_same("data", saved_data or data, data)
        return spec
    continued, drawn = _continued_mix(saved_mix, current_mix, cursor, saved_mix is spec and is_in_order(cursor.deals))
    if saved_data:
        for name in drawn:
            if not isinstance(saved_data, Mapping) or saved_data.get(name) != data[name]:
                require_same("source", name, None)
    cursor.length = cursor.length and continued["length"]
    return continued if saved_mix is spec else {**spec, "stream": continued}


def load_state(
    state: Mapping[str, Any], data: DataDigest, ordering: Ordering, order: Batcher
) -> tuple[Cursor, Batcher]:
    """Return the place and the order in a state of today's version, given an order that has its seed."""
    fingerprint = state["fingerprint"]
    if "order" not in fingerprint or fingerprint.get("check") != check_of(fingerprint):
        raise damaged(state)
    deals = tuple(map(tuple, fingerprint["ranks"]))
    cursor = Cursor(state["epoch"], state["position"], fingerprint.get("length"), deals=deals)
    order = _saved_order(_spec_to_resume(fingerprint, cursor, data, order), ordering, order)
    if cursor.under_way:
        needs_deals = order.stream.by_rank and not order.stream.deals_itself
        if deals[-1][0] > cursor.position if deals else needs_deals:
            raise damaged(state)
        cursor.rows = order.stream.rows_digest(cursor.epoch)
        require_same("rows", fingerprint.get("rows"), cursor.rows)
        require_same("data", cursor.length, order.stream.begin(cursor.epoch))
    return cursor, order
