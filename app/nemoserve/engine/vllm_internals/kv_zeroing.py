"""Makes vLLM clear each block of the KV cache before a request gets it.

An adapter whose weights are all finite can still overflow as it runs, and leave NaN in its blocks. Attention masks the
unused part of a block by multiplying with zero, so that NaN would reach the block's next user, and spread from there.
vLLM clears blocks for that very reason, but only for Mamba models, and it has no option for it.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

# It is an environment variable, since the engine core and every worker have to agree.
ZERO_KV_BLOCKS_VARIABLE = "NEMOSERVE_ZERO_KV_BLOCKS"


def zero_kv_blocks_where_asked() -> None:
    """Patches vLLM in this process, so that it clears blocks for any model if the environment variable is set."""
    from vllm.v1.kv_cache_interface import KVCacheConfig

    vllm_needs_zeroing = KVCacheConfig.needs_kv_cache_zeroing.fget

    def needs_zeroing(config: KVCacheConfig) -> bool:
        return os.environ.get(ZERO_KV_BLOCKS_VARIABLE) == "1" or vllm_needs_zeroing(config)

    KVCacheConfig.needs_kv_cache_zeroing = property(needs_zeroing)


def zero_windowed_layers_too(runner: "CPUModelRunner") -> None:
    """Extends the clearing to layers with a sliding window, which the CPU's model runner leaves out."""
    from vllm.v1.kv_cache_interface import SlidingWindowSpec

    layers_by_name = runner.compilation_config.static_forward_context
    windowed_layers = []
    for group in runner.kv_cache_config.kv_cache_groups:
        if isinstance(group.kv_cache_spec, SlidingWindowSpec):
            windowed_layers += [layers_by_name[name] for name in group.layer_names]
    zero_full_attention_layers = runner._zero_block_ids

    def zero_block_ids(block_ids: list[int]) -> None:
        zero_full_attention_layers(block_ids)
        for layer in windowed_layers:
            layer.kv_cache[block_ids] = 0

    runner._zero_block_ids = zero_block_ids
