"""The settings of a model's MLPs, which are also called its feed-forward layers."""

from dataclasses import dataclass

from nemoserve.checkpoint.setting_types import count, flag, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.settings.experts import Experts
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
    "quick_gelu": "quick_gelu",
}
# Each of these hands GELU to a kernel that computes its tanh form.
_TRANSFORMER_ENGINE_SWITCHES = ("use_te_activation_func", "use_transformer_engine_op_fuser")


@dataclass(frozen=True)
class Mlp:
    """A layer's MLP. Experts have its activation and its gate, but a size of their own."""

    size: int
    activation: str  # In Hugging Face's spelling.
    gated: bool


def read_mlp(config: TrainingConfig, hidden_size: int, experts_in_its_place: Experts | None) -> Mlp:
    """Read the MLP. In a model that has only experts, it takes their size."""
    recorded = config.get(text, "activation_func", default="gelu")
    name = recorded.rsplit(".", 1)[-1].removeprefix("fast-")
    if name not in _ACTIVATIONS:
        raise inexpressible(config.peek("activation_func").key, recorded)
    if experts_in_its_place:
        size = experts_in_its_place.size
    else:
        size = config.get(count, "ffn_hidden_size", default=4 * hidden_size)
    return Mlp(size, _activation_as_run(config, _ACTIVATIONS[name]), gated=config.stack.is_gated(config, name))


def _activation_as_run(config: TrainingConfig, activation: str) -> str:
    """GELU has an exact form and a tanh form, and other settings than its name say which one ran."""
    switches = ("bias_activation_fusion", *_TRANSFORMER_ENGINE_SWITCHES)
    asked_for_tanh = config.get(flag, "openai_gelu", default=None)
    if activation != "gelu":
        if asked_for_tanh and activation != "gelu_pytorch_tanh":  # NeMo 1 then runs GELU in place of any activation.
            raise inexpressible("openai_gelu", True)
        config.pass_over(*switches, because="kernels and precision")
        return activation
    fused = config.get(flag, "bias_activation_fusion", default=config.stack.fuses_activation_by_default)
    by_transformer_engine = [config.get(flag, name, default=None) for name in _TRANSFORMER_ENGINE_SWITCHES]
    if not (asked_for_tanh or fused or any(by_transformer_engine)):
        return "gelu"
    switched_off = [name for name in ("openai_gelu", *switches) if config.peek(name).value is False]
    config.pass_over(*switched_off, because="another key already picks the tanh form of GELU")
    return "gelu_pytorch_tanh"
