import psutil
import pytest

from tests.support.ray_cluster import alive, titled


@pytest.fixture(scope="module", autouse=True)
def no_engine_is_left():
    yield
    assert not list(filter(alive, titled(psutil.Process(), "VLLM::")))
