"""Turns errors and warnings into single lines."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Iterator

from batchwell.cli.flags import FLAGS, as_flags, spelling
from batchwell.cli.terminal import say
from batchwell.formats.shared.ambiguity import Ambiguous

_EXPECTED = (ValueError, TypeError, IndexError, ImportError, OSError)


def cause_of(error: Exception) -> str:
    """The message, less the lines that offer choices in Python."""
    return str(error).partition(" Pass one of these")[0] if isinstance(error, Ambiguous) else str(error)


def _with_flags(text: str) -> str:
    """Messages name Python's arguments, so add the flags that stand for them."""
    named = [name for name in ("split", "overwrite", *FLAGS) if re.search(rf" {name}=", text)]
    return f"{text} (On the command line: {', '.join(map(spelling, named))}.)" if named else text


def _explain(error: Exception) -> str:
    if isinstance(error, Ambiguous) and error.choices:
        first = " ".join(as_flags(error.choices[0]))
        return f"{cause_of(error)} One choice is {first}; `batchwell info` shows them all."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    text = re.sub(r"\n\s*", " ", str(error))
    if isinstance(error, _EXPECTED):
        return _with_flags(text)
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
        say(f"Error: {_explain(error)}", "red", error=True)
        raise SystemExit(1) from None
    finally:
        log.removeHandler(handler)
