"""Two ways to give a running worker other weights. The KV cache stays where it is in both."""

import gc
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_SCORE_BIAS = "score.bias"
_SET_WITH_THE_KV_CACHE = ("kv_cache", "isa")  # A layer gets these after the model has loaded.


def rebuild_model(worker: "Worker", folder: str) -> None:
    """Load the model as a start does. This is for a CPU, where vLLM's own reloading gives wrong answers in silence.

    It leaves packed copies of the old weights in use there: those of a tied output layer, and those of experts.
    """
    from vllm.config import set_current_vllm_config

    config, runner = worker.vllm_config, worker.model_runner
    layers = config.compilation_config.static_forward_context
    kept = {
        (name, attribute): getattr(layer, attribute)
        for name, layer in layers.items()
        for attribute in _SET_WITH_THE_KV_CACHE
        if hasattr(layer, attribute)
    }
    layers.clear()
    config.compilation_config.static_all_moe_layers.clear()
    runner.model = runner.lora_manager = None
    gc.collect()
    config.model_config.model = folder
    with set_current_vllm_config(config):
        runner.load_model()
    for (name, attribute), value in kept.items():
        setattr(layers[name], attribute, value)


def reload_in_place(worker: "Worker", folder: str) -> None:
    """vLLM copies each layer into its old memory, which CUDA graphs need. It cannot do so for a score's bias."""
    from vllm.model_executor.model_loader import get_model_loader

    model = worker.model_runner.get_model()
    score = getattr(model, "score", None)
    bias = getattr(score, "bias", None)
    if score is None or bias is None:
        worker.reload_weights(weights_path=folder)
        return

    def without_bias(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in weights:
            if name == _SCORE_BIAS:
                bias.data.copy_(weight)
            else:
                yield name, weight

    score.bias = None
    worker.model_config.model = folder
    weights = get_model_loader(worker.load_config).get_all_weights(worker.model_config, model)
    worker.reload_weights(weights_iterator=without_bias(weights))
    score.bias = bias
