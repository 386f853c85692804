"""A real Ray cluster that uses only loopback. Run as a script, this module is one of its nodes.

`ray start --head` is not used: even without the dashboard and usage statistics, it starts a process that queries the
cloud providers' metadata addresses and reports to usage-stats.ray.io that statistics are disabled.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

_OFFLINE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray looks for a route to a public DNS server
}
# Ray's default niceness for its workers is 15, so another test process would starve them.
_NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
_FAST_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 3,
}


class RayCluster:
    """Each node has one CPU. `directory` is the nodes' working directory, and contains their logs.

    The `environment` argument is added to the nodes' variables. The `environment` attribute is what a driver needs.
    """

    def __init__(self, environment=None):
        # pytest's temporary paths are too long for a Unix socket.
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="ray")
        self.directory = Path(self._temporary_directory.name)
        self.environment = _OFFLINE_ENVIRONMENT | {
            "RAY_TMPDIR": str(self.directory),
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        self._node_environment = os.environ | self.environment | _NORMAL_PRIORITY | (environment or {})
        self.address = ""
        self.nodes = []

    def add_node(self):
        """Start a node and wait until it has joined. The first node is the head."""
        node = psutil.Popen(
            [sys.executable, "-P", __file__, self.address],
            cwd=self.directory,
            env=self._node_environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.nodes.append(node)
        self.address = node.stdout.readline().strip()
        assert self.address, "the node did not start"

    def kill_node(self, node):
        self.nodes.remove(node)
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.communicate()

    def read_logs(self):
        paths = self.directory.glob("**/logs/**/*.*")
        return "".join(path.read_text(errors="replace") for path in paths if path.is_file())

    def kill_all_nodes(self):
        for node in self.nodes[::-1]:
            self.kill_node(node)
        self.address = ""

    def close(self):
        self.kill_all_nodes()
        self._temporary_directory.cleanup()


def _run_node(head_address):
    """Join the cluster at `head_address`, or become its head if that is empty."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutDashboard(Node):
        def start_api_server(self, **_):
            pass

    parameters = RayParams(
        gcs_address=head_address or None,
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # if Ray detected a TPU, it would query a metadata address for its type
        object_store_memory=80 << 20,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        _system_config=None if head_address else _FAST_HEALTH_CHECKS,
    )
    print(NodeWithoutDashboard(parameters, head=not head_address).gcs_address, flush=True)
    sys.stdin.read()  # returns when the test process exits, even if it is killed


if __name__ == "__main__":
    _run_node(sys.argv[1])
