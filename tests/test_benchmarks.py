"""The benchmark's runner."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("psutil")

# Its thread would keep the process alive after the error.
BROKEN_LIBRARY = """
import threading
threading.Thread(target=threading.Event().wait).start()
raise RuntimeError("a broken install")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="the benchmark needs process groups")
def test_a_peer_that_fails_is_reported_and_the_others_are_saved(tmp_path):
    (tmp_path / "torch.py").write_text(BROKEN_LIBRARY)
    saved = tmp_path / "saved.json"
    command = [sys.executable, "-m", "benchmarks", "tokens", "--only", "nanoGPT's way", "--only", "NumPy gather"]
    command += ["--rounds", "1", "--data", tmp_path, "--save", saved]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    run = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True, check=False)
    assert run.returncode == 1
    assert "nanoGPT's way FAILED: exit status 1" in run.stdout
    assert "RuntimeError: a broken install" in run.stdout
    assert "tokens: nanoGPT's way" in run.stderr
    assert list(json.loads(saved.read_text())["tokens"]) == ["NumPy gather"]
