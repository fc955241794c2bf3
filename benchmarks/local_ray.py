"""Starts a Ray cluster on this machine that talks to nothing else.

As a program, `python -m benchmarks.local_ray ARGUMENTS` runs Python with those arguments in a network namespace that
has loopback alone, which the cluster requires. Where none can be made, it runs Python as it is.
"""

import contextlib
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from unittest import mock

import psutil

_UNSHARE = ["unshare", "--net", "--map-root-user"]
_SET_INTERFACE_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41


def is_offline():
    """Tell whether loopback is the only network interface that is up."""
    return [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]


def confine_ray():
    """Switch off Ray's usage reports and its look-ups of addresses. Call it before importing Ray."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # nodes then take the loopback address, on Linux too
        RAY_AUTH_TOKEN=secrets.token_hex(),  # or Ray writes one to the home folder
        RES_OPTIONS="attempts:0",  # no DNS queries, which torch.distributed makes even for the loopback address
        # Ray Train asks Google's metadata server for these unless they are set, even with no TPU.
        TPU_WORKER_ID="0",
        TPU_NAME="none",
    )


@contextlib.contextmanager
def local_cluster(**head_options):
    """Connect to a new `ray.cluster_utils.Cluster`, which has only its head node so far."""
    if not is_offline():
        raise RuntimeError(
            "Ray is started only with loopback alone. Run this through `python -m benchmarks.local_ray`."
        )
    confine_ray()
    import ray
    from ray.cluster_utils import Cluster

    # Even with no dashboard and no usage statistics, the API server asks three clouds' metadata servers who they are.
    no_api_server = mock.patch("ray._private.node.Node.start_api_server")
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, RAY_TMPDIR=folder), no_api_server:
        cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **head_options})
        try:
            ray.init(cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def main(arguments):
    if arguments[0] == "--inside":
        import fcntl

        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", _UP_AND_RUNNING))
        command = [sys.executable, *arguments[1:]]
    elif shutil.which("unshare") and not subprocess.run([*_UNSHARE, "true"], check=False).returncode:
        command = [*_UNSHARE, sys.executable, "-m", __spec__.name, "--inside", *arguments]
    else:
        command = [sys.executable, *arguments]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
