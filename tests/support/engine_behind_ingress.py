"""The real ingress's HTTP app before a real vLLM, in this process, with a replica that can be made to die."""

from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import anthropic
import openai
import uvicorn

from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import AdapterConverter, prepare_folder
from nemoserve.engine.options import engine_spec
from nemoserve.engine.requests.handler import RequestHandler
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.engine.startup import start_vllm_in_users_program
from nemoserve.errors import RefusedError, ReplicaLostError
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.responses import ApiError
from tests.ingress.helpers import INFO, RUNNING, set_state


class Served:
    """The model is `m`. Once `die_after_frames` is set, the replica is lost whenever it has sent that many."""

    def __init__(self, engine, handler, adapter):
        self.engine = engine
        self.die_after_frames = None
        self.adapter = None  # Set it to `converted_adapter`, and every call uses that.
        self.converted_adapter = adapter
        self.frames = []
        self._handler = handler
        self.model = ServedModel("m", self._call_replica, None)
        set_state(self.model, replace(RUNNING, info=replace(INFO, max_retries=1000)))

    async def _call_replica(self, call):
        try:
            async with aclosing(self._answer(call)) as frames:
                async for frame in frames:
                    yield frame
        except RefusedError as error:
            raise ApiError(error.status, error.code, error.message) from None

    async def _answer(self, call):
        frames_left = self.die_after_frames
        async with aclosing(self._handler.answer(call._replace(adapter=self.adapter))) as frames:
            async for frame in frames:
                self.frames.append(frame)
                yield frame
                if frames_left and frame.body and not frame.last:
                    frames_left -= 1
                    if not frames_left:
                        raise ReplicaLostError("it was killed")

    def connect(self, url):
        self.url = url
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0)


@asynccontextmanager
async def served(**settings):
    args = ModelArgs(dtype="float32", **settings)
    folder = prepare_folder(args).folder
    spec = engine_spec(args, "cpu", folder, ModelShape.from_folder(folder), stage_bundles=None)
    adapter = AdapterConverter(args, folder, 64).convert(next(iter(args.adapters)))[0] if args.adapters else None
    engine = await start_vllm_in_users_program(spec, "m", spec.environment)
    service = Served(engine, RequestHandler(engine, spec), adapter)
    server = uvicorn.Server(uvicorn.Config(http_app({"m": service.model}), port=0, log_config=None, lifespan="off"))
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    try:
        await server.startup()
        service.connect(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}")
        yield service
    finally:
        server.force_exit = True
        await server.shutdown()
        await engine.close()
