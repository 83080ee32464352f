"""nemoserve's own metrics, on Ray's Prometheus endpoint. No label's value comes from a client."""

from functools import cache

from ray.util.metrics import Counter, Gauge, Histogram

from nemoserve_ray import ray_internals

_FIRST_TOKEN_BOUNDS_S = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300]


@cache
def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"nemoserve_{name}", description, ("model", *labels))


@cache
def _gauge(name: str, description: str) -> Gauge:
    return Gauge(f"nemoserve_{name}", description, ("model",))


@cache
def _first_token() -> Histogram:
    description = "From a streamed request's arrival to its first token."
    return Histogram("nemoserve_first_token_seconds", description, _FIRST_TOKEN_BOUNDS_S, ("model",))


class RequestMetrics:
    def __init__(self, model: str) -> None:
        self._tags = {"model": model}
        self._requests = _counter("requests", "Requests by how they ended. 499: the client left.", "route", "status")
        self._shed = _counter("shed_requests", "Requests refused because the queue was full.")
        self._moved = _counter("resumptions", "Requests that moved after their replica was lost.", "kind")
        self._adapters = _counter("adapter_requests", "Requests by whether the replica held their adapter.", "result")
        # A series that first appears at 1 would hide its first event from `rate`.
        for counter, tags in (
            (self._shed, {}),
            *((self._moved, {"kind": kind}) for kind in ("retried", "resumed")),
            *((self._adapters, {"result": result}) for result in ("hit", "miss")),
        ):
            ray_internals.start_at_zero(counter, self._tags | tags)

    def ended(self, route: str, status: int) -> None:
        self._requests.inc(tags=self._tags | {"route": route, "status": str(status)})

    def first_token(self, seconds: float) -> None:
        _first_token().observe(seconds, self._tags)

    def shed(self) -> None:
        self._shed.inc(tags=self._tags)

    def moved(self, kind: str) -> None:
        self._moved.inc(tags=self._tags | {"kind": kind})

    def adapter(self, hit: bool) -> None:
        self._adapters.inc(tags=self._tags | {"result": "hit" if hit else "miss"})

    def state(self, *, can_answer: bool, replicas: int, in_flight: int, queued: float) -> None:
        _gauge("model_ready", "1 if the model can answer, or is at zero replicas by choice.").set(
            can_answer, self._tags
        )
        _gauge("replicas", "Running replicas.").set(replicas, self._tags)
        _gauge("requests_in_flight", "Requests that this ingress holds.").set(in_flight, self._tags)
        _gauge("queued_requests", "This ingress's share of those that no replica has room for.").set(queued, self._tags)


class ConversionMetrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self._counter = _counter("conversions", "Conversions of the model and its adapters.", "kind", "outcome")
        for kind, outcome in (("model", "converted"), ("adapter", "converted"), ("adapter", "refused")):
            ray_internals.start_at_zero(self._counter, {"model": model, "kind": kind, "outcome": outcome})

    def count(self, kind: str, outcome: str) -> None:
        self._counter.inc(tags={"model": self._model, "kind": kind, "outcome": outcome})
