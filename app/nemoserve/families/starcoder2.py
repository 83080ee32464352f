"""StarCoder2: LayerNorm, and a GELU MLP without a gate."""

from nemoserve.families.family import Family
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import ATTENTION_AND_NORMS, plain_mlp
from nemoserve.families.traits import ANY_GELU, EITHER
from nemoserve.json_types import JsonObject


def _config(model: Architecture) -> JsonObject:
    return {
        "norm_epsilon": model.norm.epsilon,
        "use_bias": model.linear_bias,
        "sliding_window": model.attention.window,
    }


STARCODER2 = Family(
    name="starcoder2",
    hf_class="Starcoder2ForCausalLM",
    allowed_traits={
        "normalization": ("layernorm",),
        "activation": ANY_GELU,
        "add_bias_linear": EITHER,
        "window_size": EITHER,
    },
    tensor_table=ATTENTION_AND_NORMS + plain_mlp(up="c_fc", down="c_proj"),
    own_config=_config,
)
