"""Methods that vLLM mixes into each worker, through `worker_extension_cls`.

One that is called while an engine serves must not raise. vLLM stops reading at the first worker that fails, and takes
the replies of the others for those of its next calls.
"""

import os
from typing import Any

from nemoserve.engine.supervision.janitor import Janitor
from nemoserve.engine.vector_math import settle_vector_math
from nemoserve.engine.vllm_internals.cpu_lora import mend_cpu_lora
from nemoserve.engine.vllm_internals.kv_zeroing import zero_windowed_layers_too

settle_vector_math()  # A worker imports this file before it builds the model, and has no earlier hook.


class WorkerExtension:
    def nemoserve_prepare(self: Any) -> tuple[str | None, int]:
        """Called once the model has loaded. Returns the worker's Ray node, if it is a Ray actor, and its pid."""
        from vllm.distributed import get_pp_group
        from vllm.ray.lazy_utils import is_in_ray_actor

        runner = self.model_runner
        if self.device.type == "cpu" and not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
            # vLLM allocates these while warming up, which it skips on CPU when eager. The first request would crash.
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=self.model_config.dtype, device=self.device
            )
        if self.device.type == "cpu" and self.lora_config:
            mend_cpu_lora()
            zero_windowed_layers_too(runner)
        if not is_in_ray_actor():
            return None, os.getpid()
        import ray

        self.nemoserve_janitor = Janitor()  # Ray ends a worker with SIGKILL, which would leave its shared memory.
        self.nemoserve_janitor.settle(longest_suspension_s=60)  # The watchdog comes first, and names the cause.
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def nemoserve_add_adapter(self: Any, name: str, number: int, folder: str) -> str | None:
        """Returns why the adapter did not load, if it did not."""
        from vllm.lora.request import LoRARequest

        try:
            self.add_lora(LoRARequest(name, number, folder))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def nemoserve_score_prompts_as_logits(self: Any) -> None:
        """vLLM has one setting for the scores of prompts and of answers, but its sampler has already read it."""
        runner = self.model_runner
        scorer = runner.prompt_logprobs_worker if self.use_v2_model_runner else runner.model_config
        if scorer is not None:  # On CUDA only the last stage of a pipeline has one.
            scorer.logprobs_mode = "raw_logits"
