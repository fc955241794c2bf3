"""Reads a foreign Dataset, which is any object with `__len__` and `__getitem__`, as torch's DataLoader would."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import OrderedDict, UserDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Values, ceil_div
from batchwell._native.generators import global_generators
from batchwell._native.hashing import digest
from batchwell.dataset.collate import Parts, collate, to_numpy
from batchwell.dataset.column import Column
from batchwell.dataset.field import pick
from batchwell.transforms.samples import map_samples
from batchwell.transforms.transform import BatchContext

_EXAMPLES = 8

# In a worker process: its number, and how many there are.
worker_place: list[int] = []


class Collated(dict[Any, Any]):
    """The collated parts of samples that are mappings of a `kind` which the batch is to have too."""

    kind: type = dict


def _is_of_tensors(data: Any) -> bool:
    """Tell whether this is torch's own TensorDataset, in the CPU's memory, whose rows can be gathered as a batch."""
    torch = sys.modules.get("torch")
    if not (torch and type(data) is torch.utils.data.TensorDataset):
        return False
    return all(
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.dtype != torch.bfloat16
        for tensor in data.tensors
    )


def chosen_rows_digest(data: Any) -> str:
    """Return a digest of the rows that torch's Subsets choose, which `random_split` draws from the global generator."""
    torch, parts = sys.modules.get("torch"), list[Array]()
    while torch and isinstance(data, torch.utils.data.Subset):
        data, parts = data.dataset, [*parts, np.asarray(data.indices)]
    return digest(*parts)


@contextlib.contextmanager
def _as_torch_worker(data: object, seed: int) -> Iterator[None]:
    """Let `get_worker_info()` answer during the block. Outside it, torch's collation would use /dev/shm."""
    module: Any = sys.modules["torch.utils.data._utils.worker"]
    vars(module)["_worker_info"] = module.WorkerInfo(
        id=worker_place[0], num_workers=worker_place[1], seed=seed, dataset=data
    )
    try:
        yield
    finally:
        vars(module)["_worker_info"] = None


def _masks_in(sample: object) -> list[Any]:
    """Return the keys or positions of a sample's parts that are torchvision's masks."""
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    parts = (
        sample.items() if isinstance(sample, Mapping) else enumerate(sample) if isinstance(sample, list | tuple) else ()
    )
    return [name for name, part in parts if isinstance(part, tv_tensors.Mask)] if tv_tensors else []


class ObjectReader:
    """Reads batches of a foreign Dataset. Unless it `collates`, it gives a list of samples."""

    def __init__(self, data: Any, collates: bool, is_thread_safe: bool) -> None:
        is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
        is_stream = any(base.__name__ == "IterableDataset" for base in type(data).__mro__)
        if isinstance(data, str | bytes | Mapping) or is_stream or not is_indexed:
            raise TypeError(
                f"data must be a Dataset or an object with __len__ and __getitem__, not {type(data).__name__}. "
                "Open a path with batchwell.open, and a mapping of arrays with batchwell.from_arrays."
            )
        self.columns: Mapping[str, Column] = {}
        self.data, self.collates, self.done = data, collates, None
        is_plain = type(data) in (list, tuple, range, np.ndarray) or _is_of_tensors(data)
        self.runs_users_code = not (is_thread_safe or is_plain)

    @property
    def length(self) -> int:
        """How many rows it has now."""
        return len(self.data)

    def _samples(self, rows: list[int]) -> list[Any]:
        # DataLoader asks for a whole batch where it can.
        if read_batch := getattr(self.data, "__getitems__", None):
            return read_batch(rows)  # type: ignore[no-any-return]
        kind = type(self.data).__name__
        return map_samples(
            self.data.__getitem__, rows, lambda index: f"Raised while reading row {rows[index]} of the {kind}."
        )

    @functools.cached_property
    def _examples(self) -> list[Any]:
        """A few samples from all over, which tell whether images that are all grey lie among colour ones."""
        examples, generators = [], global_generators()
        for row in range(0, self.length, ceil_div(self.length, _EXAMPLES)):
            with contextlib.suppress(Exception):
                examples.append(generators.call(row, functools.partial(self.data.__getitem__, row)))
        return examples

    def _batch(self, context: BatchContext) -> Any:
        is_torch_worker = worker_place and "torch.utils.data._utils.worker" in sys.modules
        with (
            _as_torch_worker(self.data, context.global_seed("item", 0)) if is_torch_worker else contextlib.nullcontext()
        ):
            samples = self._samples(context.rows.tolist())
        if not self.collates:
            return samples
        batch = collate(samples, context, lambda: self._examples)
        context.masks = _masks_in(samples[0])
        if type(samples[0]) is OrderedDict or isinstance(samples[0], UserDict):
            batch = Collated(batch)
            batch.kind = type(samples[0])
        return batch

    def read(self, context: BatchContext, ready: Mapping[str, Values]) -> Any:
        """Return the batch at `context.rows`."""
        if self.collates and _is_of_tensors(self.data):
            return Parts(pick(to_numpy(tensor), context.rows, context) for tensor in self.data.tensors)
        # A sample may lie in a buffer that the next call uses again, so it is collated in the same turn.
        return context.call_users_code("item", functools.partial(self._batch, context), not self.runs_users_code)
