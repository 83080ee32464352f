"""Nemotron: a zero-centred LayerNorm, a squared-ReLU MLP without a gate, and heads that are only partly rotated."""

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import llama_decoder, mlp
from nemoserve.families.traits import ANY_HEAD_SIZE, EITHER
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + mlp(model)


def _config(model: Architecture) -> JsonObject:
    return {
        "norm_eps": model.norm.epsilon,
        "partial_rotary_factor": model.positions.fraction,
        "attention_bias": model.linear_bias,
        "mlp_bias": model.linear_bias,
    }


FAMILY = Family(
    name="nemotron",
    hf_class="NemotronForCausalLM",
    allowed_traits={
        "a reward head": EITHER,
        **ANY_HEAD_SIZE,
        "normalization": ("layernorm",),
        "activation": ("relu2",),
        "add_bias_linear": EITHER,
        "rotary_percent below 1": EITHER,
    },
    presets=nvidia_classes("Nemotron[34]?"),
    tensor_table=_tensor_table,
    zero_centered_gain=True,
    own_config=_config,
    follows_tokenizer_on_bos=False,  # It is trained without BOS, whatever its tokenizer does.
)
