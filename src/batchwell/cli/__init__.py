"""The `batchwell` command: arguments and printing. The work is done in `batchwell.tools`."""

from batchwell.cli.commands import app
from batchwell.cli.failures import reported


def main() -> None:
    with reported():
        app(prog_name="batchwell")
