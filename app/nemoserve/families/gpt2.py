"""GPT-2, which is what Megatron builds by default: learned positions, LayerNorm, GELU and biases."""

from dataclasses import replace

from nemoserve.families.family import ROPE_KEYS, Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import attention_norm, final_norm, fused_attention, mlp, mlp_norm
from nemoserve.families.traits import ALWAYS, ANY_GELU
from nemoserve.json_types import JsonObject

_LAYER = "transformer.h.{layer}"


def _tensor_table(model: Architecture) -> list[Rule]:
    linear_layers = [
        *fused_attention(model, qkv=f"{_LAYER}.attn.c_attn", output=f"{_LAYER}.attn.c_proj"),
        *mlp(model, f"{_LAYER}.mlp", names=("c_fc", "c_proj")),
    ]
    return [
        *attention_norm(model, f"{_LAYER}.ln_1"),
        *mlp_norm(model, f"{_LAYER}.ln_2"),
        *(replace(rule, transposed=True) for rule in linear_layers),  # The class has Conv1D modules for them.
        final_norm(model, "transformer.ln_f"),
        Rule(
            "embedding.position_embeddings", ("transformer.wpe",), (model.positions.context_length, model.hidden_size)
        ),
    ]


def _config(model: Architecture) -> JsonObject:
    return {
        "n_layer": len(model.layers),
        "n_embd": model.hidden_size,
        "n_head": model.attention.heads,
        "n_inner": model.mlp.size,
        "n_positions": model.positions.context_length,
        "activation_function": model.mlp.activation,
        "layer_norm_epsilon": model.norm.epsilon,
    }


FAMILY = Family(
    name="gpt2",
    hf_class="GPT2LMHeadModel",
    allowed_traits={
        "normalization": ("layernorm",),
        "activation": ANY_GELU,
        "add_bias_linear": ALWAYS,
        "position_embedding_type": ("learned_absolute",),
    },
    limits=lambda model: {"num_query_groups below the heads": model.attention.kv_groups != model.attention.heads},
    tensor_table=_tensor_table,
    embedding_name="transformer.wte.weight",
    own_config=_config,
    omitted_config_keys=(
        *ROPE_KEYS,
        *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
        *("hidden_act", "max_position_embeddings"),
    ),
)
