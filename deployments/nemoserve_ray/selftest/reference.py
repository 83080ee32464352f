"""A Llama's forward pass in float32, straight over Megatron's tensors. It shares no code with vLLM or the converter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn import functional

Weights = Mapping[str, torch.Tensor]

EMBEDDING = "model.embedding.word_embeddings.weight"
FINAL_NORM = "model.decoder.final_layernorm.weight"
OUTPUT_LAYER = "model.output_layer.weight"
QKV, PROJECTION = "self_attention.linear_qkv", "self_attention.linear_proj"
FC1, FC2 = "mlp.linear_fc1", "mlp.linear_fc2"
ADAPTER_OF = {
    QKV: "self_attention.adapter_layer.lora_kqv_adapter",
    PROJECTION: "self_attention.adapter_layer.lora_dense_attention_adapter",
    FC1: "mlp.adapter_layer.lora_hto4h_adapter",
    FC2: "mlp.adapter_layer.lora_4htoh_adapter",
}
NORM_EPSILON = 1e-5
ROTARY_BASE = 10_000


def key_of(layer: int, name: str) -> str:
    return f"model.decoder.layers.{layer}.{name}"


@dataclass(frozen=True)
class ReferenceModel:
    weights: Weights
    layers: int
    kv_groups: int
    head_size: int
    adapter: Weights = field(default_factory=dict)
    adapter_scale: float = 1  # LoRA's alpha over its rank.

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """Row i scores every token as the one after `token_ids[i]`."""
        hidden = self.weights[EMBEDDING][list(token_ids)].float()
        for layer in range(self.layers):
            normed = self._norm(hidden, key_of(layer, f"{QKV}.layer_norm_weight"))
            attended = self._attend(self._linear(normed, layer, QKV))
            hidden = hidden + self._linear(attended, layer, PROJECTION)

            normed = self._norm(hidden, key_of(layer, f"{FC1}.layer_norm_weight"))
            gate, up = self._linear(normed, layer, FC1).chunk(2, dim=-1)
            hidden = hidden + self._linear(functional.silu(gate) * up, layer, FC2)
        return self._norm(hidden, FINAL_NORM) @ self.weights[OUTPUT_LAYER].float().T

    def _norm(self, hidden: torch.Tensor, key: str) -> torch.Tensor:
        return functional.rms_norm(hidden, hidden.shape[-1:], self.weights[key].float(), NORM_EPSILON)

    def _linear(self, inputs: torch.Tensor, layer: int, name: str) -> torch.Tensor:
        outputs = inputs @ self.weights[key_of(layer, f"{name}.weight")].float().T
        if not self.adapter:
            return outputs
        narrowing = self.adapter[key_of(layer, f"{ADAPTER_OF[name]}.linear_in.weight")].float()
        widening = self.adapter[key_of(layer, f"{ADAPTER_OF[name]}.linear_out.weight")].float()
        return outputs + self.adapter_scale * (inputs @ narrowing.T @ widening.T)

    def _attend(self, fused: torch.Tensor) -> torch.Tensor:
        """Each KV group holds its query heads, then its key head, then its value head."""
        length = len(fused)
        groups = fused.view(length, self.kv_groups, -1, self.head_size).permute(1, 2, 0, 3)
        queries, keys, values = _rotated(groups[:, :-2]), _rotated(groups[:, -2:-1]), groups[:, -1:]
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        return attended.permute(2, 0, 1, 3).reshape(length, -1)


def _rotated(heads: torch.Tensor) -> torch.Tensor:
    length, size = heads.shape[-2:]
    frequencies = ROTARY_BASE ** (-torch.arange(0, size, 2) / size)
    angles = torch.outer(torch.arange(length), frequencies)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)
