import zipfile

import pytest

from tests.support import ROOT, run_python


def test_the_wheel_is_pure_python_and_runs_with_no_compiler_in_reach(tmp_path, monkeypatch):
    build = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    name = build.build_wheel(str(tmp_path))
    assert name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(tmp_path / name) as wheel:
        wheel.extractall(tmp_path)
    assert (tmp_path / "batchwell" / "py.typed").exists()
    code = "import batchwell as bw; print(sum(map(sum, bw.Loader(range(5), 2, shuffle=True))), bw.__file__)"
    assert run_python(code, cwd=tmp_path, env={"PATH": ""}).startswith(f"10 {tmp_path}")
