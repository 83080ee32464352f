"""DeepSeek V2: latent attention, and experts that are weighed by a softmax beside some that take every token."""

from nemoserve.families.family import Family
from nemoserve.families.kin import deepseek
from nemoserve.families.kin.latent_attention import LatentAttention
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.experts import GROUP_SCORE
from nemoserve.families.traits import ALWAYS, EITHER, GROUP_SCORE_ADVICE, NEVER, SOFTMAX_ROUTING
from nemoserve.json_types import JsonObject


def _config(model: Architecture) -> JsonObject:
    method = "group_limited_greedy" if model.routed.groups else "greedy"
    routing = {"topk_method": method, "scoring_func": "softmax"}
    return deepseek.latent_config(model) | deepseek.experts_config(model) | routing


FAMILY = Family(
    name="deepseek_v2",
    hf_class="DeepseekV2ForCausalLM",
    allowed_traits={
        **deepseek.LATENT_TRAITS,
        **SOFTMAX_ROUTING,
        "heads that do not divide hidden_size": NEVER,
        "moe_router_pre_softmax": ALWAYS,  # transformers never renormalises.
        "moe_router_topk_scaling_factor": EITHER,
        GROUP_SCORE: (False, "1"),
    },
    advice={GROUP_SCORE: GROUP_SCORE_ADVICE},
    own_settings=(LatentAttention,),
    presets=deepseek.PRESETS,
    tensor_table=deepseek.tensor_table,
    can_tie_embeddings=False,
    own_config=_config,
    omitted_config_keys=("head_dim",),
    adds_bos=True,
)
