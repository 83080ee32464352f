"""Mixtral: a Mistral with a mixture of experts in place of each MLP."""

from nemoserve.checkpoint.weights.tensors import Shape
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import ATTENTION_AND_NORMS, HF_LAYER, MEGATRON_LAYER, gated_mlp
from nemoserve.families.traits import ALWAYS, EITHER, LLAMA_LIKE
from nemoserve.json_types import JsonObject


def _config(model: Architecture) -> JsonObject:
    assert model.experts is not None
    return {
        "rms_norm_eps": model.norm.epsilon,
        "sliding_window": model.attention.window,
        "num_local_experts": model.experts.total,
        "num_experts_per_tok": model.experts.per_token,
    }


def _router_shape(model: Architecture) -> Shape:
    assert model.experts is not None
    return (model.experts.total, model.hidden_size)


_ROUTER = Rule(f"{MEGATRON_LAYER}.mlp.router", (f"{HF_LAYER}.block_sparse_moe.gate",), _router_shape)
_EXPERTS = gated_mlp(
    MEGATRON_LAYER + ".mlp.experts.{expert}",
    HF_LAYER + ".block_sparse_moe.experts.{expert}",
    gate="w1",
    up="w3",
    down="w2",
)

MIXTRAL = Family(
    name="mixtral",
    hf_class="MixtralForCausalLM",
    allowed_traits={**LLAMA_LIKE, "num_moe_experts": ALWAYS, "window_size": EITHER},
    tensor_table=(*ATTENTION_AND_NORMS, _ROUTER, *_EXPERTS),
    own_config=_config,
    adds_bos=True,
)
