"""Chooses where each iteration makes its batches: inline, on threads or in processes.

Users' code is never called on two threads at once. On threads it is therefore handed to the thread that takes the
batches, which is right for code that takes little time. Slower code goes to worker processes.
"""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from typing import Literal, TypeAlias

from batchwell.loader.batches import BatchBuilder
from batchwell.loader.forking import can_fork, hanging_library

# A "trial" makes one batch inline, to learn what it costs. Processes are "forked" or "spawned".
Place: TypeAlias = Literal["trial", "inline", "threads", "forked", "spawned"]

_log = logging.getLogger("batchwell")

# Less work than this, in an epoch, does not pay for starting workers.
_START_SECONDS = {"threads": 0.002, "forked": 0.1, "spawned": 2.0}
# Less of users' code than this, in a batch, does not pay for sending the batch between processes.
_SENDING_SECONDS = 0.001


@dataclass(frozen=True)
class WorkerOptions:
    """A loader's arguments about its workers. `count_is_given` tells `num_workers` from its default."""

    count: int
    count_is_given: bool
    processes: bool | None
    persistent: bool
    prefetch: int | None


@dataclass
class Placement:
    """Chooses from the options, and from what the latest iteration's batches have cost."""

    options: WorkerOptions
    builder: BatchBuilder
    can_send: bool = os.name == "posix"
    batches: int = 0
    seconds: float = 0.0
    users_seconds: float = 0.0

    def observe(self, batches: int, seconds: float, users_seconds: float) -> None:
        """Count the time that some batches took to make, and the part of it that was spent in users' code."""
        self.batches += batches
        self.seconds += seconds
        self.users_seconds += users_seconds

    def keep_in_process(self, reason: str) -> None:
        """Give up worker processes for good."""
        if self.can_send:
            _log.warning("The loader runs your code one call at a time, and not in worker processes, since %s", reason)
        self.can_send = False

    def choose(self, steps: int) -> Place:
        """Return the place for an iteration of so many steps, and start measuring anew."""
        place = self._best(steps) if self.options.count else "inline"
        self.batches, self.seconds, self.users_seconds = 0, 0.0, 0.0
        return place

    @property
    def _reads_urls(self) -> bool:
        """Whether a worker process would, as it does for the row that replaces a bad one."""
        builder = self.builder
        return bool(builder.max_errors) and any(column.is_remote() for column in builder.reader.columns.values())

    def _best(self, steps: int) -> Place:
        options, builder = self.options, self.builder
        if options.processes:
            return "spawned"
        seconds, users_seconds = (total / max(1, self.batches) for total in (self.seconds, self.users_seconds))
        threads: Place = "inline" if self.batches and seconds * steps < _START_SECONDS["threads"] else "threads"
        if builder.is_thread_safe:
            return threads
        if options.processes is None and self.can_send:
            processes: Place = "forked" if can_fork() else "spawned"
            if builder.reader.runs_users_code and options.count_is_given:
                return processes
            if builder.held_generators:
                # They are seeded only in processes, so timing must not decide.
                is_wanted = steps > 1
            elif self.batches:
                is_wanted = users_seconds > _SENDING_SECONDS and users_seconds * steps > _START_SECONDS[processes]
            elif builder.reader.runs_users_code and processes == "forked":
                # A Dataset may expect, as under DataLoader, that no row has been read before the fork.
                is_wanted = not hanging_library()
            else:
                return "trial"
            library = "network" if self._reads_urls else hanging_library()
            if is_wanted and not (library and processes == "forked"):
                return processes
            if is_wanted:
                self.keep_in_process(f"{library} code would hang after a fork. Pass processes=True for new processes.")
        # Threads would draw from held generators in any order.
        return "inline" if builder.held_generators or 2 * users_seconds > seconds else threads
