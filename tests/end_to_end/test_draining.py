"""A node that holds only a replica's later workers is drained. On real Ray, with the fake engine."""

import subprocess

import pytest

from nemoserve_ray.kubernetes.draining import partners_of
from tests.support.fake_engine import counted
from tests.support.ray_cluster import BIN, text_of, wait_for

pytestmark = pytest.mark.slow

TWO_STAGES = {"device": "cpu", "pipeline_parallel_size": 2, "max_retries": 0}  # A stream that is cut stays cut.


@pytest.fixture
def replica(cluster):
    """A replica over two nodes, and two nodes to spare. Gives the ids of its own node and of the distant one."""
    nodes = [cluster.add_node(num_cpus=1, num_gpus=0) for _ in range(4)]
    cluster.deploy(builder="tests.support.fake_engine:build_model", llama=TWO_STAGES)
    cluster.wait_for_replicas("llama", 1)
    (process,) = cluster.replicas("llama")
    own = next(node.node_id for node in nodes if node.all_processes["raylet"][0].process.pid == process.ppid())
    (distant,) = nodes_in_use(cluster) - {own}
    yield own, distant
    cluster.remove_models()
    cluster.remove_nodes(nodes)


def nodes_in_use(cluster):
    return set(cluster.http.post("/tokenize", json={"model": "llama"}).json()["nodes"].values())


def drain(cluster, node):
    reason = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "a test"]
    where = ["--address", cluster.ray_address, "--node-id", node, "--deadline-remaining-seconds", "3600"]
    subprocess.run([BIN / "ray", "drain-node", *reason, *where], check=True)


def test_the_replica_finishes_its_stream_and_moves(cluster, replica, tmp_path):
    _, distant = replica
    with cluster.stream("llama", max_tokens=8, user=str(tmp_path / "gate")) as stream:
        received = [next(stream)]
        drain(cluster, distant)
        cluster.wait_until("llama", lambda model: model["replicas"]["stopping"])
        (tmp_path / "gate").touch()
        received += stream
    assert text_of(received) == counted(8)
    assert received[-1] == "[DONE]"
    cluster.wait_for_replicas("llama", 1)
    assert distant not in nodes_in_use(cluster)


def test_drained_as_a_stopping_pod_does_it_the_successor_runs_before_the_replica_stops(cluster, replica):
    own, distant = replica
    assert partners_of(distant) == {own}
    for node in (own, distant):
        drain(cluster, node)

    def has_moved():
        assert cluster.models()["llama"]["replicas"]["running"] >= 1
        return nodes_in_use(cluster).isdisjoint({own, distant})

    wait_for(has_moved)
