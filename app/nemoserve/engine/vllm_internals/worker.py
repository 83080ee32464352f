"""Methods that vLLM mixes into each worker, through `worker_extension_cls`. They are called by `collective_rpc`.

One that is called while an engine serves must not raise. vLLM stops reading at the first worker that fails, and takes
the replies of the others for those of its next calls.
"""

import os
import traceback
from typing import TYPE_CHECKING

from nemoserve.engine.supervision.janitor import Janitor
from nemoserve.engine.vector_math import initialize_vector_math
from nemoserve.engine.vllm_internals.cpu_lora import patch_cpu_lora
from nemoserve.engine.vllm_internals.expert_kernels import keep_usual_kernels_for_unadapted_experts
from nemoserve.engine.vllm_internals.kv_zeroing import zero_windowed_layers_too
from nemoserve.engine.vllm_internals.reloading import rebuild_model, reload_in_place

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker  # The CPU's worker derives from it too.

_LONGEST_SUSPENSION_S = 60  # Long enough that the watchdog acts before the janitor, since it names the cause.

# A worker imports this file before it builds the model, and has no earlier hook.
initialize_vector_math()
keep_usual_kernels_for_unadapted_experts()


class WorkerExtension:
    """In each method, `self` is vLLM's worker. The prefix keeps the names apart from the worker's own."""

    def nemoserve_prepare(self: "Worker") -> tuple[str | None, int]:
        """Readies a worker whose model has loaded. Returns its Ray node, if it is a Ray actor, and its pid."""
        from vllm.ray.lazy_utils import is_in_ray_actor

        if self.device.type == "cpu":
            _allocate_pipeline_inputs(self)
            if self.lora_config:
                patch_cpu_lora()
                zero_windowed_layers_too(self.model_runner)
        if not is_in_ray_actor():
            return None, os.getpid()
        import ray

        self.nemoserve_janitor = Janitor()  # Ray ends a worker with SIGKILL, which would leave its shared memory.
        self.nemoserve_janitor.finish_startup(longest_suspension_s=_LONGEST_SUSPENSION_S)
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def nemoserve_add_adapter(self: "Worker", name: str, lora_id: int, folder: str) -> str | None:
        """Loads an adapter. Returns None, or why it did not load."""
        from vllm.lora.request import LoRARequest

        try:
            self.add_lora(LoRARequest(name, lora_id, folder))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def nemoserve_swap_weights(self: "Worker", folder: str, rebuild: bool) -> str | None:
        """Loads other weights. Returns None, or why they did not load."""
        try:
            (rebuild_model if rebuild else reload_in_place)(self, folder)
        except Exception as error:
            traceback.print_exc()
            return f"{type(error).__name__}: {error}"
        return None

    def nemoserve_score_prompts_as_logits(self: "Worker") -> None:
        """Makes `prompt_logprobs` give logits, while the scores of generated tokens stay log probabilities.

        vLLM has one setting for both, but the sampler has already read it, so changing it here affects prompts only.
        """
        runner = self.model_runner
        scorer = runner.prompt_logprobs_worker if self.use_v2_model_runner else runner.model_config
        if scorer is not None:  # On CUDA only the last stage of a pipeline has one.
            scorer.logprobs_mode = "raw_logits"


def _allocate_pipeline_inputs(worker: "Worker") -> None:
    """Allocates the tensors in which a pipeline stage receives the previous stage's output.

    vLLM does so while warming up, which it skips on a CPU in eager mode. The first request would then crash.
    """
    from vllm.distributed import get_pp_group

    runner = worker.model_runner
    if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=worker.model_config.dtype, device=worker.device
        )
