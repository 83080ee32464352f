"""vLLM with its platform faked as CUDA. That needs a process of its own, since vLLM chooses its platform once.

Configs, checks and the Python of the worker and the model runner are vLLM's own. No kernel runs, and no memory is
measured.
"""

import os
import sys
from unittest.mock import MagicMock

GPUS_A_NODE = 8


def fake_cuda():
    """Makes vLLM in this process believe that it is on a node of H100s. Call it before vLLM is imported."""
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", VLLM_USE_FLASHINFER_SAMPLER="0")  # FlashInfer is not installed.
    for compiled_module in ("_C_stable_libtorch", "vllm_flash_attn", "vllm_flash_attn.flash_attn_interface"):
        sys.modules[f"vllm.{compiled_module}"] = MagicMock()

    import torch
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class H100(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100 80GB HBM3")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
        device_count = classmethod(lambda cls: GPUS_A_NODE)
        is_pin_memory_available = classmethod(lambda cls: False)

    vllm.platforms._current_platform = H100()
    for capability_check in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{capability_check}", lambda capability: True)
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = MagicMock()
    torch.accelerator.device_count = H100.device_count

    # The CPU build turns Triton off, and without it vLLM would not choose CUDA's model runner.
    import triton
    import vllm.config.vllm
    import vllm.triton_utils

    vllm.triton_utils.triton.Config = triton.Config
    vllm.config.vllm.HAS_TRITON = True
