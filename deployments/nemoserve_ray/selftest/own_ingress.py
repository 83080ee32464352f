"""The ingress's HTTP API in this process, for a cluster whose Serve instance is somebody else's.

No route can be added there: Serve passes gRPC calls that name no application only while just one application has a
route, so a second would cut off every Triton client.
"""

import asyncio
import logging
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

import uvicorn
from starlette.types import Message, Receive, Scope, Send

from nemoserve.background import keep_running
from nemoserve.local.loop_thread import LoopThread
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.ingress.models.serve_status import ServeStatusReader

_REFRESH_INTERVAL_S = 1

logger = logging.getLogger(__name__)


@contextmanager
def own_ingress(model: str) -> Iterator[int]:
    """Its port on loopback. It knows no other model."""
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(LoopThread()) as loop:
        ingress = _Ingress(model)
        loop.run(ingress.start(listener))
        try:
            yield listener.getsockname()[1]
        finally:
            loop.run(ingress.stop())


class _Ingress:
    def __init__(self, model: str) -> None:
        self._cluster = ServeStatusReader(only=model)
        self._app = http_app(self._cluster.models)
        config = uvicorn.Config(
            self._answer, interface="asgi3", lifespan="off", log_config=None, timeout_graceful_shutdown=1
        )
        self._server = uvicorn.Server(config)

    async def start(self, listener: socket.socket) -> None:
        self._watching = keep_running(self._watch, "reads Serve's status", logger)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def stop(self) -> None:
        self._watching.cancel()
        self._server.should_exit = True
        await self._serving

    async def _watch(self) -> None:
        while True:
            await self._cluster.refresh()
            self._cluster.tick()
            await asyncio.sleep(_REFRESH_INTERVAL_S)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """As Serve does, it cancels a request whose client has left."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._app(scope, received.get, send))
            while (message := await receive())["type"] != "http.disconnect":  # It also comes once the answer is sent.
                received.put_nowait(message)
            answering.cancel()
