"""The `batchwell` command, which prints errors and warnings without a traceback.

This package parses flags and prints reports, and `batchwell.tools` does the work. It may import any other but `compat`.
"""

from __future__ import annotations

import logging
import os
import re
import warnings

from batchwell.cli.arguments import spelling
from batchwell.cli.choices import in_brief
from batchwell.cli.commands import app
from batchwell.cli.printing import say
from batchwell.formats.layout.refusal import Refusal
from batchwell.recipe.open_arguments import open_arguments

_EXPECTED = (ValueError, TypeError, IndexError, ImportError, OSError)


def _with_flags(text: str) -> str:
    """Add the flags that stand for the arguments of Python that a message suggests."""
    named = [name for name in ("split", "overwrite", *open_arguments()) if re.search(rf" {name}=", text)]
    return f"{text} (On the command line: {', '.join(map(spelling, named))}.)" if named else text


def _explain(error: Exception) -> str:
    if isinstance(error, Refusal) and error.choices:
        choice = in_brief(error.choices[0][0])
        return f"{error.where}: {error.cause} One choice is {choice}; `batchwell info` shows them all."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    text = re.sub(r"\n\s*", " ", f"{error.where}: {error.cause}" if isinstance(error, Refusal) else str(error))
    if isinstance(error, _EXPECTED):
        return _with_flags(text)
    return f"{type(error).__name__}: {text} (set BATCHWELL_TRACEBACK=1 to see where)"


def _warn(message: object, *where: object) -> None:
    say(f"Warning: {message}", "yellow", error=True)


class _LogLines(logging.Handler):
    """Prints what the package logs as warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        _warn(record.getMessage())


def main() -> None:
    """Run the command in `sys.argv`."""
    log = logging.getLogger("batchwell")
    handler = _LogLines(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn  # type: ignore[assignment]
            app(prog_name="batchwell")
    except Exception as error:
        if os.environ.get("BATCHWELL_TRACEBACK"):
            raise
        say(f"Error: {_explain(error)}", "red", error=True)
        raise SystemExit(1) from None
    finally:
        log.removeHandler(handler)
