"""Nemotron: a zero-centred LayerNorm, a squared-ReLU MLP without a gate, and heads that are only partly rotated."""

from nemoserve.families.family import Family
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import ATTENTION_AND_NORMS, plain_mlp
from nemoserve.families.traits import EITHER
from nemoserve.json_types import JsonObject


def _config(model: Architecture) -> JsonObject:
    return {
        "norm_eps": model.norm.epsilon,
        "partial_rotary_factor": model.rope.fraction,
        "attention_bias": model.linear_bias,
        "mlp_bias": model.linear_bias,
    }


NEMOTRON = Family(
    name="nemotron",
    hf_class="NemotronForCausalLM",
    allowed_traits={
        "normalization": ("layernorm",),
        "activation": ("relu2",),
        "add_bias_linear": EITHER,
        "rotary_percent below 1": EITHER,
        "kv_channels other than hidden_size / heads": EITHER,
        "heads that do not divide hidden_size": EITHER,
    },
    tensor_table=ATTENTION_AND_NORMS + plain_mlp(up="up_proj", down="down_proj"),
    own_config=_config,
    zero_centered_gain=True,
    follows_tokenizer_on_bos=False,  # It is trained without BOS, whatever its tokenizer does.
)
