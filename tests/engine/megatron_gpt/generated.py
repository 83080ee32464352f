"""Checkpoints with random weights, each with settings that no reference has."""

import json

from tests.engine.megatron_gpt.plain_megatron import DEFAULTS, PlainMegatron
from tests.support.megatron_weights import with_weights
from tests.support.references import Reference, edit_config

TOKEN_IDS = list(range(3, 480, 10))
_EXPERTS = {"num_moe_experts": 8, "moe_ffn_hidden_size": 64}
_GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 2, "moe_router_topk": 4}
_SIGMOID = {"moe_router_score_function": "sigmoid"}
SETTINGS = {
    "a softmax scale": {"softmax_scale": 0.4},
    "no positions": {"position_embedding_type": "none"},
    "layers without RoPE": {"no_rope_freq": 2},
    "learned positions with GQA and RMSNorm": {"position_embedding_type": "learned_absolute"},
    "gated squared ReLU with biases": {"activation_func": "squared_relu", "add_bias_linear": True},
    "SiLU with no gate, and a window": {"gated_linear_unit": False, "window_size": [7, 0]},
    "zero-centred LayerNorm on Q and K": {
        "normalization": "LayerNorm",
        "layernorm_zero_centered_gamma": True,
        "qk_layernorm": True,
    },
    "GeGLU experts in every other layer": _EXPERTS | {"activation_func": "gelu", "moe_layer_freq": 2},
    "groups of experts, with the softmax last": _EXPERTS | _GROUPS | {"moe_router_topk_scaling_factor": 2.5},
    "groups of experts, with the softmax first": _EXPERTS | _GROUPS | {"moe_router_pre_softmax": True},
    "one expert by sigmoid, and a shared one": (
        _EXPERTS | _SIGMOID | {"moe_router_topk": 1, "moe_shared_expert_intermediate_size": 96}
    ),
}
_LINEAR, _ABSENT = {"replace_with_linear": True}, {"no_op": True}
_BLOCKS = [
    {"attention": _ABSENT, "ffn": _LINEAR},
    {"attention": {"num_query_groups": 1}, "ffn": {"ffn_hidden_size": 64}},
    {"attention": _LINEAR, "ffn": _ABSENT},
    {"attention": {"num_query_groups": 2}, "ffn": {"ffn_hidden_size": 256}},
]


def with_settings(settings, folder):
    """Returns a NeMo 2 checkpoint, and its logits for TOKEN_IDS."""
    model = PlainMegatron(settings)
    logits = model.logits(TOKEN_IDS)
    return _saved_as_nemo2(model, folder), logits


def with_linear_replacements(folder):
    model = PlainMegatron({"num_layers": len(_BLOCKS)}, blocks=_BLOCKS)
    logits = model.logits(TOKEN_IDS)
    blocks = [
        {"attention": {"num_query_groups": None} | block["attention"], "ffn": {"ffn_hidden_size": None} | block["ffn"]}
        for block in _BLOCKS
    ]
    encoded = json.dumps({"block_configs": blocks})
    return edit_config(_saved_as_nemo2(model, folder), heterogeneous_layers_config_encoded_json=encoded), logits


def with_alibi(folder, *, layer_scaling):
    """Only NeMo 1's older GPT has ALiBi. Its six heads are no power of two."""
    shape = {"num_attention_heads": 6, "kv_channels": 32, "position_embedding_type": "alibi"}
    model = PlainMegatron(shape | {"num_query_groups": 6}, query_key_layer_scaling=layer_scaling)
    logits = model.logits(TOKEN_IDS)
    tensors = {
        f"model.language_model.{name.replace('decoder.', 'encoder.')}": tensor for name, tensor in model.tensors.items()
    }
    source = with_weights(Reference("nemo1-premcore-gpt2b"), folder, tensors)
    return edit_config(source, **shape, normalization="rmsnorm", apply_query_key_layer_scaling=layer_scaling), logits


def _saved_as_nemo2(model, folder):
    settings = {name: getattr(model.config, name) for name in DEFAULTS}
    settings["activation_func"] = {"_target_": f"torch.nn.functional.{model.config.activation_func}", "_call_": False}
    source = with_weights(Reference("nemo2-gpt-mix-tp2"), folder, model.tensors)
    return edit_config(source, **settings, tensor_model_parallel_size=1)
