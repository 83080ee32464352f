"""Adapters on a model that has several replicas, or several workers."""

import pytest

from tests.end_to_end.adapter_requests import INGRESS, PeftJudge, assert_greedy_at_once, generate, upload
from tests.support.fake_engine import counted
from tests.support.ray_cluster import text_of
from tests.support.references import LORA, LORA_TP2, ZARR, edit_adapter_weights, edit_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def node(cluster):
    cluster.add_node(num_cpus=4, num_gpus=0)


@pytest.fixture(autouse=True)
def empty_service(cluster):
    cluster.remove_models(ingress=INGRESS)


def test_a_resumed_stream_stays_on_the_version_it_began_with(cluster, tmp_path):
    model = {
        "checkpoint": str(ZARR.path),
        "adapter_dir": str(tmp_path / "adapters"),
        "autoscaling": {"min_replicas": 2},
    }
    cluster.deploy(ingress=INGRESS, builder="tests.support.fake_engine:build_model", llama=model)
    cluster.wait_for_replicas("llama", 2)
    old_version = upload(cluster, "a", LORA.path).json()["version"]
    with cluster.stream("llama:a", max_tokens=8, user=str(tmp_path / "gate")) as stream:
        received = [next(stream)]
        first_pid = received[0]["pid"]
        for _ in range(6):  # Each goes where the adapter already is. From eight on, it would count as common.
            with cluster.stream("llama:a") as other:
                assert next(other)["pid"] == first_pid
        assert upload(cluster, "a", LORA_TP2.path).json()["version"] != old_version
        next(replica for replica in cluster.replicas("llama") if replica.pid == first_pid).kill()
        (tmp_path / "gate").touch()
        received += stream
    assert text_of(received) == counted(8)
    assert len({event["pid"] for event in received[:-1]}) == 2
    assert {event["engine_model"][0] for event in received[:-1]} == {old_version}


def test_adapters_give_their_greedy_tokens_at_tp2_pp2(cluster, tmp_path, tmp_path_factory):
    late = LORA.unpacked(tmp_path / "late")  # It is cut down to the last layer, which lies on the second stage.
    edit_adapter_weights(late, lambda state: {key: matrix for key, matrix in state.items() if ".1." in key})
    edit_config(late, data={"train_ds": {"add_bos": False}})
    adapters = {"one": str(LORA.path), "two": str(LORA_TP2.path), "late": str(late)}
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "engine": {"max_loras": 2}}
    model = {"checkpoint": str(ZARR.path), "dtype": "float32", "adapters": adapters, **layout}
    cluster.deploy(ingress=INGRESS, big=model)

    assert_greedy_at_once(cluster, {"big": ZARR, "big:one": LORA, "big:two": LORA_TP2})
    prompt = ZARR.expected["prompts"][0]
    (choice,) = generate(cluster, "big:late", prompt["prompt"])["choices"]
    assert choice["prompt_token_ids"] == prompt["input_ids"][1:]
    assert PeftJudge(tmp_path_factory).are_greedy(late, choice["prompt_token_ids"], choice["token_ids"])
