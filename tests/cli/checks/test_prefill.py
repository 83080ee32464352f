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
    ],
)
def test_what_cannot_be_split_is_refused(check, args, words):
    status, printed = check(**LLAMA | {"prefill": True} | args)
    assert status == 1
    assert words in printed


def test_without_nixl_it_says_how_to_install_it(check, monkeypatch):
    monkeypatch.setattr(prefill_options, "find_spec", lambda name: None)
    status, printed = check(**LLAMA, prefill=True)
    assert status == 1
    assert "pip install '.[prefill]'" in printed
