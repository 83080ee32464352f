"""Megatron's choice of experts, for the settings that vLLM's routing kernels do not cover."""

import torch
from torch import Tensor

from nemoserve.families.megatron_gpt.config import ExpertsConfig

_SMALLEST_SUM = 1e-20  # Megatron adds it to a sum of sigmoids before it divides by that.


def choose_experts(logits: Tensor, experts: ExpertsConfig, selection_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the weights and the numbers of each token's experts."""
    logits = logits.float()
    is_softmax_last = experts["score_function"] == "softmax" and experts["normalised"]
    if is_softmax_last:
        scores = logits
    else:
        scores = logits.softmax(dim=-1) if experts["score_function"] == "softmax" else logits.sigmoid()

    ranked = scores if selection_bias is None else scores + selection_bias
    chosen = _within_best_groups(ranked, experts).topk(experts["per_token"], dim=-1).indices
    weights = scores.gather(-1, chosen)
    if is_softmax_last:
        weights = weights.softmax(dim=-1)
    elif experts["normalised"]:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + _SMALLEST_SUM)
    return weights * experts["scaling"], chosen.to(torch.int32)


def _within_best_groups(scores: Tensor, experts: ExpertsConfig) -> Tensor:
    """Rule out the experts of all groups but a token's best."""
    groups, groups_per_token, scored_by = experts["groups"], experts["groups_per_token"], experts["group_scored_by"]
    if not (groups and groups_per_token and scored_by):
        return scores
    by_group = scores.view(len(scores), groups, experts["total"] // groups)
    group_scores = by_group.topk(scored_by, dim=-1).values.sum(dim=-1)
    best_groups = group_scores.topk(groups_per_token, dim=-1).indices
    is_left_out = torch.ones_like(group_scores, dtype=torch.bool).scatter(-1, best_groups, False)
    return by_group.masked_fill(is_left_out[..., None], -torch.inf).flatten(-2)
