"""What each layer of a model keeps in the KV cache, read from its `config.json`. Every family has its own keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Flag, auto

from nemoserve.json_types import JsonObject


class CacheKind(Flag):
    """What a layer caches for a sequence. A hybrid layer has two of these."""

    NONE = 0  # A layer that is only an MLP.
    FULL_ATTENTION = auto()  # The keys and values of every token.
    SLIDING_WINDOW = auto()  # Those of the latest tokens only.
    RECURRENT = auto()  # Mamba and linear attention, whose state has one size however long the sequence is.


_KIND_BY_LAYER_TYPE = {
    "sliding_attention": CacheKind.SLIDING_WINDOW,
    "chunked_attention": CacheKind.SLIDING_WINDOW,
    "mamba": CacheKind.RECURRENT,
    "linear_attention": CacheKind.RECURRENT,
    "conv": CacheKind.RECURRENT,
    "mlp": CacheKind.NONE,
    "moe": CacheKind.NONE,
    "hybrid": CacheKind.FULL_ATTENTION | CacheKind.RECURRENT,
    # The letters of Nemotron-H's `hybrid_override_pattern`.
    "M": CacheKind.RECURRENT,
    "-": CacheKind.NONE,
    "E": CacheKind.NONE,
}
# In these families every nth layer attends to all tokens, and the others to a window.
_FULL_ATTENTION_PERIOD = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "llama4_text": 4}


@dataclass(frozen=True)
class StateSize:
    """How many numbers one recurrent layer keeps for one sequence."""

    recurrent: int = 0
    convolution: int = 0


@dataclass(frozen=True)
class LayerMemory:
    """What each of a model's layers caches, and the sizes that go with each kind."""

    layers: tuple[CacheKind, ...]
    window: int = 0  # In tokens.
    state: StateSize = field(default_factory=StateSize)
    latent_size: int = 0  # With latent attention, the numbers that a layer keeps for a token, for all of its heads.

    @classmethod
    def from_config(cls, config: JsonObject, layer_count: int) -> "LayerMemory":
        window = first_size(config, "sliding_window", "attention_chunk_size")
        if not config.get("use_sliding_window", True):
            window = 0
        state = _state_size(config)
        kinds = _listed_kinds(config) or [_kind_by_rule(config, index, window) for index in range(layer_count)]
        # A layer whose size cannot be read is counted as full attention.
        of_unknown_size = CacheKind.NONE
        if not window:
            of_unknown_size |= CacheKind.SLIDING_WINDOW
        if state == StateSize():
            of_unknown_size |= CacheKind.RECURRENT
        layers = tuple(CacheKind.FULL_ATTENTION if kind & of_unknown_size else kind for kind in kinds)
        return cls(layers, window, state, _latent_size(config))


def first_size(config: Mapping[str, object], *keys: str) -> int:
    """Returns the value of the first of these keys that holds an integer, or 0 if none does."""
    for key in keys:
        value = config.get(key)
        if type(value) is int:
            return value
    return 0


def _listed_kinds(config: JsonObject) -> list[CacheKind]:
    """Reads the kinds from a config that lists its layers. The result is empty for one that does not."""
    layer_types = config.get("layer_types") or config.get("layers_block_type") or config.get("hybrid_override_pattern")
    return [_KIND_BY_LAYER_TYPE.get(str(layer_type), CacheKind.FULL_ATTENTION) for layer_type in layer_types or ()]


def _kind_by_rule(config: JsonObject, index: int, window: int) -> CacheKind:
    """Works out one layer's kind, for a config that gives a rule in place of a list."""
    family = str(config.get("model_type"))
    if family == "falcon_h1":
        return CacheKind.FULL_ATTENTION | CacheKind.RECURRENT
    if family in ("mamba", "mamba2", "falcon_mamba") or not _is_attention_layer(config, index):
        return CacheKind.RECURRENT
    if not window:
        return CacheKind.FULL_ATTENTION
    period = first_size(config, "sliding_window_pattern") or _FULL_ATTENTION_PERIOD.get(family)
    if period:
        return CacheKind.FULL_ATTENTION if (index + 1) % period == 0 else CacheKind.SLIDING_WINDOW
    return CacheKind.FULL_ATTENTION if index < first_size(config, "max_window_layers") else CacheKind.SLIDING_WINDOW


