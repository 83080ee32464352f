"""`nemoserve check` on a model's checkpoint and its adapters."""

import json

import pytest

from tests.support.references import Reference


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"model_type": "lama"}, "Did you mean 'llama'?"),
        ({"overrides": {"seq_lenght": 9}}, "Did you mean 'seq_length'?"),
    ],
)
def test_a_wrong_option_of_conversion_is_a_mistake(check, args, expected):
    status, printed = check(**args)
    assert status == 1
    assert expected in printed


def test_an_option_of_conversion_on_a_hugging_face_model_is_a_mistake(check, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (folder / "model.safetensors").write_bytes(b"weights")
    status, printed = check(checkpoint=str(folder), overrides={"seq_length": 9})
    assert status == 1
    assert "`overrides` cannot apply" in printed


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"tensor_parallel_size": 3}, "4 attention heads, 2 KV groups and FFN of 256 evenly. Use one of 1, 2, 4."),
        ({"pipeline_parallel_size": 5}, "5 stages are more than the model's 4 layers"),
        ({"max_model_len": 257}, "overrides: {seq_length: 257}"),
        ({"device": "neuron", "checkpoint": str(Reference("nemo2-mistral-window").path)}, "sliding window of 9"),
    ],
)
def test_a_setting_that_does_not_suit_the_models_shape_is_a_mistake(check, args, expected):
    status, printed = check(**args)
    assert status == 1
    assert expected in printed


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"adapters": {"x": str(Reference("nemo1-lora").path)}}, "args.adapters.x: The adapter was trained on another"),
        (
            {"adapters": {"x": "examples/adapters/json.nemo"}, "engine": {"max_lora_rank": 5}},
            "rank 16, above this model's limit of 8",
        ),
        (
            {"adapters": {"json": "examples/adapters/pirate.nemo"}, "adapter_dir": "examples/adapters"},
            "'json' is claimed by",
        ),
    ],
)
def test_an_adapter_that_would_be_refused_is_a_mistake(check, args, expected):
    status, printed = check(**args)
    assert status == 1
    assert expected in printed


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"merge": str(Reference("nemo1-lora").path)}, "args.merge: The adapter was trained on another architecture"),
        ({"merge": "/absent.nemo"}, "args.merge"),
        ({"merge": "examples/adapters/pirate.nemo", "weight_storage": "memory"}, "cannot go with"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_a_mistake(check, args, expected):
    status, printed = check(**args)
    assert status == 1
    assert expected in printed


def test_dora_passes_as_a_models_merge(check):
    dora = Reference("bridge-dora")
    status, printed = check(checkpoint=str(dora.base.path), merge=str(dora.path))
    assert status == 0, printed
