"""Finds this process's place among several, without starting torch.distributed or JAX."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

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


def _of_ray_train() -> tuple[int, int] | None:
    if get_context := getattr(sys.modules.get("ray.train"), "get_context", None):
        # It raises the first outside a training function, and the second in one of Ray Tune's.
        with contextlib.suppress(RuntimeError, DeprecationWarning):
            if (count := get_context().get_world_size() or 1) > 1:
                return get_context().get_world_rank(), count
    return None


def _in_variables(rank_variable: str, count_variable: str) -> tuple[int, int] | None:
    rank, count = number_in(rank_variable), number_in(count_variable)
    return (rank, count) if rank is not None and count and rank < count else None


def _of_lightning() -> tuple[int, int] | None:
    """Return the rank from Lightning's launcher, which gives that within the machine, and the machine's number."""
    if (count := number_in("WORLD_SIZE") or 1) == 1 or (local_rank := number_in("LOCAL_RANK")) is None:
        return None
    rank = (number_in("NODE_RANK") or number_in("GROUP_RANK") or 0) * local_ranks() + local_rank
    return (rank, count) if rank < count else None


def launched_rank() -> tuple[int, int]:
    """Return the rank and the world size that a framework or a launcher gives this process."""
    return (
        _of_frameworks()
        or _of_ray_train()
        or _in_variables("RANK", "WORLD_SIZE")
        or _of_lightning()
        or _in_variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
        or _in_variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        or _in_variables("PMI_RANK", "PMI_SIZE")
        or (0, 1)
    )


def ranks_in_replica() -> int:
    """Return how many neighbouring ranks share one copy of the model under accelerate, and so need the same rows."""
    state = getattr(getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None), "_shared_state", {})
    mesh: Any = state.get("ds_device_mesh") or state.get("device_mesh")
    names = getattr(mesh, "mesh_dim_names", None) or ()
    return math.prod(mesh[name].size() for name in ("tp", "cp") if name in names)


def find_rank(shard: ShardArgument) -> tuple[int, int]:
    """Return the rank whose rows this process takes, and the world size."""
    if isinstance(shard, tuple):
        return shard
    rank, count = (0, 1) if shard is False else launched_rank()
    if shard is None and count > 1:
        raise ValueError(
            f"This process is rank {rank} of {count}, and each would get the same batches. Pass shard=True to divide "
            "the rows among them, or shard=False if each should see them all or the sampler is already sharded."
        )
    in_replica = ranks_in_replica() if count > 1 else 1
    return rank // in_replica, count // in_replica


def count_of_ranks(shard: ShardArgument) -> int:
    """Return among how many ranks the rows are divided, as far as is known yet."""
    return find_rank(shard or False)[1]


@dataclass(frozen=True)
class GroupStore:
    """The key-value store of a process group. Unlike a collective call, it does not need every rank to take part."""

    rank: int
    world_size: int
    has: Callable[[str], bool]
    # Sets a key unless it has a value, and returns the value that it then has.
    claim: Callable[[str, str], str]

    def agree(self, name: str, offer: str, patience: float) -> str:
        """Return the first offer that any rank has made under `name`. Wait up to `patience` seconds for another's."""
        # The store outlives the processes that torchrun starts again.
        key = f"batchwell/{number_in('TORCHELASTIC_RESTART_COUNT')}/{name}"
        deadline = time.monotonic() + patience
        # The store ends with rank 0, which may finish first where the ranks never wait for each other.
        with contextlib.suppress(RuntimeError):
            while time.monotonic() < deadline and not self.has(key):
                time.sleep(0.01)
            return self.claim(key, offer)
        return offer


def group_store() -> GroupStore | None:
    """Return the store of torch's or JAX's process group, if there is one of several ranks."""
    rank, count = _of_frameworks() or (0, 1)
    if count == 1:
        return None
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        store = distributed.distributed_c10d._get_default_store()  # noqa: SLF001
        return GroupStore(
            rank, count, lambda key: store.check([key]), lambda key, offer: store.compare_set(key, "", offer).decode()
        )
    client = sys.modules["jax._src.distributed"].global_state.client

    def value_of(key: str) -> str:
        with contextlib.suppress(RuntimeError):
            return str(client.key_value_try_get(key))
        return ""

    def claim(key: str, offer: str) -> str:
        with contextlib.suppress(RuntimeError):
            client.key_value_set(key, offer)
        return value_of(key) or offer

    return GroupStore(rank, count, lambda key: bool(value_of(key)), claim) if client else None
