"""Run converted folders on vLLM's own `LLM`, with nothing of nemoserve but its plugin.

One process runs many models in turn, since most of the time of a start goes into importing vLLM.
"""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "TORCH_COMPILE_DISABLE": "1",
}
_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "kv_cache_memory_bytes": 2**26,
    "distributed_executor_backend": "uni",
}


@contextmanager
def vllm_process():
    """Yields a function that calls one of this module's functions in that process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def _prepare():
    from nemoserve.engine.vector_math import initialize_vector_math

    os.environ.update(_ENVIRONMENT)
    initialize_vector_math()


@contextmanager
def _loaded(folder, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    model = LLM(str(folder), **_OPTIONS | options)
    try:
        yield model
    finally:
        model.llm_engine.engine_core.shutdown()
        del model
        gc.unfreeze()
        cleanup_dist_env_and_memory()


def logits_and_answers(folder, token_ids, prompts):
    """The logits after each of `token_ids` but the last, and 16 greedy tokens after each of the `prompts`."""
    from vllm import SamplingParams

    with _loaded(folder, max_logprobs=-1, logprobs_mode="raw_logits") as model:
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
        (scored,) = model.generate({"prompt_token_ids": token_ids}, scoring, use_tqdm=False)
        greedy = SamplingParams(max_tokens=16, temperature=0, ignore_eos=True)
        answers = model.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
    return _as_rows(scored.prompt_logprobs), [list(answer.outputs[0].token_ids) for answer in answers]


def scores(folder, prompts):
    """What a reward model gives for each of the `prompts`."""
    with _loaded(folder) as model:
        results = model.classify([{"prompt_token_ids": ids} for ids in prompts], use_tqdm=False)
    return torch.tensor([result.outputs.probs for result in results]).tolist()


def adapted_logits(folder, options, adapter, prompt):
    """The prompt with a greedy answer, and the logits after each of those tokens but the last, under a LoRA adapter.

    The engine has nemoserve's `options` for adapters, and its fixes.
    """
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    with _loaded(folder, max_logprobs=-1, logprobs_mode="raw_logits", **options) as model:
        model.collective_rpc("nemoserve_prepare")
        params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, prompt_logprobs=-1, logprobs=-1)
        request = LoRARequest("adapter", 1, str(adapter))
        (result,) = model.generate({"prompt_token_ids": prompt}, params, lora_request=request, use_tqdm=False)
    (answer,) = result.outputs
    return [*prompt, *answer.token_ids], _as_rows([*result.prompt_logprobs, *answer.logprobs])


def experts_updates(folder, options, adapter):
    """What vLLM's kernel for experts would add to the gate, up and down matrices, by layer. No kernel is run."""
    from vllm.lora.request import LoRARequest

    with _loaded(folder, **options) as model:
        model.llm_engine.add_lora(LoRARequest("adapter", 1, str(adapter)))
        return model.apply_model(_updates_in_first_slot)[0]


def _updates_in_first_slot(model):
    updates = []
    for layer in model.modules():
        if hasattr(layer, "w13_lora_a_stacked"):
            a_stacks = [*layer.w13_lora_a_stacked, *layer.w2_lora_a_stacked]
            b_stacks = [*layer.w13_lora_b_stacked, *layer.w2_lora_b_stacked]
            updates.append([(b[0] @ a[0]).tolist() for a, b in zip(a_stacks, b_stacks, strict=True)])
    return updates


def _as_rows(prompt_logprobs):
    return [[row[token].logprob for token in range(len(row))] for row in prompt_logprobs[1:]]
