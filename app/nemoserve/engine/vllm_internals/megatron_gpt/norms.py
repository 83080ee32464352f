"""The two kinds of norm, behind the one way in which vLLM's RMSNorm is called."""

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

from nemoserve.families.megatron_gpt.config import MegatronConfig


class LayerNorm(nn.LayerNorm):
    """Given a residual, it normalises the sum, and returns that sum too."""

    def forward(self, states: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return super().forward(states)
        residual = residual + states
        return super().forward(residual), residual


def make_norm(settings: MegatronConfig, size: int, epsilon: float | None = None) -> nn.Module:
    norm_class = RMSNorm if settings["norm"] == "rmsnorm" else LayerNorm
    norm: nn.Module = norm_class(size, eps=epsilon or settings["norm_epsilon"])
    return norm
