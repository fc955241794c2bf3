"""Prints lines, tables and JSON.

Names come from users' files, so nothing that is printed is read as markup or sent as a control code.
"""

from __future__ import annotations

import json
import math
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from batchwell.errors import printable

# A report is plain data, which --json prints and from which the text is made.
Report = dict[str, Any]

_WIDEST_PROSE = 100
MORE_IN_JSON = "--json lists them all"


def say(text: str = "", style: str = "", *, error: bool = False) -> None:
    """Print one line. It is never broken, so that paths and commands can be pasted."""
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "ascii"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    if style:
        Console(file=stream, soft_wrap=True).print(Text(text, style))
    else:
        print(text, file=stream, flush=True)


def say_heading(text: str) -> None:
    """Print a bold line after a blank one."""
    say()
    say(text, "bold")


def say_paragraph(text: str) -> None:
    """Print indented prose, wrapped between words if it goes to a terminal."""
    console = Console(file=sys.stdout)
    width = min(console.width, _WIDEST_PROSE) - 2 if console.is_terminal else sys.maxsize
    for line in textwrap.wrap(printable(text), max(20, width), break_long_words=False, break_on_hyphens=False):
        say(f"  {line}")


def say_table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), most: int | None = None) -> None:
    """Print aligned columns. Unlike Rich's tables, it neither cuts nor wraps a name to fit the width."""
    rows = list(rows)
    lines = [[printable(cell) for cell in row] for row in ([header, *rows[:most]] if header else rows[:most])]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = [cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        say("  ".join(["", *cells]).rstrip(), "dim" if header and number == 0 else "")
    if most and len(rows) > most:
        say(f"  and {len(rows) - most:,} more; {MORE_IN_JSON}")


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say_json(report: Report) -> None:
    """Print strict JSON, in ASCII."""
    print(json.dumps(_finite(report), indent=2, allow_nan=False), flush=True)
