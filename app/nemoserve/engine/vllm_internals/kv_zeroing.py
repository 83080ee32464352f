"""Have vLLM clear each block of the KV cache before a request gets it.

An adapter whose weights are all finite can still overflow as it runs, and leave NaN in its blocks. Attention masks the
unused part of a block by multiplying with zero, so that NaN would reach the block's next user, and spread from there.
vLLM clears blocks for that very reason, but only for Mamba models, and it has no option for it.
"""

import os
from typing import Any

ZERO_KV_BLOCKS = "NEMOSERVE_ZERO_KV_BLOCKS"  # A variable, since the engine core and every worker have to agree.


def zero_kv_blocks_where_asked() -> None:
    from vllm.v1.kv_cache_interface import KVCacheConfig

    needed_anyway = KVCacheConfig.needs_kv_cache_zeroing.fget
    KVCacheConfig.needs_kv_cache_zeroing = property(
        lambda config: os.environ.get(ZERO_KV_BLOCKS) == "1" or needed_anyway(config)
    )


def zero_windowed_layers_too(cpu_runner: Any) -> None:
    """The CPU's model runner clears only the layers that attend to everything."""
    from vllm.v1.kv_cache_interface import SlidingWindowSpec

    layers = cpu_runner.compilation_config.static_forward_context
    groups = cpu_runner.kv_cache_config.kv_cache_groups
    windowed = [
        layers[name]
        for group in groups
        if isinstance(group.kv_cache_spec, SlidingWindowSpec)
        for name in group.layer_names
    ]
    zero_the_others = cpu_runner._zero_block_ids

    def zero_block_ids(block_ids: list[int]) -> None:
        zero_the_others(block_ids)
        for layer in windowed:
            layer.kv_cache[block_ids] = 0

    cpu_runner._zero_block_ids = zero_block_ids
