"""What each ingress replica counts of a model's requests. The sum over all of them is the service's count."""

from collections.abc import Iterable
from typing import NamedTuple


class RequestCounts(NamedTuple):
    """Ingress replicas send these to each other as lists, so the order of the fields matters."""

    in_flight: int = 0
    base_in_flight: int = 0  # Those in flight that name no adapter.
    retried: int = 0  # Requests that were sent again after their replica was lost.
    resumed: int = 0  # Streams that another replica continued.
    adapter_hits: int = 0  # Requests whose replica had their adapter loaded already.
    adapter_misses: int = 0
    load: int = 0  # Those in flight that have a replica or want one. Serve scales on this.
    waiting_tokens: int = 0  # It scales the prefillers on this.
    prefilled: int = 0  # Long prompts whose blocks came from a prefiller.
    prefilled_tokens: int = 0
    not_prefilled: int = 0  # Those that their decoder had to compute.

    def without(self, part: "RequestCounts | None") -> "RequestCounts":
        if part is None:
            return self
        return RequestCounts(*(max(0, whole - own) for whole, own in zip(self, part, strict=True)))


def sum_counts(counts: Iterable[RequestCounts]) -> RequestCounts:
    """Add up each field."""
    return RequestCounts(*(sum(column) for column in zip(*counts, strict=True)))
