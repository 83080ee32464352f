"""Model families, each a table: what it can express, its `config.json` keys, and where each tensor goes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nemoserve.checkpoint.architecture import Architecture
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import ConfigError, UnsupportedError, did_you_mean
from nemoserve.families.rules import Module, linear, norm, split_gated, split_qkv

_IN, _OUT = "decoder.layers.{n}", "model.layers.{n}"

ATTENTION = (
    norm(f"{_IN}.input_layernorm", f"{_OUT}.input_layernorm"),
    Module(
        f"{_IN}.self_attention.linear_qkv",
        tuple(f"{_OUT}.self_attn.{part}_proj" for part in "qkv"),
        lambda m: ((m.heads + 2 * m.kv_groups) * m.head_size, m.hidden_size),
        split_qkv,
        has_bias=lambda m: m.qkv_bias,
    ),
    linear(
        f"{_IN}.self_attention.linear_proj",
        f"{_OUT}.self_attn.o_proj",
        shape=lambda m: (m.hidden_size, m.heads * m.head_size),
    ),
    norm(f"{_IN}.pre_mlp_layernorm", f"{_OUT}.post_attention_layernorm"),
    norm("decoder.final_layernorm", "model.norm"),
)
QK_NORMS = tuple(
    norm(f"{_IN}.self_attention.{part}_layernorm", f"{_OUT}.self_attn.{part}_norm", lambda m: m.head_size)
    for part in "qk"
)


def mlp(*first: str, second: str, source: str = f"{_IN}.mlp", target: str = f"{_OUT}.mlp") -> tuple[Module, ...]:
    """Two names for the first layer make it a gated one."""
    targets = [f"{target}.{name}" for name in first]
    return (
        linear(f"{source}.linear_fc1", *targets, shape=lambda m: (2 * m.ffn_size, m.hidden_size), split=split_gated)
        if len(first) == 2
        else linear(f"{source}.linear_fc1", *targets, shape=lambda m: (m.ffn_size, m.hidden_size)),
        linear(f"{source}.linear_fc2", f"{target}.{second}", shape=lambda m: (m.hidden_size, m.ffn_size)),
    )


GATED_MLP = mlp("gate_proj", "up_proj", second="down_proj")
EXPERTS = (
    Module(f"{_IN}.mlp.router", (f"{_OUT}.block_sparse_moe.gate",), lambda m: (m.experts, m.hidden_size)),
    *mlp("w1", "w3", second="w2", source=f"{_IN}.mlp.experts.{{e}}", target=f"{_OUT}.block_sparse_moe.experts.{{e}}"),
)


def traits(model: Architecture) -> dict[str, Any]:
    """What tells families apart, under the names that a user would look for in the training config."""
    return {
        "normalization": model.norm,
        "activation": model.activation,
        "gated_linear_unit": model.gated,
        "add_bias_linear": model.linear_bias,
        "add_qkv_bias alone": model.qkv_bias and not model.linear_bias,
        "qk_layernorm": model.qk_norm,
        "apply_embedding_scaling": model.scaled_embeddings,
        "num_moe_experts": model.experts > 0,
        "bidirectional attention": model.retrieval is not None,
        "window_size": model.window is not None,
        "rotary_percent below 1": model.rotary_fraction != 1,
        "rope scaling": model.rope_scaling is not None,
        "kv_channels other than hidden_size / heads": model.head_size * model.heads != model.hidden_size,
        "heads that do not divide hidden_size": model.hidden_size % model.heads != 0,
    }


EITHER = (False, True)
_GELU = ("gelu", "gelu_pytorch_tanh")
# A trait that a family does not list must be false. Each entry holds in both transformers and vLLM.
_LLAMA_LIKE = {
    "normalization": ("rmsnorm",),
    "activation": ("silu",),
    "gated_linear_unit": (True,),
    "rope scaling": EITHER,
    "kv_channels other than hidden_size / heads": EITHER,
    "heads that do not divide hidden_size": EITHER,
}


@dataclass(frozen=True)
class Family:
    name: str  # Hugging Face's `model_type`.
    architecture: str
    expresses: Mapping[str, tuple[Any, ...]]
    modules: tuple[Module, ...]
    config: Callable[[Architecture], dict[str, Any]]  # Beyond the keys that all families share.
    adds_bos: bool = False  # Its habit, for tokenizers and checkpoints that record none.
    zero_centered_gain: bool = False  # Whether its norms add 1 to the stored gain.

    def cannot_express(self, model: Architecture) -> list[str]:
        found = traits(model).items()
        return [
            f"{name}: {str(value).lower()}" for name, value in found if value not in self.expresses.get(name, (False,))
        ]


_TABLE = (
    Family(
        "llama",
        "LlamaForCausalLM",
        _LLAMA_LIKE
        | {
            "add_bias_linear": EITHER,
            "bidirectional attention": EITHER,
            "heads that do not divide hidden_size": (False,),
        },
        ATTENTION + GATED_MLP,
        lambda m: {"rms_norm_eps": m.norm_epsilon, "attention_bias": m.linear_bias, "mlp_bias": m.linear_bias},
        adds_bos=True,
    ),
    Family(
        "mistral",
        "MistralForCausalLM",
        _LLAMA_LIKE | {"window_size": EITHER},
        ATTENTION + GATED_MLP,
        lambda m: {"rms_norm_eps": m.norm_epsilon, "sliding_window": m.window},
        adds_bos=True,
    ),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        _LLAMA_LIKE | {"num_moe_experts": (True,), "window_size": EITHER},
        ATTENTION + EXPERTS,
        lambda m: {
            "rms_norm_eps": m.norm_epsilon,
            "sliding_window": m.window,
            "num_local_experts": m.experts,
            "num_experts_per_tok": m.experts_per_token,
        },
        adds_bos=True,
    ),
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        _LLAMA_LIKE | {"add_qkv_bias alone": (True,), "kv_channels other than hidden_size / heads": (False,)},
        ATTENTION + GATED_MLP,
        lambda m: {"rms_norm_eps": m.norm_epsilon, "use_sliding_window": False},
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        _LLAMA_LIKE | {"qk_layernorm": (True,)},
        ATTENTION + QK_NORMS + GATED_MLP,
        lambda m: {"rms_norm_eps": m.norm_epsilon, "use_sliding_window": False, "attention_bias": False},
    ),
    Family(
        "gemma",
        "GemmaForCausalLM",
        _LLAMA_LIKE | {"activation": _GELU, "apply_embedding_scaling": (True,), "rope scaling": (False,)},
        ATTENTION + GATED_MLP,
        lambda m: {
            "rms_norm_eps": m.norm_epsilon,
            # For Gemma, transformers reads "gelu" as the tanh form, and vLLM reads only the second key.
            "hidden_act": "gelu_python" if m.activation == "gelu" else m.activation,
            "hidden_activation": m.activation,
        },
        adds_bos=True,
        zero_centered_gain=True,
    ),
    Family(
        "starcoder2",
        "Starcoder2ForCausalLM",
        {"normalization": ("layernorm",), "activation": _GELU, "add_bias_linear": EITHER, "window_size": EITHER},
        ATTENTION + mlp("c_fc", second="c_proj"),
        lambda m: {"norm_epsilon": m.norm_epsilon, "use_bias": m.linear_bias, "sliding_window": m.window},
    ),
    Family(
        "nemotron",
        "NemotronForCausalLM",
        {
            "normalization": ("layernorm",),
            "activation": ("relu2",),
            "add_bias_linear": EITHER,
            "rotary_percent below 1": EITHER,
            "kv_channels other than hidden_size / heads": EITHER,
            "heads that do not divide hidden_size": EITHER,
        },
        ATTENTION + mlp("up_proj", second="down_proj"),
        lambda m: {
            "norm_eps": m.norm_epsilon,
            "partial_rotary_factor": m.rotary_fraction,
            "attention_bias": m.linear_bias,
            "mlp_bias": m.linear_bias,
        },
        zero_centered_gain=True,
    ),
)
FAMILIES = {family.name: family for family in _TABLE}


def named_family(model_type: str) -> Family:
    if model_type.lower() not in FAMILIES:
        raise ConfigError(
            f"The model type {model_type!r} is not one of {', '.join(FAMILIES)}.{did_you_mean(model_type, FAMILIES)}"
        )
    return FAMILIES[model_type.lower()]


def choose_family(model: Architecture, settings: TrainingConfig, model_type: str | None) -> Family:
    if model_type:
        candidates = [named_family(model_type)]
    else:
        recorded = "llama" if model.retrieval else _recorded_family(settings)
        candidates = sorted(_TABLE, key=lambda family: family.name != recorded)
    nearest = min(candidates, key=lambda family: len(family.cannot_express(model)))
    if lacking := nearest.cannot_express(model):
        subject = nearest.name if model_type else f"This model is of no supported family. The nearest, {nearest.name},"
        remedy = "Leave the model type out to have it detected" if model_type else "If the record is wrong, use `--set`"
        raise UnsupportedError(f"{subject} cannot express {'; '.join(lacking)}. {remedy}.")
    settings.choose("family", nearest.name, "given" if model_type else "detected")
    return nearest


def _recorded_family(settings: TrainingConfig) -> str | None:
    """A class can change the function without any key saying so. An unknown one is therefore not judged by its keys."""
    if settings.dialect == "NeMo 1":
        return None
    class_name = settings.model_class.rsplit(".", 1)[-1]
    match = re.fullmatch(
        rf"({'|'.join(FAMILIES)}|llama\d+|codellama|codegemma|gpt)model(provider\w*)?", class_name.lower()
    )
    if not match:
        raise UnsupportedError(
            f"The model class {class_name} is not supported; the families are {', '.join(FAMILIES)}. "
            "If it computes exactly what one of them does, name that one by `--model-type` (or `model_type`)."
        )
    return match[1]
