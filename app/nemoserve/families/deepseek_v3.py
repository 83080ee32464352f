"""DeepSeek V3, and Moonlight and Kimi K2: a DeepSeek V2 whose experts are weighed by sigmoids."""

from nemoserve.families.family import Family
from nemoserve.families.kin import deepseek
from nemoserve.families.kin.latent_attention import LatentAttention
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.experts import GROUP_SCORE
from nemoserve.families.traits import GROUP_SCORE_ADVICE, SIGMOID_ROUTING
from nemoserve.json_types import JsonObject


def _config(model: Architecture) -> JsonObject:
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # Only vLLM needs to be told these.
    return deepseek.latent_config(model) | deepseek.experts_config(model) | routing


FAMILY = Family(
    name="deepseek_v3",
    hf_class="DeepseekV3ForCausalLM",
    allowed_traits={**deepseek.LATENT_TRAITS, **SIGMOID_ROUTING},
    advice={GROUP_SCORE: GROUP_SCORE_ADVICE},
    own_settings=(LatentAttention,),
    presets=deepseek.PRESETS,
    tensor_table=deepseek.tensor_table,
    can_tie_embeddings=False,
    own_config=_config,
    omitted_config_keys=("head_dim",),
    adds_bos=True,
)
