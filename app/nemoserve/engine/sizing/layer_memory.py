"""What each layer of a model remembers of a sequence, as its `config.json` gives it. Every family has its own keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any


class Keeps(Flag):
    NOTHING = 0  # A layer that is only an MLP.
    ALL_TOKENS = auto()
    A_WINDOW = auto()
    A_STATE = auto()  # Mamba and linear attention, whose state has one size however long the sequence is.


_BY_NAME = {
    **dict.fromkeys(("sliding_attention", "chunked_attention"), Keeps.A_WINDOW),
    **dict.fromkeys(("mamba", "linear_attention", "conv", "M"), Keeps.A_STATE),
    **dict.fromkeys(("mlp", "moe", "-", "E"), Keeps.NOTHING),
    "hybrid": Keeps.ALL_TOKENS | Keeps.A_STATE,
}
# In these families every nth layer attends to all tokens, and the others to a window.
_FULL_LAYER_PERIOD = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "llama4_text": 4}


@dataclass(frozen=True)
class State:
    """How many numbers one layer keeps for one sequence."""

    recurrent: int = 0
    convolution: int = 0


@dataclass(frozen=True)
class LayerMemory:
    layers: tuple[Keeps, ...]
    window: int = 0
    state: State = field(default_factory=State)
    latent_size: int = 0  # With latent attention, the numbers that a layer keeps for a token, for all of its heads.

    @classmethod
    def from_config(cls, config: Mapping[str, Any], layer_count: int) -> "LayerMemory":
        window = first_size(config, "sliding_window", "attention_chunk_size")
        if not config.get("use_sliding_window", True):
            window = 0
        state = _state(config)
        layers = _listed_layers(config) or [_layer(config, index, window) for index in range(layer_count)]
        # A layer whose size cannot be read is taken for a common one.
        unreadable = Keeps.NOTHING
        if not window:
            unreadable |= Keeps.A_WINDOW
        if state == State():
            unreadable |= Keeps.A_STATE
        known = tuple(Keeps.ALL_TOKENS if layer & unreadable else layer for layer in layers)
        return cls(known, window, state, _latent_size(config))


def first_size(config: Mapping[str, Any], *names: str) -> int:
    return next((config[name] for name in names if type(config.get(name)) is int), 0)


def _listed_layers(config: Mapping[str, Any]) -> list[Keeps]:
    names = config.get("layer_types") or config.get("layers_block_type") or config.get("hybrid_override_pattern")
    return [_BY_NAME.get(str(name), Keeps.ALL_TOKENS) for name in names or ()]


def _layer(config: Mapping[str, Any], index: int, window: int) -> Keeps:
    """For a config that gives a rule in place of a list."""
    family = str(config.get("model_type"))
    if family == "falcon_h1":
        return Keeps.ALL_TOKENS | Keeps.A_STATE
    if family in ("mamba", "mamba2", "falcon_mamba") or not _attends(config, index):
        return Keeps.A_STATE
    period = first_size(config, "sliding_window_pattern") or _FULL_LAYER_PERIOD.get(family)
    is_full = (index + 1) % period == 0 if period else index < first_size(config, "max_window_layers")
    return Keeps.A_WINDOW if window and not is_full else Keeps.ALL_TOKENS


def _attends(config: Mapping[str, Any], index: int) -> bool:
    if period := first_size(config, "attn_layer_period"):  # Jamba
        return index % period == first_size(config, "attn_layer_offset")
    if period := first_size(config, "full_attention_interval"):  # Qwen3-Next
        return (index + 1) % period == 0
    if linear := config.get("linear_attn_config"):  # Kimi Linear, which counts from 1
        return index + 1 not in linear.get("kda_layers", ())
    indices = config.get("attn_layer_indices") or config.get("full_attn_idxs")  # Bamba, LFM2
    return not indices or index in indices


def _latent_size(config: Mapping[str, Any]) -> int:
    rank = first_size(config, "kv_lora_rank")
    # For these two vLLM expands the latent into keys and values before it stores them.
    if not rank or config.get("model_type") == "minicpm3" or config.get("is_causal") is False:
        return 0
    # Sparse attention keeps an index key beside the latent.
    return rank + first_size(config, "qk_rope_head_dim") + first_size(config, "index_head_dim")


def _state(config: Mapping[str, Any]) -> State:
    if value_heads := first_size(config, "linear_num_value_heads"):  # Gated DeltaNet
        key_size = first_size(config, "linear_key_head_dim")
        keys = first_size(config, "linear_num_key_heads") * key_size
        values = value_heads * first_size(config, "linear_value_head_dim")
        return _convolved(values * key_size, 2 * keys + values, first_size(config, "linear_conv_kernel_dim"))
    if linear := config.get("linear_attn_config"):  # Kimi's delta attention
        head_size = first_size(linear, "head_dim")
        values = first_size(linear, "num_heads") * head_size
        return _convolved(values * head_size, 3 * values, first_size(linear, "short_conv_kernel_size"))
    if kernel := first_size(config, "conv_L_cache"):  # LFM2 has a convolution alone.
        return _convolved(0, first_size(config, "conv_dim", "hidden_size"), kernel)
    return _mamba_state(config)


def _mamba_state(config: Mapping[str, Any]) -> State:
    state_size = first_size(config, "ssm_state_size", "mamba_d_state", "state_size")
    if not state_size:
        return State()
    channels = (
        first_size(config, "mamba_num_heads") * first_size(config, "mamba_head_dim")
        or first_size(config, "mamba_d_ssm")
        or first_size(config, "mamba_expand", "expand") * first_size(config, "hidden_size")
    )
    groups = first_size(config, "n_groups", "mamba_n_groups", "mamba_ngroups")  # Only Mamba 2 has them.
    kernel = first_size(config, "conv_kernel", "mamba_d_conv")
    return _convolved(channels * state_size, channels + 2 * groups * state_size, kernel)


def _convolved(recurrent: int, channels: int, kernel: int) -> State:
    """A convolution keeps the inputs that came before the current token."""
    return State(recurrent, channels * max(0, kernel - 1))
