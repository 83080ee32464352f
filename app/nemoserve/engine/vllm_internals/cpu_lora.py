"""Fixes LoRA on vLLM's CPU build, where plain torch code stands in for the GPU's kernels.

A "slot" is an adapter's index in vLLM's stacked LoRA matrices. A token that uses no adapter has the slot -1.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

_MAX_TOKENS_FOR_COPYING = 128


def patch_cpu_lora() -> None:
    """Applies the fixes to this worker's process."""
    _keep_adapters_off_base_tokens()
    _multiply_once_per_adapter()
    _skip_the_output_layer()


def _keep_adapters_off_base_tokens() -> None:
    """vLLM indexes with the slot -1, which would give a token with no adapter the adapter in the last slot."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    shrink = lora_ops.bgmv_shrink

    def masked_shrink(
        inputs: "Tensor", weights: "Tensor", output: "Tensor", slots: "Tensor", scaling: float = 1.0
    ) -> None:
        shrink(inputs, weights, output, slots, scaling)
        has_no_adapter = slots < 0
        output.masked_fill_(has_no_adapter[:, None], 0)

    lora_ops.bgmv_shrink = masked_shrink
    punica_cpu.bgmv_shrink = masked_shrink


def _multiply_once_per_adapter() -> None:
    """vLLM copies an adapter's matrices once for each token, which for a prompt takes gigabytes."""
    import torch
    from vllm.lora.punica_wrapper import punica_cpu

    add_by_copying = punica_cpu.PunicaWrapperCPU.add_lora_linear

    def add_lora_linear(
        self: "PunicaWrapperCPU",
        y: "Tensor",
        x: "Tensor",
        lora_a_stacked: tuple["Tensor", ...],
        lora_b_stacked: tuple["Tensor", ...],
        scale: float,
        output_slices: tuple[int, ...],
        **kwargs: object,
    ) -> None:
        """Adds each token's LoRA update for the input `x` to the layer's output `y`, in place."""
        slots = self.token_lora_indices
        if slots.max() < 0:
            return
        if len(slots) <= _MAX_TOKENS_FOR_COPYING:
            add_by_copying(self, y, x, lora_a_stacked, lora_b_stacked, scale, output_slices, **kwargs)
            return
        inputs = x.view(-1, x.shape[-1])
        fused_output = y.view(-1, y.shape[-1])[:, : sum(output_slices)]
        outputs = fused_output.split(list(output_slices), 1)  # A fused layer, such as QKV, has matrices for each part.
        for slot in slots[slots >= 0].unique().tolist():
            rows = torch.nonzero(slots == slot)[:, 0]
            slot_inputs = inputs[rows].float()
            for output, lora_a, lora_b in zip(outputs, lora_a_stacked, lora_b_stacked, strict=True):
                update = scale * slot_inputs @ lora_a[slot, 0].float().T @ lora_b[slot, 0].float().T
                output.index_add_(0, rows, update.to(y.dtype))

    punica_cpu.PunicaWrapperCPU.add_lora_linear = add_lora_linear


def _skip_the_output_layer() -> None:
    """No adapter of ours is on that layer, and with `prompt_logprobs` in a batch vLLM's code would end the engine."""
    from vllm.lora.punica_wrapper import punica_cpu

    punica_cpu.PunicaWrapperCPU.add_lora_logits = lambda *_, **__: None
