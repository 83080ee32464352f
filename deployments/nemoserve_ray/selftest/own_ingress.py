"""Run the ingress's HTTP API in this process, for a self-test on a cluster whose Serve instance is somebody else's.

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
from nemoserve_ray.ingress.models.serve_status import REFRESH_INTERVAL_S, ServeStatusReader

logger = logging.getLogger(__name__)


@contextmanager
def own_ingress(model: str) -> Iterator[int]:
    """Serve this one model on loopback during the block, and give the port."""
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(LoopThread()) as loop:
        ingress = _Ingress(model)
        loop.run(ingress.start(listener))
        try:
            yield listener.getsockname()[1]
        finally:
            loop.run(ingress.stop())


class _Ingress:
    """The ingress's HTTP app under uvicorn, with a task that follows the model in Serve's status."""

    def __init__(self, model: str) -> None:
        self._status_reader = ServeStatusReader(only=model)
        self._app = http_app(self._status_reader.models)
        config = uvicorn.Config(
            self._answer, interface="asgi3", lifespan="off", log_config=None, timeout_graceful_shutdown=1
        )
        self._server = uvicorn.Server(config)

    async def start(self, listener: socket.socket) -> None:
        self._refresh_task = keep_running(self._keep_refreshing, "reads Serve's status", logger)
        self._server_task = asyncio.create_task(self._server.serve([listener]))

    async def stop(self) -> None:
        self._refresh_task.cancel()
        self._server.should_exit = True
        await self._server_task
        self._status_reader.close()

    async def _keep_refreshing(self) -> None:
        while True:
            await self._status_reader.refresh()
            await self._status_reader.exchange_counts()
            self._status_reader.tick()
            await asyncio.sleep(REFRESH_INTERVAL_S)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request to the app, and cancel it if its client leaves, as Serve does."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._app(scope, received.get, send))
            message = await receive()
            while message["type"] != "http.disconnect":  # That also comes once the answer is sent.
                received.put_nowait(message)
                message = await receive()
            answering.cancel()
