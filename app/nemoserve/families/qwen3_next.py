"""Qwen3-Next: gated delta nets among gated attention layers, with experts. Qwen 3.5's MoE computes the same."""

from functools import partial

from nemoserve.checkpoint.model_code import nvidia_classes
from nemoserve.checkpoint.weights.tensors import LazyTensor
from nemoserve.families.family import Family
from nemoserve.families.kin import delta_net, qwen_experts
from nemoserve.families.kin.delta_net import DeltaNet
from nemoserve.families.rules import Rule, in_layers_with, single_tensor
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.layers import Part
from nemoserve.families.shared_rules import HF_MLP, MEGATRON_MLP, experts, mlp, shared_expert
from nemoserve.families.splits import interleave, split_rows
from nemoserve.families.traits import ALWAYS
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    split_in_proj = partial(_group_by_key_head, net=model.own(DeltaNet))
    shared_gate = single_tensor(
        f"{MEGATRON_MLP}.shared_experts.gate_weight", f"{HF_MLP}.shared_expert_gate.weight", (1, model.hidden_size)
    )
    return [
        *delta_net.decoder(model, ("in_proj_qkvz", "in_proj_ba"), split_in_proj),
        *mlp(model),
        *experts(model),
        *shared_expert(model, f"{HF_MLP}.shared_expert"),
        *in_layers_with(Part.EXPERTS, [shared_gate]),
    ]


def _group_by_key_head(tensor: LazyTensor, net: DeltaNet) -> list[LazyTensor]:
    """Hugging Face keeps together the rows that belong to one key head."""
    query, key, value, z, beta, alpha = split_rows(tensor, list(net.projected_rows.values()))
    return [interleave([query, key, value, z], net.key_heads), interleave([beta, alpha], net.key_heads)]


def _config(model: Architecture) -> JsonObject:
    return {
        **delta_net.config(model),
        **qwen_experts.config(model),
        "shared_expert_intermediate_size": model.routed.shared_size,
    }


FAMILY = Family(
    name="qwen3_next",
    hf_class="Qwen3NextForCausalLM",
    allowed_traits={
        **delta_net.TRAITS,
        **qwen_experts.TRAITS,
        "moe_shared_expert_intermediate_size": ("a multiple of an expert's", "no multiple of an expert's"),
        "moe_shared_expert_gate": ALWAYS,
    },
    own_settings=(DeltaNet,),
    presets=nvidia_classes("Qwen3Next"),
    tensor_table=_tensor_table,
    zero_centered_gain=True,
    can_tie_embeddings=False,
    own_config=_config,
)
