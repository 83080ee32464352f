"""nemoserve's own model class through the running service."""

import pytest

from tests.end_to_end.adapter_requests import assert_greedy_at_once
from tests.support.p_tuning import P_TUNING
from tests.support.references import LORA, WITHOUT_STANDARD_CLASS, ZARR

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def node(cluster):
    cluster.add_node(num_cpus=4, num_gpus=0)


@pytest.fixture(autouse=True)
def empty_service(cluster):
    cluster.remove_models()


def model(reference, **more):
    return {"checkpoint": str(reference.path), "dtype": "float32", "max_model_len": 256, **more}


@pytest.mark.parametrize("reference", WITHOUT_STANDARD_CLASS, ids=lambda reference: reference.name)
def test_a_reference_gives_its_tokens_at_tp2_pp2(cluster, reference):
    cluster.deploy(served=model(reference, tensor_parallel_size=2, pipeline_parallel_size=2))
    cluster.assert_greedy("served", reference)


def test_it_takes_lora_and_p_tuning_at_tp2_pp2(cluster):
    adapters = {"lora": str(LORA.path), "tuned": str(P_TUNING.path)}
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    cluster.deploy(served=model(ZARR, model_type="megatron_gpt", adapters=adapters, weight_storage="memory", **layout))
    assert_greedy_at_once(cluster, {"served": ZARR, "served:lora": LORA, "served:tuned": P_TUNING})
