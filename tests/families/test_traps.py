"""Places where the obvious conversion gives another model. Each test shows the wrong way failing, or being refused."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from nemoserve import convert
from tests.support.megatron_weights import stored_tensors, with_weights
from tests.support.references import Reference, edit_config, editing_config, logits, read_json
from tests.support.refused_conversions import assert_refused

GEMMA_2 = Reference("nemo2-gemma2-two-eps")
GEMMA_3 = Reference("bridge-gemma3")
GPT_OSS = Reference("bridge-gpt-oss")
DEEPSEEK_V2 = Reference("nemo2-deepseek-v2-lite")
DEEPSEEK_V3 = Reference("bridge-deepseek-v3")
NEMOTRON_H = Reference("bridge-nemotron-h-tp2")
QWEN3 = Reference("bridge-qwen3")
FALCON_40B = Reference("nemo1-falcon-40b-tp2")
SLIDING, FULL = "sliding_attention", "full_attention"


def edit_hf_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | changes))
    return folder


def config_with(reference, folder, **changes):
    return read_json(reference.converted_with(folder, **changes) / "config.json")


def sample_ids(reference):
    return load_file(reference.folder / "expected.safetensors")["input_ids"]


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        (GEMMA_2.name, {"layer_types": [SLIDING, FULL, SLIDING]}),
        (GEMMA_2.name, {"sliding_window": 8}),
        (GEMMA_2.name, {"query_pre_attn_scalar": 64}),
        (GEMMA_3.name, {"sliding_window": 9}),
        (GEMMA_3.name, {"rope_scaling": None}),
        (GEMMA_3.name, {"rope_local_base_freq": 1e6}),
        (GPT_OSS.name, {"sliding_window": 7}),
        (DEEPSEEK_V2.name, {"rope_scaling": None}),
        (DEEPSEEK_V3.name, {"norm_topk_prob": False}),
        (DEEPSEEK_V3.name, {"n_group": 1, "topk_group": 1}),
        ("bridge-qwen3-moe-ep2", {"norm_topk_prob": False}),
        ("bridge-olmoe", {"norm_topk_prob": True}),
        ("bridge-glm45-moe", {"norm_topk_prob": False}),
        ("nemo2-gpt", {"activation_function": "gelu_pytorch_tanh"}),
        ("nemo1-premcore-gpt-tp2", {"activation_function": "gelu"}),
        ("mlm-gpt-legacy-tp2pp2", {"activation_function": "gelu"}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_the_obvious_value_gives_other_logits(name, wrong, tmp_path):
    reference = Reference(name)
    out = convert(reference.path, tmp_path / "out", tokenizer=reference.tokenizer)
    assert reference.logit_error(out) < 1e-4
    assert reference.logit_error(edit_hf_config(out, **wrong)) > 1e-3


def test_falcon_40b_is_not_taken_for_a_starcoder2():
    flags = ["--model-type", "starcoder2", "--tokenizer", FALCON_40B.tokenizer]
    assert_refused(FALCON_40B.path, "megatron_falcon_gpt", flags=flags)


def test_gemmas_second_epsilon_matters(tmp_path):
    out = convert(GEMMA_2.path, tmp_path / "out", overrides={"post_layernorm_epsilon": 1e-6})
    assert GEMMA_2.logit_error(out) > 0.1
    assert read_json(out / "nemoserve.json")["notes"] == []


def test_the_manifest_says_how_gemma_was_made_exact(tmp_path):
    manifest = read_json(convert(GEMMA_2.path, tmp_path / "out") / "nemoserve.json")
    assert "o_proj and down_proj are rescaled" in manifest["notes"][0]
    assert manifest["divisors"]["model.layers.0.mlp.down_proj"] == pytest.approx(math.sqrt(10))


def test_gemma_3s_token_for_images_is_left_out_where_the_model_has_no_row_for_it(tmp_path):
    source = GEMMA_3.unpacked(tmp_path / "source")
    (source / "iter_0000000/tokenizer/added_tokens.json").write_text(json.dumps({"<image_soft_token>": 512}))
    out = convert(source, tmp_path / "out")
    assert "<image_soft_token>" not in (out / "tokenizer.json").read_text()
    assert GEMMA_3.logit_error(out) < 1e-3


def test_gemma_3s_window_is_one_wider_before_bridge_0_4(tmp_path):
    source = GEMMA_3.unpacked(tmp_path / "source")
    with editing_config(source) as document:
        del document["model"]["yarn_rotary_scaling_factor"]
    assert read_json(convert(source, tmp_path / "out") / "config.json")["sliding_window"] == 9


@pytest.mark.parametrize(
    ("later_keys", "first_two"), [({}, [FULL, SLIDING]), ({"hf_model_revision": None}, [SLIDING, FULL])]
)
def test_bridge_0_6_moved_gemma_2s_window_to_the_even_layers(later_keys, first_two, tmp_path):
    source = GEMMA_2.unpacked(tmp_path / "source")
    with editing_config(source) as document:
        plain = {key: value for key, value in document.pop("config").items() if not isinstance(value, dict)}
        provider = "megatron.bridge.models.gemma.gemma2_provider.Gemma2ModelProvider"
        document["model"] = plain | later_keys | {"_target_": provider, "activation_func": "fast_gelu"}
    assert read_json(convert(source, tmp_path / "out") / "config.json")["layer_types"][:2] == first_two


@pytest.mark.parametrize(
    ("reference", "changes", "named"),
    [
        (DEEPSEEK_V3, {"moe_router_topk": 3}, "moe_router_group_score_topk: 1"),
        (DEEPSEEK_V3, {"moe_layer_freq": [1, 0]}, "moe_layer_freq"),
        (DEEPSEEK_V3, {"rope_type": "rope"}, "rope_type"),
        (DEEPSEEK_V2, {"mscale": 1.0}, "mscale_all_dim"),
        (DEEPSEEK_V2, {"moe_router_num_groups": 4, "moe_router_group_topk": 2, "moe_router_topk": 4}, "imported"),
        (GEMMA_2, {"apply_query_key_layer_scaling": True}, "apply_query_key_layer_scaling"),
        (GEMMA_3, {"is_vision_language": True}, "is_vision_language"),
        (GPT_OSS, {"seq_length": 2**18}, "--set seq_length=131072"),
        (DEEPSEEK_V3, {"seq_length": 1024}, "--set seq_length=512"),
        # transformers could run each of these, but vLLM would give other answers without a word.
        (GPT_OSS, {"layernorm_epsilon": 1e-6}, "layernorm_epsilon"),
        (GPT_OSS, {"activation_func_clamp_value": 5.0}, "activation_func_clamp_value"),
        (GPT_OSS, {"window_attn_skip_freq": [0, 1]}, "window_attn_skip_freq"),
        (Reference("bridge-olmoe"), {"layernorm_epsilon": 1e-6}, "layernorm_epsilon"),
        (Reference("bridge-olmoe"), {"moe_router_pre_softmax": False}, "moe_router_pre_softmax"),
        (FALCON_40B, {"bias_activation_fusion": True}, "gelu_pytorch_tanh"),
    ],
    ids=lambda value: value.name if isinstance(value, Reference) else value if isinstance(value, str) else "",
)
def test_what_the_class_would_compute_otherwise_is_refused(reference, changes, named, tmp_path):
    source = edit_config(reference.unpacked(tmp_path / "source"), **changes)
    assert_refused(source, named, flags=["--model-type", reference.family])


@pytest.mark.parametrize(
    ("reference", "changes", "named"),
    [
        (DEEPSEEK_V3, {"layernorm_epsilon": 1e-5}, "transformers always"),
        (NEMOTRON_H, {"layernorm_epsilon": 1e-6}, "Mamba"),
    ],
)
def test_an_epsilon_that_cannot_be_carried_over_is_noted(reference, changes, named, tmp_path):
    (note,) = read_json(reference.converted_with(tmp_path, **changes) / "nemoserve.json")["notes"]
    assert named in note


def test_gpt_oss_keeps_a_yarn_magnitude_that_vllm_does_not_read(tmp_path):
    """NeMo's recipe makes it 1. transformers does read it, and so says what the answer is."""
    unchanged = convert(GPT_OSS.path, tmp_path / "unchanged")
    yarn = read_json(unchanged / "config.json")["rope_scaling"]
    expected = logits(edit_hf_config(unchanged, rope_scaling=yarn | {"attention_factor": 1.0}), sample_ids(GPT_OSS))
    out = GPT_OSS.converted_with(tmp_path, yarn_mscale=1.0, yarn_mscale_all_dim=1.0)
    assert read_json(out / "config.json")["rope_scaling"] == yarn
    torch.testing.assert_close(logits(out, sample_ids(GPT_OSS)), expected, atol=1e-3, rtol=0)


