"""Which replica should get a request: the one that holds its adapter or its prefix, weighed against load.

A request has up to three keys, from coarse to fine: its adapter, its system prompt, and the opening of its
conversation. It goes by the first that is not common, since a common one is on every replica anyway. Every ingress
ranks the replicas for a key in the same order, by a rendezvous hash, so they need share nothing. When a replica comes
or goes, only its share of the keys moves.
"""

import hashlib
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson

PREFIX_CHARACTERS, PREFIX_TOKENS = 512, 128  # A shorter prefix saves too little to matter.
LOAD_FACTOR, LOAD_SLACK = 1.25, 2  # A replica is passed over above this multiple of the mean load, plus this much.
WEAK = "~"  # Marks a key that may be cached nowhere. It only breaks near ties.
_WINDOW, _FEWEST_FOR_COMMON, _REMEMBERED = 256, 8, 50_000


class Prefixes(NamedTuple):
    keys: tuple[str, ...] = ()
    continued: bool = False  # Whether it has earlier turns, which some replica has answered.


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
    return Prefixes(tuple(keys), len(turns) > 1)


class Affinity:
    """One ingress's view of one model's traffic. Others see the same mix, and so choose the same keys."""

    def __init__(self) -> None:
        self._window: deque[list[str]] = deque()
        self._counts: Counter[str] = Counter()
        self._seen: OrderedDict[str, None] = OrderedDict()

    def key_for(self, adapter: str | None, prefixes: Prefixes, replicas: int) -> str:
        keys = [adapter] if adapter else []
        keys += [f"{adapter or ''}{each}" for each in prefixes.keys]  # vLLM caches a prefix for each adapter apart.
        most = max(_FEWEST_FOR_COMMON, len(self._window) / (2 * max(1, replicas)))
        chosen = next((key for key in keys if self._counts[key] < most), None)
        cached = chosen == adapter or prefixes.continued or chosen in self._seen
        self._note(keys)
        return "" if chosen is None else chosen if cached else WEAK + chosen

    def _note(self, keys: list[str]) -> None:
        self._window.append(keys)
        self._counts.update(keys)
        for key in self._window.popleft() if len(self._window) > _WINDOW else ():
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]
        for key in keys:
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)


def rank_replicas(key: str, loads: Mapping[str, int]) -> list[str]:
    """The replicas in the order to try them. With no key, the least busy comes first."""
    if not key:
        return sorted(loads, key=lambda replica: (loads[replica], random.random()))
    mean = sum(loads.values()) / len(loads)
    limit = min(loads.values()) + mean / 10 if key.startswith(WEAK) else LOAD_FACTOR * mean + LOAD_SLACK
    return sorted(loads, key=lambda replica: (loads[replica] > limit, _digest([key.removeprefix(WEAK), replica])))


def _digest(value: Any) -> str:
    return hashlib.blake2b(value if isinstance(value, bytes) else orjson.dumps(value), digest_size=8).hexdigest()
