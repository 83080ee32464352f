"""Megatron's GPT itself, for the combinations of settings that no standard class computes.

The model class is nemoserve's own, and is in `engine.vllm_internals.megatron_gpt`.
"""

from nemoserve.checkpoint.model_code import BRIDGE, NEMO, nvidia_classes
from nemoserve.families.falcon import PARALLEL_LAYER, ParallelLayer
from nemoserve.families.family import Family
from nemoserve.families.kin.layer_shapes import SHAPES_KEY, LayerShapes
from nemoserve.families.megatron_gpt.config import CLASS_NAME, MODEL_TYPE, own_config
from nemoserve.families.megatron_gpt.tensors import tensor_table
from nemoserve.families.olmoe import WIDE_NORMS, WideQkNorms
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.experts import GROUP_SCORE
from nemoserve.families.traits import ANY_GELU, ANY_HEAD_SIZE, ANY_VALUE, EITHER

_FREE_TRAITS = (
    "a reward head",
    "add_bias_linear",
    "add_qkv_bias alone",
    "apply_embedding_scaling",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "gated_linear_unit",
    "moe_router_enable_expert_bias",
    "moe_router_pre_softmax",
    "moe_router_topk_scaling_factor",
    "no_rope_freq",
    "norms after the attention and the MLP",
    "num_moe_experts",
    "qk_layernorm",
    "rotary_interleaved",
    "rotary_percent below 1",
    "softmax_scale",
    "two values of rotary_base",
    "window_attn_skip_freq",
    "window_size",
    PARALLEL_LAYER,
    SHAPES_KEY,
    WIDE_NORMS,
)
_NEEDS_NEMOSERVE = (
    f"The folder's model class, {CLASS_NAME}, is nemoserve's own. transformers does not load it. `vllm serve` does, "
    "wherever nemoserve is installed beside vLLM."
)


def _limits(model: Architecture) -> dict[str, bool]:
    """vLLM's kernels for experts set the first two. Training either refuses the others, or ignores a part of them."""
    experts = model.experts
    has_odd_activation = not model.mlp.gated or model.mlp.activation == "relu2"
    is_parallel = model.optional(ParallelLayer) is not None
    has_wide_norms = model.optional(WideQkNorms) is not None
    return {
        "experts with biases": experts is not None and model.linear_bias,
        "experts that are not SwiGLU or GeGLU": experts is not None and has_odd_activation,
        "an expert bias with a softmax router": (
            experts is not None and experts.has_selection_bias and experts.score_function == "softmax"
        ),
        "experts, or a parallel layer, among layers of their own shapes": (
            model.optional(LayerShapes) is not None and (experts is not None or is_parallel)
        ),
        "biases or experts in Falcon's layer": is_parallel and (model.linear_bias or experts is not None),
        "a norm over all heads with fewer KV groups than heads": (
            has_wide_norms and model.attention.kv_groups != model.attention.heads
        ),
    }


FAMILY = Family(
    name=MODEL_TYPE,
    hf_class=CLASS_NAME,
    is_standard=False,
    allowed_traits={
        **ANY_HEAD_SIZE,
        **dict.fromkeys(_FREE_TRAITS, EITHER),
        "normalization": ("rmsnorm", "layernorm"),
        "activation": ("silu", "relu2", *ANY_GELU),
        "position_embedding_type": ("rope", "learned_absolute", "alibi", "none"),
        "rope scaling": (False, "linear", "llama3", "yarn"),
        "moe_router_score_function": (False, "softmax", "sigmoid"),
        "moe_layer_freq": ANY_VALUE,
        "moe_shared_expert_intermediate_size": ANY_VALUE,
        GROUP_SCORE: ANY_VALUE,
    },
    limits=_limits,
    notes=lambda model: [_NEEDS_NEMOSERVE],
    own_settings=(LayerShapes,),
    presets="|".join(
        (
            nvidia_classes("Llama33NemotronSuper49B|Llama31NemotronUltra253B|LlamaNemotronHeterogeneous"),
            rf"({NEMO}|{BRIDGE})[\w.]+\.heterogeneous_layer_spec",
        )
    ),
    tensor_table=tensor_table,
    own_config=own_config,
)
