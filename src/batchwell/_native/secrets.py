"""Tells the pickles that go to worker processes, which may hold keys and tokens, from all others."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator

WITHHELD = (
    "a pickle holds no keys, tokens, logins or queries of URLs, and this one needs some. Open the data again in this "
    "process, or give a bucket's keys in the environment"
)
_is_sending = contextvars.ContextVar("is_sending", default=False)


@contextlib.contextmanager
def sending_to_workers() -> Iterator[None]:
    """Let what this thread pickles during the block hold secrets."""
    token = _is_sending.set(True)
    try:
        yield
    finally:
        _is_sending.reset(token)


def may_pickle_secrets() -> bool:
    """Tell whether the pickle being made is for our workers, or for a process being spawned, as torch's are."""
    multiprocessing = sys.modules.get("multiprocessing.context")
    return _is_sending.get() or bool(multiprocessing and multiprocessing.get_spawning_popen())
