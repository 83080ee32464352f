"""What each ingress replica counts of a model's requests. Their sum is the service's."""

from collections.abc import Iterable
from typing import NamedTuple


class Tally(NamedTuple):
    in_flight: int = 0
    for_base: int = 0  # Those of them that name no adapter.
    retried: int = 0
    resumed: int = 0
    adapter_hits: int = 0
    adapter_misses: int = 0


def sum_of(tallies: Iterable[Tally]) -> Tally:
    return Tally(*(sum(column) for column in zip(*tallies, strict=True)))
