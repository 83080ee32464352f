import pytest

from tests.support.ray_cluster import RayCluster
from tests.support.references import ROOT


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A head with no devices. Each module adds the nodes that it needs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        cluster = RayCluster(tmp_path_factory.mktemp("cluster"))
        try:
            cluster.add_node(num_cpus=0, num_gpus=0)
            yield cluster
        finally:
            cluster.shut_down()
