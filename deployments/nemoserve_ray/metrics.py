"""nemoserve's own metrics, on Ray's Prometheus endpoint. No label's value comes from a client.

Each metric is made once in a process, when it is first needed, and all models share it under the label `model`.
Counters start at zero, since a series that first appears at 1 would hide its first event from Prometheus's `rate`.
"""

import string
from collections import defaultdict
from functools import cache
from itertools import product
from typing import Literal
from urllib.parse import quote

from ray.util.metrics import Counter, Gauge, Histogram

from nemoserve.conversion.version_records import Version
from nemoserve_ray import ray_internals

_FIRST_TOKEN_BOUNDS_S = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300]

_Series = tuple[Counter, *tuple[tuple[str, object], ...]]  # A counter, and its labels.


def label_of(name: str) -> str:
    """Ray raises for a label that is not ASCII, so other characters are percent-encoded."""
    return quote(name, safe=string.punctuation + " ")


@cache
def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"nemoserve_{name}", description, ("model", *labels))


@cache
def _gauge(name: str, description: str, *labels: str) -> Gauge:
    return Gauge(f"nemoserve_{name}", description, ("model", *labels))


@cache
def _first_token_histogram() -> Histogram:
    description = "From a streamed request's arrival to its first token."
    return Histogram("nemoserve_first_token_seconds", description, _FIRST_TOKEN_BOUNDS_S, ("model",))


class RequestMetrics:
    """What one ingress replica reports about one model's requests."""

    def __init__(self, model: str) -> None:
        self._tags = {"model": label_of(model)}
        self._requests = _counter("requests", "Requests by how they ended. 499: the client left.", "route", "status")
        self._key_requests = _counter("key_requests", "Clients' requests by their key's name.", "key", "status")
        self._tokens = _counter("tokens", "Tokens by the name of the key that they were for.", "key", "kind")
        self._unsent: dict[_Series, int] = defaultdict(int)
        self._version: str | None = None
        self._shed = _counter("shed_requests", "Requests refused because the queue was full.")
        self._moved = _counter("resumptions", "Requests that moved after their replica was lost.", "kind")
        self._adapters = _counter("adapter_requests", "Requests by whether the replica held their adapter.", "result")
        self._prefills = _counter("prefills", "Long prompts, by whether their blocks came from a prefiller.", "outcome")
        self._prefilled_tokens = _counter("prefilled_tokens", "Tokens whose blocks came from a prefiller.")
        for counter in (self._shed, self._prefilled_tokens):
            ray_internals.start_at_zero(counter, dict(self._tags))
        for outcome in ("moved", "no_room", "failed", "abandoned"):
            ray_internals.start_at_zero(self._prefills, self._tags | {"outcome": outcome})
        for kind in ("retried", "resumed"):
            ray_internals.start_at_zero(self._moved, self._tags | {"kind": kind})
        for result in ("hit", "miss"):
            ray_internals.start_at_zero(self._adapters, self._tags | {"result": result})

    def count_request(self, route: str, status: int) -> None:
        """Count a request that has ended with this HTTP status."""
        self._unsent[self._requests, ("route", route), ("status", status)] += 1

    def count_alias_request(self, alias: str, side: str, status: int) -> None:
        counter = _counter("alias_requests", "Requests that named an alias.", "alias", "side", "status")
        self._unsent[counter, ("alias", alias), ("side", side), ("status", status)] += 1

    def count_usage(self, key: str, status: int, prompt_tokens: int, output_tokens: int) -> None:
        self._unsent[self._key_requests, ("key", key), ("status", status)] += 1
        self._unsent[self._tokens, ("key", key), ("kind", "prompt")] += prompt_tokens
        self._unsent[self._tokens, ("key", key), ("kind", "output")] += output_tokens

    def count_prefill(self, outcome: str, moved_tokens: int) -> None:
        self._unsent[self._prefills, ("outcome", outcome)] += 1
        self._unsent[(self._prefilled_tokens,)] += moved_tokens

    def set_prefill_gauges(self, replicas: int, waiting_tokens: int) -> None:
        self._set_gauge("prefill_replicas", "Running prefillers.", replicas)
        self._set_gauge("prefill_waiting_tokens", "This ingress's prompt tokens that want a prefiller.", waiting_tokens)

    def send_counts(self) -> None:
        """Call this about once a second. Ray's counters cost too much to be told of each request."""
        unsent, self._unsent = self._unsent, defaultdict(int)
        for (counter, *labels), count in unsent.items():
            if count:
                counter.inc(count, self._tags | {name: label_of(str(value)) for name, value in labels})

    def set_version(self, version: Version) -> None:
        gauge = _gauge("model_version", "1 for the version that is served.", "version")
        if self._version not in (None, version.id):
            gauge.set(0, self._tags | {"version": self._version})
        self._version = version.id
        gauge.set(1, self._tags | {"version": version.id})
        if version.step is not None:
            self._set_gauge("model_step", "The training step of the version that is served.", version.step)

    def observe_first_token(self, seconds: float) -> None:
        _first_token_histogram().observe(seconds, self._tags)

    def count_shed_request(self) -> None:
        self._unsent[(self._shed,)] += 1

    def count_moved_request(self, kind: Literal["retried", "resumed"]) -> None:
        self._moved.inc(tags=self._tags | {"kind": kind})

    def count_adapter_request(self, hit: bool) -> None:
        self._unsent[self._adapters, ("result", "hit" if hit else "miss")] += 1

    def set_gauges(self, *, can_answer: bool, replicas: int, in_flight: int, queued: float) -> None:
        self._set_gauge("model_ready", "1 if the model can answer, or is at zero replicas by choice.", can_answer)
        self._set_gauge("replicas", "Running replicas.", replicas)
        self._set_gauge("requests_in_flight", "Requests that this ingress holds.", in_flight)
        self._set_gauge("queued_requests", "This ingress's share of those that no replica has room for.", queued)

    def _set_gauge(self, name: str, description: str, value: float) -> None:
        _gauge(name, description).set(value, self._tags)


class ConversionMetrics:
    """What a model's Converter reports about the conversions of the model and of its adapters."""

    def __init__(self, model: str) -> None:
        self._model = label_of(model)
        self._counter = _counter("conversions", "Conversions of the model and its adapters.", "kind", "outcome")
        for kind, outcome in product(("model", "adapter"), ("converted", "refused")):
            ray_internals.start_at_zero(self._counter, {"model": self._model, "kind": kind, "outcome": outcome})

    def count(self, kind: str, outcome: str) -> None:
        """`kind` is "model" or "adapter", and `outcome` is "converted" or "refused"."""
        self._counter.inc(tags={"model": self._model, "kind": kind, "outcome": outcome})
