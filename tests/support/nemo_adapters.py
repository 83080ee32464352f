"""NeMo adapters with random weights, for any reference that is a distributed checkpoint."""

import re

import torch

from nemoserve import convert
from tests.support.megatron_weights import stored_tensors, with_weights
from tests.support.references import editing_config, logits, set_in_model_section

RANK, ALPHA = 4, 6
SERVED_LIVE = r"decoder\.layers\.\d+\.(self_attention|mlp|mixer)\.(linear_\w+|out_proj)"
AMONG_EXPERTS = r"decoder\.layers\.\d+\.mlp\.(router|(experts\.\d+|shared_experts)\.linear_\w+)"
IDS = torch.arange(3, 40)[None]


def save_adapter_and_sum(reference, folder, modules=SERVED_LIVE, scheme="LoRA"):
    """Save a NeMo adapter for these modules, and run the checkpoint that is Megatron's weights plus that adapter."""
    torch.manual_seed(0)
    tensors = stored_tensors(reference)
    adapter = {}
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        if not re.fullmatch(modules, module):
            continue
        a, b = torch.randn(RANK, weight.shape[1]) / 10, torch.randn(weight.shape[0], RANK) / 10
        adapter |= {f"{module}.adapter.linear_in.weight": a, f"{module}.adapter.linear_out.weight": b}
        weight += ALPHA / RANK * b @ a
        if scheme == "DoRA":
            factors = 0.5 + torch.rand(len(weight))
            adapter[f"{module}.adapter.weight_magnitude"] = factors * weight.norm(dim=1)
            weight *= factors[:, None]
            if module.endswith("linear_qkv") and f"{module}.bias" in tensors:  # Megatron adds the others' later.
                tensors[f"{module}.bias"] *= factors
    with editing_config(with_weights(reference, folder / "adapter", adapter)) as document:
        set_in_model_section(document, {"tensor_model_parallel_size": 1})
        lora = {"_target_": f"peft.{scheme}", "dim": RANK, "alpha": ALPHA}
        if "config" in document:
            document["model_transform"] = lora
        elif "model" in document:
            document["peft"] = lora
        else:
            document["peft"] = {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": RANK, "alpha": ALPHA}}
    summed = convert(with_weights(reference, folder / "sum", tensors), folder / "summed", tokenizer=reference.tokenizer)
    return folder / "adapter", logits(summed, IDS)
