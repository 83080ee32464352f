"""The settings of a model's MLPs, which are also called its feed-forward layers."""

from dataclasses import dataclass

from nemoserve.checkpoint.setting_types import count, flag, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.settings.unsupported import inexpressible

# Hugging Face's name for each activation that a training config may record.
_ACTIVATIONS = {
    "swiglu": "silu",
    "silu": "silu",
    "squared-relu": "relu2",
    "squared_relu": "relu2",
    "gelu": "gelu",
    "geglu": "gelu",
    "openai_gelu": "gelu_pytorch_tanh",
    "fast_gelu": "gelu_pytorch_tanh",
}


@dataclass(frozen=True)
class Mlp:
    """A layer's MLP, or one expert if the model has experts."""

    size: int
    activation: str  # In Hugging Face's spelling.
    gated: bool


def read_activation(config: TrainingConfig) -> tuple[str, bool]:
    """Return Hugging Face's name for the activation, and whether the MLP is gated."""
    recorded = config.get(text, "activation_func", default="gelu")
    name = recorded.rsplit(".", 1)[-1].removeprefix("fast-")
    if name not in _ACTIVATIONS:
        raise inexpressible(config.peek("activation_func").key, recorded)
    gated = config.stack.is_gated(config, name)
    activation = _ACTIVATIONS[name]
    if activation == "gelu" and _gelu_is_the_tanh_form(config):
        activation = "gelu_pytorch_tanh"
    return activation, gated


def _gelu_is_the_tanh_form(config: TrainingConfig) -> bool:
    asked_for_tanh = config.get(flag, "openai_gelu", default=False)
    # Megatron's fused kernel is the tanh form.
    fused = config.get(flag, "bias_activation_fusion", default=config.stack.fuses_activation_by_default)
    return asked_for_tanh or fused


def read_mlp_size(config: TrainingConfig, hidden_size: int, *, has_experts: bool) -> int:
    """Read the width of the MLP, or of one expert."""
    names = ["moe_ffn_hidden_size", "ffn_hidden_size"] if has_experts else ["ffn_hidden_size"]
    return config.get(count, *names, default=4 * hidden_size)
