"""Run the servers that the serving benchmark compares, on the same weights and engine options."""

import contextlib
import random
from collections.abc import Iterator
from typing import NamedTuple

import httpx

from benchmarks.bare_vllm import vllms_own_server
from benchmarks.load import API_KEY
from benchmarks.rust_router import rust_router
from benchmarks.service import application, serving
from benchmarks.workloads import words
from nemoserve.json_types import JsonObject
from tests.support.ray_cluster import wait_for

VLLM, ROUTER, NEMOSERVE = "vLLM", "vllm-router", "nemoserve"
PROMPT_WORDS = 12

Urls = dict[str, str]
"""Where each server takes completions."""


class Load(NamedTuple):
    clients: int
    requests: int  # In each turn.
    tokens: int

    def bodies(self, rng: random.Random) -> list[JsonObject]:
        """The requests of one turn."""
        return [{"model": "m", "prompt": words(rng, PROMPT_WORDS)} for _ in range(self.requests)]


@contextlib.contextmanager
def all_servers(args: JsonObject) -> Iterator[Urls]:
    """Yields once all answer."""
    with serving(application("m", args)) as service:
        vllm_log, router_log = service.folder / "vllm.log", service.folder / "router.log"
        with vllms_own_server(args, vllm_log) as vllm_url, rust_router(vllm_url, router_log) as router_url:
            base_urls = {VLLM: vllm_url, ROUTER: router_url, NEMOSERVE: service.url}
            urls = {server: f"{base_url}/v1/completions" for server, base_url in base_urls.items()}
            service.wait_for_replicas("m", 1)
            wait_for(
                lambda: all(map(_answers, urls.values())),
                describe=lambda: service.printed + vllm_log.read_text() + router_log.read_text(),
                timeout=150,
            )
            yield urls


def _answers(url: str) -> bool:
    body = {"model": "m", "prompt": "a", "max_tokens": 2}
    headers = {"Authorization": f"Bearer {API_KEY}"}
    try:
        return httpx.post(url, json=body, headers=headers, timeout=120, trust_env=False).status_code == 200
    except httpx.TransportError:
        return False
