"""What the tests ask of vLLM's CUDA code. These run in the process whose platform is faked."""

import copy
import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch


class DeviceChosenError(Exception):
    """The worker has passed its checks, and would now talk to the driver."""


@contextmanager
def configured(spec):
    from nemoserve.engine.vllm_internals.command_line import parse_options
    from nemoserve.engine.vllm_internals.engine_config import engine_config

    with patch.dict(os.environ, spec.environment):
        yield engine_config(parse_options(spec.options))


def start(spec, gpus_a_node):
    """Build the config, take each worker as far as its GPU, and call our hooks on a model runner of each stage."""
    from vllm.v1.kv_cache_interface import KVCacheConfig

    with configured(spec) as (config, executor):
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
            "stages": [_hooks_on(config, stage) for stage in range(parallel.pipeline_parallel_size)],
        }


def _worker(config, rank, local_rank):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    arguments = {"vllm_config": config, "rank": rank, "local_rank": local_rank, "distributed_init_method": "unused"}
    wrapper = WorkerWrapperBase(rpc_rank=0)
    wrapper.init_worker([arguments | {"is_driver_worker": rank == 0, "shared_worker_lock": None}])
    return wrapper.worker


def _device_of(config, rank, gpus_a_node):
    config = copy.copy(config)
    config.parallel_config = parallel = copy.copy(config.parallel_config)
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
    """vLLM's own, as `load_model` leaves it on this stage. Its tensors are in RAM, and its model is a stand-in."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu import model_runner

    stages = config.parallel_config.pipeline_parallel_size
    group = MagicMock(is_first_rank=stage == 0, is_last_rank=stage == stages - 1, world_size=stages)
    stand_ins = {
        "vllm.distributed.parallel_state._PP": group,
        f"{model_runner.__name__}.DeviceMemoryProfiler": lambda: MagicMock(
            **{"__enter__.return_value.consumed_memory": 0}
        ),
        f"{model_runner.__name__}.init_model_state": lambda *_: MagicMock(
            num_new_sampled_tokens_per_step=1, custom_sampler=lambda sampler: None
        ),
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


def _hooks_on(config, stage):
    import torch

    worker = _worker(config, stage * config.parallel_config.tensor_parallel_size, 0)
    with _model_runner(config, stage) as runner:
        worker.model_runner, worker.device = runner, torch.device("cuda:0")
        _, pid = worker.nemoserve_prepare()
        worker.nemoserve_score_prompts_as_logits()
        return {
            "reports_its_process": pid == os.getpid(),
            "prompt_scores": runner.prompt_logprobs_worker and runner.prompt_logprobs_worker.logprobs_mode,
            "answer_scores": runner.sampler and runner.sampler.logprobs_mode,
            "absent_adapter": worker.nemoserve_add_adapter("absent", 1, "/absent"),
        }


def verdicts(spec, requests):
    """For each set of sampling options: whether we refuse it, and whether it would have ended the engine."""
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers import renderer_from_config
    from vllm.v1.engine.input_processor import InputProcessor

    from nemoserve.engine.vllm_internals.sampler_limits import require_within_sampler_limits

    def raises(kind, function, *arguments):
        try:
            function(*arguments)
        except kind:
            return True
        return False

    with configured(spec) as (config, _), _model_runner(config, 0) as runner:
        processor = InputProcessor(config, renderer_from_config(config))
        found = []
        for options in requests:
            prompt = {"type": "token", "prompt_token_ids": [1, 2]}
            accepted = processor.process_inputs("id", prompt, SamplingParams(**options), ("generate",))
            found.append(
                SimpleNamespace(
                    refused=raises(
                        VLLMValidationError, require_within_sampler_limits, SamplingParams(**options), processor
                    ),
                    fatal=raises(Exception, runner.sampler.add_request, 0, accepted.sampling_params),
                )
            )
        return found
