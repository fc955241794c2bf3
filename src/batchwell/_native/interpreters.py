"""Starts new Python processes that import what this one would."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

# A new interpreter inherits no locks, threads or GPU state as a fork would, and unlike multiprocessing's spawn it does
# not run the user's script again. Ctrl-C is the loader's to handle.
_BOOT = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = json.loads(sys.argv[1]); "
    "import importlib; importlib.import_module(sys.argv[2]).serve(*json.loads(sys.argv[3]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def new_interpreter(module: str, arguments: Sequence[int | str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process that calls a module's `serve`. The `options` are Popen's."""
    command = [sys.executable, "-P", "-c", _BOOT, json.dumps(list(map(str, sys.path))), module, json.dumps(arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env={**os.environ, **_ONE_THREAD}, **options)
