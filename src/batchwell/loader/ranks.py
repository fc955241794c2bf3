"""Finds this process's place among several, without starting torch.distributed or JAX."""

from __future__ import annotations

import os
import sys
from typing import TypeAlias

from batchwell._native.threads import local_ranks, number_in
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


def _of_frameworks() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    jax = sys.modules.get("jax")
    if jax and hasattr(jax, "process_count"):
        # On TPU pods JAX finds its peers without `jax.distributed`, once a backend has started.
        started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", bool)
        if (getattr(jax.distributed, "is_initialized", bool)() or started()) and jax.process_count() > 1:
            return jax.process_index(), jax.process_count()
    return None


def _in_variables(rank: str, count: str) -> tuple[int, int] | None:
    found = number_in(rank), number_in(count)
    return (found[0], found[1]) if found[0] is not None and found[1] and found[0] < found[1] else None


def _of_training() -> tuple[int, int] | None:
    """Return the rank in a process group, or in the one that torchrun's variables say is coming."""
    return _of_frameworks() or _in_variables("RANK", "WORLD_SIZE")


def launched_rank() -> tuple[int, int]:
    """Return the rank and the world size that a framework or a launcher gives this process."""
    if found := _of_training():
        return found
    if (number_in("WORLD_SIZE") or 1) > 1:
        # Lightning's launcher gives the rank within the machine, and the machine's number.
        node = number_in("NODE_RANK") or number_in("GROUP_RANK") or 0
        rank = node * local_ranks() + (number_in("LOCAL_RANK") or 0)
        if "LOCAL_RANK" in os.environ and rank < (count := number_in("WORLD_SIZE") or 1):
            return rank, count
    return (
        _in_variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
        or _in_variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        or _in_variables("PMI_RANK", "PMI_SIZE")
        or (0, 1)
    )


def find_rank(shard: ShardArgument) -> tuple[int, int]:
    """Return the rank whose rows this process takes, and the world size."""
    if isinstance(shard, tuple):
        return shard
    if shard:
        return launched_rank()
    # The tasks of srun or mpirun may be separate runs, so only a training job's are refused.
    rank, count = (None if shard is False else _of_training()) or (0, 1)
    if count > 1:
        raise ValueError(
            f"This process is rank {rank} of {count}, and each would get the same batches. Pass shard=True to divide "
            "the rows among them, or shard=False if each should see them all or the sampler is already sharded."
        )
    return rank, count
