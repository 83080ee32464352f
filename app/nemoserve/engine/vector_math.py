"""Works around a race in the MKL library that PyTorch's x86 wheels include (pytorch/pytorch#188792)."""


def initialize_vector_math() -> None:
    """Makes MKL choose its kernels on one thread. Call it before a model is built.

    When several threads make the first call, one of them may take a kernel with half the digits. A model's first
    call fills its table of rotary angles, so its logits would be off by 1e-3 for as long as it runs.
    """
    import torch

    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
        function(torch.ones(1, dtype=torch.float32, device="cpu"))
