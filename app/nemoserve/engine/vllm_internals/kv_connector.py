"""vLLM's NIXL connector, with what nemoserve must know of a transfer, and with a way to release a prompt's blocks.

vLLM loads this in the engine core and in each worker. The class keeps its name, since vLLM's own checks go by that.
The core's further methods are called by their names, from `split.py`.
"""

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from cachetools import LRUCache
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.distributed import nixl_utils
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlPullConnector
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

_REMEMBERED_TRANSFERS = 100_000
_PROGRESS_WAIT_US = 10_000  # At most. Any traffic wakes the thread at once.


class NixlConnector(NixlPullConnector):
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        is_cpu_worker = role is KVConnectorRole.WORKER and vllm_config.device_config.device_type == "cpu"
        with _leaving_the_cores_to_the_model() if is_cpu_worker else nullcontext():
            super().__init__(vllm_config, role, kv_cache_config)
        # By the prefiller's id of a request: whether its blocks are on their way, and how many tokens they hold.
        self.transfers: LRUCache[str, tuple[bool, int]] = LRUCache(_REMEMBERED_TRANSFERS)
        self._pulls: dict[str, tuple[str, int]] = {}  # That id and those tokens, by our own id.

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        params = request.kv_transfer_params
        if params and params.get("do_remote_prefill"):
            self.transfers[params["remote_request_id"]] = (num_external_tokens > 0, 0)
            if num_external_tokens:
                self._pulls[request.request_id] = (params["remote_request_id"], num_external_tokens)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for request_id in self._pulls.keys() & (connector_output.finished_recving or ()):
            remote_id, tokens = self._pulls.pop(request_id)
            self.transfers[remote_id] = (False, 0 if request_id in connector_output.failed_recving else tokens)
        super().update_connector_output(connector_output)


@contextmanager
def _leaving_the_cores_to_the_model() -> Iterator[None]:
    """NIXL's progress thread would spin for ever, and the connector would pin the model's thread to the last core."""
    bindings = sys.modules[nixl_utils.NixlWrapper.__module__].nixlBind
    make_agent = bindings.nixlAgent

    def make_agent_that_waits(name: str, config: Any) -> object:
        config.pthrDelay = _PROGRESS_WAIT_US
        return make_agent(name, config)

    cores = os.sched_getaffinity(0)
    bindings.nixlAgent = make_agent_that_waits
    try:
        yield
    finally:
        bindings.nixlAgent = make_agent
        os.sched_setaffinity(0, cores)


def _cached_tokens(core: EngineCore, token_ids: list[int], salt: str | None, lora: tuple[str, int, str] | None) -> int:
    if core.request_block_hasher is None or not core.scheduler.kv_cache_manager.enable_caching:
        return 0
    request = Request(
        "nemoserve-lookup",
        token_ids,
        SamplingParams(max_tokens=1),
        None,
        lora_request=LoRARequest(*lora) if lora else None,
        cache_salt=salt,
        block_hasher=core.request_block_hasher,
    )
    coordinator = core.scheduler.kv_cache_manager.coordinator
    return int(coordinator.find_longest_cache_hit(request.block_hashes, len(token_ids) - 1)[1])


def _transfer(core: EngineCore, remote_id: str) -> tuple[bool, int] | None:
    """None while the request waits for its turn."""
    transfer: tuple[bool, int] | None = core.scheduler.connector.transfers.get(remote_id)
    return transfer


def _release_blocks(core: EngineCore, request_id: str) -> None:
    """Ends the lease at the next step, unless the decoder has ended it. vLLM adds a suffix to a request's id."""
    for full_id, request in core.scheduler.requests.items():
        if full_id.startswith(request_id) and request.is_finished():
            core.scheduler.connector.connector_scheduler._reqs_need_send[full_id] = 0


def _compatibility_hash(config: VllmConfig, *arguments: object, **options: object) -> str:
    """vLLM's includes the folder that the engine started on, which says nothing once its weights have been swapped."""
    config = copy.copy(config)
    config.model_config = copy.copy(config.model_config)
    config.model_config.model = ""
    return str(_vllms_compatibility_hash(config, *arguments, **options))


_vllms_compatibility_hash = base_worker.compute_nixl_compatibility_hash
base_worker.compute_nixl_compatibility_hash = _compatibility_hash
EngineCore.nemoserve_cached_tokens = _cached_tokens
EngineCore.nemoserve_transfer = _transfer
EngineCore.nemoserve_release_blocks = _release_blocks
