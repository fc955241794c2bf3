"""Finds this process's place among several, without starting torch.distributed or JAX."""

from __future__ import annotations

import os
import sys
from typing import TypeAlias

from batchwell.errors import whole_number

ShardArgument: TypeAlias = bool | tuple[int, int] | None


def parse_shard(shard: object) -> ShardArgument:
    if shard is None or isinstance(shard, bool):
        return shard
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be True, False or (index, count), not {shard!r}.")
    index, count = whole_number("The index in shard", shard[0]), whole_number("The count in shard", shard[1], 1)
    if index >= count:
        raise ValueError(f"shard=({index}, {count}) is out of range: the index counts from 0 to {count - 1}.")
    return index, count


def _launched() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    jax = sys.modules.get("jax")
    if jax and hasattr(jax, "process_count"):
        # On TPU pods JAX finds its peers without `jax.distributed`, once a backend has started.
        started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)
        if (jax.distributed.is_initialized() or started()) and jax.process_count() > 1:
            return jax.process_index(), jax.process_count()
    # torchrun sets these before the program has made its process group.
    rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(count)) if rank.isdecimal() and count.isdecimal() and int(rank) < int(count) else (0, 1)


def find_rank(shard: ShardArgument) -> tuple[int, int]:
    """Return this process's rank and the world size."""
    if isinstance(shard, tuple):
        return shard
    rank, count = (0, 1) if shard is False else _launched()
    if shard is None and count > 1:
        raise ValueError(
            f"This process is rank {rank} of {count}, and each would get the same batches. Pass shard=True to divide "
            "the rows among them, or shard=False if each should see them all or the sampler is already sharded."
        )
    return rank, count
