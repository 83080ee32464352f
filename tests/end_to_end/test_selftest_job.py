"""`nemoserve selftest` as its RayJob runs it: on a cluster with no Serve, whose head has no device."""

import pytest
import ray

from tests.end_to_end.selftest_runs import ALL_PASSED, SelftestRun
from tests.support.ray_cluster import BIN, wait_for

pytestmark = pytest.mark.slow


def serve_actors():
    return [actor for actor in ray.util.list_named_actors(all_namespaces=True) if actor["namespace"] == "serve"]


def test_it_starts_serve_and_shuts_it_down_again(cluster, tmp_path):
    cluster.add_node(num_cpus=1)
    with SelftestRun(tmp_path, [BIN / "nemoserve", "selftest", "--address", cluster.ray_address]) as run:
        run.wait()

        assert run.results == ALL_PASSED
        assert run.exit_status == 0
    wait_for(lambda: not serve_actors(), serve_actors, timeout=60)
    assert cluster.placement_groups() == []
