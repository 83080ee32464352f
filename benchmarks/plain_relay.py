"""The baseline that people write themselves: an ingress that relays each chunk of vLLM's over a streaming handle."""

import asyncio
import os
from collections.abc import AsyncIterator

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Message

from benchmarks.bare_vllm import spec_like_ours
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.generation import Generation, current_generation
from nemoserve.engine.startup import start_vllm
from nemoserve.json_types import JsonObject


class Engine:
    """The deployment that runs vLLM."""

    async def __init__(self, spec: EngineSpec) -> None:  # type: ignore[misc]  # Serve awaits a constructor.
        os.environ.update(spec.environment)
        self.engine = await start_vllm(spec, "m")

    async def chunks(self, body: bytes) -> AsyncIterator[bytes]:
        """Pass a completion request through vLLM's ASGI app, and yield each piece of the response's body."""
        current_generation.set(Generation(not_resumable="the engine must merge no chunks"))
        scope = {
            "type": "http",
            "method": "POST",
            "path": "/v1/completions",
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
        }
        to_app: asyncio.Queue[Message] = asyncio.Queue()
        from_app: asyncio.Queue[Message] = asyncio.Queue()
        to_app.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self.engine.app(scope, to_app.get, from_app.put))
        await from_app.get()  # The status and the headers.
        while (message := await from_app.get()).get("more_body"):
            yield message["body"]
        await handler


class Front:
    """The deployment that takes HTTP requests."""

    def __init__(self, engine: DeploymentHandle) -> None:
        self.chunks = engine.options(method_name="chunks", stream=True)

    async def __call__(self, request: Request) -> StreamingResponse:
        return StreamingResponse(self.chunks.remote(await request.body()), media_type="text/event-stream")


def build(args: JsonObject) -> serve.Application:
    """The builder for a serve config. It takes the `args` of a nemoserve model."""
    spec = spec_like_ours(args)
    gpus = args["gpu_fraction"] if spec.device == "cuda" else 0
    options = {"max_ongoing_requests": 1000, "logging_config": {"enable_access_log": False}}
    engine = serve.deployment(Engine, ray_actor_options={"num_cpus": 0, "num_gpus": gpus}, **options)
    front = serve.deployment(Front, ray_actor_options={"num_cpus": 0}, **options)
    return front.bind(engine.bind(spec))
