"""The settings of a mixture of experts."""

from dataclasses import dataclass

from nemoserve.checkpoint.setting_types import count, flag
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import UnsupportedError
from nemoserve.families.settings.unsupported import HarmlessValues, require_harmless

# These settings change only a model that has experts.
_INEXPRESSIBLE_ROUTING: HarmlessValues = {
    "moe_apply_probs_on_input": (False,),
    "moe_latent_size": (),
    "moe_layer_freq": (1,),
    "moe_router_enable_expert_bias": (False,),
    "moe_router_group_topk": (),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_limited_devices": (),
    "moe_router_topk_scaling_factor": (1,),
    "moe_shared_expert_intermediate_size": (0,),
}


@dataclass(frozen=True)
class Experts:
    """Each layer has `total` MLPs, and a router that sends a token to `per_token` of them."""

    total: int
    per_token: int


def read_experts(config: TrainingConfig) -> Experts | None:
    """Read the experts' settings. Return None for a dense model."""
    if not config.peek("num_moe_experts").value:
        return None
    require_harmless(config, _INEXPRESSIBLE_ROUTING)
    if config.get(flag, "moe_router_pre_softmax", default=False):
        raise UnsupportedError(
            "The model records moe_router_pre_softmax=true: its top-k routing weights are not renormalised, which "
            "Mixtral in transformers and vLLM cannot express. NeMo sets this when it imports a Hugging Face Mixtral. "
            "If the model was imported and not trained since, `--set moe_router_pre_softmax=false` (or `overrides`) "
            "is right and gives the original back. If it was trained in NeMo, that would change its answers."
        )
    return Experts(
        total=config.require(count, "num_moe_experts"),
        per_token=config.get(count, "moe_router_topk", default=2),
    )
