"""Other sizes and parallel layouts: a transformers model is saved as Megatron would, and must come back the same."""

import shutil
from typing import NamedTuple

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.megatron_writer import write_per_rank, write_torch_dist, write_zarr
from nemoserve import convert
from nemoserve.errors import CheckpointError, UnsupportedError
from tests.support.references import CHECKPOINTS, edit_config, load_in_transformers, logits

VOCABULARY = 512
PADDING_ROWS = 128
LAYERS = 4
INPUT_IDS = torch.arange(3, 403, 10)[None]
SIZES = {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 4, "intermediate_size": 40}


class Model(NamedTuple):
    """A transformers model, and what NeMo 1 would record of it beyond the sizes."""

    model_type: str
    hf_config: dict
    recorded: dict


MODELS = {
    "llama": Model("llama", hf_config={}, recorded={}),
    "pruned llama": Model("llama", hf_config={"head_dim": 16}, recorded={"kv_channels": 16}),
    "heads that do not divide": Model(
        "mistral", hf_config={"hidden_size": 40, "head_dim": 8, "sliding_window": None}, recorded={"kv_channels": 8}
    ),
    "llama with biases": Model("llama", hf_config={"attention_bias": True, "mlp_bias": True}, recorded={"bias": True}),
    "linear rope": Model(
        "llama",
        hf_config={"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}},
        recorded={"seq_len_interpolation_factor": 4},
    ),
    "mixtral": Model(
        "mixtral",
        hf_config={"num_local_experts": 5, "num_experts_per_tok": 3},
        recorded={"num_moe_experts": 5, "moe_router_topk": 3, "rotary_base": 1e6},
    ),
    "qwen2": Model("qwen2", hf_config={}, recorded={"qkv_bias": True}),
    "qwen3": Model("qwen3", hf_config={"head_dim": 8}, recorded={"qk_layernorm": True, "kv_channels": 8}),
    "exact-gelu gemma": Model(
        "gemma",
        hf_config={"head_dim": 8, "hidden_act": "gelu_python"},
        recorded={
            "kv_channels": 8,
            "activation": "geglu",
            "apply_embedding_scaling": True,
            "layernorm_zero_centered_gamma": True,
        },
    ),
    "tied starcoder2": Model(
        "starcoder2",
        hf_config={"sliding_window": 7},
        recorded={
            "normalization": "layernorm",
            "activation": "gelu",
            "openai_gelu": True,
            "bias": True,
            "window_size": [6, 0],
        },
    ),
    "nemotron": Model(
        "nemotron",
        hf_config={},
        recorded={"normalization": "layernorm1p", "activation": "squared-relu", "rotary_percentage": 0.5},
    ),
}
# Each of Megatron's tensors in a layer, and the transformers tensors that it joins. `{}` is "weight" or "bias".
# A row counts for the models that have those tensors, and a later row wins over an earlier one.
LAYER_TENSORS = [
    ("self_attention.linear_qkv.layer_norm_{}", ["input_layernorm.{}"]),
    ("self_attention.linear_qkv.{}", ["self_attn.q_proj.{}", "self_attn.k_proj.{}", "self_attn.v_proj.{}"]),
    ("self_attention.q_layernorm.{}", ["self_attn.q_norm.{}"]),
    ("self_attention.k_layernorm.{}", ["self_attn.k_norm.{}"]),
    ("self_attention.linear_proj.{}", ["self_attn.o_proj.{}"]),
    ("mlp.linear_fc1.layer_norm_{}", ["post_attention_layernorm.{}"]),
    ("mlp.linear_fc1.{}", ["mlp.up_proj.{}"]),
    ("mlp.linear_fc1.{}", ["mlp.gate_proj.{}", "mlp.up_proj.{}"]),
    ("mlp.linear_fc1.{}", ["mlp.c_fc.{}"]),
    ("mlp.linear_fc2.{}", ["mlp.down_proj.{}"]),
    ("mlp.linear_fc2.{}", ["mlp.c_proj.{}"]),
    ("mlp.router.{}", ["mlp.gate.{}"]),
    ("mlp.experts.experts.linear_fc1.weight", ["mlp.experts.gate_up_proj"]),
    ("mlp.experts.experts.linear_fc2.weight", ["mlp.experts.down_proj"]),
]


def megatron_tensors(model):
    """Return a transformers model's tensors as Megatron stores them, with all layers stacked under one key."""
    weights = model.state_dict()
    config = model.config

    def joined(layer, names):
        parts = [weights[f"model.layers.{layer}.{name}"] for name in names]
        if "q_proj" not in names[0]:
            return torch.cat(parts)
        # This is the way Megatron computes: by viewing the fused rows as KV groups.
        by_group = [part.unflatten(0, (config.num_key_value_heads, -1)) for part in parts]
        return torch.cat(by_group, dim=1).flatten(0, 1)

    tensors = {}
    for parameter in ("weight", "bias"):
        for megatron_name, hf_patterns in LAYER_TENSORS:
            names = [pattern.format(parameter) for pattern in hf_patterns]
            if all(f"model.layers.0.{name}" in weights for name in names):
                stacked = torch.stack([joined(layer, names) for layer in range(LAYERS)])
                tensors[f"model.decoder.layers.{megatron_name.format(parameter)}"] = stacked
        if f"model.norm.{parameter}" in weights:
            tensors[f"model.decoder.final_layernorm.{parameter}"] = weights[f"model.norm.{parameter}"]
    padding = torch.randn(PADDING_ROWS, config.hidden_size)
    tensors["model.embedding.word_embeddings.weight"] = torch.cat([weights["model.embed_tokens.weight"], padding])
    if not config.tie_word_embeddings:
        tensors["model.output_layer.weight"] = torch.cat([weights["lm_head.weight"], padding])
    return tensors


def random_model(kind):
    torch.manual_seed(0)
    options = SIZES | MODELS[kind].hf_config
    config = AutoConfig.for_model(MODELS[kind].model_type, vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **options)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    return model


def save_as_nemo(kind, folder, write, alter=lambda tensors: None, **layout):
    """Save a random model as a NeMo 1 checkpoint, after `alter` has changed its tensors, and return its logits."""
    model = random_model(kind)
    config = model.config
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
    } | MODELS[kind].recorded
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


