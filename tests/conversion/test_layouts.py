"""Other sizes and parallel layouts: a transformers model is saved as Megatron would, and must come back the same."""

import shutil

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.megatron_writer import write_per_rank, write_torch_dist, write_zarr
from nemoserve import convert
from nemoserve.errors import CheckpointError, UnsupportedError
from tests.support.references import CHECKPOINTS, edit_config, logits

VOCABULARY, LAYERS = 512, 4
INPUT_IDS = torch.arange(3, 403, 10)[None]
SIZES = {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 4, "intermediate_size": 40}
# For each: the transformers model, and what NeMo 1 would record of it beyond the sizes.
MODELS = {
    "llama": ("llama", {}, {}),
    "pruned llama": ("llama", {"head_dim": 16}, {"kv_channels": 16}),
    "heads that do not divide": (
        "mistral",
        {"hidden_size": 40, "head_dim": 8, "sliding_window": None},
        {"kv_channels": 8},
    ),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {"bias": True}),
    "linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}},
        {"seq_len_interpolation_factor": 4},
    ),
    "mixtral": (
        "mixtral",
        {"num_local_experts": 5, "num_experts_per_tok": 3},
        {"num_moe_experts": 5, "moe_router_topk": 3, "rotary_base": 1e6},
    ),
    "qwen2": ("qwen2", {}, {"qkv_bias": True}),
    "qwen3": ("qwen3", {"head_dim": 8}, {"qk_layernorm": True, "kv_channels": 8}),
    "exact-gelu gemma": (
        "gemma",
        {"head_dim": 8, "hidden_act": "gelu_python"},
        {
            "kv_channels": 8,
            "activation": "geglu",
            "apply_embedding_scaling": True,
            "layernorm_zero_centered_gamma": True,
        },
    ),
    "tied starcoder2": (
        "starcoder2",
        {"sliding_window": 7},
        {"normalization": "layernorm", "activation": "gelu", "openai_gelu": True, "bias": True, "window_size": [6, 0]},
    ),
    "nemotron": (
        "nemotron",
        {},
        {"normalization": "layernorm1p", "activation": "squared-relu", "rotary_percentage": 0.5},
    ),
}


def megatron_tensors(model):
    """Written the way Megatron computes: by viewing the fused rows as groups."""
    weights, config = model.state_dict(), model.config

    def fused_qkv(layer, part):
        q, k, v = (weights[f"{layer}.self_attn.{name}_proj.{part}"] for name in "qkv")
        return torch.cat([each.unflatten(0, (config.num_key_value_heads, -1)) for each in (q, k, v)], 1).flatten(0, 1)

    def joined(*names):
        return lambda layer, part: torch.cat([weights[f"{layer}.{name}.{part}"] for name in names])

    def experts(name):
        return lambda layer, part: weights[f"{layer}.mlp.experts.{name}" if part == "weight" else "no bias"]

    sources = [
        ("self_attention.linear_qkv.layer_norm_", joined("input_layernorm")),
        ("self_attention.linear_qkv.", fused_qkv),
        ("self_attention.q_layernorm.", joined("self_attn.q_norm")),
        ("self_attention.k_layernorm.", joined("self_attn.k_norm")),
        ("self_attention.linear_proj.", joined("self_attn.o_proj")),
        ("mlp.linear_fc1.layer_norm_", joined("post_attention_layernorm")),
        ("mlp.linear_fc1.", joined("mlp.up_proj")),
        ("mlp.linear_fc1.", joined("mlp.gate_proj", "mlp.up_proj")),
        ("mlp.linear_fc1.", joined("mlp.c_fc")),
        ("mlp.linear_fc2.", joined("mlp.down_proj")),
        ("mlp.linear_fc2.", joined("mlp.c_proj")),
        ("mlp.router.", joined("mlp.gate")),
        ("mlp.experts.experts.linear_fc1.", experts("gate_up_proj")),
        ("mlp.experts.experts.linear_fc2.", experts("down_proj")),
    ]
    tensors = {}
    for part in ("weight", "bias"):
        for name, source in sources:
            try:
                stacked = torch.stack([source(f"model.layers.{n}", part) for n in range(LAYERS)])
            except KeyError:
                continue
            tensors[f"model.decoder.layers.{name}{part}"] = stacked
        if f"model.norm.{part}" in weights:
            tensors[f"model.decoder.final_layernorm.{part}"] = weights[f"model.norm.{part}"]
    padding = torch.randn(128, config.hidden_size)
    tensors["model.embedding.word_embeddings.weight"] = torch.cat([weights["model.embed_tokens.weight"], padding])
    if not config.tie_word_embeddings:
        tensors["model.output_layer.weight"] = torch.cat([weights["lm_head.weight"], padding])
    return tensors


