"""`nemoserve check` on a model with `prefill`."""

import pytest

from nemoserve.engine import prefill_options
from tests.support.references import ZARR, Reference

LLAMA = {"checkpoint": str(ZARR.path)}


def test_the_prefillers_are_sized_beside_the_decoders(check):
    status, printed = check(**LLAMA, prefill={"tensor_parallel_size": 2, "autoscaling": {"min_replicas": 3}})
    assert status == 0, printed
    assert "(prefill): TP 2 x PP 1 on cpu, 3 to 3 replicas of 2 CPU" in printed
    assert "Needed: 7 CPU at min_replicas" in printed


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"pipeline_parallel_size": 2}, "no pipeline_parallel_size"),
        ({"tensor_parallel_size": 2, "prefill": {"tensor_parallel_size": 3}}, "a multiple or a divisor"),
        ({"prefill": {"tensor_parallel_size": 3}}, "args.prefill.tensor_parallel_size: 3 does not split"),
        ({"prefill": {"engine": {"--kv-cache-dtype": "fp8"}}}, "kv_cache_dtype must be the same for both pools"),
        ({"prefill": {"min_prompt_token": 1}}, "Did you mean 'min_prompt_tokens'?"),
        ({"prefill": {"autoscaling": {"target_ongoing_requests": 2}}}, "`target_prompt_tokens`"),
        ({"gpu_fraction": 0.5, "prefill": {"tensor_parallel_size": 2}}, "`gpu_fraction: 1` under prefill"),
        ({"engine": {"kv_transfer_config": {}}}, "does not go with engine.kv_transfer_config"),
        ({"device": "neuron"}, "no NIXL connector"),
        ({"checkpoint": str(Reference("bridge-nemotron-h-tp2").path)}, "no recurrent state"),
        ({"checkpoint": str(Reference("nemo2-llama-embedding").path)}, "nothing to decode"),
        ({"engine": {"runner": "pooling"}}, "nothing to decode"),
    ],
)
def test_what_cannot_be_split_is_refused(check, args, words):
    status, printed = check(**LLAMA | {"prefill": True} | args)
    assert status == 1
    assert words in printed


@pytest.mark.parametrize(
    ("hub_id", "is_refused"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", True),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", False),
    ],
)
def test_a_hugging_face_model_is_refused_only_if_it_generates_no_text(check, hub_id, is_refused):
    status, printed = check(checkpoint=hub_id, prefill=True)
    assert status == int(is_refused), printed
    assert ("nothing to decode" in printed) == is_refused


@pytest.mark.parametrize("mistake", [{"max_model_len": 10**6}, {"tensor_parallel_size": 3}], ids=lambda args: min(args))
def test_a_mistake_of_the_model_is_not_repeated_for_its_prefillers(check, mistake):
    status, printed = check(**LLAMA, **mistake, prefill=True)
    assert status == 1
    assert f"args.{min(mistake)}" in printed
    assert "args.prefill" not in printed


def test_without_nixl_it_says_how_to_install_it(check, monkeypatch):
    monkeypatch.setattr(prefill_options, "find_spec", lambda name: None)
    status, printed = check(**LLAMA, prefill=True)
    assert status == 1
    assert "pip install '.[prefill]'" in printed
