"""Which replica should get a request: the one that holds its adapter or its prefix, weighed against load.

A request has up to three keys, from coarse to fine: its adapter, its system prompt, and the opening of its
conversation. It goes by the first that is not common, since a common one is on every replica anyway. Every ingress
ranks the replicas for a key in the same order, by a rendezvous hash, so they need share nothing. When a replica comes
or goes, only its share of the keys moves.

A conversation's first turn goes by load, and so may miss that replica. It stays where it began while one ingress sees
every turn, and moves to the replica that all agree on once a turn goes through another.
"""

import hashlib
import random
from collections import Counter, deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import orjson
from cachetools import LRUCache

PREFIX_CHARACTERS, PREFIX_TOKENS = 512, 128  # A shorter prefix saves too little to matter.
LOAD_FACTOR, LOAD_SLACK = 1.25, 2  # A replica is passed over above this multiple of the mean load, plus this much.
WEAK = "~"  # Marks a key that may be cached nowhere. It only breaks near ties.
STAY = "="  # Marks a conversation whose last turn went through this ingress.
_WINDOW, _FEWEST_FOR_COMMON, _REMEMBERED = 256, 8, 50_000


class Prefixes(NamedTuple):
    keys: tuple[str, ...] = ()
    answers: int = 0  # Its earlier turns, which some replica has answered.


def prefixes_of(body: Mapping[str, Any]) -> Prefixes:
    messages, prompt = body.get("messages"), body.get("prompt")
    if isinstance(prompt, str | list):
        length = PREFIX_CHARACTERS if isinstance(prompt, str) else PREFIX_TOKENS
        return Prefixes((_digest(prompt[:length]),) if len(prompt) >= length else ())
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        return Prefixes()
    start = next((at for at, each in enumerate(messages) if each.get("role") not in ("system", "developer")), 0)
    system, turns = orjson.dumps([body.get("tools"), messages[:start]]), messages[start:]
    opening = orjson.dumps(turns[:1])
    keys = [_digest(system[: 16 * PREFIX_CHARACTERS])] if len(system) >= PREFIX_CHARACTERS else []
    if len(turns) > 1 or len(opening) >= PREFIX_CHARACTERS:
        keys.append(_digest([_digest(system), _digest(opening[:PREFIX_CHARACTERS])]))
    return Prefixes(tuple(keys), sum(each.get("role") == "assistant" for each in turns))


class Affinity:
    """One ingress's view of one model's traffic. Others see the same mix, and so choose the same keys."""

    def __init__(self) -> None:
        self._window: deque[list[str]] = deque()
        self._counts: Counter[str] = Counter()
        self._seen: LRUCache[str, int] = LRUCache(_REMEMBERED)  # How many answers each key last came with.

    def key_for(self, adapter: str | None, prefixes: Prefixes, replicas: int) -> str:
        keys = [adapter] if adapter else []
        keys += [f"{adapter or ''}{each}" for each in prefixes.keys]  # vLLM caches a prefix for each adapter apart.
        most = max(_FEWEST_FOR_COMMON, len(self._window) / (2 * max(1, replicas)))
        chosen = next((key for key in keys if self._counts[key] < most and not self._is_surging(key)), None)
        if chosen is None:
            key = ""
        elif chosen == keys[-1] and self._seen.get(chosen) == prefixes.answers - 1:
            key = STAY + chosen
        else:
            key = chosen if chosen == adapter or prefixes.answers or chosen in self._seen else WEAK + chosen
        self._note(keys, prefixes.answers)
        return key

    def _is_surging(self, key: str) -> bool:
        """Whether it is in half of the very last requests. The whole window would be slow to show that."""
        latest = islice(reversed(self._window), 2 * _FEWEST_FOR_COMMON)
        return sum(key in keys for keys in latest) >= _FEWEST_FOR_COMMON

    def _note(self, keys: list[str], answers: int) -> None:
        self._window.append(keys)
        self._counts.update(keys)
        for key in self._window.popleft() if len(self._window) > _WINDOW else ():
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]
        self._seen.update(dict.fromkeys(keys, answers))


class Ranking:
    """One ingress's order of one model's replicas, for a key from `Affinity`."""

    def __init__(self) -> None:
        self._last_went: LRUCache[str, str] = LRUCache(_REMEMBERED)

    def of(self, key: str, loads: Mapping[str, int]) -> list[str]:
        """The replicas in the order to try them. With no key, the least busy comes first."""
        if not key:
            return sorted(loads, key=lambda replica: (loads[replica], random.random()))
        bare, mean = key.lstrip(WEAK + STAY), sum(loads.values()) / len(loads)
        limit = min(loads.values()) + mean / 10 if key.startswith(WEAK) else LOAD_FACTOR * mean + LOAD_SLACK
        last = self._last_went.get(bare) if key.startswith(STAY) else None
        return sorted(loads, key=lambda replica: (loads[replica] > limit, replica != last, _digest([bare, replica])))

    def went(self, key: str, replica: str) -> None:
        self._last_went[key.lstrip(WEAK + STAY)] = replica


def _digest(value: Any) -> str:
    return hashlib.blake2b(value if isinstance(value, bytes) else orjson.dumps(value), digest_size=8).hexdigest()
