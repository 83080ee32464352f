"""StarCoder2: LayerNorm, and a GELU MLP without a gate."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import llama_decoder, mlp
from nemoserve.families.traits import ANY_GELU, EITHER
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + mlp(model, names=("c_fc", "c_proj"))


def _config(model: Architecture) -> JsonObject:
    return {
        "norm_epsilon": model.norm.epsilon,
        "use_bias": model.linear_bias,
        "sliding_window": model.attention.window,
    }


FAMILY = Family(
    name="starcoder2",
    hf_class="Starcoder2ForCausalLM",
    allowed_traits={
        "normalization": ("layernorm",),
        "activation": ANY_GELU,
        "add_bias_linear": EITHER,
        "window_size": EITHER,
    },
    presets=nvidia_classes("Starcoder2?"),
    tensor_table=_tensor_table,
    own_config=_config,
)
