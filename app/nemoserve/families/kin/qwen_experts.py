"""The experts of Qwen3 MoE and Qwen3-Next, which may take the place of any layer's MLP."""

from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.traits import EITHER, SOFTMAX_ROUTING, AllowedTraits, dense_layers
from nemoserve.json_types import JsonObject

TRAITS: AllowedTraits = {
    **SOFTMAX_ROUTING,
    "moe_router_pre_softmax": EITHER,
    "moe_layer_freq": (False, "dense layers first", "dense layers among the others"),
}


def config(model: Architecture) -> JsonObject:
    return {
        "num_experts": model.routed.total,
        "num_experts_per_tok": model.routed.per_token,
        "moe_intermediate_size": model.routed.size,
        "norm_topk_prob": model.routed.normalised,
        "decoder_sparse_step": 1,
        "mlp_only_layers": dense_layers(model),
    }
