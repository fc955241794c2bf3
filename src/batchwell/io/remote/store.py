"""Defines the store of URLs, which answers reads from the bytes that were fetched ahead, and fetches the rest."""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.errors import DataError
from batchwell.io.fetching import Fetched, Fetcher
from batchwell.io.remote import requests
from batchwell.io.remote.catalog import Catalog
from batchwell.io.remote.disk_cache import DiskCache
from batchwell.io.remote.requests import Task
from batchwell.io.remote.service import Service
from batchwell.io.remote.spans import LARGEST_REQUEST, Extent, Span, SpanIndex, merged, united
from batchwell.io.store import Denied, Entry, File, FileSet, Range, Stamp, Unlisted

# A small read brings a block with it. Metadata lies among the data, so a large block would fetch the whole file.
BLOCK_BYTES = 64 << 10
# While small reads move forward by no more than this, as they do over a tar's headers, the blocks grow.
_STRIDE_BYTES = 512 << 10
_RECENT_BYTES = 96 << 20
# A folder with up to this many files below it is listed, which is quicker than asking about each.
_MOST_LISTED_BELOW = 50_000
_CONFIRMED_SECONDS = 1.0


class RemoteStore(Fetcher):
    """This store has the objects at URLs, as each was when it was first listed or met. Its keys are bare URLs."""

    def __init__(self, options: Mapping[str, Any], disk: DiskCache | None) -> None:
        self.service, self._disk = Service(options), disk
        self._catalog = Catalog(self.service)
        # No cache may outlive this store for an object whose server tells no version.
        self._run = uuid.uuid4().hex
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("service", "_disk", "_catalog", "_run")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._lock = threading.Lock()
        self._indexes: dict[str, SpanIndex] = {}
        self._swept_at = 0
        # These are the blocks of the latest small reads, and the very latest of each object.
        self._recent: OrderedDict[Span, None] = OrderedDict()
        self._recent_bytes = 0
        self._strides: dict[str, Extent] = {}
        self._has_met, self._confirmed = False, 0.0

    def canonical(self, key: str) -> str:
        stamp = self._catalog.known(key)
        return self.service.identity(key) + f" {self._run}" * (isinstance(stamp, Stamp) and not stamp.version)

    def survey(self, keys: Sequence[str], size: int = 0) -> list[Span]:
        """Learn the stamps of many files at once. Return the spans of the first `size` bytes that came with them."""
        requests.check_process(keys[0] if keys else "")
        spans = []
        # Bytes that the disk may have are not fetched again.
        for key, stamp, data in self._catalog.meet(keys, 0 if self._disk else size):
            self._has_met = True
            with self._lock:
                if len(data) > 1 or len(data) == stamp.size > 0:
                    index = self._index(key)
                    if not any(index.within(0, len(data))):
                        index.add(span := Span.holding(0, data))
                        spans.append(span)
        return spans

    def survey_folder(self, folder: str, count: int, keys: Sequence[str]) -> None:
        requests.check_process(folder)
        if 1 < count <= _MOST_LISTED_BELOW:
            self._catalog.list_below(folder, 2 * _MOST_LISTED_BELOW)
        self.survey(keys)

    def stat(self, key: str) -> Stamp:
        if self._catalog.known(key) in (None, True):
            self._remember(self.survey([key], BLOCK_BYTES))
        return self._catalog.stamp(key)

    def confirm_unchanged(self, file: File) -> None:
        # Every other object is read only in the version that was first seen.
        if self._has_met and time.monotonic() > self._confirmed + _CONFIRMED_SECONDS:
            self._has_met, self._confirmed = False, time.monotonic()
            requests.start(Task(functools.partial(self.service.get, file.path, 0, 1, file.stamp)), True).result()

    def has_file(self, key: str) -> bool:
        if (known := self._catalog.known(key)) is not None:
            return bool(known)
        try:
            return bool(self.stat(key))
        except FileNotFoundError:
            return False
        except Denied:
            # The right to read what lies in a folder may not cover the folder's own name.
            with contextlib.suppress(Unlisted):
                if len(self._catalog.listing(key)):
                    return False
            raise

    def has_folder(self, key: str) -> bool:
        """Tell whether anything lies below a URL. Where the server cannot list, whatever is no file may be a folder."""
        requests.check_process(key)
        try:
            return not self.has_file(key) and len(self._catalog.listing(key)) > 0
        except Unlisted:
            return True

    def is_known_file(self, key: str) -> bool:
        """Tell, without a request, whether a URL has been found to be a file."""
        return bool(self._catalog.known(key))

    def list(self, prefix: str) -> Iterable[Entry]:
        requests.check_process(prefix)
        listing = self._catalog.listing(prefix)
        files = (Entry(f"{prefix}/{name}", False) for name in listing.files())
        return [*(Entry(f"{prefix}/{name}", True) for name in listing.folders), *files]

    def settle(self) -> None:
        """Drop what was kept for the sake of opening."""
        self._catalog.stop_listing_ahead()
        with self._lock:
            self._recent, self._recent_bytes, self._strides = OrderedDict(), 0, {}
        self._has_met = False

    def _index(self, key: str) -> SpanIndex:
        if key not in self._indexes:
            # There may be an object for each row.
            if len(self._indexes) > 2 * self._swept_at + 1024:
                self._indexes = {name: index for name, index in self._indexes.items() if len(index)}
                self._swept_at = len(self._indexes)
            self._indexes[key] = SpanIndex()
        return self._indexes[key]

    def _name_on_disk(self, file: File) -> bytes:
        return hashlib.sha256(file.cache_key().encode(errors="replace")).digest()[:16]

    def _bytes(self, file: File, start: int, stop: int, is_wanted: Callable[[], object]) -> Bytes:
        if self._disk and (data := self._disk.read(self._name_on_disk(file), start, stop)) is not None:
            return data
        data = self.service.get(file.path, start, stop, file.stamp, is_wanted)[1]
        if self._disk:
            self._disk.write(self._name_on_disk(file), start, data)
        return data

    def _apart_on_disk(self, file: File, wanted: Sequence[Extent]) -> Sequence[Extent]:
        """Merge ranges so that what the disk has needs no request, not even for a gap between two of them."""
        assert self._disk is not None
        kept = self._disk.extents(self._name_on_disk(file), wanted[0][0], wanted[-1][1])
        edges = [edge for extent in kept for edge in extent]
        parts: list[Extent] = []
        for start, stop in wanted:
            cuts = edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, stop)]
            parts += zip([start, *cuts], [*cuts, stop], strict=True)
        return merged(
            parts, lambda start, stop: bisect.bisect_left(edges, start) == bisect.bisect_right(edges, stop), np.inf
        )

    def _cover(self, file: File, wanted: Sequence[Extent], is_urgent: bool) -> tuple[Sequence[Span], Sequence[Span]]:
        """Return spans that have all of some sorted ranges, in order, and those of them that were started for it."""
        held: list[Span] = []
        with self._lock:
            index = self._index(file.path)
            if not (holes := index.holes(wanted, held)):
                return held, ()
            planned = merged(holes, lambda start, stop: not any(index.within(start, stop)))
            if self._disk:
                starts, whole, planned = [start for start, _ in holes], planned, []
                for start, stop in whole:
                    own = holes[bisect.bisect_right(starts, start) - 1 : bisect.bisect_left(starts, stop)]
                    planned += self._apart_on_disk(file, [(max(a, start), min(b, stop)) for a, b in own])
            new = [Span(start, stop, functools.partial(self._bytes, file, start, stop)) for start, stop in planned]
            for span in new:
                index.add(span)
        for span in new:
            requests.start(span, is_urgent)
        return sorted([*held, *new], key=lambda span: span.start), new

    def fetch(self, ranges: Sequence[Range]) -> Fetched:
        requests.check_process(ranges[0].file.path)
        spans, new = list[Span](), list[Span]()
        for file, wanted in _by_file(ranges):
            own, started = self._cover(file, wanted, False)
            spans += own
            new += started
        return Fetched(spans, len(new), sum(span.stop - span.start for span in new))

    def estimate(self, ranges: Sequence[Range]) -> tuple[int, int]:
        planned = [one for _, wanted in _by_file(ranges) for one in merged(wanted, lambda start, stop: True)]
        return len(planned), sum(stop - start for start, stop in planned)

    def _copy(self, ranges: Sequence[Range], out: Bytes) -> None:
        """Fill `out` with ranges, end to end, all of which are asked for at once."""
        requests.check_process(ranges[0].file.path if ranges else "")
        covers = {file.path: self._cover(file, wanted, True)[0] for file, wanted in _by_file(ranges)}
        starts, at = {path: [span.start for span in spans] for path, spans in covers.items()}, 0
        for file, start, stop in ranges:
            place = bisect.bisect_right(starts.get(file.path, ()), start) - 1
            while start < stop:
                span = covers[file.path][place]
                part = span.result()[start - span.start : stop - span.start]
                out[at : at + len(part)] = part
                start, at, place = start + len(part), at + len(part), place + 1

    def read_many(self, keys: FileSet, owners: Rows, offsets: Rows, sizes: Rows, out: Bytes) -> None:
        keys.check_within_files(owners, offsets, sizes)
        self._copy(keys.byte_ranges(offsets, sizes, owners), out)

    def _remember(self, spans: Iterable[Span]) -> None:
        with self._lock:
            for span in spans:
                self._recent_bytes += (span not in self._recent) * (span.stop - span.start)
                self._recent[span] = None
            while self._recent_bytes > _RECENT_BYTES or len(self._recent) > _RECENT_BYTES // 4096:
                dropped, _ = self._recent.popitem(last=False)
                self._recent_bytes -= dropped.stop - dropped.start

    def _block_around(self, file: File, start: int, stop: int) -> Extent:
        """Return what to fetch for a small read that found nothing."""
        first, last = self._strides.get(file.path, (0, -_STRIDE_BYTES - 1))
        is_next = first <= start <= last + _STRIDE_BYTES and last > first
        size = min(LARGEST_REQUEST, 2 * (last - first)) if is_next else BLOCK_BYTES
        # Footers are read backwards.
        block = min(start, max(0, file.size - BLOCK_BYTES)), min(file.size, max(stop, start + size))
        if len(self._strides) > 1024:
            self._strides = {}
        self._strides[file.path] = block
        for kept in self._disk.extents(self._name_on_disk(file), *block) if self._disk else ():
            if kept[0] <= start and stop <= kept[1]:
                return max(block[0], kept[0]), min(block[1], kept[1])
        return block

    def read(self, file: File, offset: int, size: int) -> bytes:
        requests.check_process(file.path)
        file.check_within_file(offset, size)
        held: list[Span] = []
        with self._lock:
            is_missing = size and self._index(file.path).holes([(offset, offset + size)], held)
        if len(held) == 1 and not is_missing:
            return held[0].result()[offset - held[0].start :][:size].tobytes()
        if is_missing and size <= _STRIDE_BYTES:
            spans, new = self._cover(file, [self._block_around(file, offset, offset + size)], True)
            held += spans
            self._remember(new)
        self._copy([Range(file, offset, offset + size)], out := np.empty(size, np.uint8))
        return out.tobytes()

    def whole_file_ranges(self, keys: Sequence[str], most: int) -> Sequence[Range | None]:
        self._remember(self.survey(keys, min(most, LARGEST_REQUEST)))
        files = (File(self, key) if self._catalog.known(key) else None for key in keys)
        return [Range(file, 0, file.size) if file else None for file in files]

    def read_whole(self, keys: Sequence[str], out: Bytes) -> Rows:
        edges, ranges = np.zeros(len(keys) + 1, np.int64), []
        # The caller then reads each by itself, which names the one that is at fault.
        with contextlib.suppress(DataError):
            for place, whole in enumerate(self.whole_file_ranges(keys, len(out))):
                fits = whole is not None and whole.stop <= len(out) - edges[place]
                ranges += [whole] if whole and fits else []
                edges[place + 1] = edges[place] + (whole.stop if whole and fits else 0)
            self._copy(ranges, out)
            return edges
        return np.zeros_like(edges)


def _by_file(ranges: Sequence[Range]) -> list[tuple[File, list[Extent]]]:
    found: dict[str, tuple[File, list[Extent]]] = {}
    for file, start, stop in ranges:
        if start < stop:
            found.setdefault(file.path, (file, []))[1].append((start, stop))
    return [(file, united(own)) for file, own in found.values()]
