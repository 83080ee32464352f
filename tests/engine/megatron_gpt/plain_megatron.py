"""Megatron's GPT as a short forward pass, written from its source, for settings that no reference checkpoint has.

It goes by Megatron's own names for settings and tensors, and shares nothing with the converter. A weight is drawn at
random when it is first used, so after one pass `tensors` is the checkpoint.
"""

import math
from types import SimpleNamespace

import torch
from torch.nn import functional

EMBEDDING_ROWS = 512
ACTIVATIONS = {"silu": functional.silu, "gelu": functional.gelu, "squared_relu": lambda x: x.relu() ** 2}
DEFAULTS = {
    "num_layers": 2,
    "hidden_size": 128,
    "ffn_hidden_size": 192,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 32,
    "seq_length": 512,
    "normalization": "RMSNorm",
    "layernorm_zero_centered_gamma": False,
    "activation_func": "silu",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "qk_layernorm": False,
    "softmax_scale": None,
    "window_size": None,
    "position_embedding_type": "rope",
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "no_rope_freq": None,
    "num_moe_experts": None,
    "moe_layer_freq": 1,
    "moe_ffn_hidden_size": None,
    "moe_router_topk": 2,
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
    "moe_router_enable_expert_bias": False,
    "moe_router_topk_scaling_factor": None,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_shared_expert_intermediate_size": None,
}


