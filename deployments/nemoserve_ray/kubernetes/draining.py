"""Print the other Ray nodes that hold part of a replica which is on this node. A stopping pod's hook runs this.

Serve starts a successor first only for a replica whose own node drains, and the stopping pod may hold only later
workers. So a replica's pods drain together. They hold nothing else, and would stand idle once it has gone.
"""

import logging

import ray


def partners_of(node: str) -> set[str]:
    """The ids of the nodes that share a placement group with `node`."""
    partners: set[str] = set()
    for group in ray.util.placement_group_table().values():
        nodes = set(group["bundles_to_node_id"].values())
        if group["state"] == "CREATED" and node in nodes:
            partners |= nodes
    return partners - {node}


if __name__ == "__main__":
    with ray.init("auto", logging_level=logging.ERROR, log_to_driver=False):
        print(*sorted(partners_of(ray.get_runtime_context().get_node_id())))
