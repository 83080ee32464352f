"""The baseline that people write themselves: an ingress that relays each chunk of vLLM's over a streaming handle."""

import asyncio
import os

from ray import serve
from starlette.responses import StreamingResponse

from benchmarks.peers import spec_like_ours
from nemoserve.engine.requests.asgi_call import Generation, current_generation
from nemoserve.engine.startup import start_vllm


class Engine:
    async def __init__(self, spec):
        os.environ.update(spec.environment)
        self.engine = await start_vllm(spec, "m")

    async def chunks(self, body):
        current_generation.set(Generation(not_resumable="the engine must merge no chunks"))
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
        scope["headers"] = [(b"content-type", b"application/json")]
        incoming, outgoing = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.create_task(self.engine.app(scope, incoming.get, outgoing.put))
        await outgoing.get()
        while (message := await outgoing.get()).get("more_body"):
            yield message["body"]
        await answering


class Front:
    def __init__(self, engine):
        self.chunks = engine.options(method_name="chunks", stream=True)

    async def __call__(self, request):
        return StreamingResponse(self.chunks.remote(await request.body()), media_type="text/event-stream")


def build(args):
    spec = spec_like_ours(args)
    gpus = args["gpu_fraction"] if spec.device == "cuda" else 0
    options = {"max_ongoing_requests": 1000, "logging_config": {"enable_access_log": False}}
    engine = serve.deployment(Engine, ray_actor_options={"num_cpus": 0, "num_gpus": gpus}, **options)
    return serve.deployment(Front, ray_actor_options={"num_cpus": 0}, **options).bind(engine.bind(spec))
