"""What the tests ask of vLLM's CUDA code. These run in the process whose platform is faked.

They import vLLM only when called, which is after the platform has been faked.
"""

import copy
import os
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import MagicMock, patch


class DeviceChosenError(Exception):
    """The worker has passed its checks, and would now talk to the driver."""


class Verdict(NamedTuple):
    """What becomes of one set of sampling options."""

    refused_by_us: bool
    fatal_to_vllm: bool


@contextmanager
def _engine_config(spec):
    from nemoserve.engine.vllm_internals.command_line import parse_options
    from nemoserve.engine.vllm_internals.engine_config import engine_config

    with patch.dict(os.environ, spec.environment):
        yield engine_config(parse_options(spec.options))


def start(spec, gpus_a_node):
    """Builds the config, takes each worker as far as its GPU, and calls our hooks on a model runner of each stage."""
    from vllm.v1.kv_cache_interface import KVCacheConfig

    with _engine_config(spec) as (config, executor):
        parallel = config.parallel_config
        return {
            "executor": executor.__name__,
            "cuda_runner": config.use_v2_model_runner,
            "async_scheduling": config.scheduler_config.async_scheduling,
            "runner_type": config.model_config.runner_type,
            "dtype": str(config.model_config.dtype),
            "quantization": config.model_config.quantization,
            "memory_share": config.cache_config.gpu_memory_utilization,
            "max_num_seqs": config.scheduler_config.max_num_seqs,
            "zeroes_kv_blocks": KVCacheConfig(1, [], []).needs_kv_cache_zeroing,
            "lora": config.lora_config is not None,
            "devices": [_device_of(config, rank, gpus_a_node) for rank in range(parallel.world_size)],
            "stages": [_call_our_hooks(config, stage) for stage in range(parallel.pipeline_parallel_size)],
        }


def _worker(config, rank, local_rank):
    """vLLM's own worker, with our extension mixed in."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    arguments = {"vllm_config": config, "rank": rank, "local_rank": local_rank, "distributed_init_method": "unused"}
    wrapper = WorkerWrapperBase(rpc_rank=0)
    wrapper.init_worker([arguments | {"is_driver_worker": rank == 0, "shared_worker_lock": None}])
    return wrapper.worker


def _device_of(config, rank, gpus_a_node):
    """The GPU that the worker of this rank would choose."""
    config = copy.copy(config)
    config.parallel_config = copy.copy(config.parallel_config)
    parallel = config.parallel_config
    if parallel.use_ray:  # As vLLM's Ray executor tells each worker.
        parallel.assigned_physical_gpu_ids = list(range(min(gpus_a_node, parallel.world_size)))
    worker = _worker(config, rank, rank % gpus_a_node)
    with (
        patch("vllm.platforms.interface._assigned_physical_gpu_ids", None),
        patch("torch.accelerator.set_device_index", side_effect=DeviceChosenError),
    ):
        try:
            worker.init_device()
        except DeviceChosenError:
            return str(worker.device)
    raise AssertionError("the worker chose no device")


@contextmanager
def _model_runner(config, stage):
    """vLLM's CUDA model runner, as `load_model` leaves it on this stage, with its tensors in RAM and a mock model."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu import model_runner

    stages = config.parallel_config.pipeline_parallel_size
    group = MagicMock(is_first_rank=stage == 0, is_last_rank=stage == stages - 1, world_size=stages)
    memory_profiler = MagicMock()
    memory_profiler.__enter__.return_value.consumed_memory = 0
    model_state = MagicMock(num_new_sampled_tokens_per_step=1, custom_sampler=lambda sampler: None)
    stand_ins = {
        "vllm.distributed.parallel_state._PP": group,
        f"{model_runner.__name__}.DeviceMemoryProfiler": lambda: memory_profiler,
        f"{model_runner.__name__}.init_model_state": lambda *_: model_state,
        f"{model_runner.__name__}.PoolingRunner": MagicMock(),
        f"{model_runner.__name__}.GPUModelRunner.load_lora_model": lambda runner, model, *_: model,
        "vllm.platforms._current_platform.device_type": "cpu",
    }
    with ExitStack() as stack, set_current_vllm_config(config):
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        runner = model_runner.GPUModelRunner(config, torch.device("cpu"))
        runner.load_model(model=MagicMock())
        yield runner


def _call_our_hooks(config, stage):
    """Calls each method of our worker extension on this stage's first worker, and reports the effects."""
    import torch

    worker = _worker(config, stage * config.parallel_config.tensor_parallel_size, 0)
    with _model_runner(config, stage) as runner:
        worker.model_runner = runner
        worker.device = torch.device("cuda:0")
        _, pid = worker.nemoserve_prepare()
        worker.nemoserve_score_prompts_as_logits()
        return {
            "reports_its_process": pid == os.getpid(),
            "prompt_scores": _logprobs_mode(runner.prompt_logprobs_worker),
            "answer_scores": _logprobs_mode(runner.sampler),
            "absent_adapter_failure": worker.nemoserve_add_adapter("absent", 1, "/absent"),
        }


def _logprobs_mode(scorer):
    return None if scorer is None else scorer.logprobs_mode


def verdicts(spec, requests):
    """Returns a `Verdict` for each set of sampling options."""
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers import renderer_from_config
    from vllm.v1.engine.input_processor import InputProcessor

    from nemoserve.engine.vllm_internals.sampler_limits import require_within_sampler_limits

    with _engine_config(spec) as (config, _), _model_runner(config, 0) as runner:
        processor = InputProcessor(config, renderer_from_config(config))
        results = []
        for options in requests:
            prompt = {"type": "token", "prompt_token_ids": [1, 2]}
            accepted = processor.process_inputs("id", prompt, SamplingParams(**options), ("generate",))
            refused = _raises(VLLMValidationError, require_within_sampler_limits, SamplingParams(**options), processor)
            fatal = _raises(Exception, runner.sampler.add_request, 0, accepted.sampling_params)
            results.append(Verdict(refused_by_us=refused, fatal_to_vllm=fatal))
        return results


def _raises(error_type, function, *arguments):
    try:
        function(*arguments)
    except error_type:
        return True
    return False
