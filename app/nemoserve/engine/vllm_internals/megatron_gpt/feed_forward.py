"""What may follow the attention in a layer: an MLP, a mixture of experts, or one square matrix."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import get_act_and_mul_fn, get_act_fn
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, GateLinear
from vllm.model_executor.layers.linear import ColumnParallelLinear, MergedColumnParallelLinear, RowParallelLinear

from nemoserve.engine.vllm_internals.megatron_gpt.config import MegatronGPTConfig
from nemoserve.engine.vllm_internals.megatron_gpt.routing import choose_experts
from nemoserve.families.megatron_gpt.config import ExpertsConfig

_EXPERT_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


class _GatedSquaredRelu(nn.Module):
    """The one gated activation for which vLLM has no kernel."""

    def forward(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return gate.relu().square() * up


class Mlp(nn.Module):
    """Two linear layers with an activation between them, which may be gated."""

    def __init__(self, vllm_config: VllmConfig, size: int, prefix: str) -> None:
        super().__init__()
        config: MegatronGPTConfig = vllm_config.model_config.hf_config
        hidden_size, activation = config.hidden_size, config.hidden_act
        options = {"bias": config.settings["linear_bias"], "quant_config": vllm_config.quant_config}
        self._is_gated = config.settings["gated_mlp"]
        if self._is_gated:
            name = f"{prefix}.gate_up_proj"
            self.gate_up_proj = MergedColumnParallelLinear(hidden_size, [size, size], prefix=name, **options)
            self.activation = _GatedSquaredRelu() if activation == "relu2" else get_act_and_mul_fn(activation)
        else:
            self.in_proj = ColumnParallelLinear(hidden_size, size, prefix=f"{prefix}.in_proj", **options)
            self.activation = get_act_fn(activation)
        self.down_proj = RowParallelLinear(size, hidden_size, prefix=f"{prefix}.down_proj", **options)

    def forward(self, states: Tensor) -> Tensor:
        widened, _ = self.gate_up_proj(states) if self._is_gated else self.in_proj(states)
        output: Tensor = self.down_proj(self.activation(widened))[0]
        return output


class MixtureOfExperts(nn.Module):
    """A router, the experts that it chooses among, and perhaps one expert that takes every token."""

    def __init__(self, vllm_config: VllmConfig, experts: ExpertsConfig, prefix: str) -> None:
        super().__init__()
        config: MegatronGPTConfig = vllm_config.model_config.hf_config
        self._settings = experts
        self.gate = GateLinear(config.hidden_size, experts["total"], out_dtype=torch.float32, prefix=f"{prefix}.gate")
        selection_bias = nn.Parameter(torch.empty(experts["total"], dtype=torch.float32), requires_grad=False)
        self.gate.e_score_correction_bias = selection_bias if experts["has_selection_bias"] else None
        has_kernel = experts["score_function"] == "softmax" and not experts["groups"] and experts["scaling"] == 1
        self.experts = FusedMoEFactory(
            num_experts=experts["total"],
            top_k=experts["per_token"],
            hidden_size=config.hidden_size,
            intermediate_size=experts["size"],
            activation=_EXPERT_ACTIVATIONS[config.hidden_act],
            renormalize=experts["normalised"],
            custom_routing_function=None if has_kernel else self._route,
            router_logits_dtype=torch.float32,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.experts",
        )
        shared_size = experts["shared_size"]
        self.shared_experts = Mlp(vllm_config, shared_size, f"{prefix}.shared_experts") if shared_size else None

    def _route(self, gating_output: Tensor, **_: object) -> tuple[Tensor, Tensor]:
        return choose_experts(gating_output, self._settings, self.gate.e_score_correction_bias)

    def forward(self, states: Tensor) -> Tensor:
        # The shared expert comes first, since the others' kernel may write over its input.
        shared = None if self.shared_experts is None else self.shared_experts(states)
        routed: Tensor = self.experts(states, self.gate(states)[0])
        return routed if shared is None else routed + shared


class LinearReplacement(nn.Module):
    """One square matrix, which an architecture search has put in the place of an attention or an MLP."""

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config: MegatronGPTConfig = vllm_config.model_config.hf_config
        self.linear = ColumnParallelLinear(
            config.hidden_size,
            config.hidden_size,
            bias=config.settings["linear_bias"],
            gather_output=True,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.linear",
        )

    def forward(self, states: Tensor, positions: Tensor | None = None) -> Tensor:
        output: Tensor = self.linear(states)[0]
        return output