def test_gpt_oss_gets_the_yarn_that_bridge_0_3_does_not_save(tmp_path):
    source = GPT_OSS.unpacked(tmp_path / "source")
    with editing_config(source) as document:
        transformer = document["model"]["transformer"]
        document["model"]["transformer"] = {key: value for key, value in transformer.items() if "yarn_" not in key}
    assert GPT_OSS.logit_error(convert(source, tmp_path / "out")) < 1e-3


def test_yarn_carries_over_to_a_dense_model(tmp_path):
    yarn = {"yarn_rotary_scaling_factor": 4, "yarn_original_max_position_embeddings": 128}
    assert config_with(QWEN3, tmp_path, position_embedding_type="yarn", **yarn)["rope_scaling"] == {
        "rope_type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 128,
        "beta_fast": 32,
        "beta_slow": 1,
        "truncate": True,
    }


def test_yarn_is_not_lost_by_overriding_the_kind_of_position(tmp_path):
    source = edit_config(
        QWEN3.unpacked(tmp_path / "source"), position_embedding_type="yarn", yarn_rotary_scaling_factor=4
    )
    assert_refused(source, "yarn_rotary_scaling_factor", flags=["--set", "position_embedding_type=rope"])


def test_layers_that_predict_further_tokens_are_dropped_with_a_reason(tmp_path):
    tensors = stored_tensors(QWEN3) | {"mtp.layers.0.enorm.weight": torch.ones(128)}
    source = edit_config(with_weights(QWEN3, tmp_path / "source", tensors), mtp_num_layers=1)
    out = convert(source, tmp_path / "out")
    assert "multi-token" in read_json(out / "nemoserve.json")["source_tensors"]["mtp.layers.0.enorm.weight"]["dropped"]
    assert QWEN3.logit_error(out) < 1e-3


