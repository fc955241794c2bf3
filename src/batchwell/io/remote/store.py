"""Defines the store of URLs, which answers reads from the bytes that were fetched ahead, and fetches the rest."""

from __future__ import annotations

import bisect
import contextlib
import errno
import functools
import threading
import time
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwell._native.arrays import Bytes, Rows
from batchwell.errors import DataError
from batchwell.io.fetching import Fetched, Fetcher
from batchwell.io.remote.catalog import Catalog
from batchwell.io.remote.pool import Task, check_process, submit
from batchwell.io.remote.service import Service
from batchwell.io.remote.spans import LARGEST_REQUEST, Extent, Span, SpanIndex, merged, united
from batchwell.io.store import Denied, Entry, File, FileSet, Range, Stamp, Unlisted

if TYPE_CHECKING:
    from batchwell.io.remote.disk_cache import DiskCache

# A small read brings this much with it. Metadata lies among the data, so more would fetch the whole file.
_READ_AHEAD_BYTES = 64 << 10
# While small reads move forward by no more than this, as they do over a tar's headers, the read-ahead doubles.
_STRIDE_BYTES = 512 << 10
_MOST_RECENT_BYTES, _MOST_RECENT_SPANS, _MOST_READ_AHEADS = 96 << 20, 24_576, 1024
# A folder with up to this many files below it is listed, which is quicker than asking about each.
_MOST_LISTED_BELOW = 50_000
_CONFIRMED_SECONDS = 1.0


