"""A model that runs in the caller's process. It is converted, started and asked just as a replica's model is."""

import asyncio
import atexit
import os
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING

import orjson

from nemoserve.config import LORA_RANKS, Device, ModelArgs, parse
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.model_folder import AdapterConverter, lease_from_cache, prepare_folder
from nemoserve.engine.options import engine_spec
from nemoserve.engine.requests.handler import RequestHandler
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.engine.startup import start_vllm_in_users_program
from nemoserve.errors import ArgumentError, ConfigError, EngineError, RefusedError, ReplicaLostError, did_you_mean
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import AdapterRef, Call, Frame
from nemoserve.storage.node_cache import NodeCache

if TYPE_CHECKING:
    import torch

    from nemoserve.engine.vllm_internals.server import VllmServer

_SERVED_NAME = "model"
# The keys of a model's `args` that mean something without Ray Serve.
_LOCAL_KEYS = (
    "checkpoint",
    "cache_dir",
    "model_type",
    "tokenizer",
    "training_config",
    "overrides",
    "harmless_settings",
    "image_processor",
    "merge",
    "adapt_experts",
    "weight_storage",
    "device",
    "dtype",
    "max_model_len",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "quantization",
    "engine",
    "adapters",
    "input_prefixes",
)


def local_args(settings: Mapping[str, object]) -> ModelArgs:
    """Check the keyword arguments of the Python API, as a config's `args` are checked."""
    served_only_keys = ModelArgs.model_fields.keys() - set(_LOCAL_KEYS)
    if misplaced := sorted(settings.keys() & served_only_keys):
        raise ConfigError(
            f"{misplaced[0]} is for a served model. In a process, the keys are: {', '.join(_LOCAL_KEYS)}."
        )
    return parse(ModelArgs, {key: _paths_as_text(value) for key, value in settings.items()}, "")


def _paths_as_text(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _paths_as_text(inner) for key, inner in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class LocalModel:
    """What `AsyncEngine` and `vLLMExporter` run on. The constructor converts and checks; `start` starts vLLM."""

    def __init__(self, args: ModelArgs) -> None:
        device = resolve_device(args)
        prepared = prepare_folder(args)
        self.folder, self._url = prepared.folder, prepared.url
        self._server: VllmServer | None = None
        shape = ModelShape.from_folder(self.folder, self._url)
        shape.check(args, device)

        engine_defaults = {"max_logprobs": -1}  # Beam search and logits need more than vLLM's 20 candidates.
        self.adapters: dict[str, AdapterRef] = {}
        if args.adapters:
            engine_defaults["max_lora_rank"] = self._convert_adapters(args)
        args = args.model_copy(update={"engine": engine_defaults | args.engine})

        self._spec = engine_spec(args, device, self.folder, shape, stage_bundles=None, url=self._url)
        self._leases = lease_from_cache(args, self.folder, self.adapters.values(), self._url)
        if self._url:
            self._leases.enter_context(NodeCache.that_holds(self.folder).hold(self._url))
        self._environment = self._spec.environment | _share_of_cores(args, device)

    def _convert_adapters(self, args: ModelArgs) -> int:
        """Returns the highest of their ranks."""
        converter = AdapterConverter(args, self.folder, args.engine.get("max_lora_rank", LORA_RANKS[-1]), self._url)
        ranks = []
        for name in args.adapters:
            self.adapters[name], rank = converter.convert(name)
            ranks.append(rank)
        return max(1, *ranks)

    async def start(self) -> None:
        """What blocks is done in threads, so that the caller's event loop goes on."""
        try:
            server = await start_vllm_in_users_program(self._spec, _SERVED_NAME, self._environment)
        except BaseException:
            self._leases.close()
            raise
        atexit.register(server.shut_down)  # It runs before multiprocessing's handler, which would wait for the engine.
        self._server = server
        self._handler = await asyncio.to_thread(RequestHandler, server, self._spec)

    @property
    def server(self) -> "VllmServer":
        if self._server is None:
            raise EngineError("The engine is not running: it was closed, or has not been started.")
        return self._server

    def adapter(self, name: str | None) -> AdapterRef | None:
        """The adapter of that name. None stands for the base model."""
        if name is None:
            return None
        if name not in self.adapters:
            known = f"The adapters are: {', '.join(self.adapters) or 'none'}.{did_you_mean(str(name), self.adapters)}"
            raise ArgumentError(f"There is no adapter {name!r}. {known}")
        return self.adapters[name]

    async def ask(self, path: str, body: JsonObject, adapter: str | None) -> AsyncGenerator[Frame, None]:
        """Send a request to one of vLLM's routes, and raise the Python API's errors where HTTP would give a status."""
        try:
            encoded = orjson.dumps(body | {"model": _SERVED_NAME}, option=orjson.OPT_SERIALIZE_NUMPY)
        except orjson.JSONEncodeError as error:
            raise ArgumentError(f"A prompt must be text or a list of token ids: {error}.") from None
        call = Call(path, encoded, uuid.uuid4().hex, adapter=self.adapter(adapter))
        try:
            if self.server.dead:
                raise ReplicaLostError("its engine died")
            async with aclosing(self._handler.answer(call)) as frames:
                async for frame in frames:
                    yield frame
        except RefusedError as error:
            raise ArgumentError(error.message) from None
        except ReplicaLostError as error:
            raise EngineError(f"The request was lost, since {error}. vLLM's log has the cause.") from error

    async def logits(self, token_ids: list[int], adapter: str | None) -> "torch.Tensor":
        """For each token but the last, the logits of the token after it."""
        adapter_ref = self.adapter(adapter)
        version = None if adapter_ref is None else adapter_ref.version
        async with self._handler.keep_adapter_loaded(adapter_ref):
            return await self.server.prompt_scores(token_ids, version)

    async def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            atexit.unregister(server.shut_down)
            await server.close()
        self._leases.close()


def _share_of_cores(args: ModelArgs, device: Device) -> dict[str, str]:
    """Without this variable, each of several CPU workers would compute on every core."""
    if device != "cpu" or args.workers == 1:
        return {}
    threads = max(1, len(os.sched_getaffinity(0)) // args.workers)
    return {"OMP_NUM_THREADS": str(threads)}
