"""An engine that counts, for quick tests of what lies around a real one.

A completion is "0 1 2 ...". If its `user` is a path, it stops halfway until that file exists.
"""

import asyncio
import json
import os
import time

from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from nemoserve.engine.requests.generation import current_generation


class FakeEngine:
    steps = 0
    dead = False
    not_resumable = None
    routes = ("/v1/completions", "/tokenize")
    has_chat_template = False

    def __init__(self, options=None):
        self.options = options
        self.processes = []
        self.generating = 0
        routes = [
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/tokenize", self.describe, methods=["POST"]),
        ]
        self.app = Starlette(routes=routes)

    async def ping(self):
        pass

    async def load_adapter(self, version, folder):
        pass

    async def unload_adapter(self, version):
        pass

    async def swap_weights(self, folder):
        pass

    async def answers_finitely(self):
        return True

    async def close(self):
        pass

    async def describe(self, request):
        import ray

        devices = {name: os.environ.get(name) for name in os.environ if "VISIBLE" in name}
        group = ray.util.placement_group_table(ray.util.get_current_placement_group())
        facts = {"pid": os.getpid(), "options": self.options, "devices": devices, "bundles": group["bundles"]}
        return JSONResponse(facts | {"nodes": group["bundles_to_node_id"], "team": os.environ.get("TEAM")})

    async def complete(self, request):
        body = await request.json()
        if not body.get("stream"):
            return JSONResponse({"choices": [{"text": "".join([text async for text in self.count(body)])}]})
        return StreamingResponse(self.events(body), media_type="text/event-stream")

    async def events(self, body):
        created = time.time_ns()
        async for text in self.count(body):
            event = {
                "created": created,
                "model": body.get("model"),
                "engine_model": [body.get("model")],
                "pid": os.getpid(),
                "choices": [{"text": text}],
            }
            yield f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
        yield "data: [DONE]\n\n"

    async def count(self, body):
        generation = current_generation.get()
        length = body.get("max_tokens") or 4
        already_sent = len(generation.resumption.token_ids) if generation.resumption else 0
        generation.prompt_tokens = len(body.get("prompt", ""))
        self.generating += 1
        try:
            for token in range(length):
                if body.get("prompt") == "poison":
                    os._exit(1)
                while token == length // 2 >= already_sent and "user" in body and not os.access(body["user"], os.F_OK):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                generation.record_streamed([token])
                generation.has_text = token >= already_sent
                generation.finished = token == length - 1
                yield f"{token} "
        finally:
            self.generating -= 1


async def start_fake(spec, name):
    if "fail" in spec.options:
        raise RuntimeError(spec.options["fail"])
    return FakeEngine(spec.options)


def build_model(args):
    from nemoserve_ray.applications import build_model_on

    return build_model_on(start_fake, args)


def counted(length):
    return "".join(f"{token} " for token in range(length))
