"""Phi-3: a Llama that keeps Q, K and V in one module, and gate and up in another. Only its class tells it apart."""

from nemoserve.checkpoint.model_code import NEMO
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import HF_ATTENTION, attention_norm, final_norm, fused_attention, mlp, mlp_norm
from nemoserve.families.traits import EITHER, LLAMA_LIKE, NEVER
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return [
        *attention_norm(model),
        *fused_attention(model, qkv=f"{HF_ATTENTION}.qkv_proj", output=f"{HF_ATTENTION}.o_proj"),
        *mlp_norm(model),
        *mlp(model, names=("gate_up_proj", "down_proj")),
        final_norm(model),
    ]


def _config(model: Architecture) -> JsonObject:
    return {
        "rms_norm_eps": model.norm.epsilon,
        "sliding_window": model.attention.window,
        "original_max_position_embeddings": model.positions.context_length,
    }


FAMILY = Family(
    name="phi3",
    hf_class="Phi3ForCausalLM",
    allowed_traits={**LLAMA_LIKE, "window_size": EITHER, "rope scaling": NEVER},
    presets=rf"{NEMO}phi3mini\.Phi3(Config(Mini)?|Model)",
    tensor_table=_tensor_table,
    own_config=_config,
    adds_bos=True,
)
