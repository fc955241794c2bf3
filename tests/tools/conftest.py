from tests.cli.conftest import batchwell  # noqa: F401 (a fixture)
