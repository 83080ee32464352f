"""A model that no family can express is refused, and the refusal names the setting."""

import pytest

from tests.support.references import ZARR, edit_config
from tests.support.refused_conversions import assert_refused


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"position_embedding_type": "xpos"}, ["position_embedding_type", "xpos"]),
        ({"position_embedding_type": "alibi"}, ["Megatron Core has no ALiBi", "--set position_embedding_type=alibi"]),
        ({"attention_output_gate": True, "window_size": [8, 0]}, ["no supported family", "attention_output_gate"]),
        ({"yarn_rotary_scaling_factor": 4}, ["yarn_rotary_scaling_factor"]),
        ({"experimental_attention_variant": "dsa"}, ["experimental_attention_variant", "dsa"]),
        ({"hybrid_layer_pattern": "*D"}, ["hybrid_layer_pattern"]),
        ({"activation_func_clamp_value": 7}, ["activation_func_clamp_value"]),
        ({"transformer_block_type": "normformer"}, ["transformer_block_type"]),
        ({"activation": "reglu"}, ["activation", "reglu"]),
        ({"window_size": [8, 8]}, ["window_size"]),
        ({"num_moe_experts": 4, "moe_router_score_function": "sqrtsoftplus"}, ["moe_router_score_function"]),
        ({"num_moe_experts": 4, "bias": True}, ["experts with biases"]),
        ({"num_moe_experts": 4, "activation": "squared-relu"}, ["not SwiGLU or GeGLU"]),
    ],
)
def test_a_setting_that_no_family_can_express_is_refused(changes, expected, tmp_path):
    source = edit_config(ZARR.unpacked(tmp_path / "source"), **changes)
    assert_refused(source, *expected)


def test_a_speech_model_is_refused_as_one(tmp_path):
    speech_class = "nemo.collections.asr.models.ctc_bpe_models.EncDecCTCModelBPE"
    source = edit_config(ZARR.unpacked(tmp_path / "source"), target=speech_class)
    assert_refused(source, "speech model")
