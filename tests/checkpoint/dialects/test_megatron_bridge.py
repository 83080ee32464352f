"""Megatron-Bridge's flat and nested configs, and what its releases do differently."""

import shutil

import pytest
import yaml

from nemoserve import convert
from tests.support.references import BRIDGE, Reference, edit_config, editing_config, read_json
from tests.support.refused_conversions import assert_refused

OUTSIDE_THE_TRANSFORMER = """
    vocab_size seq_length share_embeddings_and_output_weights position_embedding_type rotary_base rotary_percent
    rope_scaling rope_scaling_factor seq_len_interpolation_factor
""".split()
CANONICAL = Reference("nemo2-lora-canonical")


@pytest.fixture
def nested(tmp_path):
    """The flat reference, restated as Bridge 0.8's Llama recipe has it."""
    source = BRIDGE.unpacked(tmp_path / "source")
    with editing_config(source) as document:
        flat = document["model"]
        document["model"] = {key: flat.pop(key) for key in OUTSIDE_THE_TRANSFORMER} | {
            "_target_": "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig",
            "transformer": flat
            | {"_target_": "megatron.bridge.models.transformer_config.TransformerConfig", "activation_func": "silu"},
        }
    return source


def test_the_nested_form_gives_the_same_model(nested, tmp_path):
    assert BRIDGE.logit_error(convert(nested, tmp_path / "out")) < 1e-3


def test_a_refusal_sees_both_levels(nested):
    assert_refused(edit_config(nested, qk_l2_norm=True, my_outer_key=1), "qk_l2_norm=True", "my_outer_key=1")


def test_levels_that_disagree_are_refused(nested):
    with editing_config(nested) as document:
        document["model"]["num_layers"] = 7
    assert_refused(nested, "num_layers", "model.transformer")


def test_interleaved_experts_convert_where_saving_has_undone_the_order(tmp_path):
    reference = Reference("bridge-qwen3-moe-ep2")
    assert reference.logit_error(reference.converted_with(tmp_path, moe_mlp_glu_interleave_size=32)) < 1e-3


def test_the_stop_tokens_among_the_models_settings_count(tmp_path):
    out = BRIDGE.converted_with(tmp_path, generation_config={"config_dict": {"eos_token_id": [496, 499]}})
    assert sorted(read_json(out / "generation_config.json")["eos_token_id"]) == [496, 499]


@pytest.fixture
def adapter_of_bridge_0_2(tmp_path):
    """NeMo 2's CanonicalLoRA weights, under a class that both Bridge 0.2 and 0.3 have."""
    folder = tmp_path / "adapter"
    shutil.copytree(CANONICAL.path / "weights", folder)
    shutil.copytree(CANONICAL.path / "context/nemo_tokenizer", folder / "tokenizer")
    recorded = yaml.safe_load((CANONICAL.path / "context/model.yaml").read_text())
    model = {key: value for key, value in recorded["config"].items() if not isinstance(value, dict)} | {
        "_target_": "megatron.bridge.models.llama.llama_provider.Llama31ModelProvider",
        "activation_func": "silu",
        "experimental_attention_variant": None,
    }
    peft = recorded["model_transform"] | {"_target_": "megatron.bridge.peft.canonical_lora.CanonicalLoRA"}
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": model, "peft": peft}))
    return folder


def test_a_canonical_adapter_whose_release_is_not_shown_is_refused(adapter_of_bridge_0_2):
    assert_refused(adapter_of_bridge_0_2, "peft.interleaves_qkv=false", flags=["--base", CANONICAL.base.path])


def test_that_adapter_converts_once_the_user_says_which(adapter_of_bridge_0_2, tmp_path):
    base = convert(CANONICAL.base.path, tmp_path / "base")
    out = convert(adapter_of_bridge_0_2, tmp_path / "out", base=base, overrides={"peft.interleaves_qkv": False})
    assert CANONICAL.logit_error(base, out) < 1e-3
