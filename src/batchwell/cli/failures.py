"""Turns errors and warnings into single lines."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Iterator

from batchwell.cli.terminal import say

_EXPECTED = (ValueError, TypeError, IndexError, ImportError, OSError)


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    text = re.sub(r"\n\s*", " ", str(error))
    if isinstance(error, _EXPECTED):
        return text
    return f"{type(error).__name__}: {text} (set BATCHWELL_TRACEBACK=1 to see where)"


def warn(message: object, *where: object) -> None:
    say(f"Warning: {message}", "yellow", error=True)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


@contextlib.contextmanager
def reported() -> Iterator[None]:
    log, handler = logging.getLogger("batchwell"), _LogLines(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn  # type: ignore[assignment]
            yield
    except Exception as error:
        if os.environ.get("BATCHWELL_TRACEBACK"):
            raise
        say(f"Error: {explain(error)}", "red", error=True)
        raise SystemExit(1) from None
    finally:
        log.removeHandler(handler)
