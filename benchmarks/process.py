"""Starts a contender in a process of its own, and asks it for trials."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

# The slowest trial takes about a minute.
_TIMEOUT_SECONDS = 600


class ContenderError(Exception):
    """A contender's process ended or hung. The message ends with what it last printed."""


@contextlib.contextmanager
def started(data, row, name, source=None):
    """Yield a function that runs one of the contender's trials. `source` is the src folder of another Batchwell."""
    command = [sys.executable, "-m", "benchmarks.contender", str(data), row, name]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    if source:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source.absolute()), env.get("PYTHONPATH")]))
    options = {"cwd": Path(__file__).parents[1], "env": env, "bufsize": 0, "process_group": 0}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, **options) as process,
    ):

        def stop():
            # The whole group, since workers that are left would take time from the other contenders.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

        def answer():
            is_in_time = select.select([process.stdout], [], [], _TIMEOUT_SECONDS)[0]
            if is_in_time and (line := process.stdout.readline()):
                return line
            cause = f"exit status {process.wait()}" if is_in_time else f"no answer in {_TIMEOUT_SECONDS} s"
            stop()
            log.seek(0)
            raise ContenderError(f"{cause}\n{log.read()[-3000:]}")

        def trial():
            # If the process has ended, the answer says why.
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(b"\n")
            return json.loads(answer())

        try:
            answer()
            yield trial
        finally:
            stop()
