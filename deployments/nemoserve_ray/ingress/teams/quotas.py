"""Hold each named key to its requests and tokens a minute, and to its concurrent requests."""

import math
from collections.abc import Mapping

from nemoserve.json_types import JsonObject
from nemoserve.keys import KeyRights
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.teams.allowance import Allowance, AllowanceNote, LastMinute

# Short requests come and go between two notes, and never split quite evenly among the replicas.
_CONCURRENCY_SLACK = 1.1
_ROUNDING = 1e-6
_KINDS = ("requests", "tokens", "concurrent")


class KeyQuota:
    """What one key has used through this ingress replica."""

    def __init__(self, own_id: str) -> None:
        self._requests = LastMinute()
        self._tokens = LastMinute()
        self._expected_tokens = 0  # What the running requests may still use.
        self._running = 0
        self._least_running = 0  # Since the last note. These are the ones that others can count on being there.
        self._allowances = {kind: Allowance(own_id) for kind in _KINDS}

    def admit(self, rights: KeyRights, expected_tokens: int) -> None:
        """Raise a 429, or else count a request as running until `release`."""
        used = self._used()
        limits = {"requests": rights.requests_per_minute, "tokens": rights.tokens_per_minute}
        for kind, window in (("requests", self._requests), ("tokens", self._tokens)):
            if (limit := limits[kind]) and not self._has_room(kind, limit, used[kind]):
                own_room = limit - self._allowances[kind].used_elsewhere
                message = f"The key {rights.name!r} has used its {limit:,} {kind} a minute."
                raise self._refusal(rights, message, window.seconds_until_below(own_room))
        if rights.max_concurrent and not self._has_room("concurrent", rights.max_concurrent, self._running):
            raise self._refusal(rights, f"The key {rights.name!r} has its {rights.max_concurrent} requests running.", 0)
        self._requests.add(1)
        self._expected_tokens += expected_tokens
        self._running += 1

    def charge(self, tokens: int, expected_among_them: int) -> None:
        self._tokens.add(tokens)
        self._expected_tokens -= expected_among_them

    def release(self, unused_tokens: int) -> None:
        self._expected_tokens -= unused_tokens
        self._running -= 1
        self._least_running = min(self._least_running, self._running)

    def headers(self, rights: KeyRights) -> dict[str, str]:
        """OpenAI's headers, for the limits that the key has."""
        headers = {}
        used = self._used()
        for kind, limit, window in (
            ("requests", rights.requests_per_minute, self._requests),
            ("tokens", rights.tokens_per_minute, self._tokens),
        ):
            if limit:
                remaining = limit - used[kind] - self._allowances[kind].used_elsewhere
                headers[f"x-ratelimit-limit-{kind}"] = str(limit)
                headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, math.floor(remaining)))
                headers[f"x-ratelimit-reset-{kind}"] = f"{window.seconds_until_below(1)}s"
        return headers

    def hear(self, peers: Mapping[str, JsonObject]) -> None:
        used = self._lasting_use()
        for kind, allowance in self._allowances.items():
            notes = {peer: AllowanceNote(*note[kind]) if note else None for peer, note in peers.items()}
            allowance.hear(notes, used[kind])

    def note(self) -> JsonObject:
        used = self._lasting_use()
        self._least_running = self._running
        return {kind: allowance.note(used[kind]) for kind, allowance in self._allowances.items()}

    def _used(self) -> dict[str, int]:
        return {"requests": self._requests.total, "tokens": self._tokens.total + self._expected_tokens}

    def _lasting_use(self) -> dict[str, int]:
        return self._used() | {"concurrent": self._least_running}

    def _has_room(self, kind: str, limit: int, used: int) -> bool:
        allowance = self._allowances[kind]
        slack = _CONCURRENCY_SLACK if kind == "concurrent" and allowance.is_shared else 1
        return used + _ROUNDING < allowance.share_of(slack * limit) and used + allowance.used_elsewhere < limit

    def _refusal(self, rights: KeyRights, message: str, wait_s: int) -> ApiError:
        wait_s = max(1, wait_s)
        error = ApiError(429, "rate_limit_exceeded", f"{message} Try again in {wait_s} s.", retry_after_s=wait_s)
        error.headers |= self.headers(rights)
        return error


class Quotas:
    """The quotas of all keys, by name, so that they outlive an edit of the keys file."""

    def __init__(self, own_id: str = "") -> None:
        self._own_id = own_id
        self._by_name: dict[str, KeyQuota] = {}
        self._peers: Mapping[str, JsonObject] = {}

    def of(self, rights: KeyRights | None) -> KeyQuota | None:
        """None for a key that has no limit."""
        if rights is None or not (rights.requests_per_minute or rights.tokens_per_minute or rights.max_concurrent):
            return None
        return self._named(rights.name)

    def hear(self, peers: Mapping[str, JsonObject]) -> None:
        """`peers` has the `note` of each other ingress replica."""
        self._peers = peers
        for name, quota in self._by_name.items():
            quota.hear(self._notes_about(name))
        for note in peers.values():
            for name in note:
                self._named(name)

    def note(self) -> JsonObject:
        return {name: quota.note() for name, quota in self._by_name.items()}

    def _named(self, name: str) -> KeyQuota:
        if name not in self._by_name:
            self._by_name[name] = KeyQuota(self._own_id)
            self._by_name[name].hear(self._notes_about(name))
        return self._by_name[name]

    def _notes_about(self, name: str) -> dict[str, JsonObject]:
        return {peer: note.get(name, {}) for peer, note in self._peers.items()}
