import psutil
import pytest

from tests.support.ray_cluster import alive, titled
from tests.support.references import ZARR
from tests.support.transformers_answers import Judge


@pytest.fixture(scope="module", autouse=True)
def no_engine_is_left():
    yield
    survivors = [process for process in titled(psutil.Process(), "VLLM::") if alive(process)]
    assert survivors == []


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """The reference checkpoint ZARR, run by transformers."""
    return Judge(ZARR, tmp_path_factory.mktemp("judge"))
