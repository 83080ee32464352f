"""The Ingress: the HTTP and gRPC APIs, over a picture of the models that is refreshed off the request path."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable

from ray import serve
from starlette.types import ASGIApp

from nemoserve.background import keep_running
from nemoserve.config import IngressArgs
from nemoserve.errors import ConfigError
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.access import Access, warnings_at_start
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.ingress.models.announcer import Announcer
from nemoserve_ray.ingress.models.serve_status import ServeStatusReader
from nemoserve_ray.ingress.triton.grpc_service import TritonService

REFRESH_INTERVAL_S = 1

logger = logging.getLogger("ray.serve")


@serve.ingress()
class Ingress(TritonService):
    async def __init__(self, args: IngressArgs) -> None:  # type: ignore[misc]  # Serve awaits it.
        ray_internals.keep_warnings_in_serve_log()
        self._cluster = ServeStatusReader(serve.get_replica_context().replica_id.unique_id)
        self.models = self._cluster.models
        await self._cluster.refresh()
        try:
            warnings = warnings_at_start(args, self._cluster.host)
        except ConfigError as error:  # The builder found keys, but on another node.
            await _say([f"the ingress failed: {error}"])
            raise
        await _say(warnings)
        self.access, self.limits = Access(args.anonymous_triton_models), args.limits
        self._news: list[str] = []
        self._announcer = Announcer(self._news.append, needs_key=not self.access.allows(None))
        # Each has a task of its own, so that one that hangs holds up no other.
        self._tasks = [
            _repeat(self._cluster.refresh, "reads Serve's status"),
            _repeat(self._cluster.swap_tallies, "hears from the other ingress replicas"),
            _repeat(self._tick, "ends overdue waits"),
            _repeat(self._report, "writes to the terminal and the log"),
        ]

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return http_app(self.models, self.access, self.limits, self._cluster.overview)

    async def _tick(self) -> None:
        self._cluster.tick()

    async def _report(self) -> None:
        rank = serve.get_replica_context().rank
        if rank is None or rank.rank == 0:
            self._announcer.announce(self._cluster.models, self._cluster.url)
            await _say(self._news)
            self._news.clear()
        for handler in logger.handlers:  # Serve's fast path holds back 1,000 records, and drops them at exit.
            await asyncio.to_thread(handler.flush)


def _repeat(step: Callable[[], Awaitable[None]], what: str) -> asyncio.Task[None]:
    async def for_ever() -> None:
        while True:
            await step()
            await asyncio.sleep(REFRESH_INTERVAL_S)

    return keep_running(for_ever, what, logger)


async def _say(lines: list[str]) -> None:
    # Serve sends `print` to a file, but Ray copies the process's real output to the terminal of `serve run`.
    for line in lines:
        await asyncio.to_thread(os.write, 1, f"nemoserve: {line}\n".encode(errors="replace"))
