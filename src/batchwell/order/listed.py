"""Takes the rows, or the batches, of each epoch from a user's sampler, such as torch's."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from batchwell._native.arrays import Rows, ceil_div, offsets_of
from batchwell._native.generators import global_generators
from batchwell._native.hashing import derive_key, digest
from batchwell.order.batchers import Batches, VaryingBatches
from batchwell.order.steps import RankSlice
from batchwell.order.streams import Epoch, Stream

_NOT_ROWS = "The sampler must give one integer for each row; a batch sampler will not do."
# The epoch at which any loader last left each sampler, by its `id`. Any other epoch was set by the user.
_epochs_left: dict[int, int] = {}


def _epoch_of(sampler: object) -> int | None:
    epoch = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
    return int(epoch) if hasattr(sampler, "set_epoch") and isinstance(epoch, int | np.integer) and epoch >= 0 else None


class Listed(Stream):
    """Lists a sampler once for each epoch. It is an iterable of rows, or a function `(rng, epoch) -> rows`."""

    mode = "sampler"

    def __init__(self, sampler: Any, row_count: int, seed: int) -> None:
        super().__init__(row_count, seed)
        if isinstance(sampler, str | type) or not (isinstance(sampler, Iterable) or callable(sampler)):
            raise TypeError(
                "sampler must be one of batchwell.samplers, a function (rng, epoch) -> rows, or an iterable of rows "
                f"such as a torch Sampler, not {sampler!r:.60}."
            )
        self.sampler = sampler
        # Whether several ranks divide its rows, so that each must list the same ones.
        self.is_shared = False
        self._latest: tuple[int, Rows] | None = None
        self._digest: str | None = None

    def _list(self, epoch: int) -> Any:
        if not isinstance(self.sampler, Iterable):
            return self.sampler(np.random.Generator(np.random.PCG64(derive_key(self.seed, epoch, "order"))), epoch)
        if isinstance(self.sampler, Iterator) and self._latest is not None:
            raise ValueError("The sampler is an iterator, and one epoch used it up. Pass a list or a function instead.")
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        return self.sampler

    def _listed_rows(self, epoch: int) -> Rows:
        listed = self._list(epoch)
        try:
            return np.asarray(listed if hasattr(listed, "__array__") else list(listed))
        except (TypeError, ValueError) as error:
            raise TypeError(_NOT_ROWS) from error

    def has_listed(self, epoch: int) -> bool:
        """Tell whether an epoch's rows are at hand. Listing early would use up random numbers."""
        return self._latest is not None and self._latest[0] == epoch

    def rows(self, epoch: int) -> Rows:
        """Return all the rows of an epoch."""
        if self._latest is None or not self.has_listed(epoch):
            # Ranks are often seeded apart, and torch's RandomSampler draws from the global generator.
            work = functools.partial(self._listed_rows, epoch)
            rows = global_generators().call(derive_key(self.seed, epoch, "sampler"), work) if self.is_shared else work()
            if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
                raise TypeError(f"{_NOT_ROWS} It gave {rows.dtype} of shape {rows.shape}.")
            if len(outside := np.flatnonzero((rows < 0) | (rows >= self.row_count))):
                raise IndexError(
                    f"The sampler gave row {rows[outside[0]]} at position {outside[0]} of epoch {epoch}, which is out "
                    f"of range: the data has {self.row_count:,} rows."
                )
            self._latest, self._digest = (epoch, rows.astype(np.int64)), None
            self.note_epoch()
        return self._latest[1]

    def length(self, epoch: int) -> int:
        return len(self.sampler if isinstance(self.sampler, Sized) and not self.has_listed(epoch) else self.rows(epoch))

    def begin(self, epoch: int) -> int:
        return len(self.rows(epoch))

    def epoch(self, epoch: int, world_size: int) -> Epoch:
        return Epoch(self.rows(epoch).__getitem__)

    def rows_digest(self, epoch: int) -> str:
        rows = self.rows(epoch)
        self._digest = self._digest or digest(rows)
        return self._digest

    def asked_epoch(self) -> int | None:
        """Return the epoch that the user has set on the sampler, if they have since it was last listed."""
        epoch = _epoch_of(self.sampler)
        return None if epoch is None or epoch == _epochs_left.get(id(self.sampler), 0) else epoch

    def note_epoch(self) -> None:
        """Take the sampler's present epoch as heard, so that `asked_epoch` does not give it again."""
        if (epoch := _epoch_of(self.sampler)) is not None:
            if id(self.sampler) not in _epochs_left:
                with contextlib.suppress(TypeError):
                    weakref.finalize(self.sampler, _epochs_left.pop, id(self.sampler), None)
            _epochs_left[id(self.sampler)] = epoch

    def draws_by_rank(self, launched_rank: int) -> int:
        """Return the rank that keys the random draws if the sampler may give one rank's part, and otherwise 0."""
        if not isinstance(self.sampler, Iterable):
            return 0
        rank = getattr(self.sampler, "rank", None)
        return rank if isinstance(rank, int) else launched_rank

    def require_whole(self) -> None:
        """Raise ValueError if the sampler gives only one rank's rows."""
        if getattr(self.sampler, "num_replicas", 1) > 1:
            raise ValueError(
                f"The {type(self.sampler).__name__} already gives one rank's rows, and to shard them again would lose "
                "some. Pass shard=False, or use shuffle=True in place of the sampler."
            )


