"""One contender's process: prepares once, then runs a trial for each line that it reads."""

import contextlib
import dataclasses
import json
import os
import sys
import traceback
from pathlib import Path

import psutil

from benchmarks.catalog import ROWS
from benchmarks.timing import settle, warm


def peak_memory():
    """Of this process, in bytes. The system's own figure would start from the parent's peak."""
    status = Path("/proc/self/status")
    if not status.exists():
        return psutil.Process().memory_info().rss
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024


def main(data, row, name):
    # Peers print progress; only the answers may reach the parent.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    root = Path(data, ROWS[row].data_of(name).name)
    trial = ROWS[row].contenders[name].prepare(root)
    settle()
    print("ready", file=answers)
    for _ in sys.stdin:
        warm(root)
        measured = dataclasses.asdict(trial())
        settle()
        print(json.dumps({**measured, "peak_memory": peak_memory()}), file=answers)


if __name__ == "__main__":
    status = 1
    try:
        main(*sys.argv[1:])
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        # Some peers' threads never end.
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        os._exit(status)