def _is_attention_layer(config: JsonObject, index: int) -> bool:
    if period := first_size(config, "attn_layer_period"):  # Jamba
        return index % period == first_size(config, "attn_layer_offset")
    if period := first_size(config, "full_attention_interval"):  # Qwen3-Next
        return (index + 1) % period == 0
    if linear_attention := config.get("linear_attn_config"):  # Kimi Linear, which counts from 1
        return index + 1 not in linear_attention.get("kda_layers", ())
    attention_layers = config.get("attn_layer_indices") or config.get("full_attn_idxs")  # Bamba, LFM2
    return not attention_layers or index in attention_layers


def _latent_size(config: JsonObject) -> int:
    rank = first_size(config, "kv_lora_rank")
    # For these two vLLM expands the latent into keys and values before it stores them.
    is_stored_expanded = config.get("model_type") == "minicpm3" or config.get("is_causal") is False
    if not rank or is_stored_expanded:
        return 0
    # Sparse attention keeps an index key beside the latent.
    return rank + first_size(config, "qk_rope_head_dim") + first_size(config, "index_head_dim")


def _state_size(config: JsonObject) -> StateSize:
    if first_size(config, "linear_num_value_heads"):
        return _gated_delta_net_state_size(config)
    if linear_attention := config.get("linear_attn_config"):
        return _kimi_delta_state_size(linear_attention)
    if kernel := first_size(config, "conv_L_cache"):  # LFM2 has a convolution alone.
        return StateSize(convolution=_convolution_size(first_size(config, "conv_dim", "hidden_size"), kernel))
    return _mamba_state_size(config)


def _gated_delta_net_state_size(config: JsonObject) -> StateSize:
    key_head_size = first_size(config, "linear_key_head_dim")
    key_size = first_size(config, "linear_num_key_heads") * key_head_size
    value_size = first_size(config, "linear_num_value_heads") * first_size(config, "linear_value_head_dim")
    channels = 2 * key_size + value_size  # Queries, keys and values.
    kernel = first_size(config, "linear_conv_kernel_dim")
    return StateSize(recurrent=value_size * key_head_size, convolution=_convolution_size(channels, kernel))


def _kimi_delta_state_size(linear_attention: JsonObject) -> StateSize:
    head_size = first_size(linear_attention, "head_dim")
    value_size = first_size(linear_attention, "num_heads") * head_size
    channels = 3 * value_size  # Queries, keys and values.
    kernel = first_size(linear_attention, "short_conv_kernel_size")
    return StateSize(recurrent=value_size * head_size, convolution=_convolution_size(channels, kernel))


def _mamba_state_size(config: JsonObject) -> StateSize:
    state_size = first_size(config, "ssm_state_size", "mamba_d_state", "state_size")
    if not state_size:
        return StateSize()
    inner_size = (
        first_size(config, "mamba_num_heads") * first_size(config, "mamba_head_dim")
        or first_size(config, "mamba_d_ssm")
        or first_size(config, "mamba_expand", "expand") * first_size(config, "hidden_size")
    )
    groups = first_size(config, "n_groups", "mamba_n_groups", "mamba_ngroups")  # Only Mamba 2 has them.
    channels = inner_size + 2 * groups * state_size
    kernel = first_size(config, "conv_kernel", "mamba_d_conv")
    return StateSize(recurrent=inner_size * state_size, convolution=_convolution_size(channels, kernel))


def _convolution_size(channels: int, kernel: int) -> int:
    """A convolution keeps the inputs that came before the current token."""
    return channels * max(0, kernel - 1)
