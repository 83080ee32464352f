"""Keep base requests free of adapters on vLLM's CPU build.

A token with no adapter has the slot index -1. The GPU kernels skip it; the CPU's torch code indexes with it, and so
gives it the adapter in the last slot, once that slot has been filled.
"""

from typing import Any


def mask_tokens_without_an_adapter() -> None:
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    shrink = lora_ops.bgmv_shrink

    def masked_shrink(inputs: Any, weights: Any, output: Any, slots: Any, scaling: float = 1.0) -> None:
        shrink(inputs, weights, output, slots, scaling)
        output.masked_fill_((slots < 0)[:, None], 0)

    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = masked_shrink