class _ListedInBatches(Listed):
    """The rows of a batch sampler's batches, end to end. `edges` is where those of the latest epoch meet."""

    mode = "batch_sampler"

    def __init__(self, batch_sampler: Any, row_count: int, seed: int) -> None:
        # In torch's, it is the sampler inside that knows the epoch and the rank.
        inner = getattr(batch_sampler, "sampler", None)
        is_inside = hasattr(inner, "set_epoch") and not hasattr(batch_sampler, "set_epoch")
        super().__init__(inner if is_inside else batch_sampler, row_count, seed)
        self.batch_sampler, self.edges = batch_sampler, np.zeros(1, np.int64)

    def _list(self, epoch: int) -> Any:
        super()._list(epoch)
        batches = [
            np.asarray(batch if hasattr(batch, "__array__") or not isinstance(batch, Iterable) else list(batch))
            for batch in self.batch_sampler
        ]
        for number, batch in enumerate(batches):
            if batch.ndim != 1 or not batch.size or batch.dtype.kind not in "iu":
                raise TypeError(
                    f"Each batch must be a list of one or more rows, but batch {number} of epoch {epoch} is "
                    f"{batch.tolist()!r:.60}. For a sampler of single rows, pass sampler=."
                )
        self.edges = offsets_of(list(map(len, batches)))
        return np.concatenate([np.zeros(0, np.int64), *batches], dtype=np.int64)

    def length(self, epoch: int) -> int:
        return len(self.rows(epoch))

    def rows_digest(self, epoch: int) -> str:
        return digest(super().rows_digest(epoch), self.edges)


class ListedBatches(VaryingBatches):
    """The batches of a batch sampler, which gives both the stream and the places to cut it."""

    stream: _ListedInBatches

    def __init__(self, batch_sampler: Any, row_count: int, seed: int) -> None:
        if isinstance(batch_sampler, str | type) or not isinstance(batch_sampler, Iterable):
            raise TypeError(
                "batch_sampler must be a Buckets, or an iterable of lists of rows such as torch's BatchSampler, "
                f"not {batch_sampler!r:.60}."
            )
        super().__init__(_ListedInBatches(batch_sampler, row_count, seed))

    def batches(self, epoch: int, world_size: int) -> Batches:
        return Batches(self.stream.rows(epoch), self.stream.edges)

    def step_count(self, epoch: int, part: RankSlice) -> int:
        batch_sampler = self.stream.batch_sampler
        if not isinstance(batch_sampler, Sized) or self.stream.has_listed(epoch):
            return super().step_count(epoch, part)
        count = len(batch_sampler)
        return count // part.world_size if part.tail == "drop" else ceil_div(count, part.world_size)
