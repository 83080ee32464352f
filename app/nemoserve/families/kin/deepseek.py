"""The layers of DeepSeek V2 and V3. GLM-4.5 and Nemotron 3 have taken over their experts."""

from nemoserve.checkpoint.model_code import BRIDGE, nvidia_classes
from nemoserve.families.kin.latent_attention import LatentAttention
from nemoserve.families.rules import Rule, fused_norm, in_layers_with
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.layers import Part
from nemoserve.families.shared_rules import (
    HF_ATTENTION,
    MEGATRON_ATTENTION,
    attention_norm,
    experts,
    final_norm,
    mlp,
    mlp_norm,
    shared_expert,
)
from nemoserve.families.traits import ALWAYS, LLAMA_LIKE, NEVER, AllowedTraits, dense_layers
from nemoserve.json_types import JsonObject

LATENT_TRAITS: AllowedTraits = {
    **LLAMA_LIKE,
    "multi_latent_attention": ALWAYS,
    "qk_layernorm": ALWAYS,  # Here it means the norms of the latents.
    "rope scaling": NEVER,  # Latent attention has keys of its own for that.
    "moe_layer_freq": (False, "dense layers first"),
    "moe_shared_expert_intermediate_size": ("a multiple of an expert's",),
}
PRESETS = "|".join(
    (
        nvidia_classes("DeepSeek(V2(Lite)?|V3)?|Moonlight|KimiK2"),
        rf"{BRIDGE}deepseek\.attention\.get_deepseek_decoder_block_spec",
    )
)


def tensor_table(model: Architecture) -> list[Rule]:
    attention_rules = attention_norm(model) + in_layers_with(Part.ATTENTION, _latent_attention(model))
    mlp_rules = mlp_norm(model) + mlp(model) + experts(model) + shared_expert(model)
    return [*attention_rules, *mlp_rules, final_norm(model)]


def _latent_attention(model: Architecture) -> list[Rule]:
    """No rows need reordering, since both sides keep each head's parts together and rotate neighbouring pairs."""
    latent = model.own(LatentAttention)
    heads = model.attention.heads
    hidden_size = model.hidden_size

    def projection(source: str, target: str, rows: int, columns: int) -> Rule:
        return Rule(f"{MEGATRON_ATTENTION}.{source}", (f"{HF_ATTENTION}.{target}",), (rows, columns))

    def latent_norm(source: str, target: str, size: int) -> Rule:
        return fused_norm(model, f"{MEGATRON_ATTENTION}.{source}", f"{HF_ATTENTION}.{target}", size)

    query_rows = heads * (latent.plain_head_size + latent.rotary_head_size)
    if latent.query_rank is None:
        queries = [projection("linear_q_proj", "q_proj", query_rows, hidden_size)]
    else:
        queries = [
            projection("linear_q_down_proj", "q_a_proj", latent.query_rank, hidden_size),
            latent_norm("linear_q_up_proj", "q_a_layernorm", latent.query_rank),
            projection("linear_q_up_proj", "q_b_proj", query_rows, latent.query_rank),
        ]
    key_and_value_rows = heads * (latent.plain_head_size + latent.value_head_size)
    return [
        *queries,
        projection("linear_kv_down_proj", "kv_a_proj_with_mqa", latent.kv_rank + latent.rotary_head_size, hidden_size),
        latent_norm("linear_kv_up_proj", "kv_a_layernorm", latent.kv_rank),
        projection("linear_kv_up_proj", "kv_b_proj", key_and_value_rows, latent.kv_rank),
        projection("linear_proj", "o_proj", hidden_size, heads * latent.value_head_size),
    ]


def latent_config(model: Architecture) -> JsonObject:
    latent = model.own(LatentAttention)
    return {
        "rms_norm_eps": model.norm.epsilon,
        "num_key_value_heads": model.attention.heads,
        "attention_bias": False,
        "q_lora_rank": latent.query_rank,
        "kv_lora_rank": latent.kv_rank,
        "qk_nope_head_dim": latent.plain_head_size,
        "qk_rope_head_dim": latent.rotary_head_size,
        "v_head_dim": latent.value_head_size,
        "rope_scaling": latent.yarn,
    }


def experts_config(model: Architecture) -> JsonObject:
    routed = model.routed
    return {
        "n_routed_experts": routed.total,
        "num_experts_per_tok": routed.per_token,
        "moe_intermediate_size": routed.size,
        "n_shared_experts": routed.shared_size // routed.size,
        "first_k_dense_replace": len(dense_layers(model)),
        "norm_topk_prob": routed.normalised,
        "routed_scaling_factor": routed.scaling,
        "n_group": routed.groups.total if routed.groups else 1,
        "topk_group": routed.groups.per_token if routed.groups else 1,
        "num_nextn_predict_layers": 0,
    }
