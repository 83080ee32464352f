"""`GET /metrics`: nemoserve's and vLLM's metrics from every node of the cluster, as far as the caller may see them."""

import asyncio
import time
from collections.abc import Iterable, Iterator

import aiohttp
import ray
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from starlette.requests import Request
from starlette.responses import Response

from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.openapi import DescribedRoute
from nemoserve_ray.ingress.teams.ticket import caller_of
from nemoserve_ray.metrics import label_of

_NAMES_WITHOUT_RAY = {"ray_nemoserve_": "nemoserve_", "ray_vllm_": "vllm:"}  # So that vLLM's own dashboards work.
_NODE_TIMEOUT_S = 5
_FRESH_FOR_S = 1


def metrics_route(all_names: ModelNames) -> DescribedRoute:
    pages: list[str] = []
    read_at = -float("inf")
    reading = asyncio.Lock()

    async def show_metrics(request: Request) -> Response:
        nonlocal pages, read_at
        async with reading:
            if time.monotonic() - read_at > _FRESH_FOR_S:
                pages, read_at = await _read_every_node(), time.monotonic()
        visible = VisibleMetrics(pages, all_names.seen_by(caller_of(request)))
        return Response(await asyncio.to_thread(generate_latest, visible), media_type=CONTENT_TYPE_LATEST)

    return DescribedRoute("GET", "/metrics", show_metrics, "The metrics, in Prometheus's format")


class VisibleMetrics(Collector):
    """A key that is not an admin of everything sees only its own usage, and only the models that it may use."""

    def __init__(self, pages: Iterable[str], names: ModelNames) -> None:
        self._pages = pages
        caller = names.caller
        self._sees_every_model = caller.sees_everything
        self._only_key = (
            None if caller.rights is None or (caller.rights.admin and caller.sees_everything) else caller.name
        )
        self._models = {label_of(name) for name in names.models if caller.may_use(name)}
        self._aliases = set(map(label_of, names.aliases))
        self._known_models = set(map(label_of, names.models))

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for page in self._pages:
            our_lines = [line for line in page.splitlines() if any(prefix in line for prefix in _NAMES_WITHOUT_RAY)]
            for family in text_string_to_metric_families("\n".join(our_lines)):
                if family.name.startswith(tuple(_NAMES_WITHOUT_RAY)):
                    renamed = Metric(_renamed(family.name), family.documentation, family.type)
                    samples = [sample._replace(name=_renamed(sample.name)) for sample in family.samples]
                    merged.setdefault(renamed.name, renamed).samples += filter(self._is_visible, samples)
        return iter(merged.values())

    def _is_visible(self, sample: Sample) -> bool:
        labels = sample.labels
        model = labels.get("model") or labels.get("model_name")
        if self._only_key and "key" in labels:
            return labels["key"] == label_of(self._only_key) and (self._sees_every_model or model in self._known_models)
        if self._sees_every_model:
            return True
        return model in self._models and ("alias" not in labels or labels["alias"] in self._aliases)


def _renamed(name: str) -> str:
    prefix = next(prefix for prefix in _NAMES_WITHOUT_RAY if name.startswith(prefix))
    return _NAMES_WITHOUT_RAY[prefix] + name.removeprefix(prefix)


async def _read_every_node() -> list[str]:
    """A node that does not answer is left out, as it would be if Prometheus asked it."""
    nodes = await asyncio.to_thread(ray.nodes) if ray.is_initialized() else []
    urls = [
        f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics" for node in nodes if node["Alive"]
    ]
    timeout = aiohttp.ClientTimeout(_NODE_TIMEOUT_S)
    async with aiohttp.ClientSession(headers=ray_internals.token_headers(), timeout=timeout) as session:

        async def read(url: str) -> str:
            async with session.get(url, raise_for_status=True) as response:
                return await response.text()

        pages = await asyncio.gather(*map(read, urls), return_exceptions=True)
    return [page for page in pages if isinstance(page, str)]
