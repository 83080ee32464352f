"""StableLM, whose class takes NVIDIA's GPT-2B: LayerNorm and SwiGLU, with heads that are only partly rotated."""

from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import llama_decoder, mlp
from nemoserve.families.traits import ALWAYS, EITHER
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + mlp(model)


def _config(model: Architecture) -> JsonObject:
    return {
        "layer_norm_eps": model.norm.epsilon,
        "partial_rotary_factor": model.positions.fraction,
        "use_qkv_bias": model.attention.qkv_bias,
    }


FAMILY = Family(
    name="stablelm",
    hf_class="StableLmForCausalLM",
    allowed_traits={
        "normalization": ("layernorm",),
        "activation": ("silu",),
        "gated_linear_unit": ALWAYS,
        "add_qkv_bias alone": EITHER,
        "rotary_percent below 1": EITHER,
    },
    tensor_table=_tensor_table,
    own_config=_config,
    follows_tokenizer_on_bos=False,  # NeMo's GPT is trained without BOS, whatever its tokenizer does.
)
