"""The Ingress deployment. It serves the HTTP and gRPC APIs, and keeps its picture of the models up to date.

Background tasks do the updating, so that no request waits for Serve's controller.
"""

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
from nemoserve_ray.ingress import garbage
from nemoserve_ray.ingress.access import Access, warnings_at_start
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.ingress.models.announcer import Announcer
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.serve_status import REFRESH_INTERVAL_S, ServeStatusReader
from nemoserve_ray.ingress.teams.request_log import request_log
from nemoserve_ray.ingress.triton.grpc_service import TritonService

_STDOUT = 1

logger = logging.getLogger("ray.serve")


@serve.ingress()
class Ingress(TritonService):
    """One replica of the ingress. Its gRPC methods come from `TritonService`, and its HTTP routes from `http_app`."""

    async def __init__(self, args: IngressArgs) -> None:  # type: ignore[misc]  # Serve awaits it.
        ray_internals.keep_warnings_in_serve_log()
        own_id = serve.get_replica_context().replica_id.unique_id
        request_log.open(ray_internals.log_folder() / "serve" / f"requests_{own_id}.jsonl")
        self._args = args
        self._status_reader = ServeStatusReader(own_id)
        self.quotas = self._status_reader.quotas
        self.names = ModelNames(self._status_reader.models, args.aliases)
        await self._status_reader.refresh()
        await self._status_reader.exchange_counts()
        try:
            warnings = warnings_at_start(args, self._status_reader.host)
        except ConfigError as error:  # The builder found keys, but on another node.
            await _print_to_terminal([f"the ingress failed: {error}"])
            raise
        await _print_to_terminal(warnings)
        self.access = Access(args)
        self._announced_keys_error: str | None = None
        self.limits = args.limits
        self._lines_to_print: list[str] = []
        self._announcer = Announcer(self._lines_to_print.append, needs_key=self.access.caller({}) is None)
        # Each job has a task of its own, so that one that hangs holds up no other.
        self._tasks = [
            _repeat(self._status_reader.refresh, "reads Serve's status"),
            _repeat(self._status_reader.exchange_counts, "hears from the other ingress replicas"),
            _repeat(self._reload_keys, "reads the keys file"),
            _repeat(self._tick, "ends overdue waits"),
            _repeat(request_log.write, "writes the log of requests"),
            _repeat(self._report, "writes to the terminal and the log"),
            keep_running(garbage.keep_collecting, "collects garbage", logger),
        ]

    def __serve_build_asgi_app__(self) -> ASGIApp:
        """Serve calls this after `__init__`, for the app that answers HTTP requests."""
        return http_app(self._status_reader.models, self._args, self.access, self.quotas, self._status_reader.overview)

    async def __del__(self) -> None:
        """Serve awaits this once the last request has ended."""
        await request_log.write()

    async def _reload_keys(self) -> None:
        if self.access.key_ring.path:
            await asyncio.to_thread(self.access.key_ring.reload)
        error = self.access.keys_error
        if error != self._announced_keys_error:
            self._announced_keys_error = error
            news = f"{error} The earlier keys stay in force." if error else "The keys file is sound again."
            logger.warning(news)
            await _print_to_terminal([news])

    async def _tick(self) -> None:
        self._status_reader.tick()

    async def _report(self) -> None:
        rank = serve.get_replica_context().rank
        if rank is None or rank.rank == 0:  # Of several ingress replicas, only the first speaks.
            self._announcer.announce(self._status_reader.models, self._status_reader.url)
            await _print_to_terminal(self._lines_to_print)
            self._lines_to_print.clear()
        for handler in logger.handlers:  # Serve's fast path holds back 1,000 records, and drops them at exit.
            await asyncio.to_thread(handler.flush)


def _repeat(step: Callable[[], Awaitable[None]], description: str) -> asyncio.Task[None]:
    """Start a task that runs `step` about once a second. `description` says what it does, for the log."""

    async def repeat_forever() -> None:
        while True:
            await step()
            await asyncio.sleep(REFRESH_INTERVAL_S)

    return keep_running(repeat_forever, description, logger)


async def _print_to_terminal(lines: list[str]) -> None:
    # Serve sends `print` to a file, but Ray copies the process's real output to the terminal of `serve run`.
    for line in lines:
        await asyncio.to_thread(os.write, _STDOUT, f"nemoserve: {line}\n".encode(errors="replace"))
