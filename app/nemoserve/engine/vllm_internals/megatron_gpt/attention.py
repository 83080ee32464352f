"""The attention half of a layer."""

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_gather,
)
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding import get_rope

from nemoserve.engine.vllm_internals.megatron_gpt.config import MegatronGPTConfig
from nemoserve.engine.vllm_internals.megatron_gpt.norms import make_norm
from nemoserve.families.megatron_gpt.config import LayerConfig


class SelfAttention(nn.Module):
    """Grouped-query attention. Each tensor-parallel worker has its share of the heads."""

    def __init__(self, vllm_config: VllmConfig, layer: LayerConfig, prefix: str) -> None:
        super().__init__()
        config: MegatronGPTConfig = vllm_config.model_config.hf_config
        settings = config.settings
        all_heads_size = config.num_attention_heads * config.head_dim
        self._head_size = config.head_dim
        self._rank = get_tensor_model_parallel_rank()
        self._workers = get_tensor_model_parallel_world_size()
        self._qk_norm = settings["qk_norm"]

        self.qkv_proj = QKVParallelLinear(
            config.hidden_size,
            config.head_dim,
            config.num_attention_heads,
            config.num_key_value_heads,
            bias=settings["qkv_bias"],
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.qkv_proj",
        )
        heads, kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        self._qkv_sizes = [count * config.head_dim for count in (heads, kv_heads, kv_heads)]
        if self._qk_norm:
            norm_size = config.head_dim if self._qk_norm == "each head" else all_heads_size
            self.q_norm = make_norm(settings, norm_size)
            self.k_norm = make_norm(settings, norm_size)
        self.rotary_emb = _make_rope(config, layer)

        slopes = None
        if layer["alibi_scale"] is not None:
            own_slopes = alibi_slopes(config.num_attention_heads)[self._rank * heads : (self._rank + 1) * heads]
            slopes = [slope * layer["alibi_scale"] for slope in own_slopes]
        self.attn = Attention(
            heads,
            config.head_dim,
            settings["softmax_scale"],
            num_kv_heads=kv_heads,
            alibi_slopes=slopes,
            logits_soft_cap=settings["attention_cap"],
            per_layer_sliding_window=layer["window"],
            cache_config=vllm_config.cache_config,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.attn",
        )
        self.o_proj = RowParallelLinear(
            all_heads_size,
            config.hidden_size,
            bias=settings["linear_bias"],
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.o_proj",
        )

    def forward(self, states: Tensor, positions: Tensor) -> Tensor:
        qkv, _ = self.qkv_proj(states)
        queries, keys, values = qkv.split(self._qkv_sizes, dim=-1)
        if self._qk_norm:
            queries = self._normalised(self.q_norm, queries)
            keys = self._normalised(self.k_norm, keys)
        if self.rotary_emb is not None:
            queries, keys = self.rotary_emb(positions, queries, keys)
        output: Tensor = self.o_proj(self.attn(queries, keys, values))[0]
        return output

    def _normalised(self, norm: nn.Module, heads: Tensor) -> Tensor:
        normalised: Tensor
        if self._qk_norm == "each head":
            normalised = norm(heads.unflatten(-1, (-1, self._head_size)))
            return normalised.flatten(-2)
        normalised = norm(tensor_model_parallel_all_gather(heads.contiguous()))
        return normalised.chunk(self._workers, dim=-1)[self._rank].contiguous()


def _make_rope(config: MegatronGPTConfig, layer: LayerConfig) -> nn.Module | None:
    if layer["rope"] == "absent":
        return None
    parameters = config.rope_parameters
    if layer["rope"] == "local":
        parameters = {"rope_theta": config.settings["local_rope_theta"]}
    is_in_halves = not config.settings["rope_interleaved"]
    rope: nn.Module = get_rope(config.head_dim, config.max_position_embeddings, is_in_halves, parameters)
    return rope


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series down to 1/256. Heads beyond a power of two take the steps that lie between its terms."""
    power_of_two = 2 ** (heads.bit_length() - 1)
    steps = [head + 1.0 for head in range(power_of_two)] + [head + 0.5 for head in range(heads - power_of_two)]
    return [2 ** (-8 * step / power_of_two) for step in steps]
