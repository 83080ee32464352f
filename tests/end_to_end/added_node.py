"""Add a node to the test cluster at the address given, as `Cluster.add_node` does, but from a process of its own."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    settings = RayParams(
        gcs_address=sys.argv[1],
        num_cpus=1,
        resources={"added": 1},
        object_store_memory=200 * 2**20,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
    )
    node = Node(settings, head=False)
    signal.pause()
