"""The Ingress: the HTTP and gRPC APIs, over a picture of the models that is refreshed off the request path."""

import asyncio
import logging
import os

from ray import serve
from starlette.types import ASGIApp

from nemoserve.config import IngressArgs
from nemoserve.errors import ConfigError
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.access import Access, warnings_at_start
from nemoserve_ray.ingress.announcer import Announcer
from nemoserve_ray.ingress.cluster import Cluster
from nemoserve_ray.ingress.routes import http_app
from nemoserve_ray.ingress.triton_grpc import TritonService

REFRESH_INTERVAL_S = 1

logger = logging.getLogger("ray.serve")


@serve.ingress()
class Ingress(TritonService):
    async def __init__(self, args: IngressArgs) -> None:  # type: ignore[misc]  # Serve awaits it.
        ray_internals.keep_warnings_in_serve_log()
        self._cluster = Cluster()
        self.models = self._cluster.models
        await self._cluster.refresh()
        try:
            for warning in warnings_at_start(args, self._cluster.host):
                _say(warning)
        except ConfigError as error:
            _say(f"the ingress failed: {error}")
            raise
        self.access, self.limits = Access(args.anonymous_triton_models), args.limits
        self._watching = asyncio.create_task(self._watch())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return http_app(self.models, self.access, self.limits)

    async def _watch(self) -> None:
        announcer = Announcer(_say, needs_key=not self.access.allows(None))
        while True:
            rank = serve.get_replica_context().rank
            if rank is None or rank.rank == 0:
                announcer.announce(self._cluster.models, self._cluster.url)
            for handler in logger.handlers:  # Serve's fast path holds back 1,000 records, and drops them at exit.
                handler.flush()
            await asyncio.sleep(REFRESH_INTERVAL_S)
            try:
                await self._cluster.refresh()
            except Exception:
                logger.exception("Could not read Serve's status. The models are taken to be as they were.")


def _say(text: str) -> None:
    # Serve sends `print` to a file, but Ray copies the process's real output to the terminal of `serve run`.
    os.write(1, f"nemoserve: {text}\n".encode(errors="replace"))