def save_as_nemo(kind, folder, write, alter=lambda tensors: None, **layout):
    model_type, options, recorded = MODELS[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **SIZES | options)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    settings = {
        "mcore_gpt": True,
        "num_layers": LAYERS,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "ffn_hidden_size": config.intermediate_size,
        "encoder_seq_length": 64,
        "position_embedding_type": "rope",
        "normalization": "rmsnorm",
        "layernorm_epsilon": getattr(config, "rms_norm_eps", 1e-5),
        "activation": "swiglu",
        "bias": False,
        "bias_activation_fusion": False,
        "share_embeddings_and_output_weights": config.tie_word_embeddings,
        "tokenizer": {"library": "sentencepiece", "model": "nemo:tokenizer.model"},
    } | recorded
    tensors = megatron_tensors(model)
    alter(tensors)
    weights = folder if write is write_per_rank else folder / "model_weights"
    write(weights, tensors.items(), gated=settings["activation"].endswith("glu"), **layout)
    (folder / "model_config.yaml").write_text(yaml.safe_dump(settings))
    shutil.copy(CHECKPOINTS / "nemo2-gemma/checkpoint/context/tokenizer.model", folder)
    return model(INPUT_IDS).logits


LAYOUTS = {
    "zarr tp4": (write_zarr, {"tp": 4}),
    "torch_dist tp4": (write_torch_dist, {"tp": 4}),
    "per-rank tp4 pp2": (write_per_rank, {"tp": 4, "pp": 2}),
    "per-rank virtual stages": (write_per_rank, {"tp": 1, "pp": 2, "virtual": 2}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_comes_back_the_same(kind, layout, tmp_path):
    write, parallel = LAYOUTS[layout]
    expected = save_as_nemo(kind, tmp_path / "source", write, **parallel)
    out = convert(tmp_path / "source", tmp_path / "out")
    torch.testing.assert_close(logits(out, INPUT_IDS), expected, atol=1e-4, rtol=0)


def test_gate_and_up_stored_apart_are_joined(tmp_path):
    def store_apart(tensors):
        key = "model.decoder.layers.mlp.linear_fc1.weight"
        tensors[f"{key}_w"], tensors[f"{key}_v"] = tensors.pop(key).chunk(2, dim=1)

    expected = save_as_nemo("llama", tmp_path / "source", write_torch_dist, store_apart)
    assert torch.equal(logits(convert(tmp_path / "source", tmp_path / "out"), INPUT_IDS), expected)


def test_a_tensor_saved_as_a_strided_view_is_read_by_its_strides(tmp_path):
    expected = save_as_nemo("llama", tmp_path / "source", write_per_rank)
    path = tmp_path / "source/model_weights.ckpt"
    state = {key: torch.cat([each, each]).t().contiguous().t()[len(each) :] for key, each in torch.load(path).items()}
    torch.save({"state_dict": state, "global_step": 7}, path)
    assert torch.equal(logits(convert(tmp_path / "source", tmp_path / "out"), INPUT_IDS), expected)


def test_an_output_layer_that_differs_from_its_tied_embedding_is_refused(tmp_path):
    save_as_nemo("llama", tmp_path / "source", write_zarr)
    edit_config(tmp_path / "source", share_embeddings_and_output_weights=None)
    with pytest.raises(CheckpointError, match="share_embeddings_and_output_weights=false"):
        convert(tmp_path / "source", tmp_path / "out")


def test_a_cast_that_overflows_is_refused(tmp_path):
    save_as_nemo(
        "llama", tmp_path / "source", write_zarr, lambda tensors: tensors["model.output_layer.weight"][3].fill_(1e6)
    )
    with pytest.raises(UnsupportedError, match="too large for float16"):
        convert(tmp_path / "source", tmp_path / "out", dtype="fp16")
