import pytest

from benchmarks.object_server import Server


@pytest.fixture
def root(tmp_path):
    """The folder that is served as the bucket "b"."""
    (tmp_path / "served" / "b").mkdir(parents=True)
    return tmp_path / "served" / "b"


@pytest.fixture
def server(root, monkeypatch, tmp_path):
    pytest.importorskip("obstore")
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "indexes"))
    with Server(root.parent) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.address)
        yield running
