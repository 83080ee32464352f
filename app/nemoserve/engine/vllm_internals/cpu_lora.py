"""Mend LoRA on vLLM's CPU build, whose torch code stands in for the GPU's kernels."""

from typing import Any

_MOST_TOKENS_GATHERED = 128


def mend_cpu_lora() -> None:
    import torch
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    wrapper, shrink = punica_cpu.PunicaWrapperCPU, lora_ops.bgmv_shrink
    add_by_token = wrapper.add_lora_linear

    def masked_shrink(inputs: Any, weights: Any, output: Any, slots: Any, scaling: float = 1.0) -> None:
        """A token with no adapter has the slot -1, and indexing with that would give it the last slot's adapter."""
        shrink(inputs, weights, output, slots, scaling)
        output.masked_fill_((slots < 0)[:, None], 0)

    def add_lora_linear(self: Any, y: Any, x: Any, a: Any, b: Any, scale: float, slices: Any, **options: Any) -> None:
        """vLLM copies an adapter's matrices once for each token, which for a prompt takes gigabytes."""
        slots = self.token_lora_indices
        if slots.max() < 0:
            return
        if len(slots) <= _MOST_TOKENS_GATHERED:
            add_by_token(self, y, x, a, b, scale, slices, **options)
            return
        inputs, outputs = x.view(-1, x.shape[-1]), y.view(-1, y.shape[-1])[:, : sum(slices)].split(list(slices), 1)
        for slot in slots[slots >= 0].unique().tolist():
            rows = torch.nonzero(slots == slot)[:, 0]
            chosen = inputs[rows].float()
            for output, down, up in zip(outputs, a, b, strict=True):
                update = scale * chosen @ down[slot, 0].float().T @ up[slot, 0].float().T
                output.index_add_(0, rows, update.to(y.dtype))

    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = masked_shrink
    wrapper.add_lora_linear = add_lora_linear
    # No adapter of ours is on the output layer, and with `prompt_logprobs` in a batch this would end the engine.
    wrapper.add_lora_logits = lambda *_, **__: None
