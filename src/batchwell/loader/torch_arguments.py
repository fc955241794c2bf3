"""Answers the arguments of torch's DataLoader that a Loader has no use for."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from batchwell.errors import unknown

# No value of these could change a batch. Batches come in order in any case.
_HARMLESS = ("persistent_workers", "prefetch_factor", "in_order", "pin_memory_device")
# These are harmless only when they ask for nothing.
_EQUIVALENTS = {
    "dataset": "Pass the data first, with no name, or as data=.",
    "generator": "Pass seed=, such as seed=generator.initial_seed(), which keys the order and every random transform.",
    "worker_init_fn": (
        "Leave it out if it seeds the workers: seed= keys the draws of each sample, and the global "
        "generators too. Do any other set-up on first use, in the dataset or the transform."
    ),
    "multiprocessing_context": "Leave it out. Workers are forked where that is safe, and with processes=True never.",
    "timeout": "Leave it out. A worker that dies is an error at once, and requests to a URL have their own limits.",
}


def check_torch_arguments(given: Mapping[str, object], known: Collection[str]) -> None:
    """Raise TypeError, with what to do instead, unless these further arguments can be ignored."""
    for name, value in given.items():
        if name not in _HARMLESS and name not in _EQUIVALENTS:
            raise TypeError(unknown("argument of Loader:", name, known))
        if name in _EQUIVALENTS and not (value is None or (name == "timeout" and value == 0)):
            raise TypeError(f"A Loader has no {name}=, as torch's DataLoader does. {_EQUIVALENTS[name]}")
