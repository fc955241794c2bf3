import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda script: script.stem)
def test_the_example_learns(script, tmp_path):
    for module in re.findall(r"^(?:import|from) (\w+)", script.read_text(), re.MULTILINE):
        pytest.importorskip(module)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.splitlines()[-1].removeprefix("accuracy: ")) > 0.85
    assert not list(tmp_path.iterdir())
