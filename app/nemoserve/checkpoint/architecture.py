"""The function that a model computes, read from its training config."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from nemoserve.checkpoint.retrieval import EMBEDDER_CLASS, RERANKER_CLASS, Retrieval, read_retrieval
from nemoserve.checkpoint.training_config import TrainingConfig, count, flag, number, text
from nemoserve.checkpoint.weights.inventory import pre_mcore_error
from nemoserve.errors import CheckpointError, UnsupportedError

# Settings that change the function in ways that no supported family has, with their harmless values besides null.
_INEXPRESSIBLE: dict[str, tuple[Any, ...]] = {
    "activation_func_clamp_value": (),
    "apply_residual_connection_post_layernorm": (False,),
    "attention_output_gate": (False,),
    "attn_logit_softcapping": (0,),
    "experimental_attention_variant": (),
    "final_logit_softcapping": (0,),
    "glu_linear_offset": (0,),
    "headscale": (False,),
    "heterogeneous_block_specs": (False,),
    "is_hybrid_model": (False,),
    "mrope_section": (),
    "mtp_num_layers": (0,),
    "multi_latent_attention": (False,),
    "no_rope_freq": (),
    "qk_l2_norm": (False,),
    "query_pre_attn_scalar": (),
    "rotary_interleaved": (False,),
    "rotary_scaling_factor": (1,),
    "softmax_scale": (),
    "softmax_type": ("vanilla",),
    "transformer_block_type": ("pre_ln",),
    "use_mup": (False,),
    "window_attn_skip_freq": (),
}
_INEXPRESSIBLE_WITH_EXPERTS: dict[str, tuple[Any, ...]] = {
    "moe_apply_probs_on_input": (False,),
    "moe_latent_size": (),
    "moe_layer_freq": (1,),
    "moe_router_enable_expert_bias": (False,),
    "moe_router_group_topk": (),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_limited_devices": (),
    "moe_router_topk_scaling_factor": (1,),
    "moe_shared_expert_intermediate_size": (0,),
}
_ACTIVATIONS = {
    "swiglu": "silu",
    "silu": "silu",
    "squared-relu": "relu2",
    "squared_relu": "relu2",
    "gelu": "gelu",
    "geglu": "gelu",
    "openai_gelu": "gelu_pytorch_tanh",
    "fast_gelu": "gelu_pytorch_tanh",
}


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden_size: int
    heads: int
    kv_groups: int
    head_size: int
    ffn_size: int
    context_length: int
    tied: bool
    norm: str  # "rmsnorm" or "layernorm"
    norm_epsilon: float
    zero_centered_gain: bool
    activation: str  # In Hugging Face's spelling.
    gated: bool
    linear_bias: bool
    qkv_bias: bool
    qk_norm: bool
    scaled_embeddings: bool
    rope_base: float
    rotary_fraction: float
    rope_scaling: dict[str, Any] | None
    window: int | None  # Tokens seen, the current one included.
    experts: int
    experts_per_token: int
    retrieval: Retrieval | None = None  # None for a generator.


def refuse_other_models(settings: TrainingConfig) -> None:
    """Name what a checkpoint is before its settings are found wanting one by one."""
    model_class = settings.model_class
    if re.search(r"\.(asr|tts|audio|speechlm\d?)\.", model_class) or settings.peek("preprocessor")[1]:
        raise UnsupportedError(
            f"This is a speech model ({model_class or 'it has an audio preprocessor'}). "
            "nemoserve serves language models only; run it with NeMo or Riva."
        )
    if re.search(r"Embedding|Re[Rr]anker", model_class) and not model_class.endswith((EMBEDDER_CLASS, RERANKER_CLASS)):
        raise UnsupportedError(
            f"This embedding or reranking model ({model_class}) is not supported. Of those, NeMo 2's "
            "LlamaEmbeddingModel and ReRankerModel are. Serve it with NeMo."
        )
    if settings.dialect == "NeMo 1":
        if model_class and not re.search(r"\.(Megatron)?GPT\w*Model$", model_class):
            raise UnsupportedError(
                f"{model_class} is not supported. Of NeMo 1's models, only MegatronGPTModel's kin are."
            )
        settings.require(count, "num_layers")
        if not settings.get(flag, "mcore_gpt", default=False):
            raise pre_mcore_error()


def read_architecture(settings: TrainingConfig) -> Architecture:
    nemo1 = settings.dialect == "NeMo 1"
    _refuse_inexpressible(settings, _INEXPRESSIBLE)
    if (positions := settings.get(text, "position_embedding_type", default="learned_absolute")) != "rope":
        raise _inexpressible("position_embedding_type", positions)
    hidden_size, heads = settings.require(count, "hidden_size"), settings.require(count, "num_attention_heads")
    kv_groups = settings.get(count, "num_query_groups", default=heads)
    if heads % kv_groups:
        raise CheckpointError(
            f"num_query_groups ({kv_groups}) does not divide the {heads} heads. Correct it with `--set`."
        )
    experts, experts_per_token = _experts(settings)
    ffn_names = ("moe_ffn_hidden_size", "ffn_hidden_size") if experts else ("ffn_hidden_size",)
    norm = settings.get(text, "normalization", default="layernorm").lower()
    if norm not in ("rmsnorm", "layernorm", "layernorm1p"):
        raise _inexpressible("normalization", norm)
    activation, gated = _activation(settings)
    linear_bias = settings.get(flag, *(("bias", "add_bias_linear") if nemo1 else ("add_bias_linear",)), default=True)
    return Architecture(
        layers=settings.require(count, "num_layers"),
        hidden_size=hidden_size,
        heads=heads,
        kv_groups=kv_groups,
        head_size=settings.get(count, "kv_channels", default=hidden_size // heads),
        ffn_size=settings.get(count, *ffn_names, default=4 * hidden_size),
        context_length=_context_length(settings),
        tied=settings.get(flag, "share_embeddings_and_output_weights", default=True),
        norm=norm.removesuffix("1p"),
        norm_epsilon=settings.get(number, "layernorm_epsilon", default=1e-5),
        zero_centered_gain=settings.get(flag, "layernorm_zero_centered_gamma", default=False) or norm == "layernorm1p",
        activation=activation,
        gated=gated,
        linear_bias=linear_bias,
        qkv_bias=settings.get(flag, "add_qkv_bias", "qkv_bias", default=False) or linear_bias,
        qk_norm=settings.get(flag, "qk_layernorm", default=False),
        # In the newer dialects Gemma's class does this, and no key says so.
        scaled_embeddings=settings.get(flag, "apply_embedding_scaling", default=".Gemma" in settings.model_class),
        rope_base=settings.get(number, "rotary_base", default=10000.0),
        rotary_fraction=settings.get(number, "rotary_percent", "rotary_percentage", default=1.0),
        rope_scaling=_rope_scaling(settings),
        window=_window(settings),
        experts=experts,
        experts_per_token=experts_per_token,
        retrieval=read_retrieval(settings),
    )


def _refuse_inexpressible(settings: TrainingConfig, harmless: dict[str, tuple[Any, ...]]) -> None:
    for name, values in harmless.items():
        value = settings.peek(name)[1]
        if value is not None and value not in values:
            raise _inexpressible(name, value)


def _inexpressible(name: str, value: Any) -> UnsupportedError:
    return UnsupportedError(
        f"The model was trained with {name}={reprlib.repr(value)}, which no supported family can express, so its "
        f"answers would change. If the record is wrong, correct it with `--set {name}=VALUE` or `overrides`."
    )


def _context_length(settings: TrainingConfig) -> int:
    names = ("seq_length", "max_position_embeddings", "encoder_seq_length")
    # Where a config has several, the smaller is only the length of the training samples.
    lengths = {name: value for name in names if type(value := settings.peek(name)[1]) is int}
    return settings.require(count, *sorted(names, key=lambda name: -lengths.get(name, 0)))


def _activation(settings: TrainingConfig) -> tuple[str, bool]:
    nemo1 = settings.dialect == "NeMo 1"
    key = "activation" if nemo1 else "activation_func"
    recorded = settings.get(text, key, default="gelu")
    name = recorded.rsplit(".", 1)[-1].removeprefix("fast-")
    if name not in _ACTIVATIONS:
        raise _inexpressible(key, recorded)
    gated = name.endswith("glu") if nemo1 else settings.get(flag, "gated_linear_unit", default=False)
    activation = _ACTIVATIONS[name]
    if activation == "gelu":  # Megatron's fused kernel is the tanh form.
        tanh = [
            settings.get(flag, "openai_gelu", default=False),
            settings.get(flag, "bias_activation_fusion", default=nemo1),
        ]
        activation = "gelu_pytorch_tanh" if any(tanh) else "gelu"
    return activation, gated


def _rope_scaling(settings: TrainingConfig) -> dict[str, Any] | None:
    factor_names = ("scale_factor", "rope_scaling_factor")
    # NeMo 2 writes these keys only for the classes that apply them; the other dialects have a switch.
    applied_by_class = settings.dialect != "NeMo 1" and settings.peek("scale_factor")[1] is not None
    llama3 = applied_by_class or settings.get(flag, "scale_positional_embedding", "rope_scaling", default=False)
    linear = settings.get(number, "seq_len_interpolation_factor", default=None)
    if linear not in (None, 1.0):
        if llama3:
            raise _inexpressible("seq_len_interpolation_factor", linear)
        return {"rope_type": "linear", "factor": linear}
    if not llama3:
        return None
    return {
        "rope_type": "llama3",
        "factor": settings.get(number, *factor_names, default=8.0),
        "low_freq_factor": settings.get(number, "low_freq_factor", default=1.0),
        "high_freq_factor": settings.get(number, "high_freq_factor", default=4.0),
        "original_max_position_embeddings": settings.get(count, "old_context_len", default=8192),
    }


def _window(settings: TrainingConfig) -> int | None:
    def behind_and_ahead(value: Any) -> list[int]:
        if isinstance(value, dict) and "DEFAULT_FACTORY" in text(value) and "Mistral" in settings.model_class:
            return [4096, 0]  # NeMo 2.0 wrote a marker in place of the class's default.
        if not isinstance(value, list | tuple) or [type(side) for side in value] != [int, int]:
            raise ValueError("it must be two whole numbers, such as [4096, 0]")
        return list(value)

    behind, ahead = settings.get(behind_and_ahead, "window_size", default=None) or (-1, 0)
    if ahead:
        raise _inexpressible("window_size", [behind, ahead])
    return None if behind < 0 else behind + 1


def _experts(settings: TrainingConfig) -> tuple[int, int]:
    if not settings.peek("num_moe_experts")[1]:
        return 0, 0
    _refuse_inexpressible(settings, _INEXPRESSIBLE_WITH_EXPERTS)
    if settings.get(flag, "moe_router_pre_softmax", default=False):
        raise UnsupportedError(
            "The model records moe_router_pre_softmax=true: its top-k routing weights are not renormalised, which "
            "Mixtral in transformers and vLLM cannot express. NeMo sets this when it imports a Hugging Face Mixtral. "
            "If the model was imported and not trained since, `--set moe_router_pre_softmax=false` (or `overrides`) "
            "is right and gives the original back. If it was trained in NeMo, that would change its answers."
        )
    return settings.require(count, "num_moe_experts"), settings.get(count, "moe_router_topk", default=2)
