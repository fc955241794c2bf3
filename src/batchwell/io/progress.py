"""Shows a progress bar for long work, on a terminal or in a notebook."""

from __future__ import annotations

import contextlib
import html
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from batchwell.errors import printable

_NOTEBOOK_SECONDS = 0.5


class _NotebookBar:
    """A bar that appears only once the work has taken a while, and needs no widgets."""

    def __init__(self, description: str, total: int) -> None:
        self._description = html.escape(printable(description))
        self._total = total
        self._done = 0
        self._shown_at, self._display = time.monotonic(), sys.modules["IPython"].display
        self._handle: Any = None

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._shown_at >= _NOTEBOOK_SECONDS:
            self._shown_at = time.monotonic()
            bar = f'<progress value="{self._done}" max="{self._total}"></progress>'
            shown = self._display.HTML(f"{self._description} {bar} {self._done:,}/{self._total:,}")
            if self._handle:
                self._handle.update(shown)
            else:
                self._handle = self._display.display(shown, display_id=True)

    def close(self) -> None:
        if self._handle:
            self._handle.update(self._display.HTML(""))


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of items just finished."""
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        with contextlib.closing(_NotebookBar(description, total)) as in_notebook:
            yield in_notebook.advance
        return
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda count: bar.advance(task, count)
