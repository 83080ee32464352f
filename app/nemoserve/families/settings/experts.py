"""The settings of a mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemoserve.checkpoint.setting_types import count, count_or_zero, flag, number_or_zero, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import CheckpointError
from nemoserve.families.settings.layers import Layer, Part, has_part

_CAPACITY_LIMITS = ("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor")
# Megatron has no key for this. It is the user's to set for a model that was imported and never trained.
GROUP_SCORE = "moe_router_group_score_topk"


@dataclass(frozen=True)
class Groups:
    """The experts come in groups. A token first picks some groups, and then its experts among those."""

    total: int
    per_token: int
    scored_by: int  # A group's score is the sum of this many of its best experts' scores.


@dataclass(frozen=True)
class Experts:
    """A layer has `total` MLPs, and a router that sends a token to `per_token` of them."""

    total: int
    per_token: int
    size: int  # The width of one expert.
    score_function: str  # "softmax" or "sigmoid".
    normalised: bool  # Whether the weights of a token's experts are made to add up to 1.
    has_selection_bias: bool  # Whether a bias is added to the scores for choosing experts, but not for weighing them.
    scaling: float  # The weights are multiplied by it.
    groups: Groups | None
    shared_size: int  # The width of the expert that takes every token. It is 0 if there is none.
    has_shared_gate: bool  # Whether that expert's output is multiplied by a gate.


def read_experts(config: TrainingConfig, layers: Sequence[Layer], hidden_size: int) -> Experts | None:
    """Read the experts' settings. Return None for a dense model."""
    if not has_part(layers, Part.EXPERTS):
        expert_keys = [key for key in config.model_settings if str(key).startswith("moe_")]
        config.pass_over("num_moe_experts", *expert_keys, because="the model has no experts")
        return None
    _note_dropped_tokens(config)
    total = config.require(count, "num_moe_experts")
    per_token = config.get(count, "moe_router_topk", default=2)
    if per_token > total:
        raise CheckpointError(f"moe_router_topk ({per_token}) is above the {total} experts. Correct it with `--set`.")
    score_function = config.get(text, "moe_router_score_function", default="softmax")
    if score_function == "softmax":
        normalised = not config.get(flag, "moe_router_pre_softmax", default=False)
    else:
        config.pass_over("moe_router_pre_softmax", because="the router has no softmax")
        normalised = per_token > 1
    shared_size = config.get(count_or_zero, "moe_shared_expert_intermediate_size", default=None) or 0
    if not shared_size:
        config.pass_over("moe_shared_expert_gate", because="the model has no shared expert")
    return Experts(
        total=total,
        per_token=per_token,
        size=_read_size(config, hidden_size, has_dense_layers=has_part(layers, Part.MLP)),
        score_function=score_function,
        normalised=normalised,
        has_selection_bias=bool(config.get(flag, "moe_router_enable_expert_bias", default=None)),
        scaling=config.get(number_or_zero, "moe_router_topk_scaling_factor", default=None) or 1.0,
        groups=_read_groups(config, per_token),
        shared_size=shared_size,
        has_shared_gate=bool(shared_size and config.get(flag, "moe_shared_expert_gate", default=None)),
    )


def _read_size(config: TrainingConfig, hidden_size: int, *, has_dense_layers: bool) -> int:
    size = config.get(count, "moe_ffn_hidden_size", default=None)
    if size is None:
        return config.get(count, "ffn_hidden_size", default=4 * hidden_size)
    if not has_dense_layers:
        config.pass_over("ffn_hidden_size", because="the model has no dense MLP")
    return size


def _read_groups(config: TrainingConfig, experts_per_token: int) -> Groups | None:
    per_token = config.get(count, "moe_router_group_topk", default=None)
    total = config.get(count, "moe_router_num_groups", default=None)
    if per_token is None or total is None or per_token >= total:
        config.pass_over("moe_router_group_topk", "moe_router_num_groups", because="no group of experts is left out")
        return None
    return Groups(total, per_token, scored_by=config.get(count, GROUP_SCORE, default=experts_per_token // per_token))


def _note_dropped_tokens(config: TrainingConfig) -> None:
    config.pass_over(*_CAPACITY_LIMITS, because="a limit on the tokens an expert takes, which serving does not apply")
    for name in _CAPACITY_LIMITS:
        key, limit = config.peek(name)
        if isinstance(limit, int | float) and limit >= 0:
            config.note(
                f"With {key}={limit}, training dropped the tokens that did not fit in an expert. Serving drops none, "
                "so answers may differ from those seen in training."
            )