class RemoteStore(Fetcher):
    """The objects at URLs, as each was when it was first listed or asked for. Its keys are URLs without secrets.

    Each request is a span, which later reads find for as long as someone holds it: a loader that fetches ahead, or the
    store itself for the latest small reads.
    """

    def __init__(self, storage_options: Mapping[str, Any], disk: DiskCache | None) -> None:
        self.service, self._disk = Service(storage_options), disk
        self._catalog = Catalog(self.service)
        # No cache may outlive this store for an object whose server tells no version.
        self._run = uuid.uuid4().hex
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("service", "_disk", "_catalog", "_run")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._lock, self._confirmed_at = threading.Lock(), 0.0
        self._indexes: weakref.WeakValueDictionary[str, SpanIndex] = weakref.WeakValueDictionary()
        self.settle()

    def settle(self) -> None:
        """Drop what was kept for the sake of opening."""
        self._catalog.stop_listing_ahead()
        with self._lock:
            self._recent: OrderedDict[Span, None] = OrderedDict()
            self._recent_bytes, self._has_probed = 0, False
            # The latest of each object.
            self._read_aheads: dict[str, Extent] = {}

    def canonical(self, key: str) -> str:
        stamp = self._catalog.known(key)
        identity = self.service.identity(key)
        return f"{identity} {self._run}" if isinstance(stamp, Stamp) and not stamp.version else identity

    def survey(self, keys: Sequence[str], size: int = 0) -> None:
        """Learn the stamps of many files at once, and keep the first `size` bytes that come with each."""
        # Bytes that the disk may have are not fetched again.
        for key, data in self._catalog.probe(keys, 0 if self._disk else size):
            self._has_probed = True
            if data is not None and size and len(data):
                with self._locked_index(key) as index:
                    if any(index.within(0, len(data))):
                        continue
                    span = index.add(0, len(data), functools.partial(self._read_span, File(self, key)))
                    span.finish(data, None)
                self._remember([span])

    def survey_folder(self, folder: str, count: int, keys: Sequence[str]) -> None:
        if 1 < count <= _MOST_LISTED_BELOW:
            self._catalog.list_below(folder, 2 * _MOST_LISTED_BELOW)
        self.survey(keys)

    def stat(self, key: str) -> Stamp:
        if (stamp := self._catalog.known(key)) in (None, True):
            self.survey([key], _READ_AHEAD_BYTES)
            stamp = self._catalog.known(key)
        if not isinstance(stamp, Stamp):
            raise FileNotFoundError(errno.ENOENT, "there is no such object", key)
        return stamp

    def confirm_unchanged(self, file: File) -> None:
        # Only an object that is seen for the first time can be of a later version than `file`.
        if self._has_probed and time.monotonic() > self._confirmed_at + _CONFIRMED_SECONDS:
            self._has_probed, self._confirmed_at = False, time.monotonic()
            submit(file.path, Task(self.service.get, file.path, 0, 1, file.stamp)).result()

    def is_known_file(self, key: str) -> bool:
        """Tell, without a request, whether a URL has been found to be a file."""
        return bool(self._catalog.known(key))

    def has_file(self, key: str) -> bool:
        """Tell whether a URL is a file, with a request if that is not known."""
        try:
            if self._catalog.known(key) is None:
                self.survey([key], _READ_AHEAD_BYTES)
        except Denied:
            # The right to read what lies in a folder may not cover the folder's own name.
            with contextlib.suppress(Unlisted):
                if len(self._catalog.listing(key)):
                    return False
            raise
        return self.is_known_file(key)

    def has_folder(self, key: str) -> bool:
        """Tell whether anything lies below a URL. Where the server cannot list, whatever is no file may be a folder."""
        try:
            return not self.has_file(key) and len(self._catalog.listing(key)) > 0
        except Unlisted:
            return True

    def list(self, prefix: str) -> Iterable[Entry]:
        listing = self._catalog.listing(prefix)
        files = (Entry(f"{prefix}/{name}", False) for name in listing.files())
        return [*(Entry(f"{prefix}/{name}", True) for name in listing.folders), *files]

    @contextlib.contextmanager
    def _locked_index(self, key: str) -> Iterator[SpanIndex]:
        check_process()
        with self._lock:
            yield self._indexes.get(key) or self._indexes.setdefault(key, SpanIndex())

    def _read_span(self, file: File, start: int, stop: int) -> Bytes:
        def fetch(start: int, stop: int) -> Bytes:
            return self.service.get(file.path, start, stop, file.stamp)[1]

        return self._disk.read(file, start, stop, fetch) if self._disk else fetch(start, stop)

    def _cover(self, file: File, wanted: Sequence[Extent], is_urgent: bool) -> tuple[Sequence[Span], Sequence[Span]]:
        """Return spans that have all of some sorted ranges, in order, and those of them that were started for it."""

        def may_fetch_gap(start: int, stop: int) -> bool:
            # A whole block that nobody wants would take a request even if the disk has all the rest.
            has_whole_block = self._disk and stop - start >= self._disk.block_bytes
            return not has_whole_block and not any(index.within(start, stop))

        with self._locked_index(file.path) as index:
            spans, holes = index.look_up(wanted)
            if not holes:
                return spans, ()
            read = functools.partial(self._read_span, file)
            new = [index.add(start, stop, read) for start, stop in merged(holes, may_fetch_gap)]
        for span in new:
            submit(file.path, span, is_urgent)
        return sorted([*spans, *new], key=lambda span: span.start), new

    def fetch(self, ranges: Sequence[Range]) -> Fetched:
        covers = [self._cover(file, wanted, False) for file, wanted in _by_file(ranges)]
        sizes = [span.stop - span.start for _, new in covers for span in new]
        return Fetched(covers, len(sizes), sum(sizes))

    def estimate(self, ranges: Sequence[Range]) -> tuple[int, int]:
        sizes = [stop - start for _, wanted in _by_file(ranges) for start, stop in merged(wanted, lambda *gap: True)]
        return len(sizes), sum(sizes)

    def _copy(self, ranges: Sequence[Range], out: Bytes) -> None:
        """Fill `out` with ranges, end to end, all of which are asked for at once."""
        covers = {file.path: self._cover(file, wanted, True)[0] for file, wanted in _by_file(ranges)}
        starts = {path: [span.start for span in spans] for path, spans in covers.items()}
        filled = 0
        for file, start, stop in ranges:
            place = bisect.bisect_right(starts.get(file.path, ()), start) - 1
            while start < stop:
                span = covers[file.path][place]
                part = span.result()[start - span.start : stop - span.start]
                out[filled : filled + len(part)] = part
                start, filled, place = start + len(part), filled + len(part), place + 1

    def read_many(self, keys: FileSet, owners: Rows, offsets: Rows, sizes: Rows, out: Bytes) -> None:
        keys.check_within_files(owners, offsets, sizes)
        self._copy(keys.byte_ranges(offsets, sizes, owners), out)

    def _remember(self, new_spans: Iterable[Span]) -> None:
        with self._lock:
            for span in new_spans:
                self._recent[span] = None
                self._recent_bytes += span.stop - span.start
            while self._recent_bytes > _MOST_RECENT_BYTES or len(self._recent) > _MOST_RECENT_SPANS:
                dropped, _ = self._recent.popitem(last=False)
                self._recent_bytes -= dropped.stop - dropped.start

    def _read_ahead(self, file: File, start: int, stop: int) -> Extent:
        """Return what to fetch for a small read that found nothing."""
        last = self._read_aheads.get(file.path)
        is_sequential = last and last[0] <= start <= last[1] + _STRIDE_BYTES
        size = min(LARGEST_REQUEST, 2 * (last[1] - last[0])) if last and is_sequential else _READ_AHEAD_BYTES
        # Footers are read backwards.
        extent = min(start, max(0, file.size - _READ_AHEAD_BYTES)), min(file.size, max(stop, start + size))
        if len(self._read_aheads) > _MOST_READ_AHEADS:
            self._read_aheads = {}
        self._read_aheads[file.path] = extent
        return extent

    def read(self, file: File, offset: int, size: int) -> bytes:
        file.check_within_file(offset, size)
        with self._locked_index(file.path) as index:
            spans, holes = index.look_up([(offset, offset + size)])
        if len(spans) == 1 and not holes:
            return spans[0].result()[offset - spans[0].start :][:size].tobytes()
        if holes and size <= _STRIDE_BYTES:
            self._remember(self._cover(file, [self._read_ahead(file, offset, offset + size)], True)[1])
        out = np.empty(size, np.uint8)
        self._copy([Range(file, offset, offset + size)], out)
        return out.tobytes()

    def whole_file_ranges(self, keys: Sequence[str], most: int) -> Sequence[Range | None]:
        self.survey(keys, min(most, LARGEST_REQUEST))
        files = (File(self, key) if self._catalog.known(key) else None for key in keys)
        return [Range(file, 0, file.size) if file else None for file in files]

    def read_whole(self, keys: Sequence[str], out: Bytes) -> Rows:
        edges, ranges = np.zeros(len(keys) + 1, np.int64), []
        try:
            for place, whole in enumerate(self.whole_file_ranges(keys, len(out))):
                edges[place + 1] = edges[place]
                if whole and whole.stop <= len(out) - edges[place]:
                    ranges.append(whole)
                    edges[place + 1] += whole.stop
            self._copy(ranges, out)
        except DataError:
            # The caller then reads each by itself, which names the one that is at fault.
            return np.zeros_like(edges)
        return edges


def _by_file(ranges: Sequence[Range]) -> list[tuple[File, list[Extent]]]:
    groups: dict[str, tuple[File, list[Extent]]] = {}
    for file, start, stop in ranges:
        if start < stop:
            groups.setdefault(file.path, (file, []))[1].append((start, stop))
    return [(file, united(extents)) for file, extents in groups.values()]
