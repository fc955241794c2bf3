"""Keeps a loader's place in its stream, and saves and loads it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from batchwell.order.orders import Order
from batchwell.order.samplers import Sampled

STATE_VERSION = 2
# Marks the digests of data that are compared. Earlier releases wrote none, and opened some files differently.
_DATA_PREFIX = "2:"
_DIFFERENCES = {
    "data": "other data: the files, fields or rows differ. Open the same source, split and subset",
    "seed": "another order: it has seed={saved}, and this loader seed={own}. Pass the same seed",
    "order": "another order: it has {saved!r}, and this loader {own!r}. Pass the same shuffle, sampler and memory",
    "earlier order": "an earlier release, and another order: it has {saved!r}, and this loader {own!r}. Pass the same "
    "shuffle, sampler and memory, and open netCDF or Zarr with unpack=False if that run read the stored numbers",
    "rows": "another order: the sampler now lists other rows for that epoch. Seed it as it was, by the epoch alone",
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
    # The number of ranks that began it, if its order depends on that.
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


def save_state(cursor: Cursor, data: str, order: Order) -> dict[str, Any]:
    """Return the state for a place in the stream of the data that has the fingerprint `data`."""
    rows = cursor.rows or (order.listing_digest(cursor.epoch, STATE_VERSION) if cursor.under_way else None)
    epoch = {"length": cursor.length, "rows": rows, "world_size": cursor.world_size}
    identity = {"data": _DATA_PREFIX + data, "seed": order.seed, "order": order.fingerprint()}
    fingerprint = {**identity, **epoch, "window": order.window_sizes()}
    return {"version": STATE_VERSION, "epoch": cursor.epoch, "position": cursor.position, "fingerprint": fingerprint}


def _require_same(what: str, saved: Any, own: Any) -> None:
    if saved != own:
        raise ValueError(f"The loader state is from {_DIFFERENCES[what].format(saved=saved, own=own)}.")


def _as_saved(order: Order, fingerprint: Mapping[str, Any]) -> Order:
    """Return `order` with the sizes that it had when a state was saved."""
    name, window = fingerprint.get("order"), fingerprint.get("window")
    # Version 1 has the sizes of a block shuffle only in the order's name.
    sizes = re.search(r"window of (\d{1,18}) rows, (\d{1,18}) at a time", str(name))
    if "window" not in fingerprint and sizes and (present := order.window_sizes()):
        rows, load = map(int, sizes.groups())
        window = {**present, "block": (rows + load) // 2, "load": load, "rows": rows}
    return order.as_saved(name, window)


def is_of_order(state: Any, order: Order) -> bool:
    """Tell whether a state, which may be anything, was saved under `order`."""
    saved = state.get("fingerprint") if isinstance(state, Mapping) else None
    if not isinstance(saved, Mapping):
        return False
    return _as_saved(order, saved).fingerprint() == saved.get("order")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def _check_earlier_release(fingerprint: Mapping[str, Any], cursor: Cursor, order: Order) -> None:
    """Check a state whose digest of the data cannot be compared, by its number of rows and its order."""
    # A sampler's length does not tell the data's, and listing it may use it up.
    if cursor.length is not None and not isinstance(order, Sampled):
        _require_same("data", cursor.length, order.length(cursor.epoch))
    # Between epochs, one block shuffle serves as well as another.
    if cursor.under_way or not (cursor.world_size and order.interleaved):
        _require_same("earlier order", fingerprint.get("order"), order.fingerprint())


def load_state(state: Any, data: str, order: Order) -> tuple[Cursor, Order]:
    """Return the place that a state holds, and `order` as it was then. Raise ValueError if either does not fit."""
    damaged = ValueError(f"This is not a loader state, as state_dict() gives: {state!r:.200}")
    if not isinstance(state, Mapping) or not _is_count(state.get("version")):
        raise damaged
    if not 1 <= state["version"] <= STATE_VERSION:
        raise ValueError(f"The loader state has version {state['version']}, not 1 or 2. Upgrade Batchwell.")
    fingerprint = state.get("fingerprint")
    if not isinstance(fingerprint, Mapping) or not (_is_count(state.get("epoch")) and _is_count(state.get("position"))):
        raise damaged
    saved_data, length = fingerprint.get("data"), fingerprint.get("length")
    if not isinstance(saved_data, str) or not _is_count(length or 0) or state["position"] > (length or 0):
        raise damaged
    cursor = Cursor(state["epoch"], state["position"], length, world_size=fingerprint.get("world_size"))
    order = _as_saved(order, fingerprint)
    _require_same("seed", fingerprint.get("seed"), order.seed)
    if saved_data.startswith(_DATA_PREFIX):
        _require_same("data", saved_data, _DATA_PREFIX + data)
        _require_same("order", fingerprint.get("order"), order.fingerprint())
    else:
        _check_earlier_release(fingerprint, cursor, order)
    if cursor.under_way:
        if order.interleaved and not (cursor.world_size and _is_count(cursor.world_size)):
            raise damaged
        _require_same("rows", fingerprint.get("rows"), order.listing_digest(cursor.epoch, state["version"]))
        _require_same("data", cursor.length, order.begin(cursor.epoch))
        cursor.rows = order.listing_digest(cursor.epoch, STATE_VERSION)
    return cursor, order
