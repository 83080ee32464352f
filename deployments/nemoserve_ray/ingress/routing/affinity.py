"""Decide which replica should get a request: the one that holds its adapter or its prefix, weighed against load.

That takes two steps. `AffinityKeyChooser` gives the request one key. Once a replica has room,
`ReplicaRanker` puts the replicas in order for that key.

A request has up to three candidate keys, from coarse to fine: its adapter, its system prompt, and the opening of its
conversation. It goes by the first that is not common, since a common one is on every replica anyway. Every ingress
ranks the replicas for a key in the same order, by a rendezvous hash, so they need share nothing. When a replica comes
or goes, only its share of the keys moves.

A conversation's first turn goes by load, and so may miss that replica. It stays where it began while one ingress sees
every turn, and moves to the replica that all agree on once a turn goes through another.
"""

import random
from collections import Counter, deque
from collections.abc import Mapping
from itertools import islice

from cachetools import LRUCache

from nemoserve_ray.ingress.routing.prefixes import Prefixes, short_digest

# A key may start with one of these marks.
NEW_PREFIX_MARK = "~"  # The prefix may be cached nowhere, so the key only breaks near ties.
NEXT_TURN_MARK = "="  # The conversation's last turn went through this ingress, which knows where it went.
NO_KEY = ""  # The request goes by load alone.

# A replica is passed over when its load is above this multiple of the mean load, plus the slack.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 2
_NEAR_TIE_DIVISOR = 10  # A load is nearly the least if it is within the mean load divided by this.

_WINDOW_REQUESTS = 256  # How many of the latest requests decide whether a key is common.
_MIN_USES_FOR_COMMON = 8
_REMEMBERED_KEYS = 50_000


class AffinityKeyChooser:
    """Chooses keys by one ingress's view of one model's traffic. Others see the same mix, and so choose alike."""

    def __init__(self) -> None:
        self._window: deque[list[str]] = deque()  # The candidate keys of each of the latest requests.
        self._uses_in_window: Counter[str] = Counter()
        self._last_answered_turns: LRUCache[str, int] = LRUCache(_REMEMBERED_KEYS)  # Of each key's last request.

    def key_for(self, adapter: str | None, prefixes: Prefixes, replicas: int) -> str:
        """Choose the key for a request to a model that has this many replicas, and remember the request."""
        candidates = [adapter] if adapter else []
        # vLLM caches a prefix separately for each adapter.
        candidates += [f"{adapter or ''}{digest}" for digest in prefixes.digests]
        key = self._choose(candidates, adapter, prefixes.answered_turns, replicas)
        self._remember(candidates, prefixes.answered_turns)
        return key

    def _choose(self, candidates: list[str], adapter: str | None, answered_turns: int, replicas: int) -> str:
        key = next((candidate for candidate in candidates if not self._is_common(candidate, replicas)), None)
        if key is None:
            return NO_KEY
        is_finest = key == candidates[-1]
        if is_finest and self._last_answered_turns.get(key) == answered_turns - 1:
            return NEXT_TURN_MARK + key
        is_likely_cached = key == adapter or answered_turns > 0 or key in self._last_answered_turns
        return key if is_likely_cached else NEW_PREFIX_MARK + key

    def _is_common(self, key: str, replicas: int) -> bool:
        half_of_a_replicas_share = len(self._window) / (2 * max(1, replicas))
        threshold = max(_MIN_USES_FOR_COMMON, half_of_a_replicas_share)
        return self._uses_in_window[key] >= threshold or self._is_surging(key)

    def _is_surging(self, key: str) -> bool:
        """Whether it is in half of the very last requests. The whole window would be slow to show that."""
        latest_requests = islice(reversed(self._window), 2 * _MIN_USES_FOR_COMMON)
        return sum(key in candidates for candidates in latest_requests) >= _MIN_USES_FOR_COMMON

    def _remember(self, candidates: list[str], answered_turns: int) -> None:
        self._window.append(candidates)
        self._uses_in_window.update(candidates)
        if len(self._window) > _WINDOW_REQUESTS:
            self._forget_oldest_request()
        for key in candidates:
            self._last_answered_turns[key] = answered_turns

    def _forget_oldest_request(self) -> None:
        for key in self._window.popleft():
            self._uses_in_window[key] -= 1
            if not self._uses_in_window[key]:
                del self._uses_in_window[key]


class ReplicaRanker:
    """Puts one model's replicas in order for a key from `AffinityKeyChooser`."""

    def __init__(self) -> None:
        self._last_replica: LRUCache[str, str] = LRUCache(_REMEMBERED_KEYS)

    def rank(self, key: str, loads: Mapping[str, int]) -> list[str]:
        """The replicas in the order to try them. `loads` has the number of requests that each one holds."""
        if not key:
            return sorted(loads, key=lambda replica: (loads[replica], random.random()))
        unmarked_key = unmarked(key)
        max_load = _max_load(key, loads)
        previous_replica = self.previous_replica(key)

        def preference(replica: str) -> tuple[bool, bool, str]:
            is_overloaded = loads[replica] > max_load
            rendezvous_hash = short_digest([unmarked_key, replica])
            return is_overloaded, replica != previous_replica, rendezvous_hash

        return sorted(loads, key=preference)

    def previous_replica(self, key: str) -> str | None:
        """Where the last turn of a conversation went, if that was through this ingress."""
        return self._last_replica.get(unmarked(key)) if key.startswith(NEXT_TURN_MARK) else None

    def record_routing(self, key: str, replica: str) -> None:
        """Remember where a request went, for the next turn of its conversation."""
        self._last_replica[unmarked(key)] = replica


def _max_load(key: str, loads: Mapping[str, int]) -> float:
    """The load above which a replica is tried only after the others, whatever it has cached."""
    mean_load = sum(loads.values()) / len(loads)
    if key.startswith(NEW_PREFIX_MARK):
        return min(loads.values()) + mean_load / _NEAR_TIE_DIVISOR
    return _LOAD_FACTOR * mean_load + _LOAD_SLACK


def unmarked(key: str) -> str:
    return key.lstrip(NEW_PREFIX_MARK + NEXT_TURN_MARK)