def assert_has_the_weights_of(kind, converted):
    """Logits would not do for an exact comparison: their last bits depend on where the weights lie in memory."""
    found = load_in_transformers(converted).state_dict()
    torch.testing.assert_close(found, random_model(kind).state_dict(), atol=0, rtol=0)


def test_gate_and_up_stored_apart_are_joined(tmp_path):
    def store_apart(tensors):
        key = "model.decoder.layers.mlp.linear_fc1.weight"
        tensors[f"{key}_w"], tensors[f"{key}_v"] = tensors.pop(key).chunk(2, dim=1)

    save_as_nemo("llama", tmp_path / "source", write_torch_dist, store_apart)
    assert_has_the_weights_of("llama", convert(tmp_path / "source", tmp_path / "out"))


def test_a_tensor_saved_as_a_strided_view_is_read_by_its_strides(tmp_path):
    save_as_nemo("llama", tmp_path / "source", write_per_rank)
    path = tmp_path / "source/model_weights.ckpt"

    def as_strided_view(tensor):
        """The same values, in column-major order and at an offset into a larger storage."""
        doubled = torch.cat([tensor, tensor])
        return doubled.t().contiguous().t()[len(tensor) :]

    state = {key: as_strided_view(tensor) for key, tensor in torch.load(path).items()}
    torch.save({"state_dict": state, "global_step": 7}, path)
    assert_has_the_weights_of("llama", convert(tmp_path / "source", tmp_path / "out"))


def test_an_output_layer_that_differs_from_its_tied_embedding_is_refused(tmp_path):
    save_as_nemo("llama", tmp_path / "source", write_zarr)
    edit_config(tmp_path / "source", share_embeddings_and_output_weights=None)
    with pytest.raises(CheckpointError, match="share_embeddings_and_output_weights=false"):
        convert(tmp_path / "source", tmp_path / "out")


def test_a_cast_that_overflows_is_refused(tmp_path):
    def enlarge_one_row(tensors):
        tensors["model.output_layer.weight"][3].fill_(1e6)

    save_as_nemo("llama", tmp_path / "source", write_zarr, enlarge_one_row)
    with pytest.raises(UnsupportedError, match="too large for float16"):
        convert(tmp_path / "source", tmp_path / "out", dtype="fp16")