class PlainMegatron:
    def __init__(self, settings, *, blocks=None, query_key_layer_scaling=False):
        """`blocks` are Llama-Nemotron's `block_configs`."""
        self.config = SimpleNamespace(**DEFAULTS | settings)
        self.blocks = blocks or [{"attention": {}, "ffn": {}}] * self.config.num_layers
        self.query_key_layer_scaling = query_key_layer_scaling
        self.tensors = {}
        self.random = torch.Generator().manual_seed(0)

    def logits(self, token_ids):
        config = self.config
        states = self.weight("embedding.word_embeddings.weight", EMBEDDING_ROWS, config.hidden_size)[token_ids]
        if config.position_embedding_type == "learned_absolute":
            table = self.weight("embedding.position_embeddings.weight", config.seq_length, config.hidden_size)
            states = states + table[: len(token_ids)]
        for number, block in enumerate(self.blocks):
            states = states + self.half(states, number, "self_attention", "input_layernorm", block["attention"])
            states = states + self.half(states, number, "mlp", "pre_mlp_layernorm", block["ffn"])
        states = self.norm(states, "decoder.final_layernorm.")
        return states @ self.weight("output_layer.weight", EMBEDDING_ROWS, config.hidden_size).T

    def half(self, states, number, module, norm, block):
        layer = f"decoder.layers.{number}"
        name = f"{layer}.{module}"
        if block.get("no_op"):
            return 0
        if block.get("replace_with_linear"):
            return self.linear(self.norm(states, f"{name}.layer_norm_"), name, self.config.hidden_size)
        states = self.norm(states, f"{layer}.{norm}.")
        if module == "self_attention":
            return self.attention(states, name, number, block.get("num_query_groups", self.config.num_query_groups))
        if self.config.num_moe_experts and number % self.config.moe_layer_freq == 0:
            return self.experts(states, name)
        return self.mlp(states, name, block.get("ffn_hidden_size", self.config.ffn_hidden_size))

    def weight(self, name, *shape):
        if name not in self.tensors:
            self.tensors[name] = torch.randn(shape, generator=self.random) * (0.3 if len(shape) == 1 else 0.1)
        return self.tensors[name]

    def linear(self, states, name, outputs):
        bias = self.weight(f"{name}.bias", outputs) if self.config.add_bias_linear else None
        return functional.linear(states, self.weight(f"{name}.weight", outputs, states.shape[-1]), bias)

    def norm(self, states, prefix):
        size = states.shape[-1]
        if f"{prefix}weight" not in self.tensors and not self.config.layernorm_zero_centered_gamma:
            self.weight(f"{prefix}weight", size).add_(1)
        gain = self.weight(f"{prefix}weight", size) + self.config.layernorm_zero_centered_gamma
        if self.config.normalization == "RMSNorm":
            return functional.rms_norm(states, [size], gain, 1e-5)
        return functional.layer_norm(states, [size], gain, self.weight(f"{prefix}bias", size), 1e-5)

    def attention(self, states, name, number, groups):
        config, length = self.config, len(states)
        heads, size = config.num_attention_heads, config.kv_channels
        per_group = heads // groups
        mixed = self.linear(states, f"{name}.linear_qkv", (heads + 2 * groups) * size).view(length, groups, -1, size)
        queries, keys, values = mixed[:, :, :per_group].flatten(1, 2), mixed[:, :, -2], mixed[:, :, -1]
        if config.qk_layernorm:
            queries, keys = self.norm(queries, f"{name}.q_layernorm."), self.norm(keys, f"{name}.k_layernorm.")
        skips_rope = config.no_rope_freq and (number + 1) % config.no_rope_freq == 0
        if config.position_embedding_type == "rope" and not skips_rope:
            queries, keys = self.rotated(queries), self.rotated(keys)
        keys, values = keys.repeat_interleave(per_group, 1), values.repeat_interleave(per_group, 1)

        coefficient = number + 1 if self.query_key_layer_scaling else 1
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * (config.softmax_scale or size**-0.5) / coefficient
        distance = torch.arange(length)[:, None] - torch.arange(length)
        if config.position_embedding_type == "alibi":
            scores = scores - torch.tensor(slopes(heads))[:, None, None] * distance
        hidden = (distance < 0) | (distance > (config.window_size or [length])[0])
        weights = (scores * coefficient).masked_fill(hidden, -math.inf).softmax(-1)
        context = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)
        return self.linear(context, f"{name}.linear_proj", config.hidden_size)

    def rotated(self, heads):
        size = int(heads.shape[-1] * self.config.rotary_percent)
        angles = torch.arange(len(heads))[:, None, None] / 10000 ** (torch.arange(0, size, 2) / size)
        halves = (slice(0, size, 2), slice(1, size, 2))
        if not self.config.rotary_interleaved:
            halves = (slice(0, size // 2), slice(size // 2, size))
        first, second = heads[..., halves[0]], heads[..., halves[1]]
        result = heads.clone()
        result[..., halves[0]] = first * angles.cos() - second * angles.sin()
        result[..., halves[1]] = second * angles.cos() + first * angles.sin()
        return result

    def mlp(self, states, name, size):
        activation = ACTIVATIONS[self.config.activation_func]
        if self.config.gated_linear_unit:
            gate, up = self.linear(states, f"{name}.linear_fc1", 2 * size).chunk(2, -1)
            inner = activation(gate) * up
        else:
            inner = activation(self.linear(states, f"{name}.linear_fc1", size))
        return self.linear(inner, f"{name}.linear_fc2", self.config.hidden_size)

    def experts(self, states, name):
        config = self.config
        logits = states @ self.weight(f"{name}.router.weight", config.num_moe_experts, config.hidden_size).T
        total = torch.zeros_like(states)
        outputs = [
            self.mlp(states, f"{name}.experts.local_experts.{expert}", config.moe_ffn_hidden_size)
            for expert in range(config.num_moe_experts)
        ]
        for token, token_logits in enumerate(logits):
            for expert, weight in zip(*self.route(token_logits, name), strict=True):
                total[token] += weight * (config.moe_router_topk_scaling_factor or 1) * outputs[expert][token]
        if config.moe_shared_expert_intermediate_size:
            total += self.mlp(states, f"{name}.shared_experts", config.moe_shared_expert_intermediate_size)
        return total

    def route(self, logits, name):
        config = self.config
        if config.moe_router_score_function == "sigmoid":
            bias = self.weight(f"{name}.router.expert_bias", len(logits)) if config.moe_router_enable_expert_bias else 0
            chosen = self.best(logits.sigmoid() + bias)
            weights = logits.sigmoid()[chosen]
            return chosen, weights / weights.sum() if len(chosen) > 1 else weights
        if config.moe_router_pre_softmax:
            chosen = self.best(logits.softmax(0))
            return chosen, logits.softmax(0)[chosen]
        chosen = self.best(logits)
        return chosen, logits[chosen].softmax(0)

    def best(self, scores):
        config, candidates = self.config, list(range(len(scores)))
        if config.moe_router_num_groups:
            groups = torch.arange(len(scores)).view(config.moe_router_num_groups, -1).tolist()
            counted = config.moe_router_topk // config.moe_router_group_topk
            groups.sort(key=lambda group: -scores[group].topk(counted).values.sum())
            candidates = [expert for group in groups[: config.moe_router_group_topk] for expert in group]
        return sorted(candidates, key=lambda expert: -scores[expert])[: config.moe_router_topk]


def slopes(heads):
    """ALiBi's slopes, as its paper defines them."""
    if math.log2(heads).is_integer():
        return [(2 ** (-8 / heads)) ** (head + 1) for head in range(heads)]
    below = 2 ** int(math.log2(heads))
    return slopes(below) + slopes(2 * below)[::2][: heads - below]
