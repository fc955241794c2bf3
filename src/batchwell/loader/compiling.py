"""Compiles the kernels of a loader's transforms on other cores, while its first batch compiles those that read.

Numba compiles one kernel at a time in a process, and only running an operation tells which kernels it needs. So helper
processes run the operations on blank samples, from the last one back, and the loader finds their kernels on disk.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import subprocess
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from batchwell._native import cold_start
from batchwell._native.arrays import Values
from batchwell._native.interpreters import new_interpreter
from batchwell.dataset.field import Field
from batchwell.transforms.base import EachField
from batchwell.transforms.chain import Chain
from batchwell.transforms.pipeline import Pipeline
from batchwell.transforms.transform import BatchContext, Fields

_MOST_HELPERS = 3
# There are enough rows to meet the choices of a random policy.
_BLANK_ROWS, _BLANK_SIDE, _MOST_BLANK_VALUES = 64, 256, 1 << 25


def _blank(field: Field) -> Values:
    shape = [side or _BLANK_SIDE for side in field.shape]
    if _BLANK_ROWS * np.prod(shape, dtype=float) > _MOST_BLANK_VALUES:
        raise MemoryError("Such samples are left to the loader.")
    batch = np.zeros((_BLANK_ROWS, *shape), field.dtype)
    return list(batch) if None in field.shape else batch


def _trials(chain: Chain, fields: Fields) -> Iterator[Callable[[BatchContext], object]]:
    """Yield, for each operation of a chain, a function that runs it on blank samples."""

    def whole(op: Callable[..., object], taken: Fields, context: BatchContext) -> object:
        return op({name: _blank(field) for name, field in taken.items()}, context)

    def one_field(op: Callable[..., object], field: Field, context: BatchContext) -> object:
        return op(_blank(field), context)

    for op, taken in chain.operations(fields):
        if not isinstance(op, EachField):
            yield functools.partial(whole, op, taken)
            continue
        for name, field_ops in op.ops.items():
            field = op.inputs[name]
            for field_op in field_ops:
                yield functools.partial(one_field, field_op, field)
                field = field_op.output or field


def serve(folder: str, number: int, count: int) -> None:
    """Run the share of the operations that falls to helper `number` of `count`."""
    cold_start.lock_folders.append(Path(folder))
    chains = pickle.loads(Path(folder, "chains").read_bytes())
    trials = [
        trial for steps, fields in chains for trial in _trials(Chain.within(tuple(fields), steps, "blank"), fields)
    ]
    rows = np.arange(_BLANK_ROWS)
    for trial in trials[::-1][number::count]:
        with contextlib.suppress(Exception):
            trial(BatchContext(0, rows, rows))


@contextlib.contextmanager
def compiling_side_by_side(pipeline: Pipeline, inputs: Collection[str], cores: int) -> Iterator[None]:
    """Start helpers if a kernel has to be compiled during the block, and end them with it."""
    count = min(cores - 1, _MOST_HELPERS)
    cleanup = contextlib.ExitStack()
    lock = threading.Lock()
    is_open = True

    def start() -> None:
        # Without helpers the loader compiles everything by itself, so no fault matters.
        with lock, contextlib.suppress(Exception):
            if not (is_open and (chains := pipeline.built_in_chains(inputs))):
                return
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            (folder / "chains").write_bytes(pickle.dumps(chains))
            cold_start.lock_folders.append(folder)
            cleanup.callback(cold_start.lock_folders.remove, folder)
            for number in range(count):
                helper = new_interpreter(__name__, [str(folder), number, count], stderr=subprocess.DEVNULL)
                cleanup.callback(helper.wait)
                cleanup.callback(helper.kill)

    if count > 0 and os.name == "posix":
        cold_start.before_compiling.append(start)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            cold_start.before_compiling.remove(start)
        with lock:
            is_open = False
            cleanup.close()
