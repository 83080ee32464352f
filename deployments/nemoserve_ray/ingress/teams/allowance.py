"""One ingress replica's part of one limit that holds for the whole service.

Each replica starts with an equal share, and spends only its own. Once a second they tell each other what is left,
and one that has more gives some to those that have less. A gift is counted by the giver before the taker hears of it,
so the shares never add up to more than the limit, however late the news is.
"""

import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

WINDOW_S = 60


class AllowanceNote(NamedTuple):
    used: float
    given: Mapping[str, float]  # To each other replica, since the two first met.
    taken: Mapping[str, float]  # From each, as far as this one has heard.


_UNTOUCHED = AllowanceNote(0, {}, {})


class Allowance:
    def __init__(self, own_id: str) -> None:
        self._own_id = own_id
        self._given: dict[str, float] = {}
        self._peers: Mapping[str, AllowanceNote] = {}

    @property
    def is_shared(self) -> bool:
        return bool(self._peers)

    def share_of(self, limit: float) -> float:
        return limit / (1 + len(self._peers)) + sum(self._taken().values()) - sum(self._given.values())

    @property
    def used_elsewhere(self) -> float:
        return sum(note.used for note in self._peers.values())

    def hear(self, peers: Mapping[str, AllowanceNote | None], used: float) -> None:
        """Take in the notes of all the other replicas, and even out what is left."""
        self._peers = {peer: note or _UNTOUCHED for peer, note in peers.items()}
        self._given = {peer: amount for peer, amount in self._given.items() if peer in self._peers}
        own_balance = self.share_of(0) - used
        for peer, note in self._peers.items():
            on_its_way = self._given.get(peer, 0) - note.taken.get(self._own_id, 0)
            balance = sum(note.taken.values()) + on_its_way - sum(note.given.values()) - note.used
            if own_balance > balance:
                self._given[peer] = self._given.get(peer, 0) + (own_balance - balance) / (1 + len(self._peers))

    def note(self, used: float) -> AllowanceNote:
        return AllowanceNote(used, dict(self._given), self._taken())

    def _taken(self) -> dict[str, float]:
        return {peer: note.given.get(self._own_id, 0) for peer, note in self._peers.items()}


class LastMinute:
    """A sum over the last minute, in steps of a second."""

    def __init__(self) -> None:
        self._seconds: deque[int] = deque()
        self._amounts: Counter[int] = Counter()
        self._total = 0

    def add(self, amount: int) -> None:
        second = int(time.monotonic())
        if not self._seconds or self._seconds[-1] != second:
            self._seconds.append(second)
        self._amounts[second] += amount
        self._total += amount

    @property
    def total(self) -> int:
        oldest = int(time.monotonic()) - WINDOW_S
        while self._seconds and self._seconds[0] <= oldest:
            self._total -= self._amounts.pop(self._seconds.popleft())
        return self._total

    def seconds_until_below(self, amount: float) -> int:
        left, now = self.total, int(time.monotonic())
        wait_s = 0
        for second in self._seconds:
            if left < amount:
                break
            left -= self._amounts[second]
            wait_s = second + WINDOW_S - now
        return wait_s
