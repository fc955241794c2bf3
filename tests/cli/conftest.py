import json
import sys
from dataclasses import dataclass

import pytest

from batchwell.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def batchwell(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("BATCHWELL_TRACEBACK", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["batchwell", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as stopped:
            main()
        outcome = Outcome(stopped.value.code or 0, *capsys.readouterr())
        assert status in (None, outcome.status), outcome
        return outcome

    return run