def test_a_tied_model_gets_a_copy_where_vllm_would_not_tie(tmp_path):
    tensors = stored_tensors(DEEPSEEK_V3)
    del tensors["output_layer.weight"]
    source = with_weights(DEEPSEEK_V3, tmp_path / "source", tensors)
    out = convert(edit_config(source, share_embeddings_and_output_weights=True), tmp_path / "out")
    weights = load_file(next(out.glob("*.safetensors")))
    assert read_json(out / "config.json")["tie_word_embeddings"] is False
    assert torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])


def test_transformers_does_not_clamp_mambas_small_time_steps(tmp_path):
    """Megatron has no lower bound on the step, so two steps far below transformers' usual bound must differ."""

    def logits_with_bias(bias):
        tensors = stored_tensors(NEMOTRON_H)
        tensors |= {name: torch.full_like(tensors[name], bias) for name in tensors if name.endswith("dt_bias")}
        tensors |= {name: torch.zeros_like(tensors[name]) for name in tensors if name.endswith((".dt", ".D"))}
        source = with_weights(NEMOTRON_H, tmp_path / f"source{bias}", tensors)
        return logits(convert(source, tmp_path / f"out{bias}"), sample_ids(NEMOTRON_H))

    assert (logits_with_bias(-8.0) - logits_with_bias(-12.0)).abs().max() > 1e-2
