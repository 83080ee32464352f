import os
from unittest import mock

import pytest

from tests.support.ray_cluster import RayCluster
from tests.support.references import ROOT

ENVIRONMENT_BEFORE_ANY_TEST = dict(os.environ)


@pytest.fixture(scope="module", autouse=True)
def own_environment():
    """Ray and vLLM set variables in this process, and a cluster inherits them. None may pass between modules."""
    with mock.patch.dict(os.environ, ENVIRONMENT_BEFORE_ANY_TEST, clear=True):
        yield


@pytest.fixture(scope="module")
def cluster(own_environment, tmp_path_factory):
    """A head with no devices. Each module adds the nodes that it needs.

    It lives until the module ends, so no test of that module may start a Ray of its own.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        cluster = RayCluster(tmp_path_factory.mktemp("cluster"))
        try:
            cluster.add_node(num_cpus=0, num_gpus=0)
            yield cluster
        finally:
            cluster.shut_down()
