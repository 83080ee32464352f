"""Add up the request counts of all ingress replicas along a tree, so that none reads more than a few of the others'."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.models.request_counts import RequestCounts, sum_counts

CHILDREN = 16  # Each level of the tree delays the counts by up to a second, and two levels hold 273 replicas.

CountsByModel = Mapping[str, RequestCounts]


class Tally(NamedTuple):
    """The counts of some ingress replicas, added up."""

    rounds: Mapping[str, int]  # Which replicas, and from which of their rounds.
    counts: CountsByModel

    @classmethod
    def from_json(cls, document: JsonObject) -> "Tally":
        return cls(document["rounds"], {model: RequestCounts(*fields) for model, fields in document["counts"].items()})


NOBODY = Tally({}, {})


def children_of(replica: str, order: Sequence[str]) -> Sequence[str]:
    """The replicas whose tallies this one adds up. The first of `order` is the root."""
    first = order.index(replica) * CHILDREN + 1
    return order[first : first + CHILDREN]


def add_up(tallies: Iterable[Tally], *, except_for: str | None = None) -> Tally:
    """While the tree changes, a replica may be in two tallies. The later one is then left out."""
    rounds: dict[str, int] = {}
    by_model = defaultdict(list)
    for tally in tallies:
        if except_for in tally.rounds or not rounds.keys().isdisjoint(tally.rounds):
            continue
        rounds |= tally.rounds
        for model, counts in tally.counts.items():
            by_model[model].append(counts)
    return Tally(rounds, {model: sum_counts(counts) for model, counts in by_model.items()})
