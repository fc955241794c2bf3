"""The contenders of the workloads that come from a server, whose requests and bytes are counted."""

import os

from benchmarks import object_server
from benchmarks.rows import Contender
from benchmarks.timing import steady, timed

COPIES, DELAY = 32, 0.03
_servers = []


def write_links(out, paths, name):
    """Many names for a few files, so that a short run does not meet the same bytes twice, and they take no room."""
    for number, path in enumerate(sorted(paths) * COPIES):
        os.link(path, out / name.format(number))


def serve(root):
    """Start a server for the folder that holds `root`, which is then a bucket, and return its address."""
    object_server.confine_clients()
    address, process = object_server.in_own_process(root.parent, DELAY)
    _servers.append(process)
    os.environ["AWS_ENDPOINT_URL"] = address
    return address


def with_traffic(trial):
    """Return the trial, with the requests and bytes that the server counted."""

    def counted():
        before, measured = object_server.counts(os.environ["AWS_ENDPOINT_URL"]), trial()
        after = object_server.counts(os.environ["AWS_ENDPOINT_URL"])
        measured.requests, measured.bytes = after[0] - before[0], after[1] - before[1]
        return measured

    return counted


def both_shuffles(task):
    """Return Batchwell's contenders. The default's trial is a whole epoch, so that filling its buffer counts."""

    def by_default(root):
        serve(root)
        epoch = task(root).epoch()
        next(iter(epoch()))
        return with_traffic(lambda: timed(lambda: sum(epoch())))

    def row_by_row(root):
        serve(root)
        return steady(task(root).epoch(shuffle="full"), 6, with_traffic)

    return {
        "batchwell": Contender(by_default, "obstore", is_ours=True),
        "a full shuffle": Contender(row_by_row, "obstore", is_ours=True),
    }


def peer(make_epoch, needs):
    """A peer whose `make_epoch` takes the server's address as well as the folder."""
    return Contender(lambda root: steady(make_epoch(root, serve(root)), 12, with_traffic), needs, is_peer=True)
