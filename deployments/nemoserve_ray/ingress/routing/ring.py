"""Narrow a large fleet down to a few replicas for each key, so that choosing among them costs the same at any size."""

import random
from bisect import bisect
from collections.abc import Collection

from nemoserve_ray.ingress.routing.prefixes import short_digest

SHORTLIST_LENGTH = 8
_POINTS_OF_A_REPLICA = 32


class ReplicaRing:
    """A consistent hash: every ingress finds the same replicas for a key, and few keys move when one comes or goes."""

    def __init__(self, replicas: Collection[str]) -> None:
        self._replicas = list(replicas)
        points = range(_POINTS_OF_A_REPLICA if len(replicas) > SHORTLIST_LENGTH else 0)
        self._points = sorted((short_digest([replica, point]), replica) for replica in replicas for point in points)

    def shortlist(self, key: str) -> Collection[str]:
        """With no key, the replicas are drawn at random."""
        if not self._points:
            return self._replicas
        if not key:
            return random.sample(self._replicas, SHORTLIST_LENGTH)
        found: set[str] = set()
        index = bisect(self._points, (short_digest(key),))
        while len(found) < SHORTLIST_LENGTH:
            found.add(self._points[index % len(self._points)][1])
            index += 1
        return found
