"""Gives a loader that has no `seed` one of its own, and has the ranks of a process group agree on theirs."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Hashable, Mapping

from batchwell._native.hashing import derive_key, digest
from batchwell.loader.ranks import GroupStore, ShardArgument, count_of_ranks, group_store

# A torch that was given no seed takes 64 random bits, which are hardly ever this small.
_LARGEST_GIVEN_SEED = 1 << 48
# After this long without rank 0's seed, a rank offers its own to all, since rank 0 may load no data.
_PATIENCE_SECONDS = 20
_REMEDIES = {
    "data": "Open the same source, split and subset on every rank, and seed any random split alike",
    "seed": "Pass the same seed on every rank, or none: each sample has draws of its own in any case",
    "batch_size": "Pass the same batch_size on every rank",
    "order": "Pass the same shuffle, sampler and memory on every rank",
    "sampler's rows": "Seed the sampler alike on every rank, or use shuffle=True in its place",
}

# How many loaders the process has made over some data. Those of a lone process count anew when torch is seeded anew.
_made_alone, _made_among_ranks = Counter[Hashable](), Counter[Hashable]()
_counted_under: list[int | None] = [None]
# How many loaders of each kind have met the other ranks' so far.
_meetings = Counter[str]()


def _torch_seed() -> int | None:
    """Return the seed that was given to torch, or through Lightning or transformers, if any."""
    torch = sys.modules.get("torch")
    return seed if torch and (seed := torch.initial_seed()) < _LARGEST_GIVEN_SEED else None


def _count_loader(data: str, shard: ShardArgument) -> int:
    """Return how many loaders were made over this data before. Those of other ranks in one process count apart."""
    if _counted_under[0] != (seed := _torch_seed()):
        _counted_under[0] = seed
        _made_alone.clear()
    made = _made_among_ranks if count_of_ranks(shard) > 1 else _made_alone
    key = (data, shard or False)
    made[key] += 1
    return made[key] - 1


class SeedSource:
    """Where a loader's seed comes from: its argument, else a state or a trainer, else rank 0, else `derived`.

    Args:
        given: The loader's argument.
        kind: Describes the loader and the line that made it, but not its length. Ranks match their loaders by this,
            in the order of their first use.
        data: Describes the data.
        shard: The loader's argument.
    """

    def __init__(self, given: int | None, kind: str, data: str, shard: ShardArgument) -> None:
        self.given, self._kind, self._data, self._shard = given, kind, data, shard
        self._number = _count_loader(data, shard) if given is None else 0
        self._first_torch_seed = _torch_seed()
        # Whether the seed may still be replaced by rank 0's, and whether the program's seeds have been read for good.
        self.is_open, self._is_settled = given is None, False
        self._meeting: str | None = None
        self._has_compared = False

    def derived(self) -> int:
        """Return a seed that repeats with the program, and differs between its loaders."""
        # Ranks are often seeded apart, and without a process group they cannot learn rank 0's seed.
        are_apart = count_of_ranks(self._shard) > 1 and not group_store()
        torch_seeds = (None, None) if are_apart else (self._first_torch_seed, _torch_seed())
        return derive_key(self._data, self._number, str(torch_seeds)) >> 31

    def of_trainer(self, trainer_seed: int) -> int:
        """Return a seed that depends on no other loader, for a trainer that resumes without the loader's state."""
        return derive_key(self._data, "trainer", trainer_seed) >> 31

    def settle(self, seed: int, matters: bool) -> int:
        """Return the seed to use in place of the present one, when the loader is used.

        That is later than when it was made, since programs may seed torch and form their process group in between.
        """
        if self.is_open and not self._is_settled:
            seed, self._is_settled = self.derived(), True
        if self._shard is not False and self._meeting is None and (store := group_store()):
            _meetings[self._kind] += 1
            self._meeting = digest(self._kind, _meetings[self._kind])
            patience = _PATIENCE_SECONDS if store.rank and self.is_open and matters else 0
            agreed = int(store.agree(f"{self._meeting}/seed", str(seed), patience))
            return agreed if self.is_open else seed
        return seed

    def store_to_compare_in(self) -> GroupStore | None:
        """Return the process group's store, once, if the loader divides its rows among all of that group."""
        if self._has_compared or not (self._meeting and (store := group_store())):
            return None
        self._has_compared = True
        return store if self._shard is True or count_of_ranks(self._shard) == store.world_size else None

    def compare(self, store: GroupStore, facts: Mapping[str, object]) -> None:
        """Raise ValueError if another rank has said that its order rests on other facts."""
        ours = json.dumps({"rank": store.rank, **facts})
        theirs = json.loads(store.agree(f"{self._meeting}/facts", ours, 0))
        for name, value in json.loads(ours).items():
            if name in _REMEDIES and theirs.get(name) != value:
                raise ValueError(
                    f"Ranks {theirs['rank']} and {store.rank} differ in their loaders' {name} "
                    f"({theirs.get(name)!s:.200} and {value!s:.200}), so they would repeat some rows and lose others. "
                    f"{_REMEDIES[name]}. If each rank is meant to have all of its own data, pass shard=False."
                )
