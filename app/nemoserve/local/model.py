"""A model that runs in the caller's process, on the same conversion, engine and routes as a replica."""

import asyncio
import atexit
import os
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import orjson

from nemoserve.config import LORA_RANKS, ModelArgs, parse
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.model_folder import AdapterConverter, lease_from_cache, prepare_folder
from nemoserve.engine.options import engine_spec
from nemoserve.engine.running import RunningModel
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import ArgumentError, ConfigError, EngineError, RefusedError, ReplicaLostError, did_you_mean
from nemoserve.local.startup import start_in_turn
from nemoserve.protocol.calls import AdapterRef, Call, Frame

if TYPE_CHECKING:
    from nemoserve.engine.vllm_internals.server import VllmServer

_NAME = "model"
_KEYS = """checkpoint cache_dir model_type tokenizer training_config overrides weight_storage device dtype max_model_len
    tensor_parallel_size pipeline_parallel_size quantization engine adapters input_prefixes""".split()


def local_args(settings: Mapping[str, Any]) -> ModelArgs:
    """Of the keys of a model's `args` that mean something without Serve."""
    if served_only := sorted(settings.keys() & ModelArgs.model_fields.keys() - set(_KEYS)):
        raise ConfigError(f"{served_only[0]} is for a served model. In a process, the keys are: {', '.join(_KEYS)}.")

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(each) for key, each in value.items()}
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return parse(ModelArgs, plain(settings), "")


class LocalModel:
    """Made in two steps: the constructor converts and checks, and `start` starts the engine."""

    def __init__(self, args: ModelArgs) -> None:
        device = resolve_device(args)
        self.folder = prepare_folder(args).folder
        self._server: VllmServer | None = None
        shape = ModelShape.from_folder(self.folder)
        shape.check(args, device)
        # Beam search and logits need more than vLLM's 20 candidates.
        defaults, converted = {"max_logprobs": -1}, {}
        if args.adapters:
            converter = AdapterConverter(args, self.folder, args.engine.get("max_lora_rank", LORA_RANKS[-1]))
            converted = {name: converter.convert(name) for name in args.adapters}
            defaults["max_lora_rank"] = max(rank for _, rank in converted.values())
        self.adapters = {name: adapter for name, (adapter, _) in converted.items()}
        args = args.model_copy(update={"engine": defaults | args.engine})
        self._spec = engine_spec(args, device, self.folder, shape, stage_bundles=None)
        self._leases = lease_from_cache(args, self.folder, self.adapters.values())
        self._environment = self._spec.environment
        if device == "cpu" and args.workers > 1:  # Else each worker would compute on every core.
            threads = max(1, len(os.sched_getaffinity(0)) // args.workers)
            self._environment = self._environment | {"OMP_NUM_THREADS": str(threads)}

    async def start(self) -> None:
        """What blocks is done in threads, so that the caller's loop goes on."""
        try:
            engine = await asyncio.to_thread(start_in_turn, self._spec, _NAME, self._environment)
            server = await engine.serve()
        except BaseException:
            self._leases.close()
            raise
        atexit.register(server.shut_down)  # Before multiprocessing's handler, which would wait for the engine.
        self._server = server
        self._model = await asyncio.to_thread(RunningModel, server, self._spec)

    @property
    def server(self) -> "VllmServer":
        if self._server is None:
            raise EngineError("The engine is not running: it was closed, or has not been started.")
        return self._server

    def adapter(self, name: str | None) -> AdapterRef | None:
        if name is not None and name not in self.adapters:
            known = f"The adapters are: {', '.join(self.adapters) or 'none'}.{did_you_mean(str(name), self.adapters)}"
            raise ArgumentError(f"There is no adapter {name!r}. {known}")
        return None if name is None else self.adapters[name]

    async def ask(self, path: str, body: dict[str, Any], adapter: str | None) -> AsyncGenerator[Frame, None]:
        try:
            encoded = orjson.dumps(body | {"model": _NAME}, option=orjson.OPT_SERIALIZE_NUMPY)
        except orjson.JSONEncodeError as error:
            raise ArgumentError(f"A prompt must be text or a list of token ids: {error}.") from None
        call = Call(path, encoded, uuid.uuid4().hex, adapter=self.adapter(adapter))
        try:
            if self.server.dead:
                raise ReplicaLostError("its engine died")
            async with aclosing(self._model.answer(call)) as frames:
                async for frame in frames:
                    yield frame
        except RefusedError as error:
            raise ArgumentError(error.message) from None
        except ReplicaLostError as error:
            raise EngineError(f"The request was lost, since {error}. vLLM's log has the cause.") from error

    async def logits(self, token_ids: list[int], adapter: str | None) -> Any:
        """For each token but the last, those of the next one."""
        held = self.adapter(adapter)
        async with self._model.holding(held):
            return await self.server.prompt_scores(token_ids, held and held.version)

    async def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            atexit.unregister(server.shut_down)
            await server.close()
        self._leases.close()
