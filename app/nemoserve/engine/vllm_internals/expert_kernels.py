"""Keeps a mixture of experts on its usual kernels when adapters cannot reach the experts.

With LoRA on, vLLM moves all experts to kernels that can apply it. Those are slower on a GPU, and do not exist on a CPU.
"""

from nemoserve.engine.adapter_kinds import EXPERTS


def keep_usual_kernels_for_unadapted_experts() -> None:
    """Patches vLLM in this worker's process, before it builds the model."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    finish_config = FusedMoEConfig.__post_init__

    def post_init(config: FusedMoEConfig) -> None:
        if config.is_lora_enabled:
            targets = get_current_vllm_config().lora_config.target_modules
            config.is_lora_enabled = targets is None or EXPERTS in targets
        finish_config(config)

    FusedMoEConfig.__post_init__ = post_init
