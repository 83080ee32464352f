"""A model that no family can express is refused, and the refusal names the setting."""

import pytest

from tests.support.references import ZARR, Reference, edit_config
from tests.support.refused_conversions import assert_refused


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"position_embedding_type": None}, ["position_embedding_type", "learned_absolute"]),
        ({"rotary_interleaved": True, "window_size": [8, 0]}, ["no supported family"]),
        ({"position_embedding_type": "alibi"}, ["position_embedding_type", "alibi"]),
        ({"no_rope_freq": [0, 1]}, ["no_rope_freq"]),
        ({"yarn_rotary_scaling_factor": 4}, ["yarn_rotary_scaling_factor"]),
        ({"experimental_attention_variant": "dsa"}, ["experimental_attention_variant", "dsa"]),
        ({"hybrid_layer_pattern": "*D"}, ["hybrid_layer_pattern"]),
        ({"activation_func_clamp_value": 7}, ["activation_func_clamp_value"]),
        ({"transformer_block_type": "normformer"}, ["transformer_block_type"]),
        ({"softmax_scale": 0.1}, ["softmax_scale"]),
        ({"activation": "reglu"}, ["activation", "reglu"]),
        ({"window_size": [8, 8]}, ["window_size"]),
        ({"num_moe_experts": 4, "moe_router_score_function": "sigmoid"}, ["moe_router_score_function"]),
    ],
)
def test_a_setting_that_no_family_can_express_is_refused(changes, expected, tmp_path):
    source = edit_config(ZARR.unpacked(tmp_path / "source"), **changes)
    assert_refused(source, *expected)


def test_pre_softmax_routing_is_refused_with_the_way_out_for_an_import():
    source = Reference("nemo2-mixtral-presoftmax").path
    assert_refused(source, "--set moe_router_pre_softmax=false", "imported and not trained")


def test_a_speech_model_is_refused_as_one(tmp_path):
    speech_class = "nemo.collections.asr.models.ctc_bpe_models.EncDecCTCModelBPE"
    source = edit_config(ZARR.unpacked(tmp_path / "source"), target=speech_class)
    assert_refused(source, "speech model")
